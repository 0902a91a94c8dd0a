"""A trial's findings, written as they are made so that they outlive a crash."""

from __future__ import annotations

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from . import room

_MAX_SUMMARIZED_BYTES, _MAX_SUMMARY_LENGTH = 2**16, 400
# The last line of a traceback, in Python's or pytest's format, and the errors of argparse and pytest.
_ERROR_LINE = re.compile(r"(E +)?[\w.]*(Error|Exception)\b|ERROR: (?!usage)|\S.*: error: ")
_encode = json.JSONEncoder(default=repr).encode


class Log:
    """A file of JSON objects, one to a line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def write(self, event: str, **data: Any) -> None:
        line = _encode({"event": event, **data}).encode() + b"\n"
        room.write(self._path, lambda: self._descriptor, line)

    def close(self) -> None:
        os.close(self._descriptor)


def read(path: Path) -> list[dict[str, Any]]:
    found = []
    for line in text_of(path).split("\n"):
        # A death or a full disk may have cut a write short, and then the next event follows on its line.
        for text in dict.fromkeys((line, line[max(line.rfind('{"event": '), 0) :])):
            with contextlib.suppress(ValueError):
                found.append(json.loads(text))
                break
    return found


def has(path: Path, event: str) -> bool:
    return any(each["event"] == event for each in read(path))


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def tail_of(path: Path, most: int) -> str:
    if not (size := size_of(path)):
        return ""
    with path.open("rb") as file:
        file.seek(max(size - most, 0))
        return f"[{size - most} bytes left out]\n" * (size > most) + file.read().decode(errors="replace")


def summarize_output(path: Path) -> str:
    """Return the lines of a process's output at `path` that best explain why it exited early, joined into one."""
    lines = [line for line in tail_of(path, _MAX_SUMMARIZED_BYTES).splitlines() if line.strip()]
    errors = [line for line in lines if _ERROR_LINE.match(line)]
    text = " | ".join(line.removeprefix("E ").strip() for line in errors[-1:] or lines[-3:])
    return text[:_MAX_SUMMARY_LENGTH] or "it printed nothing"


def text_of(path: Path) -> str:
    """The text of a file that a dead process may not have got to write."""
    return path.read_text("utf-8", errors="replace") if path.exists() else ""
