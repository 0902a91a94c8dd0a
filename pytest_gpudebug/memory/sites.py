"""Where a block was allocated, from the frames that the allocator recorded on this or another machine."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import locations

Frames = Sequence[Mapping[str, Any]]
"""Innermost first, each with `filename`, `line` and `name`."""

_BACKWARD = re.compile(r"autograd::.*?(\w+Backward\d*|AccumulateGrad)\b")
_NOTEBOOK = re.compile(r"<(?:ipython-input|stdin|string|python-input)")


class Site(NamedTuple):
    """Without a file, `function` says what is known."""

    file: str | None
    line: int | None
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else self.function

    @property
    def is_known(self) -> bool:
        return self != UNKNOWN

    @property
    def short(self) -> str:
        name = re.split(r"[/\\]", self.file or "")[-1]
        return f"{name}:{self.line} in {self.function}" if self.file else self.function


UNKNOWN = Site(None, None, "no recorded stack")
_NATIVE = Site(None, None, "native code")
_FILE_RANKS = 3


def of(frames: Frames) -> Site:
    """The innermost frame in the project, else in a library that is not one of the tools, else in Python."""
    best, best_rank = None, _FILE_RANKS
    for frame in frames:
        if (rank := _rank(frame["filename"])) < best_rank:
            best, best_rank = frame, rank
            if not rank:
                break
    if best is not None:
        return Site(str(best["filename"]), int(best["line"]), str(best["name"]))
    # On a GPU the backward pass runs in a thread that has no Python frames.
    node = next(filter(None, (_BACKWARD.search(frame["name"]) for frame in frames)), None)
    return Site(None, None, f"the backward pass, in {node[1]}") if node else _NATIVE if frames else UNKNOWN


def caller(frames: Frames, site: Site) -> Site | None:
    """The user's line that led to the site, which tells apart the callers of a helper that allocates for all."""
    others = [each for each in frames if _rank(each["filename"]) < 2]
    places = [(each["filename"], each["line"]) for each in others]
    beyond = others[places.index(site[:2]) :] if site[:2] in places else []
    outer = [each for each in beyond if (each["filename"], each["line"]) != site[:2]]
    return of(outer) if outer else None


def reader() -> Callable[[Frames], Site]:
    """`of`, for the frames of one snapshot, where many blocks and events share one list."""
    known: dict[int, Site] = {}
    return lambda frames: known.get(id(frames)) or known.setdefault(id(frames), of(frames))


@functools.cache
def _rank(file: str) -> int:
    if _NOTEBOOK.match(file):
        return 0
    if locations.is_user_file(file):
        return int(locations.is_installed(file))
    return 2 if file.endswith(".py") else _FILE_RANKS
