"""One test in the casebook: its first run's evidence and its diagnosis, joined into a record entry."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from ..cases import Case
from ..diagnosis import hangs
from ..diagnosis.finding import Finding
from ..diagnosis.inquiry import AS_WRITTEN, Inquiry
from ..diagnosis.ladder import Diagnosis
from ..evidence import Gathered
from ..failures import Failure, colourless, relative
from ..modes import cute, memory
from ..modes.auto import DIAGNOSING
from ..redaction import get_redactor
from ..report import github, groups, text
from ..report.folder import Entry
from ..report.record_redaction import redact_entry
from ..settings import REMOTE_ATTRIBUTE
from ..stacks import docc
from ..stacks.docc import programs
from . import sanitized, trial_output


@dataclass(eq=False)
class Filed:
    case: Case
    report: pytest.TestReport
    gathered: Gathered
    outcome: str | None = None
    """Given if the test did not fail."""
    entry: Entry = field(default_factory=dict)
    diagnosis: Diagnosis | None = None
    notes: list[str] = field(default_factory=list)
    """What went wrong in its diagnosis."""
    path: object = None
    """What it must share with others to be in their group, if no culprit is found."""
    like: Filed | None = None
    """The failure whose cause it shares, on that `basis`."""
    basis: str | None = None
    reach: int | None = None
    """How many failures its cause fits."""
    _shared: tuple[Finding, Inquiry | None] | None = None

    @property
    def is_remote(self) -> bool:
        """It comes from a worker that shares no files with this process, and diagnoses for itself."""
        return hasattr(self.report, REMOTE_ATTRIBUTE) and hasattr(self.report, "node")

    @property
    def awaits_diagnosis(self) -> bool:
        """A broken limit is its own cause, and so is what a mode has refused, or seen in the act."""
        seen = self.gathered.finding
        settled = seen is not None and (seen.cause in ("nondeterministic", "collective") or "sanitizer" in seen.facts)
        settled |= seen is not None and seen.cause == cute.NAME and cute.NAME in self.case.modes
        settled |= self.case.failure.kind == sanitized.KIND or self.case.fixture is not None
        ran_out = self.case.failure.symptom == "oom" and memory.NAME in self.case.modes and not self.case.runs_once
        asked = ran_out or not DIAGNOSING.isdisjoint(self.case.modes)
        return asked and not (self.outcome or settled or self.case.failure.symptom == "budget")

    @property
    def inquiry(self) -> Inquiry | None:
        return self._shared[1] if self._shared else self.diagnosis.latest if self.diagnosis else None

    @property
    def own_finding(self) -> Finding | None:
        """Of trials, without what the modes saw."""
        return self._shared[0] if self._shared else self.inquiry.finding if self.inquiry else None

    def narrow_to(self, part: str, tested: Filed) -> None:
        if finding := self.own_finding:
            finding.part, who = part, "the test" if tested is self else tested.case.nodeid
            told = f"{finding.op} is decomposed into {part}, and {who} passes when only that falls back to eager"
            finding.notes += [told] * (finding.op != part)

    def take_after(self, leader: Filed, basis: str, finding: Finding, inquiry: Inquiry | None = None) -> None:
        whose = f"{leader.case.nodeid}, which was diagnosed in full"
        told = f"same cause as {whose}" if basis == "confirmed" else f"not tested: it fails and runs like {whose}"
        finding.notes.append(told)
        self.like, self.basis, self._shared = leader, basis, (finding, inquiry)
        if inquiry:
            inquiry.finding = finding

    def place_in_group(self) -> None:
        basis = self.basis or ("diagnosed" if self.inquiry else None)
        group_text = self.case.failure.compute_group_text(self.gathered.parameter_texts)
        if self.like:
            key = self.like.entry["group"]
        else:
            # The key is a hash, against which a weak password could be guessed.
            key = groups.key_of(redact_entry(self.entry), get_redactor().redact_json(self.path), group_text)
        self.entry |= {"basis": basis, "like": self.like and self.like.case.nodeid, "group": key}

    def finding(self, why_none: str, root: str) -> Finding:
        """What trials have shown comes before what a mode saw in the one run."""
        seen, notes = self.gathered.finding, list(self.gathered.notes)
        if self._shared:
            finding = self._shared[0].joined(seen)
        elif self.inquiry:
            # The trials of a shortage began from what the mode saw, and may have refuted it.
            finding = self.inquiry.finding.joined(None if self.case.failure.symptom == "oom" else seen)
        elif self.outcome:
            finding = Finding("", notes.pop(0) if notes else "evidence was kept")
        elif self.case.fixture:
            finding = _of_fixture(self.case.failure, root, *self.case.fixture).joined(seen)
        elif seen:
            finding = seen
        else:
            why_none = why_none if self.awaits_diagnosis else "no cause was tested; --gpudebug=auto looks for one"
            finding, failure = Finding("inconclusive", why_none), self.case.failure
            if failure.symptom == "hang":
                at = f" at {relative(failure.origin[0], root)}:{failure.origin[1]}" if failure.origin else ""
                finding = hangs.unconfirmed(failure, at, why_none)
        notes = list(dict.fromkeys([*finding.notes, *notes, *self.notes]))
        return dataclasses.replace(finding, notes=notes, facts={**self.gathered.facts, **finding.facts})

    def show_verdict(self, folder: str) -> None:
        """Under the test's traceback."""
        entry, report = self.entry, self.report
        # The failure of a broken limit lists what broke it.
        said = report.longreprtext.splitlines() if entry["symptom"] == "budget" else []
        notes = [note for note in entry["notes"] if note not in said]
        verdict = github.inert(text.verdict(redact_entry({**entry, "notes": notes}), folder))
        if hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("gpudebug", verdict)  # type: ignore[union-attr]
        else:
            report.longrepr = f"{report.longrepr}\n\n{verdict}"

    def trial_files(self, hiding_option: str | None) -> Iterator[tuple[str, bytes]]:
        """`hiding_option` is the option of pytest, if any, that hides a test's output."""
        if not (inquiry := self.inquiry):
            return
        for name, data in inquiry.finding.files.items():
            if not (hiding_option and Path(name).name == "output.txt"):
                yield name, data
        for number, (switches, result) in enumerate(inquiry.results.items(), 1):
            if not (folder := Path(result.folder)).exists():
                continue
            if switches == AS_WRITTEN:
                yield from ((path.name, path.read_bytes()) for path in sorted(folder.glob("g*-*.txt")))
                built = filter(programs.is_evidence, sorted(folder.glob(f"{docc.NAME}/*/*")))
                yield from ((path.relative_to(folder).as_posix(), path.read_bytes()) for path in built)
            if result.status != "passed" and not switches.repeat and switches.seed is None:
                log = trial_output.format_trial_log(result, hiding_option)
                yield f"trial-{number:02}.txt", encoded(f"{switches}\n\n{log}")


def _of_fixture(failure: Failure, root: str, fixture: str, path: str, name: str) -> Finding:
    file, line = (relative(failure.origin[0], root), failure.origin[1]) if failure.origin else (None, None)
    does = {"crash": f"kills the process ({failure.kind})", "hang": "runs out of time"}.get(failure.symptom, "fails")
    summary = f"the teardown of {fixture} {does}{f' at {file}:{line}' * bool(file)}"
    finding = Finding("fixture", summary, file=file, line=line, before=[(path, name)])
    finding.notes.append(f"{relative(path, root)}::{name} set it up; this test is only the last in its scope")
    return finding


def encoded(words: str) -> bytes:
    return colourless(words).encode(errors="backslashreplace")
