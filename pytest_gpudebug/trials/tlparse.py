"""Has tlparse turn a structured trace into pages."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

_SECONDS = 30
_MOST_FILES, _MOST_BYTES = 500, 32 * 2**20


def find() -> str | None:
    # An environment that is used without being activated is not on PATH.
    return shutil.which("tlparse", path=os.path.dirname(sys.executable)) or shutil.which("tlparse")


def render(program: str, trace: Path, pages: Path) -> str | None:
    """Returns why there are no pages, if there are none."""
    if problem := _run([program, str(trace), "-o", str(pages), "--no-browser"]) or _prune(pages):
        shutil.rmtree(pages, ignore_errors=True)
    return problem


def _run(command: list[str]) -> str | None:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return f"tlparse took more than {_SECONDS} s"
    except OSError as error:
        return f"tlparse did not start: {error.strerror}"
    last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
    return f"tlparse ended with status {done.returncode}: {last_words}" if done.returncode else None


def _prune(pages: Path) -> str | None:
    # This is a copy of the trace.
    (pages / "raw.log").unlink(missing_ok=True)
    sizes = [path.stat().st_size for path in pages.rglob("*") if path.is_file()]
    return "tlparse's pages were too large to keep" if len(sizes) > _MOST_FILES or sum(sizes) > _MOST_BYTES else None
