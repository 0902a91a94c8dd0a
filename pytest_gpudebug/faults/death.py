"""What a process that died in a test has left, as that test's failure and evidence."""

from __future__ import annotations

import contextlib
import signal
from pathlib import Path

from .. import locations
from ..cases import Case
from ..evidence import Gathered, folder_of
from ..failures import Failure, relative
from ..locations import Frame
from ..stacks.torch import state
from ..trials import events
from . import dumps, family, native, ranks
from .journal import Ending, Journal

_MOST_OUTPUT = 2**20
_MOST_CHILDREN_SHOWN = 8


def failure_of(ending: Ending, dump: str, phase: str) -> Failure:
    hung = ending.limit is not None
    frames = dumps.frames(dump, crashed=not hung)
    if hung:
        return Failure.of_hang(phase, "Timeout", f"still running after {ending.limit:g} s", frames)
    names = {-number: number.name for number in signal.Signals}
    known = None if ending.status is None else names.get(ending.status, f"exit status {ending.status}")
    return Failure(
        phase, "crash", known or dumps.signal_name(dump) or "process exit", origin=locations.user_line(frames)
    )


class Death:
    def __init__(self, journal: Journal, root: str) -> None:
        self._journal, self._root = journal, root
        self._running = journal.running.get() or {}
        self.ending, self._clock = journal.ending() or Ending(), journal.clock()
        self._pid = self._clock.pid if self._clock else 0
        self.phase = self._clock.phase if self._clock else "call"
        self._dump = journal.last_stacks(self.ending.status)
        self._native = events.text_of(journal.native)

    def case(self, phase: str) -> Case:
        case = Case.load(self._running["case"])
        # The test may have loaded the compiler, or torch itself, after its state was noted.
        torch = case.traces["torch"] or "unknown" * ("torch._C" in self._dump or "/torch/" in self._dump)
        traces = {**case.traces, "torch": torch, "compiler": bool(torch)}
        traces["gpu"] |= self.ending.used_gpu
        traces["waits_for_gpu"] = state.waits_for_gpu(
            dumps.frames(self._dump, False), " ".join(self._functions(most=50))
        )
        traces["children"] = bool(self._children())
        failure = failure_of(self.ending, self._dump, phase)
        seconds = self.ending.time - self._running["began"]
        return case.failed(failure, traces=traces, seconds=seconds, timeout=self.ending.limit or case.timeout)

    def text(self, failure: Failure) -> str:
        if failure.symptom == "hang":
            headline = f"the test was {failure.message}, and was ended with all that it had started"
        else:
            when = "the process died just after the test" if self.phase == "done" else "the test killed its process"
            headline = f"{when} ({failure.kind})"
        stacks = [dumps.without_noise(self._dump)]
        stacks += [f"{name}:\n{dumps.without_noise(dump)}" for name, dump in self._children().items() if dump]
        return "\n\n".join([headline, *filter(None, stacks[: 1 + _MOST_CHILDREN_SHOWN])])

    def sections(self, phase: str) -> list[tuple[str, str]]:
        texts = {name: events.tail_of(path, _MOST_OUTPUT) for name, path in self._journal.output.items()}
        return [(f"Captured {name} {phase}", text) for name, text in texts.items() if text]

    def gathered(self, case: Case, sections: list[tuple[str, str]], is_second: bool) -> Gathered:
        """Beside the files that the test's modes had written by then. `is_second`: it had failed before."""
        gathered = Gathered(notes=self._notes(case.failure))
        if is_second:
            at = f" at {self._at(case.failure.origin)}" if case.failure.origin else ""
            gathered.notes = ["; ".join([f"a second fault followed ({case.failure}){at}", *gathered.notes])]
        gathered.facts["process"] = {"native": self._functions(), "debugger": self.ending.core}
        files = {
            "stacks.txt": self._dump,
            "native-stacks.txt": self._native,
            "children.txt": "\n\n".join(f"{name}:\n{dump or 'no stacks'}" for name, dump in self._children().items()),
            "children-native.txt": "\n".join(
                f"process {pid}:\n{events.text_of(self._journal.children / f'{pid}.native')}"
                for pid in family.pids(self._journal.children, "native")
            ),
            "output.txt": "\n".join(f"--- {title}\n{text}" for title, text in sections),
        }
        if seen := self.ranks(case.failure):
            gathered.finding, files = seen.finding, {**files, **seen.files}
            gathered.facts |= seen.facts
            gathered.notes += seen.notes
        with contextlib.suppress(OSError):
            folder = folder_of(self._journal.folder, case.nodeid)
            gathered.folder = str(folder)
            for name, text in files.items():
                if text:
                    (folder / name).write_text(text, "utf-8", "backslashreplace")
        return gathered

    def ranks(self, failure: Failure) -> ranks.Seen | None:
        return ranks.examine(self._journal.children, self._running.get("began", 0.0), self._root, failure)

    def _notes(self, failure: Failure) -> list[str]:
        notes = []
        if functions := self._functions():
            notes.append(f"native code: {', called by '.join(functions)}")
        if failure.kind == "SIGKILL":
            notes.append("the kernel's OOM killer sends SIGKILL, to the largest process: look at `dmesg` for it")
        for name, dump in list(self._children().items())[:_MOST_CHILDREN_SHOWN]:
            if not name.startswith("rank") and (place := locations.user_line(dumps.frames(dump, False))):
                notes.append(f"{name} was at {self._at(place)}")
        if self.ending.core:
            notes.append(f"core dump: {self.ending.core}")
        return notes

    def _functions(self, most: int = 3) -> list[str]:
        return native.innermost(self._native, self.ending.thread or self._pid, most)

    def _children(self) -> dict[str, str]:
        """The stacks of each that was alive at the end."""
        folder: Path = self._journal.children
        names = ranks.names(folder)
        found = {}
        for pid in family.pids(folder, "name"):
            name = names.get(pid) or f"child process {pid} ({events.text_of(folder / f'{pid}.name')})"
            found[name] = events.text_of(folder / f"{pid}.stacks")
        return found

    def _at(self, place: Frame) -> str:
        return f"{relative(place[0], self._root)}:{place[1]}"
