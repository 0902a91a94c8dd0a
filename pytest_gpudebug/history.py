"""What ran before a test in its process, and what state each of those tests changed."""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from . import cases
from .cases import Case
from .stacks.torch import leftovers
from .trials import events


class Earlier(NamedTuple):
    nodeid: str
    path: str
    name: str
    params: str
    seconds: float
    changed: list[str]
    """The parts of the state that it left otherwise than it found them."""
    compiled: list[str]
    """The functions for which it left compiled code."""


class History(NamedTuple):
    files: list[str]
    """The test files that the process imported, in order."""
    tests: list[Earlier]


class Writer:
    """On disk as it goes, since a later test may kill the process."""

    def __init__(self, scratch: Path, files: list[str]) -> None:
        descriptor, self.path = tempfile.mkstemp(prefix="history-", dir=scratch)
        os.close(descriptor)
        self._log = events.Log(Path(self.path))
        self._log.write("files", files=files)
        self._state, self._compiled = leftovers.snapshot(), leftovers.CompiledCode()
        self.count = 0

    def add(self, item: pytest.Item, seconds: float) -> None:
        # A test may have left anything mocked, or the disk full.
        with contextlib.suppress(Exception):
            before, self._state = self._state, leftovers.snapshot()
            test = [item.nodeid, str(item.path), cases.name_of(item), cases.params_of(item), seconds]
            self._log.write("test", test=[*test, list(leftovers.changes(before, self._state)), self._compiled.news()])
            self.count += 1


def read(case: Case) -> History:
    if not case.history:
        return History([], [])
    path, count = case.history
    files, *tests = events.read(Path(path))
    return History(files["files"], [Earlier(*each["test"]) for each in tests[:count]])
