"""Puts one trial's switches into torch, and notes what the compiler does."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ... import locations
from ...trials.events import Log
from ...trials.spec import UNCOMPILED, Switches
from .. import hooks
from . import (
    backends,
    caches,
    comparisons,
    custom_ops,
    dynamo_lines,
    graphs,
    noise,
    passes,
    trace_log,
    tracing,
    workarounds,
)
from .backends import Backend
from .recorder import Recorder
from .reducing import candidates, surroundings
from .reducing.capture import Capture
from .values import ValueProbe

_MOST_GRAPHS_TO_SAVE = 20


def install(switches: Switches, log: Log, folder: Path, users_cache: str | None) -> Callable[[], None]:
    """Returns what is to be done once the test has ended."""
    recorder = Recorder(switches, log, folder)
    # With any handler, torch builds its structured trace, which prints every graph many times.
    trace_log.exclude_handlers(_is_pytest_handler)
    wanted = {step.family for step in switches.off}
    if users_cache:
        os.environ["GPUDEBUG_USERS_CACHE"] = users_cache
    with _feature(recorder, "changing the backend", needed=True):
        caches.isolate()
        caches.borrow_headers()
        if switches.may_stand_for_test and caches.has_cpp_kernels():
            log.write("may_borrow")
        if switches.rebuild:
            caches.use_empty(folder / "cache")
        if switches.old_cache:
            caches.use_copy(folder / "cache")
        else:
            caches.ignore_compiled_graphs()
        caches.pin()
        if switches.probe == "script":
            candidates.run(recorder)
        if switches.rung == UNCOMPILED:
            backends.run_uncompiled()
        else:
            backends.intercept(_Compiler(recorder).choose)
    features: dict[str, tuple[Callable[[Recorder], None], bool]] = {
        "noticing the recompile limit": (tracing.watch_frames, False),
        "finding custom ops": (tracing.switch_custom_ops, "custom_op" in wanted),
        "finding decompositions": (passes.switch_decompositions, "decomposition" in wanted),
        "finding passes": (passes.switch_passes, "rewrite" in wanted),
        "finding patterns": (passes.switch_patterns, False),
        "finding lowerings": (passes.switch_lowerings, "lowering" in wanted),
    }
    if switches.rung == "eager" or "line" in wanted:
        features["finding the line in Dynamo"] = (dynamo_lines.install, "line" in wanted)
    if switches.breaks:
        features["allowing graph breaks"] = (tracing.allow_breaks, True)
    if switches.retrace:
        features["finding stale guards"] = (tracing.retrace_each_call, True)
    if switches.probe == "custom_ops":
        features["checking custom ops"] = (custom_ops.install, True)
    if switches.probe == "capture":
        features["describing the machine"] = (surroundings.describe_machine, False)
    if switches.may_stand_for_test:
        features["saving generated code"] = (_save_generated_code, False)
    for name, (switch_on, needed) in features.items():
        with _feature(recorder, name, needed):
            switch_on(recorder)
    try:
        for name, value in switches.options:
            torch._inductor.config.patch({name: value}).__enter__()
        exec(switches.code, {})
    except Exception as error:
        log.write("unusable", reason=f"this torch refuses the switch: {error}")

    def finish() -> None:
        for action in recorder.after_test:
            action()

    return finish


def _is_pytest_handler(handler: logging.Handler) -> bool:
    return type(handler).__module__.startswith("_pytest.")


@contextlib.contextmanager
def _feature(recorder: Recorder, name: str, needed: bool) -> Iterator[None]:
    try:
        yield
    except (hooks.Missing, AttributeError) as error:
        recorder.log.write("missing", reason=f"{name} is off: {error}")
        if needed:
            recorder.log.write("unusable", reason=str(error))


class _Compiler:
    """Stands between Dynamo and the backend."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._switches = recorder, recorder.switches
        self._count = itertools.count()
        self._values = None
        if self._switches.probe in ("values", "tolerance", "capture"):
            self._values = ValueProbe(recorder)
        self._capture = Capture(recorder, self._values) if self._values and self._switches.probe == "capture" else None
        if self._values and self._switches.probe == "tolerance":
            with _feature(recorder, "testing a wider tolerance", needed=False):
                comparisons.let_pass(recorder, self._values.explain)

    def choose(self, own: Backend) -> Backend:
        if backends.name_of(own) == graphs.PIECE:
            return own
        backend = backends.lowered(own, self._switches.rung)

        def compile_piece(gm: Any, inputs: list[Any]) -> Callable[..., Any]:
            counters = torch._dynamo.utils.counters["aot_autograd"]
            before = counters["total"]
            try:
                with backends.options_over(backend, dict(self._switches.options)):
                    return backend(gm, inputs)
            except Exception as error:
                # The test may swallow it and pass, having compiled nothing.
                if "RestartAnalysis" not in type(error).__name__:
                    self._recorder.log.write("backend_error")
                raise
            finally:
                if counters["total"] > before:
                    self._recorder.log.write("aot_autograd")

        def compile_graph(gm: Any, inputs: list[Any]) -> Callable[..., Any]:
            self._note(gm, own)
            if self._switches.probe == "names":
                return graphs.naming(self._recorder, gm)
            if self._switches.probe == "trivial":
                return graphs.after_trivial(self._recorder, gm, compile_piece)
            if self._switches.noise:
                return noise.added(compile_piece(gm, inputs), self._switches.noise)
            if self._capture:
                return self._capture.watch(gm, inputs, compile_piece, own)
            if self._values:
                return self._values.watch(gm, inputs, compile_piece)
            return graphs.split(self._recorder, gm, inputs, compile_piece)

        compile_graph.__name__ = backends.name_of(backend)
        return compile_graph

    def _note(self, gm: Any, own: Backend) -> None:
        recorder = self._recorder
        recorder.caller = locations.user_line(locations.live_stack())
        graphs.place_at(gm, recorder.caller)
        options = backends.options_of(own)
        cudagraphs = options.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs)
        recorder.log.write(
            "graph",
            backend=backends.name_of(own),
            cudagraphs=cudagraphs and torch.cuda.is_initialized(),
            inputs=graphs.input_sources(gm),
            inapplicable_options=_find_inapplicable_options(options),
        )
        for step in graphs.steps(recorder, gm).values():
            recorder.record(step)
        if self._switches.may_stand_for_test and (number := next(self._count)) < _MOST_GRAPHS_TO_SAVE:
            text = gm.print_readable(print_output=False)
            (recorder.folder / f"graph-{number}.txt").write_text(text, "utf-8", "replace")


def _find_inapplicable_options(compile_options: dict[str, Any]) -> list[str]:
    """The options that this torch lacks, and those for Triton kernels if it generates none."""
    config = torch._inductor.config
    uses_gpu = torch.cuda.is_initialized() or torch.xpu.is_initialized()
    uses_triton = uses_gpu or compile_options.get("cpu_backend", config.cpu_backend) == "triton"
    return [
        name
        for name in workarounds.OPTIONAL_NAMES
        if name not in config._config or (name in workarounds.TRITON_ONLY_NAMES and not uses_triton)
    ]


def _save_generated_code(recorder: Recorder) -> None:
    count = itertools.count()

    def save(code: str) -> None:
        if (number := next(count)) < _MOST_GRAPHS_TO_SAVE and not recorder.has_ended:
            (recorder.folder / f"generated-{number}.txt").write_text(code, "utf-8", "replace")

    hooks.find("torch._inductor.graph:GraphLowering.save_output_code")
    hooks.find("torch._inductor.graph:GraphLowering").save_output_code = staticmethod(save)
