"""Picks the user's own line out of a stack."""

from __future__ import annotations

import functools
import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from types import FrameType

Frame = tuple[str, int]

_TOOLS = ("torch", "functorch", "triton", "_pytest", "pluggy", "xdist", "execnet", "pytest_gpudebug")
_INSTALLED = re.compile(r"(?:^|[/\\])(?:site|dist)-packages[/\\]")
_ANY_STDLIB = re.compile(r"/lib/python3\.\d+t?/|\\Lib\\")
_IN_A_TOOL = re.compile(rf"{_INSTALLED.pattern}(?:{'|'.join(_TOOLS)}|pytest\w*)(?:[/\\]|\.py)")
_GENERATED = re.compile(r"[/\\]\w\w[/\\]c[a-z2-7]{51}\.py$")
_FRAME = re.compile(r'File "(.+?)", line (\d+)')


def parse(text: str) -> list[Frame]:
    """The frames of a printed stack, in the order printed."""
    return [(file, int(line)) for file, line in _FRAME.findall(text)]


def live_stack() -> list[Frame]:
    """The frames between pytest and the caller, outermost first."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("_pytest."):
        frames.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return frames[::-1]


def user_line(frames: Iterable[Frame]) -> Frame | None:
    """The innermost frame in the project, or else in any library that is not one of the tools."""
    candidates = [frame for frame in frames if is_user_file(frame[0])]
    own = [frame for frame in candidates if not is_installed(frame[0])]
    return (own or candidates)[-1] if candidates else None


def is_installed(file: str) -> bool:
    return bool(_INSTALLED.search(file))


@functools.cache
def is_user_file(file: str) -> bool:
    if not file.endswith(".py") or _GENERATED.search(file) or _IN_A_TOOL.search(file):
        return False
    if is_installed(file):
        return True
    if _ANY_STDLIB.search(file):
        return False
    # A tool may also run from its source tree.
    roots = [os.path.dirname(getattr(sys.modules.get(name), "__file__", None) or "") for name in _TOOLS]
    return not any(root and file.startswith(root + os.sep) for root in (*roots, sysconfig.get_path("stdlib")))
