"""The course of a diagnosis: reproduce, go down the ladder, rule out the innocent causes, find the op."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import linecache
import re
from collections.abc import Callable, Iterator, Mapping

from .. import history
from ..cases import Case
from ..failures import Failure
from ..modes import nan
from ..modes.auto import DIAGNOSING
from ..stacks.docc import target_of
from ..stacks.torch import BACKENDS, NO_TOOLCHAIN
from ..stacks.torch.workarounds import SAME_RANDOM_NUMBERS
from ..trials.spec import UNCOMPILED, OutOfTime, Result, Switches
from . import (
    chance,
    collectives,
    cute,
    docc,
    elsewhere,
    hangs,
    inductor,
    innocents,
    kernels,
    native_jit,
    nodes,
    observations,
    order,
    precision,
    reproducer,
    reproduction,
    sandbox_effects,
    shortage,
    stages,
)
from .finding import Finding
from .inquiry import AS_WRITTEN, CONTROL, VALUES, Inquiry, Trials, Verdict
from .suspect import Suspect

_OF_RANKS = re.compile(r"torch\.distributed|from torch import .*distributed|torchrun|init_process_group")
_NAN = CONTROL.but(modes=("nan",))
# The stage that each rung adds to the one below it, and how to look inside that stage.
_STAGES: dict[str, tuple[str, Callable[[Suspect], bool]]] = {
    "inductor": ("inductor", inductor.investigate),
    "aot_eager_decomp_partition": ("decomposition", stages.decomposition),
    "aot_eager": ("aot_autograd", stages.aot_autograd),
    "eager": ("dynamo", stages.dynamo),
}


@dataclasses.dataclass
class Diagnosis:
    """`open_trials(case, cold, alone)` gives the trials of a case."""

    case: Case
    root: str
    open_trials: Callable[[Case, bool, bool], Trials]
    on_trial: Callable[[], None] = lambda: None
    polluters: list[str] = dataclasses.field(default_factory=list)
    """The tests found to spoil others, shared by all diagnoses of a run."""
    seen: Finding | None = None
    """What a mode blamed in the run that failed."""
    facts: Mapping[str, object] = dataclasses.field(default_factory=dict)
    """What the modes noted in that run."""
    python: str | None = None
    """Of another environment, in which the test is to be run as well."""
    inquiries: list[Inquiry] = dataclasses.field(default_factory=list)

    def run(self) -> None:
        """May be cut short at any point: `finding` then holds what is known."""
        try:
            self._explain()
        finally:
            if self.latest:
                sandbox_effects.qualify_finding(self.latest)
        latest = self.inquiries[-1]
        if native_jit.is_applicable(latest):
            with self._reopened(latest):
                latest.finding = native_jit.investigate_overrides(latest)
        if cute.CAUSE in self.facts:
            latest.finding = cute.not_cleared(latest.finding)
        elif self.case.traces.get("cute") and cute.CAUSE not in self.case.modes:
            with self._reopened(latest):
                latest.finding = cute.with_debug_build(latest)
        if self.python:
            with self._reopened(latest):
                elsewhere.compare(latest, self.python)

    def _explain(self) -> None:
        if self.case.failure.symptom == "oom" and self.case.traces.get("torch"):
            self._explain_shortage()
        elif self.seen and self.seen.cause == cute.CAUSE:
            self._explain_refusal(self.seen)
        elif self.case.failure.symptom == "hang":
            self._explain_hang()
        elif self.case.failure.may_be_late:
            self._explain_fault()
        else:
            self._search(alone=_may_start_ranks(self.case))

    def _open_inquiry(self, cold: bool, alone: bool) -> Inquiry:
        trials = self.open_trials(self.case, cold, alone)
        return Inquiry(self.case, trials, self.root, self.on_trial, is_cold=cold, facts=self.facts)

    @contextlib.contextmanager
    def _first_look(self) -> Iterator[Inquiry]:
        """For the few trials that a symptom calls for before any search, one at a time."""
        inquiry = self._open_inquiry(cold=False, alone=True)
        self.inquiries.append(inquiry)
        with contextlib.closing(inquiry.trials):
            yield inquiry

    def _explain_refusal(self, seen: Finding) -> None:
        with self._first_look() as inquiry:
            found = cute.refusal(inquiry, seen)
        if found:
            inquiry.finding = found
        else:
            self._search(known=inquiry.results)

    def _explain_hang(self) -> None:
        with self._first_look() as inquiry:
            found = hangs.investigate(inquiry)
        if found:
            inquiry.finding = found
            return
        first = inquiry.finding.summary
        # Side by side, trials would slow each other past the limit.
        self._search(alone=True, known=inquiry.results)
        if (latest := self.inquiries[-1].finding).cause in ("inconclusive", "flaky", "order"):
            latest.notes = [first, *latest.notes]

    def _explain_fault(self) -> None:
        with self._first_look() as inquiry:
            found = kernels.launch(inquiry)
        if found:
            inquiry.finding = found
        else:
            self._search(alone=True, known=inquiry.results)
            kernels.without_late_line(inquiry, self.inquiries[-1].finding)
        if kernels.wants_memcheck(latest := self.inquiries[-1]):
            with self._reopened(latest):
                latest.finding = kernels.memcheck(latest, self.root)

    def _explain_shortage(self) -> None:
        """The long search follows only where the compiler or an unknown earlier test may yet be the cause."""
        with self._first_look() as inquiry:
            found = inquiry.finding = shortage.investigate(inquiry, self.seen)
        compiles = inquiry.fails(shortage.ALONE) and inquiry.result(shortage.ALONE).all("graph")
        unexplained = inquiry.passes(shortage.ALONE) and found.cause == "inconclusive"
        if DIAGNOSING.isdisjoint(self.case.modes) or not (compiles or unexplained):
            return
        try:
            self._search(alone=True)
        finally:
            if (latest := self.inquiries[-1]).finding.cause in ("not_compiler", "inconclusive"):
                self.inquiries.append(inquiry)
        if latest.finding.cause == "order":
            with self._reopened(latest):
                shortage.add_holders(latest, latest.finding)

    def _search(self, alone: bool = False, known: Mapping[Switches, Result] | None = None) -> None:
        inquiry, overlapped = self._attempt(cold=False, alone=alone or bool(self.case.traces.get("gpu")), known=known)
        if any(denial.stops_trial for denial in inquiry.result(AS_WRITTEN).denials):
            return
        if overlapped and _may_have_clashed(inquiry):
            again, _ = self._attempt(cold=False, alone=True)
            # Passing every time now does not undo the failures that were seen.
            if inquiry.finding.cause == "flaky" and not _reproduced(again):
                self.inquiries.append(inquiry)
            else:
                inquiry = again
        if inquiry.finding.cause == collectives.CAUSE:
            return
        if _passes_alone(inquiry) and self._blame_order(inquiry):
            return
        if not _reproduced(inquiry) and self.case.traces.get("torch"):
            # A warm process loaded torch before the project could set it up. A new one does not.
            self._attempt(cold=True, alone=True, only_if_reproduced=True)
        if not self._blame_threads(self.inquiries[-1]):
            self._follow_up(self.inquiries[-1])

    def _blame_threads(self, inquiry: Inquiry) -> bool:
        """Trials keep the failing run's thread count, for the compiler's sake. An earlier test may have left it."""
        conditions = self.case.conditions
        first = conditions.get("first_threads")
        if inquiry.finding.cause != "not_compiler" or first in (None, conditions.get("threads")):
            return False
        case = dataclasses.replace(self.case, conditions={**conditions, "threads": first})
        unspoilt = inquiry.derive_inquiry(case)
        with self._reopened(unspoilt):
            passes = unspoilt.passes(AS_WRITTEN)
        if found := passes and self._blame_order(unspoilt):
            self.inquiries.append(unspoilt)
        return found

    def _blame_order(self, inquiry: Inquiry) -> bool:
        alone = inquiry.finding
        with self._reopened(inquiry):
            found = order.investigate(inquiry, history.read(self.case), self.polluters)
        if found is None and _reproduced(inquiry):
            alone.summary = "the test passes alone, and after the same earlier tests it fails only now and then"
        self.polluters += [found.test] if found and found.test else []
        return found is not None

    def _follow_up(self, inquiry: Inquiry) -> None:
        """The compiler has been cleared. Some symptoms call for more."""
        unexplained = inquiry.finding.cause in ("flaky", "inconclusive") and not _reproduced(inquiry)
        if unexplained and inquiry.passes(AS_WRITTEN) and self.case.traces.get("hashes_vary"):
            with self._reopened(inquiry):
                inquiry.finding = chance.by_hash_seed(inquiry) or inquiry.finding
        if inquiry.finding.cause == "flaky" and not inquiry.finding.subsystem:
            with self._reopened(inquiry):
                chance.describe(inquiry)
        elif inquiry.finding.cause == "not_compiler" and inquiry.failure.symptom == "crash":
            if not inquiry.finding.line:
                with self._reopened(inquiry):
                    observations.add_last_line(inquiry)
        elif inquiry.finding.cause == "not_compiler" and _calls_for_nan(inquiry):
            with self._reopened(inquiry):
                if inquiry.fails(_NAN):
                    inquiry.finding = inquiry.finding.joined(observations.seen_by_modes(inquiry, _NAN))

    @contextlib.contextmanager
    def _reopened(self, inquiry: Inquiry, alone: bool = True) -> Iterator[None]:
        inquiry.trials = self.open_trials(inquiry.case, inquiry.is_cold, alone)
        with contextlib.closing(inquiry.trials):
            yield

    @property
    def can_reduce(self) -> bool:
        if (latest := self.latest) is None or not reproducer.applies(latest.finding):
            return False
        return bool(latest.result(AS_WRITTEN).all("traced") or latest.result(AS_WRITTEN).all("graph"))

    def reduce(self) -> None:
        """After `run`: add a standalone reproducer to the finding."""
        if inquiry := self.latest:
            with self._reopened(inquiry, alone=bool(self.case.traces.get("gpu"))):
                reproducer.make(inquiry)

    @property
    def latest(self) -> Inquiry | None:
        return self.inquiries[-1] if self.inquiries else None

    def _attempt(
        self, cold: bool, alone: bool, only_if_reproduced: bool = False, known: Mapping[Switches, Result] | None = None
    ) -> tuple[Inquiry, bool]:
        inquiry = self._open_inquiry(cold, alone)
        inquiry.results.update(known or {})
        try:
            if not only_if_reproduced or inquiry.fails(AS_WRITTEN):
                self.inquiries.append(inquiry)
                _reproduce(inquiry)
                if inquiry.fails(AS_WRITTEN) and innocents.draws_hide_the_fault(inquiry):
                    inquiry = inquiry.derive_inquiry(self.case, (SAME_RANDOM_NUMBERS,))
                    self.inquiries.append(inquiry)
                    _reproduce(inquiry)
                inquiry.finding = _diagnose(inquiry)
        except OutOfTime:
            if self.latest is inquiry and not inquiry.results and len(self.inquiries) > 1:
                self.inquiries.pop()
            raise
        finally:
            inquiry.trials.close()
        return inquiry, inquiry.trials.overlapped


def _of_a_child(failure: Failure) -> bool:
    return failure.kind in ("ProcessRaisedException", "ProcessExitedException", "ChildFailedError")


def _may_start_ranks(case: Case) -> bool:
    """Then two trials at once would meet at the port of their rendezvous, and might wait there for long."""
    return _of_a_child(case.failure) or bool(_OF_RANKS.search("".join(linecache.getlines(case.path))))


def _reproduced(inquiry: Inquiry) -> bool:
    return any(map(inquiry.fails, list(inquiry.results)))


def _passes_alone(inquiry: Inquiry) -> bool:
    return inquiry.finding.cause == "inconclusive" and inquiry.passes(AS_WRITTEN) and not _reproduced(inquiry)


def _calls_for_nan(inquiry: Inquiry) -> bool:
    text = "".join(phase["text"] for phase in inquiry.result(CONTROL).all("phase"))
    return bool(inquiry.case.traces.get("torch")) and "nan" not in inquiry.case.modes and nan.is_called_for(text)


def _may_have_clashed(inquiry: Inquiry) -> bool:
    """Trials that run side by side can meet at a port, a file or a lock."""
    verdicts = set(map(inquiry.verdict, list(inquiry.results)))
    erratic = inquiry.finding.cause in ("flaky", collectives.CAUSE)
    unexplained = Verdict.OTHER in verdicts or (Verdict.PASS in verdicts and Verdict.SAME not in verdicts)
    return erratic or (inquiry.finding.cause == "inconclusive" and unexplained)


def _reproduce(inquiry: Inquiry) -> None:
    compiles = inquiry.case.traces.get("compiler")
    if compiles and inquiry.failure.symptom == "assertion" and AS_WRITTEN not in inquiry.results:
        inquiry.expect(VALUES)
        if inquiry.trials.run(CONTROL).is_large and observations.caught_in_the_act(inquiry):
            # It ran as written and failed the same way, which is all that another compile could show.
            inquiry.results = {AS_WRITTEN: inquiry.results[VALUES], **inquiry.results}
    inquiry.expect(*[AS_WRITTEN] * (AS_WRITTEN not in inquiry.results), CONTROL)
    if compiles:
        inquiry.expect(*(Switches(rung) for rung in BACKENDS[:0:-1]))
    if inquiry.fails(AS_WRITTEN):
        inquiry.finding = Finding("inconclusive", "the test fails the same way in a clean process")
        inquiry.expect(*docc.rungs(inquiry).values())
        inductor.look_ahead(inquiry)


def _diagnose(inquiry: Inquiry) -> Finding:
    ranks = observations.among_ranks(inquiry, AS_WRITTEN)
    # Which rank's error reaches the test first is a race, so a failure of another kind counts too.
    if ranks and ranks.cause == collectives.CAUSE and (inquiry.fails(AS_WRITTEN) or _of_a_child(inquiry.case.failure)):
        return ranks
    finding = _descend(inquiry)
    return finding.joined(ranks) if ranks and ranks.rank is not None and inquiry.fails(AS_WRITTEN) else finding


def _descend(inquiry: Inquiry) -> Finding:
    if not inquiry.fails(AS_WRITTEN):
        return reproduction.not_reproduced(inquiry)
    written = inquiry.result(AS_WRITTEN)
    if direct := docc.without_torch(inquiry):
        return direct
    if not (written.all("traced") or written.all("graph")):
        return reproduction.nothing_traced(inquiry)
    rungs = _rungs(inquiry)
    inquiry.ladder[next(iter(rungs))] = Verdict.SAME
    if not inquiry.passes(CONTROL):
        inquiry.ladder[UNCOMPILED] = inquiry.verdict(CONTROL)
        return reproduction.without_compiler(inquiry)
    if inquiry.failure.kind in NO_TOOLCHAIN:
        return Finding("inconclusive", f"Inductor cannot build kernels on this machine: {inquiry.failure.message}")
    if broken := docc.cannot_build(inquiry):
        return broken
    for name, switches in rungs.items():
        # Once the op is seen to be wrong, the rungs below the first that passes have nothing to add.
        is_settled = Verdict.PASS in inquiry.ladder.values() and inquiry.is_costly and observations.wrong_ops(inquiry)
        if name == UNCOMPILED or not is_settled:
            inquiry.ladder[name] = inquiry.verdict(switches)
    rungs = {name: rungs[name] for name in inquiry.ladder}
    lowest = [name for name, verdict in inquiry.ladder.items() if verdict is Verdict.SAME][-1]
    inquiry.finding.summary = f"the test passes uncompiled and fails down to {lowest}; why is not yet known"
    return _explain(inquiry, rungs)


def _rungs(inquiry: Inquiry) -> dict[str, Switches]:
    """The test's own backend and those below it. A stage that it does not use cannot be at fault."""
    written = inquiry.result(AS_WRITTEN)
    used = [graph["backend"] for graph in written.all("graph")] or ["eager"]
    if targets := docc.rungs(inquiry):
        # docc exports each graph, which is AOTAutograd's work too.
        return {**targets, **{name: Switches(name) for name in (*BACKENDS[2:], UNCOMPILED)}}
    if foreign := [name for name in used if name not in BACKENDS]:
        in_inductor = written.steps("lowering") or written.steps("rewrite")
        top, below = foreign[0], BACKENDS[0 if in_inductor else 2 if written.all("aot_autograd") else 3 :]
    else:
        top = min(used, key=BACKENDS.index)
        below = BACKENDS[BACKENDS.index(top) + 1 :]
    return {top: AS_WRITTEN, **{name: Switches(name) for name in (*below, UNCOMPILED)}}


def _explain(inquiry: Inquiry, rungs: dict[str, Switches]) -> Finding:
    ladder = inquiry.ladder
    # The ladder is not monotonic, so there may be more than one edge. The lowest is the likeliest.
    edges = [(name, below) for name, below in itertools.pairwise(rungs) if ladder[name] is Verdict.SAME]
    edges = [(name, below) for name, below in reversed(edges) if ladder[below] is not Verdict.SAME]
    if innocent := _innocent(inquiry, rungs, edges[0][0]):
        return innocent
    findings = []
    for name, below in edges:
        cause, investigate = _STAGES.get(
            name, ("backend", docc.investigate if target_of(name) else nodes.blame_backend)
        )
        suspect = Suspect(inquiry, cause, name, rungs[name], sharp=ladder[below] is Verdict.PASS)
        findings.append(finding := suspect.finding)
        if not investigate(suspect):
            finding.notes.append("no single op, pass or line could be shown to be at fault")
        if inquiry.options:
            finding.notes.append("these trials ran with fallback_random=True, as the test draws random numbers")
        finding.notes += observations.what_differs(inquiry)
        # A workaround is tried on the test's own backend, so it shows that this edge is the one that matters.
        if finding.workaround:
            break
    else:
        finding = inquiry.finding = findings[0]
        passing = next(name for name, verdict in ladder.items() if verdict is Verdict.PASS)
        finding.workaround = f'torch.compile(..., backend="{passing}")' if passing in BACKENDS else "do not compile it"
    return innocents.random_culprit(inquiry, finding) or finding


def _innocent(inquiry: Inquiry, rungs: dict[str, Switches], edge: str) -> Finding | None:
    below = list(rungs.values())[list(rungs).index(edge) :]
    passing = next(filter(inquiry.passes, below))
    if not observations.caught_in_the_act(inquiry) and (chance := reproduction.unsteady(inquiry, rungs[edge], passing)):
        return chance
    if finding := innocents.custom_op(inquiry) or innocents.random_numbers(inquiry) or precision.rounding(inquiry):
        return finding
    if edge not in _STAGES and not target_of(edge) and (finding := innocents.counting_backend(inquiry, edge)):
        return finding
    if edge in ("inductor", next(iter(rungs))) and inductor.rests_on_borrowed_kernels(inquiry):
        return reproduction.stale_kernel(inquiry)
    return None
