"""In a trial with blocking launches: finds the line, and the op, after which the CUDA context is dead.

The line that raises will not do. A kernel from an extension may be launched with no check of its result,
and then the error comes at the next call that has one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ... import locations
from ...faults import lines
from ...locations import Frame
from ...trials.events import Log
from . import engine, onlooker, state
from .ops import op_name
from .unobserved import untraced


class _Watch(onlooker.Onlooker):
    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log, self._found = log, False
        self.lines: list[Frame] = []

    @untraced
    def __torch_dispatch__(self, op: Any, types: tuple[Any, ...], args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if onlooker.is_for_subclass(types):
            return NotImplemented
        self.check()
        try:
            return onlooker.run(op, args, kwargs or {})
        finally:
            self.check(op_name(op))

    def between_lines(self) -> None:
        if not self._in_op:
            self.check()

    @property
    def _in_op(self) -> bool:
        """In the Python body of a custom op, which is then the op to name."""
        return not torch._C._len_torch_dispatch_stack()

    def check(self, op: str | None = None) -> None:
        if not self._found and (error := state.context_error()):
            self._found = True
            backward = engine.in_backward()
            self._log.write("launch", op=op, place=locations.user_line(self.lines), backward=backward, error=str(error))


@contextlib.contextmanager
def watched(log: Log) -> Iterator[None]:
    watch = _Watch(log)
    with watch.looking(), lines.followed(watch.lines, before_step=watch.between_lines):
        yield
