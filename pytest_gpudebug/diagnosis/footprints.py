"""What each failed test runs through when nothing is compiled. Failures are alike by that, and not by their message."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..cases import Case
from ..failures import Failure
from ..locations import Frame
from ..trials.spec import UNCOMPILED, Result, Switches
from .inquiry import Trials


@dataclass(frozen=True)
class Op:
    name: str
    kind: str
    """The dtype and device of its first tensor."""
    site: Frame | None
    is_compiled: bool


@dataclass(frozen=True)
class Footprint:
    failure: Failure | None
    ops: frozenset[Op] = frozenset()
    lines: frozenset[Frame] = frozenset()


def can_be_taken(case: Case) -> bool:
    """The others would cost their time limit, or spoil the process for the tests after them."""
    return case.failure.symptom in ("assertion", "exception", "crash")


def take(cases: Sequence[Case], trials: Trials, shares: int, base: Switches) -> dict[str, Footprint]:
    """By node id, in so many processes, and more if a test kills its own. `base` may name tests to run first."""

    def survey(share: Sequence[Case]) -> Switches:
        files = tuple(dict.fromkeys([*base.imports, *(case.path for case in share if len(places) > 1)]))
        subject = json.dumps([case.dump() for case in share])
        return base.but(rung=UNCOMPILED, probe="survey", subject=subject, imports=files)

    places = {path: place for place, path in enumerate(dict.fromkeys(case.path for case in cases))}
    # Backwards, or a failed test would spoil the same tests as it did in the run.
    ordered, size = sorted(cases, key=lambda case: places[case.path])[::-1], math.ceil(len(cases) / shares)
    parts = [ordered[start : start + size] for start in range(0, len(ordered), size)]
    trials.expect(*map(survey, parts))
    found: dict[str, Footprint] = {}
    for waiting in parts:
        while waiting:
            result = trials.run(survey(waiting))
            found |= _read(result)
            begun = {event["nodeid"] for event in result.all("surveying")}
            waiting = [case for case in waiting if case.nodeid not in begun] * bool(begun and not result.has_timed_out)
    return found


def _read(result: Result) -> dict[str, Footprint]:
    found, nodeid, failure, has_passed = {}, "", None, False
    for event in result.events:
        if event["event"] == "surveying":
            nodeid, failure, has_passed = event["nodeid"], None, False
        elif event["event"] == "phase":
            failure = failure or (event["failure"] and Failure.load(event["failure"]))
            has_passed |= (event["when"], event["outcome"]) == ("call", "passed")
        elif event["event"] == "surveyed" and (failure or has_passed):
            ops = frozenset(Op(name, kind, site and tuple(site), inside) for name, kind, site, inside in event["ops"])
            found[nodeid] = Footprint(failure or None, ops, frozenset(map(tuple, event["lines"])))
    return found
