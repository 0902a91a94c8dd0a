"""Puts what compute-sanitizer found into the reports of the test that ran under it."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import pytest

from ..cases import Case
from ..diagnosis import kernels
from ..evidence import Gathered, folder_of
from ..failures import Failure
from ..settings import EVIDENCE_ATTRIBUTE
from ..stacks.cuda import sanitizer
from . import watcher

KIND = "SanitizerError"

_Events = list[dict[str, Any]]


def add(
    reports: list[pytest.TestReport],
    logs: dict[str, str],
    runs: dict[str, _Events],
    case: Case,
    root: str,
    scratch: Path,
) -> None:
    """An error fails a test that has passed. `runs` has each tool's events, and `reports` are from the first tool."""
    last = reports[-1]
    gathered = Gathered.load(sent) if (sent := getattr(last, EVIDENCE_ATTRIBUTE, None)) else Gathered()
    finding = kernels.from_sanitizer(logs, case.path, root)
    troubles = _list_problems(reports, logs, runs)
    has_failed = any(report.failed for report in reports)
    if not (finding or troubles or has_failed):
        return
    body = next((each for each in reports if each.when == "call" and type(each) is pytest.TestReport), None)
    is_error = finding is not None and finding.cause == kernels.CAUSE
    problem = finding.summary if finding and is_error else next(iter(troubles), None)
    if problem and body and body.passed and not has_failed:
        # To pass a test that was not checked would be a silent no-op.
        body.outcome, body.longrepr = "skipped" if hasattr(body, "wasxfail") else "failed", f"{KIND}: {problem}"
        has_failed = body.failed
        watcher.attach(body, case.failed(Failure("call", "device_fault" if is_error else "exception", KIND, problem)))
    elif problem and not _has_event(next(iter(runs.values())), "began"):
        # No process has described this failure.
        watcher.attach(reports[0], case.failed(Failure("setup", "exception", KIND, problem)))
    if finding and is_error and has_failed:
        gathered.notes += [gathered.finding.summary] if gathered.finding else []
        gathered.finding = finding
    elif finding:
        gathered.notes += [finding.summary, *finding.notes]
        gathered.facts |= finding.facts
    elif not troubles:
        result = "found nothing" if any(map(sanitizer.saw_cuda_call, logs.values())) else "saw no CUDA call to check"
        gathered.notes.append(f"{', '.join(logs)} {result}")
    gathered.notes += troubles
    gathered.keep = True
    with contextlib.suppress(OSError):
        gathered.folder = gathered.folder or str(folder_of(scratch, case.nodeid))
        for tool, log in logs.items():
            Path(gathered.folder, f"{tool}.txt").write_text(log, "utf-8")
    setattr(last, EVIDENCE_ATTRIBUTE, gathered.dump())
    if not watcher.case_of(last):
        watcher.attach(last, case)


def _list_problems(reports: list[pytest.TestReport], logs: dict[str, str], runs: dict[str, _Events]) -> list[str]:
    """Return why each tool did not check the test, or did not check all of it."""
    problems = []
    calls = [report for report in reports if report.when == "call"]
    for index, (tool, log) in enumerate(logs.items()):
        if reason := sanitizer.trouble(log):
            problems.append(f"{tool} did not work: {reason}")
        elif not _has_event(runs[tool], "began"):
            reason = sanitizer.find_launch_error(log) or "the process exited before it reached the test"
            problems.append(f"{tool} did not run the test: {reason}")
        elif index == 0 and not calls:
            # A skipped test needs no check.
            if any(report.failed for report in reports):
                problems.append(f"{tool} did not run the test: its set-up did not complete")
        elif index > 0 and not _has_event(runs[tool], "ended"):
            problems.append(f"under {tool}, the test crashed or ran out of time")
        elif index > 0 and (difference := _compare_call(runs[tool], calls[-1].passed)):
            problems.append(f"under {tool}, {difference}")
        elif not log.strip():
            problems.append(f"{tool} did not work: it wrote no log")
    return problems


def _compare_call(events: _Events, first_run_passed: bool) -> str | None:
    """Return how a later tool's run, given by `events`, covered less of the test's body than the first run did."""
    reports = (event["data"] for event in events if event["event"] == "report")
    outcomes = [report["outcome"] for report in reports if report["when"] == "call"]
    if not outcomes:
        return "the test's set-up did not complete"
    # The test's own report follows those of its subtests.
    return f"the test's outcome was {outcomes[-1]!r}" if first_run_passed and outcomes[-1] != "passed" else None


def _has_event(events: _Events, name: str) -> bool:
    return any(event["event"] == name for event in events)
