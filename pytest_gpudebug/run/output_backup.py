"""Keeps the output of the tests before a crash from the project's own start-up code in the next process.

A conftest or session fixture often empties an output directory, and expects to do so only before the first test.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from .. import locations


class OutputBackup:
    """For a process that replaces a dead one. It restores only files that are missing, so it overwrites nothing."""

    def __init__(self, backup_directory: Path) -> None:
        self._backup_directory, self._start_time = backup_directory, time.time()
        self._is_starting = True
        sys.addaudithook(self._handle_event)

    def _handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.remove" and self._is_starting and _is_called_by_project():
            name, descriptor = arguments
            directory = os.curdir if descriptor in (None, -1) else f"/proc/self/fd/{descriptor}"
            with contextlib.suppress(OSError):
                self._save_file(Path(os.path.realpath(directory), os.fsdecode(name)))

    def _save_file(self, path: Path) -> None:
        if path.lstat().st_ctime >= self._start_time:
            return
        self._backup_directory.mkdir(exist_ok=True)
        entry = Path(tempfile.mkdtemp(dir=self._backup_directory))
        try:
            os.link(path, entry / "file", follow_symlinks=False)
        except OSError:
            shutil.copy2(path, entry / "file", follow_symlinks=False)
        (entry / "path").write_bytes(os.fsencode(path))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        self._is_starting = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        """Not before the remaining tests have run: the start-up code may have removed a stale lock file."""
        try:
            return (yield)
        finally:
            self._is_starting = False
            for path_file in list(self._backup_directory.glob("*/path")):
                with contextlib.suppress(OSError):
                    if not os.path.lexists(path := Path(os.fsdecode(path_file.read_bytes()))):
                        path.parent.mkdir(parents=True, exist_ok=True)
                        shutil.move(path_file.with_name("file"), path)
                    path_file.unlink()


def _is_called_by_project() -> bool:
    """Return True if the innermost caller outside the standard library is neither pytest nor an installed package."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in sys.stdlib_module_names:
            return locations.is_user_file(frame.f_code.co_filename) and not locations.is_installed(
                frame.f_code.co_filename
            )
    return False
