"""The Python stack of an allocation, in the form that CUDA's allocator records."""

from __future__ import annotations

import sys
from types import CodeType, FrameType
from typing import Any

from ....memory.sites import Frames

_DEEPEST = 64
_MAX_CACHED_STACKS = 20_000


class Stacks:
    """One list of frames for each distinct stack, so that an allocation costs a walk and a look-up."""

    def __init__(self) -> None:
        self._stacks: dict[tuple[int, ...], Frames] = {}
        self._frames: dict[tuple[int, int], dict[str, Any]] = {}
        self._codes: list[CodeType] = []
        """Kept, so that no other code gets an id that is in a key."""
        self._runners: set[int] = set()

    def here(self) -> Frames:
        if len(self._stacks) > _MAX_CACHED_STACKS:
            # Recursion and generated code can make any number of distinct stacks.
            self._stacks, self._frames, self._codes, self._runners = {}, {}, [], set()
        key: list[int] = []
        frame: FrameType | None = sys._getframe(1)
        runners = self._runners
        for _ in range(_DEEPEST):
            if frame is None or (code := id(frame.f_code)) in runners:
                break
            key += code, frame.f_lasti
            frame = frame.f_back
        return self._stacks.get(found := tuple(key)) or self._stacks.setdefault(found, self._read(sys._getframe(1)))

    def _read(self, frame: FrameType | None) -> Frames:
        frames: list[dict[str, Any]] = []
        for _ in range(_DEEPEST):
            if frame is None:
                break
            code, module = frame.f_code, str(frame.f_globals.get("__name__"))
            if (key := (id(code), frame.f_lasti)) not in self._frames:
                self._codes.append(code)
                self._frames[key] = {"filename": code.co_filename, "line": frame.f_lineno or 0, "name": code.co_name}
            if module.startswith("_pytest."):
                self._runners.add(id(code))
                break
            frames += [self._frames[key]] * (not module.startswith("pytest_gpudebug."))
            frame = frame.f_back
        return frames
