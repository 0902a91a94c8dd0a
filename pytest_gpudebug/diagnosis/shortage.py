"""A test that ran out of memory: whether it does so alone, and whether expandable segments help."""

from __future__ import annotations

import dataclasses

from ..memory.shortage import EARLIER, FRAGMENTATION, OTHERS, TRACEBACK
from ..modes import memory
from ..trials.spec import Switches
from . import observations
from .finding import Finding
from .inquiry import Inquiry

ALONE = Switches(modes=(memory.NAME,))

_EXPANDABLE = {"expandable_segments": "True"}


def investigate(inquiry: Inquiry, seen: Finding | None) -> Finding:
    """`seen` is what the mode made of the failing run, if it was on."""
    first = inquiry.finding = seen or Finding("inconclusive", "the test ran out of memory")
    if _fits(inquiry, ALONE):
        return _passes_alone(first)
    if not inquiry.fails(ALONE):
        return _noted(first, f"it could not be tried alone: {inquiry.why_void(ALONE) or inquiry.result(ALONE).failure}")
    again = _seen_in(inquiry, ALONE, with_files=seen is None)
    if again is None or again.cause in ("inconclusive", OTHERS):
        if again and again.cause == first.cause == OTHERS:
            return dataclasses.replace(first, confirmed="a clean process finds the device as full")
        # The other process may be the run itself, which still has what its tests left.
        there = f", and there {again.summary.partition(': ')[2]}" if again else ""
        return _noted(first, f"a clean process runs out too{there}", again)
    again.confirmed = "it runs out alone too, in a clean process"
    if seen and (seen.cause, seen.test, _request(seen)) != (again.cause, again.test, _request(again)):
        again.notes = [*again.notes, f"that is what happens alone. In the run, {seen.summary}"]
    inquiry.finding = again
    if pieces := _suspect(again, FRAGMENTATION):
        return _try_expandable(inquiry, again, pieces)
    return again


def add_holders(inquiry: Inquiry, finding: Finding) -> None:
    """To a finding of `order`: what the earlier tests hold, from one more trial after them."""
    failing = [each for each in inquiry.results if each.after and not each.undo and inquiry.fails(each)]
    if not failing or not inquiry.fails(trial := ALONE.but(after=failing[-1].after, imports=failing[-1].imports)):
        return
    seen = _seen_in(inquiry, trial, with_files=True)
    if seen and (left := _suspect(seen, EARLIER, TRACEBACK)):
        finding.summary, finding.subsystem, finding.notes = left.summary, left.subsystem, left.notes
        finding.file, finding.line = left.file, left.line
        finding.facts, finding.files = finding.facts | seen.facts, seen.files


def _request(finding: Finding) -> int | None:
    request: int | None = finding.facts.get("oom", {}).get("request")
    return request


def _fits(inquiry: Inquiry, trial: Switches) -> bool:
    failure = inquiry.result(trial).failure
    return inquiry.passes(trial) or (failure is not None and failure.symptom == "budget")


def _passes_alone(first: Finding) -> Finding:
    confirmed = "the test passes alone, in a clean process"
    if (found := _suspect(first, EARLIER, TRACEBACK, OTHERS, FRAGMENTATION)) is None:
        summary = "the test ran out of memory, but passes alone in a clean process"
        return Finding(
            "inconclusive", summary, notes=[first.summary, *first.notes] * bool(first.facts), facts=first.facts
        )
    if found.cause == FRAGMENTATION:
        found.notes.append("the pieces are not the test's own doing, so expandable_segments could not be tried on them")
    return dataclasses.replace(found, confirmed=confirmed)


def _try_expandable(inquiry: Inquiry, again: Finding, pieces: Finding) -> Finding:
    environ = inquiry.case.start_environ
    value = memory.allocator_variable(environ, _EXPANDABLE)
    if value == memory.allocator_variable(environ, {}):
        return _noted(again, "expandable_segments is on already")
    trial = ALONE.but(variables=((memory.ALLOCATOR_VARIABLE, value),))
    if _fits(inquiry, trial):
        pieces.confirmed = "it runs out alone too, and passes with expandable_segments"
        pieces.workaround, pieces.files = f"{memory.ALLOCATOR_VARIABLE}={value}", again.files
        return pieces
    if not inquiry.fails(trial):
        problem = inquiry.why_void(trial) or inquiry.result(trial).failure
        return _noted(again, f"expandable_segments could not be tried: {problem}")
    # With no pieces to blame, that trial shows what the test needs.
    found = dataclasses.replace(_seen_in(inquiry, trial, with_files=False) or again, confirmed=again.confirmed)
    return _noted(found, "expandable_segments did not help", again)


def _seen_in(inquiry: Inquiry, trial: Switches, with_files: bool) -> Finding | None:
    found = observations.seen_by_modes(inquiry, trial)
    return found if found is None or with_files else dataclasses.replace(found, files={})


def _suspect(finding: Finding, *causes: str) -> Finding | None:
    """The largest of these that would have made room."""
    suspects = (Finding(**each) for each in finding.facts.get("oom", {}).get("suspects", ()))
    found = next((each for each in suspects if each.cause in causes), None)
    return found and dataclasses.replace(found, facts=finding.facts, notes=list(found.notes))


def _noted(finding: Finding, note: str, files_from: Finding | None = None) -> Finding:
    files = {**finding.files, **(files_from.files if files_from else {})}
    return dataclasses.replace(finding, notes=[*finding.notes, note], files=files)
