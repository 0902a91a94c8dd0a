"""Reads the stacks that faulthandler prints: each thread's in a paragraph, the innermost frame first."""

from __future__ import annotations

import os
import re

from .. import locations
from ..locations import Frame

_SIGNALS = {"Segmentation": "SIGSEGV", "Floating": "SIGFPE", "Aborted": "SIGABRT", "Bus": "SIGBUS"}
_ESCAPED = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_DEBUGGER = re.compile(r'File ".*[/\\](?:bdb\.py|pydevd\w*\.py)"')
_IDLE = re.compile(r"Thread .*pytest_rerunfailures\.py[^\n]* in run_(server|connection)", re.DOTALL)
_C_STACK_HEADER = "Current thread's C stack trace"
_TOOLS = r"[/\\](_?pytest|pluggy|xdist|execnet|pytest_gpudebug)[/\\\"]"
_NOISE = re.compile(rf'Extension modules|  File "(<frozen runpy>|.*(?:site-packages|bin){_TOOLS}|.*/pytest_gpudebug/)')


def frames(dump: str, crashed: bool) -> list[Frame]:
    """Of the thread that crashed, or else of the main one, which is printed last. The outermost comes first."""
    if is_garbled(dump):
        return []
    threads = [text for text in _split_paragraphs(dump) if "most recent call first" in text]
    current = [text for text in threads if crashed and "Current thread" in text]
    return locations.parse((current or threads or [""])[-1])[::-1]


def find_only_user_line(dump: str) -> Frame | None:
    """Return the user's innermost line if all threads that are in the user's code are at the same one."""
    lines = {locations.user_line(locations.parse(text)[::-1]) for text in _split_paragraphs(dump)} - {None}
    return lines.pop() if len(lines) == 1 else None


def is_garbled(dump: str) -> bool:
    """Threads that crash at once, as in a parallel kernel, print into each other's words."""
    return dump.count("Fatal Python error") > 1


def signal_name(dump: str) -> str | None:
    first_word = re.search(r"Fatal Python error: \s*(Segmentation|Floating|Aborted|Bus|Illegal)", dump)
    return _SIGNALS.get(first_word[1], "SIGILL") if first_word else None


def in_debugger(dump: str) -> bool:
    return any(_DEBUGGER.search(text) for text in dump.split("\n\n") if "pydevd_comm" not in text)


def without_noise(dump: str) -> str:
    threads = (text for text in _split_paragraphs(dump) if not _IDLE.match(text))
    kept = "\n".join(line for line in "\n\n".join(threads).splitlines() if not _NOISE.match(line))
    # A thread may have had no other frames.
    return "\n\n".join(text for text in kept.strip().split("\n\n") if not text.endswith("call first):"))


def _split_paragraphs(dump: str) -> list[str]:
    """Return the paragraphs of `dump` without the C stack, which Python 3.14+ prints after a fatal signal."""
    return [text for text in _readable(dump).split("\n\n") if not text.lstrip().startswith(_C_STACK_HEADER)]


def _readable(dump: str) -> str:
    """Only ASCII is printed as it is."""
    if os.sep == "\\":
        return dump
    return _ESCAPED.sub(lambda found: chr(min(int(found[found.lastindex or 1], 16), 0x10FFFF)), dump)
