"""A failed test in another environment: whether it fails there too, and how the generated code differs."""

from __future__ import annotations

import difflib
import re
from pathlib import Path

from ..trials import events
from ..trials.spec import Result, Switches
from .inquiry import AS_WRITTEN, Inquiry, Verdict

_DIFF = "generated.diff"
_VOLATILE = re.compile(r"(?:/[\w.@+-]+){3,}|0x[0-9a-f]{6,}")


def compare(inquiry: Inquiry, python: str) -> None:
    """Adds to the inquiry's finding."""
    trial, finding = Switches(python=python), inquiry.finding
    # What does not fail alone here shows nothing by passing alone there.
    if not inquiry.fails(AS_WRITTEN):
        finding.notes.append("not run in the other environment, as it does not fail alone in this one")
        return
    ours, theirs, verdict = inquiry.result(AS_WRITTEN), inquiry.result(trial), inquiry.verdict(trial)
    mine, other = _versions(ours), _versions(theirs)
    changed = [name for name in mine if other.get(name, mine[name]) != mine[name]]
    # Any of these may be what decides the outcome.
    labels = (" + ".join(f"{name} {versions[name]}" for name in changed) for versions in (mine, other))
    here, there = labels if changed else ("this environment", "the other")
    on = "on" if changed else "in"
    if verdict is Verdict.PASS and ours.all("graph") and not theirs.all("graph"):
        verdict, summary = Verdict.VOID, f"{on} {there} it passes, but compiles nothing"
    elif verdict is Verdict.PASS:
        summary = f"passes {on} {there}, fails {on} {here}"
    elif verdict is Verdict.SAME:
        summary = f"fails the same way {on} {there} as {on} {here}"
    elif verdict is Verdict.OTHER:
        summary = f"fails in another way {on} {there}: {theirs.failure}"
    else:
        summary = f"could not be run in the other environment: {theirs.reason}"
    finding.notes.insert(0, summary)
    finding.facts["elsewhere"] = {"summary": summary, "outcome": verdict.value, "here": mine, "there": other}
    code, own = _code(theirs), _code(ours)
    if code and (diff := "".join(difflib.unified_diff(code, own, there, here))):
        what = "how the generated code differs" if own else "the code that was generated there, and none was here"
        finding.notes.insert(1, f"{_DIFF} has {what}")
        finding.files[_DIFF] = diff.encode()
    elif code:
        finding.notes.insert(1, "the generated code is the same")


def _versions(result: Result) -> dict[str, str]:
    return dict(next((each["versions"] for each in result.all("began")), {}))


def _code(result: Result) -> list[str]:
    folder = Path(result.folder)
    files = [*sorted(folder.glob("generated-*.txt")), *sorted(folder.glob("docc/*/*.c[pu]*"))]
    return [line for file in files for line in _VOLATILE.sub("...", events.text_of(file)).splitlines(keepends=True)]
