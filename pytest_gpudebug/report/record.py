"""The record of a run. Every rendering is made from it."""

from __future__ import annotations

import collections
import linecache
import os
from typing import Any

from ..cases import Case
from ..diagnosis.finding import Finding
from ..diagnosis.inquiry import Inquiry
from ..failures import relative
from ..redaction import redact_text
from ..trials.spec import Switches
from . import groups
from .folder import TOOL, VERSION, Entry
from .record_redaction import redact_record

_LINES_AROUND, _LONGEST_LINE = 6, 300


def entry(
    case: Case, finding: Finding, inquiry: Inquiry | None, root: str, rerun: str, outcome: str | None = None
) -> Entry:
    """`outcome` is given for a test that did not fail, and is in the record for its evidence."""
    source = linecache.getline(os.path.join(root, finding.file), finding.line or 0) if finding.file else ""
    missing = (
        event["reason"] for result in (inquiry.results if inquiry else {}).values() for event in result.all("missing")
    )
    origin = case.failure.origin and (relative(case.failure.origin[0], root), case.failure.origin[1])
    place = (finding.file, finding.line) if finding.line else origin or (None, None)
    return {
        "nodeid": case.nodeid,
        "outcome": outcome or ("failed" if case.failure.phase == "call" else "error"),
        "symptom": None if outcome else case.failure.symptom,
        "failure": None if outcome else str(case.failure),
        "modes": case.modes,
        "cause": None if outcome else finding.cause,
        "summary": finding.summary,
        "culprit": {
            "subsystem": finding.subsystem,
            "op": finding.op,
            "part": finding.part,
            "file": finding.file,
            "line": finding.line,
            "test": finding.test,
            "rank": finding.rank,
            "source": source.rstrip() or None,
            "module": finding.module,
            "backward": finding.backward,
        },
        "excerpt": None if outcome else _excerpt(root, *place),
        "basis": None,
        "like": None,
        "group": None,
        "ladder": {name: verdict.value for name, verdict in inquiry.ladder.items()} if inquiry else {},
        "confirmed": finding.confirmed,
        "workaround": finding.workaround,
        "precision": finding.precision,
        "facts": finding.facts,
        "notes": [*finding.notes, *dict.fromkeys(missing)],
        "trials": [_trial(inquiry, switches) for switches in _distinct(inquiry)] if inquiry else [],
        "evidence": None,
        "artifacts": [],
        "dropped": [],
        "rerun": rerun,
    }


def whole(
    entries: list[Entry], results: dict[str, str], environment: dict[str, Any], run: dict[str, Any]
) -> dict[str, Any]:
    """Return a redacted record. `results` has the outcome of every test that has ended."""
    record = {
        "version": VERSION,
        "tool": TOOL,
        "run": {**run, "counts": dict(collections.Counter(results.values()))},
        "environment": environment,
        "groups": groups.of(entries),
        "tests": entries,
        "results": results,
    }
    return redact_record(record)


def _excerpt(root: str, file: str | None, line: int | None) -> dict[str, Any] | None:
    if not (file and line and (lines := linecache.getlines(os.path.join(root, file)))):
        return None
    first = max(1, line - _LINES_AROUND)
    shown = [redact_text(text.rstrip())[:_LONGEST_LINE] for text in lines[first - 1 : line + _LINES_AROUND]]
    return {"file": file, "line": line, "first": first, "lines": shown}


def _distinct(inquiry: Inquiry) -> list[Switches]:
    """One trial may have stood for another."""
    return list({id(result): switches for switches, result in inquiry.results.items()}.values())


def _trial(inquiry: Inquiry, switches: Switches) -> dict[str, Any]:
    result = inquiry.results[switches]
    return {
        "switches": str(inquiry.as_run(switches)),
        "rung": switches.rung,
        "outcome": inquiry.verdict(switches).value,
        "detail": inquiry.why_void(switches) or (result.failure and str(result.failure)) or None,
        "graphs": len(result.all("graph")),
        "seconds": round(result.seconds, 2),
    }
