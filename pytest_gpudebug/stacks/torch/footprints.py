"""The ops that an uncompiled test runs, with their lines, and which of them it would have compiled."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ... import locations
from .. import hooks
from . import onlooker, state
from .ops import op_name
from .unobserved import untraced

_MOST_OPS = 20_000


class _Notes(onlooker.Onlooker):
    def __init__(self) -> None:
        super().__init__()
        self.ops: set[tuple[str, str, locations.Frame | None, bool]] = set()
        self._count = itertools.count()

    @untraced
    def __torch_dispatch__(self, op: Any, types: tuple[Any, ...], args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if onlooker.is_for_subclass(types):
            return NotImplemented
        if next(self._count) < _MOST_OPS:
            frames = locations.live_stack()
            kind = next((f"{each.dtype} {each.device.type}" for each in args if isinstance(each, torch.Tensor)), "")
            is_compiled = any(state.enters_compiled_code(file) for file, _ in frames)
            self.ops.add((op_name(op), kind, locations.user_line(frames), is_compiled))
        return onlooker.run(op, args, kwargs or {})


@contextlib.contextmanager
def noted() -> Iterator[set[Any]]:
    """Each is an op, the dtype and device of its first tensor, its line, and whether it is inside a compiled call.

    The backend of such a call, with its options, counts as one of its ops.
    """

    def note_backend(original: Callable[..., Any], callback: Any) -> Any:
        if callback:
            inner = backends.innermost(callback)
            options = {**getattr(inner, "config", {}), **(getattr(inner, "kwargs", {}).get("options") or {})}
            plain = sorted((name, value) for name, value in options.items() if isinstance(value, (str, int, float)))
            notes.ops.add((f"{backends.name_of(callback)}{plain}", "", None, True))
        return original(callback)

    notes = _Notes()
    with contextlib.ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            from . import backends

            with contextlib.suppress(hooks.Missing):
                stack.callback(hooks.around("torch._dynamo.eval_frame:_callback_from_stance", note_backend))
        stack.enter_context(notes.looking())
        yield notes.ops
