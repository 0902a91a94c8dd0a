"""Switches inside Dynamo: allow graph breaks, keep an op out of the graph, forget compiled code."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from ...trials.spec import Step
from .. import hooks
from .ops import is_custom, op_name
from .recorder import Recorder

TRANSLATOR_STEP = "torch._dynamo.symbolic_convert:InstructionTranslatorBase.step"


def watch_frames(recorder: Recorder) -> None:
    """Dynamo checks its limit for each frame that it is about to trace."""

    def exceeds(original: Callable[..., Any], *args: Any) -> Any:
        answer = original(*args)
        recorder.log.write("recompile_limit" if answer[0] else "traced")
        return answer

    hooks.around("torch._dynamo.convert_frame:exceeds_recompile_limit", exceeds)


def retrace_each_call(recorder: Recorder) -> None:
    def on_entry(original: Callable[..., Any], callback: Any) -> Any:
        frame, depth = sys._getframe(), 0
        while frame.f_back:
            frame = frame.f_back
            depth += frame.f_code.co_name == "compile_wrapper"
        # Only on entering the outermost compiled function: none of the code to be dropped is running.
        if callback and depth == 1 and sys._getframe(2).f_code.co_name == "compile_wrapper":
            torch.compiler.reset()
        return original(callback)

    hooks.around("torch._dynamo.eval_frame:_callback_from_stance", on_entry)


def allow_breaks(recorder: Recorder) -> None:
    def step(original: Callable[..., bool], translator: Any) -> bool:
        translator.one_graph = False
        return original(translator)

    hooks.around(TRANSLATOR_STEP, step)


def switch_custom_ops(recorder: Recorder) -> None:
    def create_proxy(
        original: Callable[..., Any], tracer: Any, kind: str, target: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if is_custom(target) and not recorder.takes(Step("custom_op", op_name(target))):
            break_graph()
        return original(tracer, kind, target, *args, **kwargs)

    hooks.around("torch._dynamo.output_graph:SubgraphTracer.create_proxy", create_proxy)


def break_graph() -> NoReturn:
    raise hooks.find("torch._dynamo.exc:Unsupported")("switched off by gpudebug")


def around_compiling(context: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
    """Of a frame, or of a backward graph. Dynamo's own list of callbacks would be emptied by a reset."""

    @contextlib.contextmanager
    def within(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[None]:
        with context(), original(*args, **kwargs):
            yield

    with contextlib.suppress(hooks.Missing):
        hooks.around("torch._dynamo.callback:CompilationCallbackHandler.install_callbacks", within)
