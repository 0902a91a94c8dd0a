"""Outside a process that runs tests: when it has crashed or is overdue, takes its stacks and ends it."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from pathlib import Path

import psutil

from ..trials import events, processes
from . import dumps, family, hold, native
from .journal import Clock, Ending, Journal

SECONDS_BETWEEN_LOOKS = 0.05
# A longer gap between two looks means that the whole run was suspended, as by Ctrl-Z.
_LONGEST_GAP = 2.0
_MOST_CHILDREN_FOR_PYSTACK = 8


class Sentry:
    def __init__(self, journal: Journal, scratch: Path) -> None:
        self._journal, self._scratch = journal, scratch
        self._looked = self._searched = time.monotonic()
        self._is_over = False
        self._excused: tuple[float | None, float] = None, 0.0
        """A deadline, and the time until which it does not count."""

    def look(self) -> None:
        """To be called again and again while the process lives."""
        clock = None if self._is_over else self._journal.clock()
        # Read once: a suspension may also fall within a look.
        now = time.monotonic()
        gap, self._looked = now - self._looked, now
        if clock:
            due = self._excused[1] if self._excused[0] == clock.deadline else clock.deadline
            if due and gap > _LONGEST_GAP:
                self._excused = clock.deadline, due + gap
            elif crashed := self._crashed(clock, now):
                thread = clock.pid if clock.pid in crashed else min(crashed)
                self._end(clock, Ending(-crashed[thread], thread=thread))
            elif due and now > due:
                self._end(clock, Ending(limit=clock.limit))

    def interrupt(self) -> None:
        """The test does not answer to a signal that is to stop the run."""
        if clock := self._journal.clock():
            self._end(clock, Ending(interrupted=True))

    def _crashed(self, clock: Clock, now: float) -> dict[int, int]:
        if not clock.holds:
            return {}
        # The dump says when to search the threads. It may also have gone elsewhere, or not have fitted on the disk.
        if now - self._searched < 1 and not events.size_of(self._journal.stacks):
            return {}
        self._searched = now
        return hold.held(clock.pid)

    def _end(self, clock: Clock, ending: Ending) -> None:
        journal = self._journal
        if not family.alive(clock.pid):
            return
        journal.set_ending(ending)
        try:
            process = psutil.Process(clock.pid)
            if ending.thread:
                family.await_writing([journal.stacks], 0.2)
            elif not self._is_stuck(process, clock):
                journal.set_ending(None)
                self._excused = clock.deadline, time.monotonic() + (clock.limit or 0)
                return
        except psutil.Error:
            return
        try:
            # Nothing that fails here may keep the process alive.
            with contextlib.suppress(Exception):
                self._gather(process, clock, ending)
        finally:
            self._is_over = True
            journal.set_ending(ending)
            processes.kill_tree(clock.pid)

    def _is_stuck(self, process: psutil.Process, clock: Clock) -> bool:
        """Takes the Python stacks. False if the test has moved on, or is in a debugger."""
        journal = self._journal
        family.await_writing([journal.overdue], 0.1 * bool(clock.deadline))
        if journal.clock() != clock or processes.is_traced(clock.pid):
            return False
        if not (dump := events.text_of(journal.overdue)):
            family.ask_for_stacks(journal.children, [clock.pid])
            dump = events.text_of(journal.children / f"{clock.pid}.stacks")
        if dumps.in_debugger(dump):
            return False
        process.suspend()
        with contextlib.suppress(OSError):
            journal.stacks.write_text(dump.partition(")!\n")[2] or dump, "utf-8")
        return True

    def _gather(self, process: psutil.Process, clock: Clock, ending: Ending) -> None:
        journal = self._journal
        process.suspend()
        children = process.children(recursive=True)
        ending.used_gpu = _has_gpu_open(clock.pid)
        listed = [each for each in children if family.alive(each.pid)]
        if clock.native and native.has_pystack():
            journal.native.write_text(native.stacks_of(clock.pid), "utf-8")
            pythons = [each.pid for each in listed if _is_python(each)] * (not ending.thread)
            for pid in pythons[:_MOST_CHILDREN_FOR_PYSTACK]:
                (journal.children / f"{pid}.native").write_text(native.stacks_of(pid), "utf-8")
        for each in listed:
            with contextlib.suppress(psutil.Error):
                # The name alone: a command line may hold a secret.
                (journal.children / f"{each.pid}.name").write_text(each.name(), "utf-8", "replace")
        family.ask_for_stacks(journal.children, (each.pid for each in listed))
        if ending.thread and dumps.is_garbled(events.text_of(journal.stacks)):
            self._dump_again(process, ending.thread)
        # Killed first, they would be lost among the orphans once their parent has dumped its core.
        processes.kill_descendants(clock.pid)
        if native.take_turn(self._scratch, clock.cores):
            ending.core = native.dump_core(clock.pid, ending.thread)
        elif ending.thread and clock.native:
            native.end_as_crashed(clock.pid, ending.thread)

    def _dump_again(self, process: psutil.Process, thread: int) -> None:
        os.truncate(file := self._journal.children / f"{process.pid}.stacks", 0)
        process.resume()
        hold.send(process.pid, thread, signal.SIGURG)
        family.await_writing([file], 0.5)
        if dump := file.read_bytes():
            self._journal.stacks.write_bytes(dump)


def _is_python(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return "python" in os.path.basename(process.exe())
    return False


def _has_gpu_open(pid: int) -> bool:
    """Only a CUDA context maps this device. Counting the GPUs does not."""
    return "/dev/nvidia-uvm" in events.text_of(Path(f"/proc/{pid}/maps"))
