"""The run's temporary directory, which is removed even if the run is killed."""

from __future__ import annotations

import os
import tempfile
import time
from pathlib import Path

from ..execution.sandboxes.private_copy import remove_tree
from . import room

CLEANUP_VARIABLE = "PYTEST_GPUDEBUG_CLEANUP"
"""Names the directory to the template that is to remove it."""
_EXIT_TIMEOUT_SECONDS = 1


def create_directory() -> Path:
    """This process holds a lock on it until it exits."""
    room.keep(directory := Path(tempfile.mkdtemp(prefix="gpudebug-")))
    _acquire_lock(directory)
    return directory


def remove_if_abandoned(directory: Path) -> None:
    """In a template whose pytest process has died. A supervisor that is still alive removes it in the end."""
    # The trials are being killed, and the supervisor may be.
    time.sleep(_EXIT_TIMEOUT_SECONDS)
    if _acquire_lock(directory):
        remove_tree(directory)


def _acquire_lock(directory: Path) -> bool:
    try:
        import fcntl

        fcntl.flock(os.open(directory, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError):
        return False
    return True
