"""The lines and ops that a test runs through, as the survey of all failed tests notes them."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from .. import locations
from ..locations import Frame
from ..stacks.torch import state

# Following a test is several times slower than running it, and a long one soon repeats itself.
_MOST_LINES = 100_000


@contextlib.contextmanager
def followed() -> Iterator[dict[str, Any]]:
    lines: set[Frame] = set()
    steps, seen = itertools.count(), dict[str, Any]()

    def trace(frame: FrameType, event: str, arg: object) -> Any:
        if not locations.is_user_file(file := frame.f_code.co_filename):
            return None
        if event == "line":
            lines.add((file, frame.f_lineno))
            if next(steps) > _MOST_LINES:
                sys.settrace(None)
        return trace

    with contextlib.ExitStack() as stack:
        ops: set[Any] = set()
        if state.loaded_torch():
            from ..stacks.torch import footprints

            ops = stack.enter_context(footprints.noted())
        stack.callback(sys.settrace, None)
        sys.settrace(trace)
        yield seen
    seen.update(lines=sorted(lines), ops=list(ops))
