"""A test that ran past its time limit. Each trial that hangs costs that limit again, so there are few."""

from __future__ import annotations

import linecache
import re

from ..failures import Failure
from . import kernels, observations
from .finding import Finding
from .inquiry import AS_WRITTEN, CONTROL, Inquiry, Verdict

_BY_LINE = CONTROL.but(variables=kernels.BLOCKING, probe="lines")
_WAITS = re.compile(r"\.(item|cpu|tolist)\(|[sS]ynchronize\(|assert_close\(|torch\.(equal|allclose)\(")


def unconfirmed(failure: Failure, at: str, why: str) -> Finding:
    doing = "torch was compiling the call" if failure.in_compiler else "the test was"
    return Finding("inconclusive", f"time ran out while {doing}{at}" if at else "time ran out", notes=[why] * bool(why))


def investigate(inquiry: Inquiry) -> Finding | None:
    """None if the usual search is worth its price: the test passes alone, or passes uncompiled."""
    failure, traces = inquiry.failure, inquiry.case.traces
    at = inquiry.at(*failure.origin) if failure.origin else ""
    first = inquiry.finding = unconfirmed(failure, at, "")
    trial = AS_WRITTEN.but(variables=kernels.BLOCKING) if traces.get("gpu") else AS_WRITTEN
    result, verdict = inquiry.result(trial), inquiry.verdict(trial)
    if verdict is Verdict.PASS and failure.in_compiler:
        finding = Finding("slow_compile", f"compiling the call{at} takes longer than the limit")
        finding.confirmed = f"with no limit on compiling, the test passes in {result.seconds:.0f} s"
        return _placed(inquiry, finding, failure)
    if verdict is Verdict.PASS:
        return None
    if verdict is not Verdict.SAME or result.failure is None:
        first.notes.append(f"in a clean process: {inquiry.why_void(trial) or result.failure}")
        if failure.in_compiler and inquiry.passes(CONTROL):
            first.notes.append("it passes uncompiled")
        return first
    if (ranks := observations.among_ranks(inquiry, trial)) and ranks.rank is not None:
        return ranks
    if result.all("graph") and inquiry.passes(CONTROL):
        return None
    there = result.failure
    again = inquiry.at(*there.origin) if there.origin else ""
    if trial != AS_WRITTEN and not result.all("graph") and (stuck := _stuck_launch(inquiry, there)):
        return stuck
    if result.all("graph") and not inquiry.fails(CONTROL):
        uncompiled = inquiry.why_void(CONTROL) or inquiry.result(CONTROL).failure
        first.notes.append(f"it does so in a clean process too. Uncompiled: {uncompiled}")
        return first
    finding = Finding("not_compiler", f"the test runs out of time{at}")
    where = "there too" if there.origin == failure.origin else f"too,{again or ' elsewhere'}"
    finding.confirmed = f"in a clean process, its time runs out {where}"
    return _placed(inquiry, finding, failure)


def _stuck_launch(inquiry: Inquiry, blocking: Failure) -> Finding | None:
    """`blocking` is the hang with blocking launches. Time also runs out among many healthy kernels."""
    origin, waits = inquiry.failure.origin, inquiry.case.traces.get("waits_for_gpu")
    if not (waits or blocking.origin != origin) or not inquiry.fails(_BY_LINE):
        return None
    last = next(iter(inquiry.result(_BY_LINE).all("line")), None)
    if not last or last["seconds"] < (inquiry.case.timeout or 0) / 2:
        return None
    file, line = last["place"]
    at, is_elsewhere = inquiry.at(file, line), origin is not None and origin != (file, line)
    # Without native stacks, only the source shows a wait inside one of torch's methods.
    if waits or (is_elsewhere and origin and _WAITS.search(linecache.getline(*origin))):
        finding = Finding(kernels.CAUSE, f"a kernel launched{at} does not end within the limit", "hang")
        finding.file, finding.line = inquiry.path(file), line
        finding.confirmed = "the test was waiting for the GPU, and with blocking launches it stays at this line"
        return finding
    if not is_elsewhere:
        return None
    inquiry.finding.notes.append(f"with blocking launches it stays{at}, as it would if a kernel there did not end")
    return inquiry.finding


def _placed(inquiry: Inquiry, finding: Finding, failure: Failure) -> Finding:
    if failure.origin:
        finding.file, finding.line = inquiry.path(failure.origin[0]), failure.origin[1]
    return finding
