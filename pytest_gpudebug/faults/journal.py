"""What a process leaves on disk as it goes, so that its death loses nothing."""

from __future__ import annotations

import contextlib
import hashlib
import marshal
import os
import signal
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

from ..trials import events, room

STARTUP, COLLECTION, EXIT = "startup", "collection", "exit"
TIMEOUT_KEY = "gpudebug_lifecycle_timeout"


class Slot:
    """One value of plain data, written in place: that is quick, and needs no new block of a disk that has filled up."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def set(self, value: Any) -> None:
        # A full disk, or a test that has closed or mocked anything, costs the evidence and not the run.
        with contextlib.suppress(Exception):
            # What follows the value is ignored, which saves cutting the file to length.
            room.write(self._path, self._at_start, _dumps(value))

    def _at_start(self) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        _seek(self._descriptor, 0, os.SEEK_SET)
        return self._descriptor

    def get(self) -> Any:
        try:
            return marshal.loads(self._path.read_bytes())
        except (OSError, EOFError, TypeError, ValueError):
            return None

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


# JSON would take twenty times as long over a test's random state.
_seek, _dumps = os.lseek, marshal.dumps


@dataclass
class Clock:
    """Where the running test is, and what the sentry is to do about it."""

    pid: int
    phase: str = "setup"
    """setup, call, teardown, or done."""
    deadline: float | None = None
    """By `time.monotonic`, which all processes share."""
    limit: float | None = None
    native: bool = False
    """Native stacks and cores are wanted, which in a trial they are not."""
    holds: bool = False
    cores: int = 0
    """How many core dumps the run may keep."""


@dataclass
class Ending:
    """How a process ended, as seen from outside."""

    status: int | None = None
    limit: float | None = None
    """The time limit that it ran past."""
    interrupted: bool = False
    thread: int | None = None
    """The one that crashed."""
    used_gpu: bool = False
    core: str | None = None
    """The command that opens its core dump."""
    time: float = field(default_factory=monotonic)


class Journal:
    """The folder of one process."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.running = Slot(folder / "running")
        """What a new process needs to know if this one dies now, or None if the run is to end with it."""
        self.stage = Slot(folder / "stage")
        """What the process is doing outside tests: a `name`, and a collector's `nodeid` or the exit `statuses`."""
        self._clock, self._ending = Slot(folder / "clock"), Slot(folder / "ending")
        self.line = Slot(folder / "line")
        """The user's line that is running and since when, in a trial that follows them."""
        self.stacks = folder / "stacks.txt"
        """Python's, at a crash or a hang."""
        self.overdue = folder / "overdue.txt"
        self.native = folder / "native-stacks.txt"
        self.output = {name: folder / f"{name}.txt" for name in ("stdout", "stderr", "log")}
        self.children = folder / "children"

    def last_stacks(self, status: int | None) -> str:
        """Python's, as the process ended. SIGKILL and `_exit` leave none."""
        clock = self.clock()
        # For these two the process printed them as it does on request.
        if clock and status is not None and (status >= 0 or status == -signal.SIGTERM):
            return events.text_of(self.children / f"{clock.pid}.stacks")
        return events.text_of(self.stacks)

    def create(self) -> Journal:
        with contextlib.suppress(OSError):
            self.children.mkdir(parents=True, exist_ok=True)
        return self

    def clock(self) -> Clock | None:
        return Clock(**data) if (data := self._clock.get()) else None

    def set_clock(self, clock: Clock) -> None:
        self._clock.set(vars(clock))

    def ending(self) -> Ending | None:
        return Ending(**data) if (data := self._ending.get()) else None

    def set_ending(self, ending: Ending | None) -> None:
        self._ending.set(ending and vars(ending))
        self._ending.close()

    def note_status(self, status: int | None) -> Ending:
        """The sentry's account of a process that it ended comes first."""
        self.set_ending(ending := self.ending() or Ending(status))
        return ending


def journal_of(scratch: Path, life: int) -> Journal:
    """Of the pytest process that has had `life` before it in this run."""
    return Journal(scratch / f"main-{life}")


def get_collection_error_path(scratch_directory: Path, nodeid: str, path: str) -> Path:
    """Return the file that exists if the collector `nodeid` at `path` has ended a process of this run."""
    digest = hashlib.sha256(f"{nodeid}\0{path}".encode(errors="surrogatepass")).hexdigest()
    return scratch_directory / f"collection-error-{digest[:16]}.json"


class Notices:
    """What the run's processes tell its supervisor: `interrupt`, `fault`, or where the `report` is.

    `handover` stands from a death until the next process has reported it, and `header` if pytest's header was printed
    before the supervisor started. `recollect` stands after a crash in collection, `published` has the directory
    of the finished report, and `unreported` stands if the run must not write one.
    """

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch

    def give(self, name: str, text: str = "given") -> None:
        with contextlib.suppress(OSError):
            (self._scratch / name).write_bytes(os.fsencode(text))

    def stands(self, name: str) -> bool:
        return (self._scratch / name).exists()

    def read(self, name: str) -> str | None:
        with contextlib.suppress(OSError):
            return os.fsdecode((self._scratch / name).read_bytes())
        return None

    def take(self, name: str) -> str | None:
        with contextlib.suppress(OSError):
            text = os.fsdecode((self._scratch / name).read_bytes())
            (self._scratch / name).unlink()
            return text or "given"
        return None
