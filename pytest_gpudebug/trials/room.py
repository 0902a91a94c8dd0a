"""Room on the disk that a run keeps back, so that it can still report the test that fills it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

_NAME, _BYTES = ".gpudebug-reserve", 2**21
# Tests mock it.
_write = os.write


def keep(scratch: Path) -> None:
    with contextlib.suppress(OSError, AttributeError), (scratch / _NAME).open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, _BYTES)


def write(path: Path, descriptor: Callable[[], int], data: bytes) -> None:
    """To a file in the scratch folder. `descriptor` is asked for again if the reserve had to be given up."""
    # Not `suppress`, which would double the cost of a dozen writes a test.
    try:
        if _write(descriptor(), data) == len(data):
            return
    except OSError:
        pass
    for folder in path.parents:
        with contextlib.suppress(OSError):
            (folder / _NAME).unlink()
            break
    _write(descriptor(), data)
