"""Follows the user's code line by line, for a fault that leaves no stack."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .. import locations
from ..locations import Frame
from ..stacks.torch import state
from ..trials.events import Log


@contextlib.contextmanager
def followed(
    lines: list[Frame], before_step: Callable[[], None] = lambda: None, after_step: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Keeps in `lines` each of the user's frames, at the line that it is running."""

    def trace(frame: FrameType, event: str, arg: object) -> Any:
        if not locations.is_user_file(frame.f_code.co_filename):
            return None
        before_step()
        place = frame.f_code.co_filename, frame.f_lineno
        if event == "call":
            lines.append(place)
        elif event == "line":
            lines[-1] = place
        elif event == "return":
            lines.pop()
        after_step()
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


@contextlib.contextmanager
def until_dead_context(log: Log) -> Iterator[None]:
    """With blocking launches and without torch: notes the line after which the CUDA context is dead."""
    lines: list[Frame] = []
    found: list[Exception] = []

    def check() -> None:
        if not found and (error := state.context_error()):
            found.append(error)
            log.write("launch", op=None, place=locations.user_line(lines), backward=False, error=str(error))

    with followed(lines, before_step=check):
        yield
