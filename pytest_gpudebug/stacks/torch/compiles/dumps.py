"""One test's structured trace, and the graphs, IR and generated code in it as files of their own."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch

from ... import hooks
from .. import trace_log
from . import cache_misses
from .ledger import Attempt, Ledger

MOST_GRAPHS = 20
_MOST_CHARACTERS = 32 * 2**20
"""For the trace, and again for the files."""
_FIRST = "dynamo_output_graph"
_FROM_DYNAMO_AND_AOT = {
    _FIRST: "fx-dynamo.txt",
    "aot_inference_graph": "fx-aot-inference.txt",
    "aot_forward_graph": "fx-aot-forward.txt",
    "aot_backward_graph": "fx-aot-backward.txt",
}
_FROM_INDUCTOR = {
    "ir_pre_fusion": "ir_pre_fusion.txt",
    "ir_post_fusion": "ir_post_fusion.txt",
    "inductor_output_code": "output_code.py",
}
_MOST_FILES_PER_GRAPH = 16
# These come without anything being traced.
_HOUSEKEEPING = ("chromium_event", "dump_file", "torch_version", "describe_")


class Dumps:
    """All is held in memory until the test is over, since the test may replace `open`, change folder or fork."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._formatter = hooks.find("torch._logging._internal:TorchLogsFormatter")(trace=True)
        self._lines: list[str] = []
        self._trace_size = self._files_size = 0
        self._latest: Attempt | None = None
        self._by_id: dict[object, dict[str, str] | None] = {}
        self.graphs: dict[str, dict[str, str]] = {}
        """The files of each graph, by folder and name."""
        self.has_content = False
        self.gaps: dict[str, None] = {}

    @contextlib.contextmanager
    def open(self) -> Iterator[Dumps]:
        logger = logging.getLogger(trace_log.LOGGER_NAME)
        with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
            stack.enter_context(cache_misses.once_each())
            for name in ("ir_pre_fusion", "ir_post_fusion"):
                stack.callback(hooks.around(f"torch._inductor.debug:log_{name}", functools.partial(self._ir, name)))
            # torch traces if there is any handler. A filter does the work, as torch's own handler removes
            # itself while it is being called, which makes the next one miss that record.
            logger.addHandler(handler := logging.NullHandler())
            stack.callback(logger.removeHandler, handler)
            logger.addFilter(take := torch.compiler.disable(self._take))
            stack.callback(logger.removeFilter, take)
            patch.setattr(logger, "disabled", False)
            # In spite of logging.disable: every level is a true value.
            patch.setitem(vars(logger), "isEnabledFor", bool)
            yield self

    def trace(self) -> str:
        """torch names each file once in a process, so the names from earlier tests must be given again."""
        table = hooks.find("torch._logging.structured:INTERN_TABLE")
        fields = {"name": trace_log.LOGGER_NAME, "levelname": "DEBUG", "pathname": __file__, "payload": None}
        records = (logging.makeLogRecord({**fields, "metadata": {"str": each}}) for each in table.items())
        return "\n".join([*map(self._formatter.format, records), *self._lines, ""])

    def _take(self, record: logging.LogRecord) -> bool:
        attempt, metadata = self._ledger.attempt, getattr(record, "metadata", None)
        if not metadata or "str" in metadata or (attempt and attempt.internal):
            return True
        with self._sparing_the_test("a record of the trace"):
            kind, about = next(iter(metadata.items()))
            kind = about["name"] if kind == "artifact" else kind
            self.has_content |= not kind.startswith(_HOUSEKEEPING)
            if kind in _FROM_DYNAMO_AND_AOT or kind in _FROM_INDUCTOR:
                compile_id = [metadata.get(key) for key in ("compiled_autograd_id", "frame_id", "frame_compile_id")]
                self._file(kind, tuple(compile_id), vars(record)["payload"], attempt)
            if self._trace_size < _MOST_CHARACTERS:
                self._lines.append(self._formatter.format(record))
                self._trace_size += len(self._lines[-1])
            else:
                self.gaps["the trace reached its size limit, and lacks the end of the test"] = None
        return True

    def _file(self, kind: str, compile_id: object, text: str, attempt: Attempt | None) -> None:
        if kind == _FIRST and attempt and attempt is self._latest:
            # Dynamo has started again, and the earlier graph will never run.
            (self._by_id[compile_id] or {}).clear()
        elif kind == _FIRST or compile_id not in self._by_id:
            self._latest, self._by_id[compile_id] = attempt, self._new_folder(attempt)
        files = self._by_id[compile_id]
        if files is None or len(files) >= _MOST_FILES_PER_GRAPH or self._files_size + len(text) > _MOST_CHARACTERS:
            self.gaps[f"only the first graphs, at most {MOST_GRAPHS}, have files of their own"] = None
            return
        name = _FROM_DYNAMO_AND_AOT.get(kind) or "backward-" * _is_lowering_backward() + _FROM_INDUCTOR[kind]
        files[f"{len(files)}-{name}" if name in files else name] = text
        self._files_size += len(text)

    def _new_folder(self, attempt: Attempt | None) -> dict[str, str] | None:
        if len(self.graphs) >= MOST_GRAPHS:
            return None
        function = re.sub(r"\W", "", attempt.function, flags=re.ASCII)[:40] if attempt else ""
        return self.graphs.setdefault(f"{len(self.graphs) + 1:02}-{function or 'graph'}", {})

    def _ir(self, name: str, original: Callable[..., None], nodes: Any) -> None:
        """torch writes the IR only to its debug folder, which it makes in the user's directory."""
        with self._sparing_the_test("the IR"):
            text = hooks.find("torch._inductor.debug:DebugFormatter._write_ir")(nodes)
            about = {"name": name, "encoding": "string"}
            torch._logging.trace_structured("artifact", lambda: about, payload_fn=lambda: text)
        original(nodes)

    @contextlib.contextmanager
    def _sparing_the_test(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.gaps[f"{what} could not be kept: {type(error).__name__}"] = None


def _is_lowering_backward() -> bool:
    return getattr(hooks.find("torch._inductor.virtualized:V").graph, "is_backward", False) is True
