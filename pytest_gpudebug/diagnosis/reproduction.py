"""Failures that are not the compiler's because of when they do and do not come back."""

from __future__ import annotations

import re

from ..trials.spec import UNCOMPILED, Switches
from . import observations
from .finding import Finding
from .inquiry import AS_WRITTEN, CONTROL, Inquiry, Verdict, count_failures

REBUILT = Switches(rebuild=True)
_OLD_CACHE = Switches(old_cache=True)
# pytest's and unittest's words for an error, a warning or a log record that did not come.
_DID_NOT_COME = re.compile(r"DID NOT (RAISE|WARN)|\w+ not (raised|triggered)( by .*)?$|no logs of level")
_COMPILERS_COUNTS = re.compile(
    r"\bcounters\[|\b(frame|op|graph|graph_break|\w+_kernel)_count\b|\bmetrics\.(ir_nodes|num_bytes)|FileCheck"
)


def not_reproduced(inquiry: Inquiry) -> Finding:
    verdict, result = inquiry.verdict(AS_WRITTEN), inquiry.result(AS_WRITTEN)
    if verdict is Verdict.VOID:
        return Finding("inconclusive", f"the test could not be run again: {result.reason}")
    alone = "passes alone" if verdict is Verdict.PASS else f"fails differently alone ({result.failure})"
    inquiry.finding = Finding("inconclusive", f"the test {alone}, in a clean process")
    numbers = inquiry.repeats(AS_WRITTEN, 8)
    # Half with the same random numbers, to catch chance that no seed controls.
    repeats = [Switches(repeat=n) if n % 2 else Switches(seed=n) for n in numbers]
    verdicts = [verdict, *inquiry.verdicts(repeats)]
    if Verdict.SAME in verdicts and Verdict.PASS in verdicts:
        return _flaky(verdicts)
    if verdict is not Verdict.PASS or Verdict.SAME in verdicts:
        return inquiry.finding
    if result.all("graph") and inquiry.fails(_OLD_CACHE):
        again = [_OLD_CACHE.but(repeat=n) for n in inquiry.repeats(_OLD_CACHE, 3)]
        if Verdict.PASS in (cached := inquiry.verdicts(again)):
            return _flaky([*verdicts, Verdict.SAME, *cached])
        return stale_cache("graph")
    passes = verdicts.count(Verdict.PASS)
    if inquiry.case.first:
        return Finding("flaky", f"the test failed with nothing run before it, then passed {passes} times alone")
    inquiry.finding.summary = f"the test passes alone ({passes} times), and no earlier test was shown to be the cause"
    return inquiry.finding


def stale_kernel(inquiry: Inquiry) -> Finding | None:
    """Trials borrow the user's built kernels, so generated code is not to blame until it fails when rebuilt."""
    if not inquiry.passes(REBUILT):
        return None
    again = {each: inquiry.verdicts(each.but(repeat=n) for n in (1, 2)) for each in (AS_WRITTEN, REBUILT)}
    if again == {AS_WRITTEN: [Verdict.SAME] * 2, REBUILT: [Verdict.PASS] * 2}:
        return stale_cache("kernel")
    return _flaky([Verdict.SAME, Verdict.PASS, *again[AS_WRITTEN], *again[REBUILT]])


def stale_cache(what: str) -> Finding:
    return Finding(
        "stale_cache",
        f"the compile cache holds a {what} that is out of date for this test",
        subsystem=f"{what}_cache",
        confirmed="the test passes with an empty cache, and fails the same way with what is in yours",
        workaround="TORCHINDUCTOR_CACHE_DIR set to an empty folder"
        + ", with TORCHINDUCTOR_FX_GRAPH_CACHE=0 and TORCHINDUCTOR_AUTOGRAD_CACHE=0" * (what == "graph"),
    )


def nothing_traced(inquiry: Inquiry) -> Finding:
    """Dynamo saw no frame in the test's process. The control also switches it off in child processes."""
    if not inquiry.passes(CONTROL):
        return without_compiler(inquiry)
    summary = "the test passes with torch.compile off, but compiles in another process, where trials cannot follow"
    return unsteady(inquiry, AS_WRITTEN, CONTROL) or Finding("inconclusive", summary)


def without_compiler(inquiry: Inquiry) -> Finding:
    """The control does not pass."""
    failure, there = inquiry.failure, inquiry.result(CONTROL).failure
    if there is None:
        return Finding("inconclusive", f"the uncompiled control did not run: {inquiry.why_void(CONTROL)}")
    if inquiry.result(CONTROL).all("step"):
        return Finding("inconclusive", "the test calls the compiler without torch.compile, so it has no control")
    # The compiler reports a bad shape or index with an exception of its own, or stops in a kernel.
    both_raise = "assertion" not in (failure.symptom, there.symptom) and failure.place == there.place
    same_line = both_raise and (failure.origin == there.origin or not failure.in_compiler)
    differently = Finding("inconclusive", f"the test also fails uncompiled, but differently ({there})")
    if not inquiry.fails(CONTROL) and not (same_line and inquiry.ladder):
        if inquiry.result(AS_WRITTEN).all("graph"):
            hints = observations.wrong_ops(inquiry)[:1]
            differently.notes += observations.what_differs(inquiry)
            differently.notes += [
                f"unconfirmed: {s.op}{inquiry.at(s.file, s.line)} is wrong when compiled" for s in hints
            ]
        return differently
    if inquiry.ladder and (expected := _expected_of_the_compiler(inquiry)):
        return Finding("inconclusive", f"the test fails uncompiled too, which does not clear the compiler: {expected}")
    inquiry.finding.summary = "the test also fails without the compiler"
    seeded = [CONTROL.but(seed=n) for n in inquiry.repeats(CONTROL, 8)]
    if Verdict.PASS in (verdicts := inquiry.verdicts(seeded)):
        return _flaky([Verdict.SAME, *verdicts], CONTROL)
    # `assert graphs == 1` fails with 2 when compiled and always with 0 when not: two failures, not one.
    steady = all(inquiry.result(each).failure == there for each in seeded)
    if steady and not both_raise and there.counts_differ(inquiry.result(AS_WRITTEN).failure or failure):
        inquiry.ladder[UNCOMPILED] = Verdict.OTHER
        return differently
    how = (
        "also fails when its code runs uncompiled"
        if inquiry.ladder
        else "fails in a clean process, and compiles nothing"
    )
    finding = Finding("not_compiler", f"not a compiler fault: the test {how}")
    if there.symptom == "crash" and not inquiry.ladder:
        at = inquiry.at(*there.origin) if there.origin else ""
        finding.summary = f"the test kills its process ({there.kind}){at}, and compiles nothing"
    if seeded_count := count_failures(verdicts)[0]:
        finding.confirmed = f"it failed in all of {seeded_count + 1} such runs, whatever the seed"
    if "_orig_mod" in there.message or "OptimizedModule" in there.message:
        finding.notes.append("torch.compile(module) returns a wrapper, even uncompiled; module.compile() does not")
    # An assertion in the body may hold the results of any code, and one in a fixture only that fixture's.
    if (there.symptom != "assertion" or there.phase == "setup") and there.origin:
        finding.file, finding.line = inquiry.path(there.origin[0]), there.origin[1]
        if inquiry.ladder or there.symptom != "crash":
            finding.notes.append(f"without the compiler: {there}" if inquiry.ladder else str(there))
    return finding


def _expected_of_the_compiler(inquiry: Inquiry) -> str | None:
    """A test of what the compiler itself does cannot pass without it."""
    control = inquiry.result(CONTROL)
    if not control.failure or control.failure.symptom != "assertion":
        return None
    if _DID_NOT_COME.match(control.failure.message):
        return "it expects an error or a warning, which may be the compiler's own"
    if any(_COMPILERS_COUNTS.search(phase["text"]) for phase in control.all("phase")):
        return "it checks what the compiler has counted or generated"
    return None


def unsteady(inquiry: Inquiry, failing: Switches, passing: Switches) -> Finding | None:
    """Repeat both sides of the ladder's edge: chance alone draws such an edge now and then."""
    order = list(inquiry.ladder.values())
    # A ladder with a pass above a failure is just what chance would draw.
    most = 4 if order == sorted(order, key=lambda verdict: verdict is not Verdict.SAME) else 10
    sides = {failing: Verdict.SAME, passing: Verdict.PASS}
    repeats = {side: [side.but(repeat=n) for n in inquiry.repeats(side, most)] for side in sides}
    inquiry.expect(*repeats[failing], *repeats[passing])
    for side, expected in sides.items():
        verdicts = [expected, *inquiry.verdicts(repeats[side])]
        if Verdict.PASS in verdicts and Verdict.SAME in verdicts:
            return _flaky(verdicts, side)
        if set(verdicts) != {expected}:
            return Finding("inconclusive", f"repeats of one trial ({side}) end in different ways")
    return None


def _flaky(verdicts: list[Verdict], switches: Switches = AS_WRITTEN) -> Finding:
    where = f" ({switches.rung})" if switches.rung else ""
    failure_count, run_count = count_failures(verdicts)
    return Finding("flaky", f"the test is flaky: it failed in {failure_count} of {run_count} clean runs{where}")
