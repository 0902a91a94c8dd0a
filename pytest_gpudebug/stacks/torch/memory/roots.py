"""Where chains of references start, and in which order they are tried."""

from __future__ import annotations

import enum
import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from .... import locations
from ....memory.holders import Root

_COMPILER = ("torch._dynamo", "torch._inductor", "torch._functorch", "torch._guards", "torch._subclasses", "triton")
_RUNNER = ("_pytest", "pluggy", "xdist", "execnet", "pytest_", "coverage")


class Rank(enum.IntEnum):
    """A tensor is named by its shortest chain of the lowest rank."""

    PROJECT = 0
    INDIRECT = 1
    """Optimizers and autograd's graphs, which refer to tensors that have better names."""
    LIBRARY = 2
    COMPILER = 3
    TRACEBACK = 4
    RUNNER = 5
    REST = 6


class Start(NamedTuple):
    name: str
    value: object
    root: Root
    scope: str
    rank: Rank = Rank.PROJECT


def rank_of(namespace: dict[str, Any]) -> Rank:
    name, file = namespace.get("__name__"), namespace.get("__file__")
    return _rank(name if type(name) is str else "", file if type(file) is str else "")


def rank_of_class(kind: type) -> Rank:
    name = type.__dict__["__module__"].__get__(kind, None) if "__module__" in vars(kind) else None
    module = sys.modules.get(name) if type(name) is str else None
    return rank_of(namespace_of(module)) if issubclass(type(module), ModuleType) else Rank.LIBRARY


@functools.cache
def _rank(name: str, file: str) -> Rank:
    if name.startswith(_COMPILER):
        return Rank.COMPILER
    if (locations.is_user_file(file) and not locations.is_installed(file)) or (name == "__main__" and not file):
        return Rank.PROJECT
    return Rank.RUNNER if name.startswith(_RUNNER) else Rank.LIBRARY


def namespace_of(module: Any) -> dict[str, Any]:
    # A lazy module would load itself on any attribute.
    found: dict[str, Any] = vars(ModuleType)["__dict__"].__get__(module)
    return found


def namespaces() -> list[dict[str, Any]]:
    return [namespace_of(each) for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]


def running() -> list[Start]:
    """The locals of every thread. The main one is first, as an OOM in backward is seen from another."""
    # No variable here may hold this frame: that cycle would keep the callers' locals until a collection.
    frames = {**sys._current_frames(), threading.get_ident(): sys._getframe(1)}
    threads = sorted(frames, key=lambda each: each != threading.main_thread().ident)
    stacks = [[frame for frame, _ in traceback.walk_stack(frames[thread])] for thread in threads]
    return [start for stack in stacks for start in in_frames(reversed(stack))]


def in_traceback(error: BaseException) -> Iterator[Start]:
    return in_frames(frame for frame, _ in traceback.walk_tb(error.__traceback__))


def in_frames(frames: Iterable[FrameType]) -> Iterator[Start]:
    """Outermost first, so that a weight is `model.fc.weight` and not `self.weight`."""
    for frame in frames:
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and (rank := rank_of(frame.f_globals)) is not Rank.RUNNER:
            scope = f"local of {frame.f_code.co_name}"
            for name, value in locals_of(frame).items():
                # pytest's rewritten asserts keep their operands in locals such as `@py_assert1`.
                hidden = not name.isidentifier()
                shown = "an operand of the assert" if name.startswith("@") else name
                yield Start(shown, value, Root.LOCAL, scope, max(rank, Rank.INDIRECT) if hidden else rank)


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a frame keeps the dict that it shows, which would keep each value alive past its `del`."""
    shown, code = frame.f_locals, frame.f_code
    found = dict(shown)
    # More references mean that the frame's own code has called `locals()`.
    if type(shown) is dict and code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(shown) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            shown.pop(name, None)
    return found
