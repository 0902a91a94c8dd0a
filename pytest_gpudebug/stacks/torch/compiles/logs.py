"""A TORCH_LOGS selection for one test, written to a text of its own.

torch's log state and the loggers' levels and handlers stay as they are. So the selection holds whatever TORCH_LOGS
or the test's `set_logs` say, and the terminal and `caplog` get just what they would have got without it.
"""

from __future__ import annotations

import collections
import contextlib
import difflib
import importlib.util
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pytest
import torch

from ... import hooks
from .. import trace_log

_MOST_CHARACTERS = 8 * 2**20
_INTERNAL = "torch._logging._internal"
_LEVELS = {"+": logging.DEBUG, "-": logging.ERROR}


class Selection:
    def __init__(self, names: Sequence[str]) -> None:
        self._registry = hooks.find(f"{_INTERNAL}:log_registry")
        self._formatter = hooks.find(f"{_INTERNAL}:TorchLogsFormatter")()
        self._levels: dict[str, int] = {}
        self._artifacts: set[str] = set()
        self._configuring = False
        self._lines: collections.deque[str] = collections.deque()
        self._size = self._dropped = 0
        for name in names:
            self._select(name.lstrip("+-"), _LEVELS.get(name[0], logging.INFO))

    @property
    def text(self) -> str:
        return "".join([f"[{self._dropped} earlier messages left out]\n"] * bool(self._dropped) + list(self._lines))

    def _select(self, name: str, level: int) -> None:
        aliases = {**self._registry.log_alias_to_log_qnames, "all": ["torch"]}
        if name in aliases:
            self._levels.update(dict.fromkeys(aliases[name], level))
        elif self._registry.is_artifact(name):
            self._artifacts.add(name)
        elif _is_module(name):
            self._levels[name] = level
        else:
            known = sorted({*aliases, *self._registry.artifact_names})
            close = difflib.get_close_matches(name, known, 1)
            advice = f"Did you mean {close[0]!r}?" if close else f"It takes a module, or one of: {', '.join(known)}"
            raise ValueError(f"logs names {name!r}, which TORCH_LOGS does not know. {advice}")

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        is_enabled, handle = logging.Logger.isEnabledFor, logging.Logger.handle

        def is_enabled_for(logger: logging.Logger, level: int) -> bool:
            return is_enabled(logger, level) or self._wants(logger, level)

        def divert(logger: logging.Logger, record: logging.LogRecord) -> None:
            if wanted := self._wants(logger, record.levelno):
                self._write(record)
            if not wanted or is_enabled(logger, record.levelno):
                handle(logger, record)

        with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
            # Compiled code that logs would otherwise have Dynamo trace these.
            patch.setattr(logging.Logger, "isEnabledFor", torch.compiler.disable(is_enabled_for))
            patch.setattr(logging.Logger, "handle", torch.compiler.disable(divert))
            # Dynamo logs a break in full only once in a process.
            patch.setattr(
                hooks.find("torch._dynamo.utils:graph_break_dup_warning_checker"), "set", collections.OrderedDict()
            )
            stack.callback(hooks.around(f"{_INTERNAL}:LogState.is_artifact_enabled", self._has_artifact))
            stack.callback(hooks.around(f"{_INTERNAL}:configure_artifact_log", self._configure))
            yield

    def _wants(self, logger: logging.Logger, level: int) -> bool:
        artifact = getattr(logger, "artifact_name", None)
        if artifact in self._artifacts:
            return True
        if logger.name == trace_log.LOGGER_NAME or self._registry.is_off_by_default(artifact):
            return False
        name = logger.name
        while name and name not in self._levels:
            name = name.rpartition(".")[0]
        return bool(name) and level >= self._levels[name]

    def _has_artifact(self, original: Callable[..., bool], state: Any, name: str) -> bool:
        return original(state, name) or (name in self._artifacts and not self._configuring)

    def _configure(self, original: Callable[..., None], logger: logging.Logger) -> None:
        """Here torch would set a logger's level for good, from what it takes for its own state."""
        self._configuring = True
        try:
            original(logger)
        finally:
            self._configuring = False

    def _write(self, record: logging.LogRecord) -> None:
        try:
            line = self._formatter.format(record) + "\n"
        except Exception as error:
            line = f"{record.pathname}:{record.lineno}] this message could not be formatted: {error!r}\n"
        self._lines.append(line)
        self._size += len(line)
        while self._size > _MOST_CHARACTERS:
            self._size -= len(self._lines.popleft())
            self._dropped += 1


def verbose(enabled: bool | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if enabled is None else hooks.find("torch._dynamo.config").patch(verbose=enabled)


def _is_module(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False
