"""A flaky test: how often it fails, and whether a seed or deterministic algorithms settle it."""

from __future__ import annotations

import math
from typing import Any

from ..trials.spec import Switches
from . import observations
from .finding import Finding
from .inquiry import AS_WRITTEN, Inquiry, Verdict, count_failures

_RUNS = 16
# Each of these takes a new interpreter.
_HASH_SEEDS = 5
_MOST_RUNS, _SECONDS_FOR_MOST_RUNS = 24, 120
# How likely the outcomes of each of two samples may be by luck alone, for a remedy to be named.
_LUCK = 0.01


def describe(inquiry: Inquiry) -> None:
    finding, numbers = inquiry.finding, inquiry.repeats(AS_WRITTEN, _RUNS)
    facts = _rate(inquiry.verdicts(Switches(seed=number) for number in numbers))
    finding.facts["flaky"], failures, runs = facts, facts["failures"], facts["runs"]
    rate = f"it failed in {failures} of {runs} clean runs, each with other random numbers"
    if 0 < failures < runs:
        finding.summary = f"the test is flaky: {rate}"
    elif runs:
        finding.notes.append(f"later, as written, {rate}")
    # Earlier trials may have met the rarer outcome, on any rung.
    tried = [each for each in inquiry.results if each.seed is not None or each == AS_WRITTEN]
    passing = [each.seed for each in tried if inquiry.passes(each) and each.seed is not None]
    failing = [each.seed for each in tried if inquiry.fails(each)]
    if not (passing and failing):
        finding.notes.append("it varies too seldom to tell whether a seed or determinism settles it")
    elif inquiry.always(Switches(seed=failing[-1]), Switches(seed=passing[-1])):
        finding.subsystem = facts["settled_by"] = "seed"
        finding.summary += "; a seed settles it"
        finding.confirmed = "it fails each time with one set of random numbers, and passes each time with another"
        finding.workaround = f"seed Python, NumPy and torch with {passing[-1]} before the test"
    elif inquiry.case.traces.get("torch") and "deterministic" not in inquiry.case.modes:
        _try_determinism(inquiry, failing[-1] or 0, numbers)
    else:
        finding.notes.append("a seed does not settle it")


def by_hash_seed(inquiry: Inquiry) -> Finding | None:
    """Forked trials all order their sets alike, so a test that passes in them has met only one order."""
    seeds = [Switches(variables=(("PYTHONHASHSEED", str(number)),)) for number in range(1, 1 + _HASH_SEEDS)]
    failing = next(filter(inquiry.fails_there, seeds), None)
    if failing is None or not all(inquiry.fails_there(failing.but(repeat=number)) for number in (1, 2)):
        return None
    if (passing := next(filter(inquiry.passes, seeds), None)) is None:
        return None
    return Finding(
        "flaky",
        "the test is flaky: it depends on the order of a set, or on hash(); a hash seed settles it",
        subsystem="hash_seed",
        confirmed=f"it fails each time with {'='.join(failing.variables[0])}",
        workaround="=".join(passing.variables[0]),
        facts={"flaky": {**_rate([inquiry.verdict(each) for each in seeds]), "settled_by": "hash_seed"}},
    )


def _rate(verdicts: list[Verdict]) -> dict[str, Any]:
    failure_count, run_count = count_failures(verdicts)
    return {"failures": failure_count, "runs": run_count, "settled_by": None}


def _try_determinism(inquiry: Inquiry, seed: int, numbers: range) -> None:
    finding, settled = inquiry.finding, Switches(seed=seed, modes=("deterministic",))
    if (seen := observations.seen_by_modes(inquiry, settled)) and seen.cause == "nondeterministic":
        finding.notes.append(f"a seed does not settle it, and determinism cannot be tried: {seen.summary}")
        return
    first = inquiry.verdict(settled)
    # A second, larger sample if the first was too small to tell, and the test is quick enough.
    is_quick = 2 * _MOST_RUNS * inquiry.result(settled).seconds <= _SECONDS_FOR_MOST_RUNS
    for runs in (len(numbers), *[_MOST_RUNS] * is_quick):
        turns = range(1, runs + 1)
        if first is Verdict.VOID or any(inquiry.verdict(settled.but(repeat=turn)) is not first for turn in turns):
            finding.notes.append("neither a seed nor deterministic algorithms settle it: look for a race or the clock")
            return
        # The same seed without determinism is the control.
        control = inquiry.verdicts(Switches(seed=seed, repeat=turn) for turn in turns)
        control_count, same_count = count_failures(control)[1], control.count(first)
        differing = control_count - same_count
        if math.comb(control_count, differing) / math.comb(control_count + runs + 1, differing) <= _LUCK:
            break
    else:
        finding.notes.append("a seed does not settle it, and the runs were too few to tell whether determinism does")
        return
    finding.subsystem = finding.facts["flaky"]["settled_by"] = "determinism"
    finding.summary += "; deterministic algorithms settle it, and a seed alone does not"
    outcome = "passed" if first is Verdict.PASS else "failed"
    finding.confirmed = (
        f"with them it {outcome} in all of {runs + 1} runs, and without in {same_count} of {control_count}"
    )
    if first is Verdict.PASS:
        finding.workaround = f'@pytest.mark.gpudebug("deterministic", seed={seed})'
