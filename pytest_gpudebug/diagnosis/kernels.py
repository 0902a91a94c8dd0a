"""A CUDA fault: the op and line that launched the kernel, and what compute-sanitizer saw it do."""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path

from .. import locations
from ..failures import relative
from ..locations import Frame
from ..stacks import names
from ..stacks.cuda import errors, sanitizer
from ..trials import events
from ..trials.spec import Switches
from .finding import Finding
from .inquiry import CONTROL, Inquiry

CAUSE = "kernel"
BLOCKING = (("CUDA_LAUNCH_BLOCKING", "1"),)
LAUNCHES = CONTROL.but(variables=BLOCKING, probe="launches")

_DEVICE_ASSERT = re.compile(r"\S+:\d+: .*block: \[.*Assertion `.*")
_MOST_REPORTS = 20


def launch(inquiry: Inquiry) -> Finding | None:
    """None unless the context dies without the compiler too."""
    if not inquiry.fails(LAUNCHES) or not (seen := inquiry.result(LAUNCHES).all("launch")):
        return None
    op, backward, (file, line) = seen[0]["op"], seen[0]["backward"], seen[0]["place"] or (None, None)
    what = f"{op}{' (backward)' * backward}" if op else "a kernel launched"
    error = seen[0]["error"].partition("\n")[0]
    finding = Finding(CAUSE, f"{what}{inquiry.at(file, line)} faulted: {error}", None, op, inquiry.path(file), line)
    finding.backward = backward
    finding.confirmed = "with blocking launches, the context works before this and is dead after it"
    origin = inquiry.failure.origin
    if origin and origin != (file, line):
        finding.notes.append(f"the error was raised later,{inquiry.at(*origin)}")
    output = events.text_of(Path(inquiry.result(LAUNCHES).folder, "output.txt"))
    finding.notes += _DEVICE_ASSERT.findall(output)[:1]
    return finding


def without_late_line(inquiry: Inquiry, finding: Finding) -> None:
    """The line that raised says nothing of the kernel."""
    if finding.cause == "not_compiler":
        finding.file = finding.line = None
        if inquiry.passes(LAUNCHES):
            finding.notes.append("it passes with blocking launches, as a race between streams would: try tools=streams")


def wants_memcheck(inquiry: Inquiry) -> bool:
    return errors.calls_for_memcheck(inquiry.failure.message) and "sanitize" not in inquiry.case.modes


def memcheck(inquiry: Inquiry, root: str) -> Finding:
    """The inquiry's finding, with the access."""
    known = inquiry.finding
    if not sanitizer.find():
        return dataclasses.replace(
            known, notes=[*known.notes, "compute-sanitizer would name the access, and was not found"]
        )
    variables = sanitizer.variables(bool(inquiry.case.traces.get("cute")))
    trial = Switches(variables=tuple(variables.items()), sanitizer="memcheck")
    log = events.text_of(Path(inquiry.result(trial).folder, "memcheck.txt"))
    seen = from_sanitizer({"memcheck": log}, inquiry.case.path, root)
    files = {**known.files, "memcheck.txt": log.encode()} if log else known.files
    if seen is None:
        failure = inquiry.result(trial).failure
        outcome = "the test's setup failed" if failure and failure.phase == "setup" else "no bad access"
        said = sanitizer.trouble(log) or inquiry.why_void(trial) or outcome
        return dataclasses.replace(known, notes=[*known.notes, f"compute-sanitizer: {said}"], files=files)
    if known.cause not in (CAUSE, "not_compiler", "inconclusive", "flaky"):
        return dataclasses.replace(
            known, notes=[*known.notes, seen.summary], facts=known.facts | seen.facts, files=files
        )
    seen.notes += [known.summary, *known.notes]
    if known.cause == CAUSE and not seen.file:
        seen.file, seen.line = known.file, known.line
    return dataclasses.replace(seen, op=known.op or seen.op, facts=known.facts | seen.facts, files=files)


def from_sanitizer(logs: dict[str, str], test_file: str, root: str) -> Finding | None:
    """The first error, with the cause `kernel`. If there are only warnings, the first is `inconclusive`."""

    def resolve(place: Frame) -> Frame:
        # A kernel's file is named as its build saw it.
        paths = (os.path.join(folder, place[0]) for folder in (os.path.dirname(test_file), root))
        return os.path.normpath(next(filter(os.path.isfile, paths), place[0])), place[1]

    def at(place: Frame | None) -> str:
        return f" at {relative(place[0], root)}:{place[1]}" if place else ""

    found = [(tool, report) for tool, log in logs.items() for report in sanitizer.parse(log)]
    found.sort(key=lambda each: not each[1].is_error)
    findings, facts = [], []
    for tool, report in found[:_MOST_REPORTS]:
        source = report.place and resolve(report.place)
        host = locations.user_line(each for each in map(resolve, report.host) if os.path.isfile(each[0]))
        is_own = source is not None and os.path.isfile(source[0]) and not locations.is_foreign(source[0])
        file, line = (source if is_own else host) or (None, None)
        if (
            source
            and source[0].endswith(".py")
            and report.kernel
            and (cutes := names.kernel_named(report.kernel, *source))
        ):
            report.kernel = cutes
        summary = f"{tool}: {report.access}{f' in {report.kernel}' * bool(report.kernel)}{at(source)}"
        finding = Finding(CAUSE if report.is_error else "inconclusive", summary, tool, report.kernel)
        finding.file, finding.line = file and relative(file, root), line
        finding.notes = [" ".join(report.details)] * bool(report.details) + [f"launched{at(host)}"] * bool(host)
        findings.append(finding)
        facts.append(
            {"tool": tool, "access": report.access, "kernel": report.kernel, "error": report.is_error}
            | {"file": source and relative(source[0], root), "line": source and source[1], "count": report.count}
        )
    if not findings:
        return None
    first, *others = findings
    first.notes += [f"also {each.summary}" for each in others[:4]]
    first.confirmed, first.facts = "compute-sanitizer saw it happen", {"sanitizer": facts}
    return first
