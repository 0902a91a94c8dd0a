"""Finds the causes of many failures in about the time of a few: which to diagnose, which to confirm, which to match."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Protocol

from ..cases import Case
from ..diagnosis import footprints, kinship
from ..diagnosis.finding import Finding
from ..diagnosis.footprints import Footprint
from ..diagnosis.inquiry import Inquiry
from ..stacks.torch.ops import rarity
from ..trials.bench import Bench, width
from ..trials.lab import Lab
from ..trials.spec import OutOfTime, Switches
from .filing import Filed

_MOST_IN_FULL = 3
"""Of one kind. With so few, each gets a diagnosis of its own."""
_MOST_ALL_TESTED = 8
"""Up to so many failures that a cause fits, none is only matched."""
_MOST_SAMPLES_OWED = 3
_SHARE_FOR_SAMPLES = 0.25
"""Of the time that the diagnosis took."""
_MOST_CAUSES_TO_TRY = 3
_MANY = 50
"""From so many failures on, the survey runs on several cores."""


class Desk(Protocol):
    def diagnose(self, filed: Filed) -> None:
        """In full, or say why not."""

    def work(self, filed: Filed, doing: str, work: Callable[[], None]) -> None: ...

    def conclude(self, filed: Filed) -> None: ...

    def dot(self) -> None: ...


class Triage:
    """A failure is matched only to a tested one of its own kind, and only if no sample of that kind has disagreed."""

    def __init__(self, waiting: list[Filed], lab: Lab, desk: Desk) -> None:
        self._waiting, self._lab, self._desk, self._root = waiting, lab, desk, lab.root
        self._prints: dict[str, Footprint] = {}
        self._leaders: list[Filed] = []
        self._seconds: dict[str, float] = {}
        self._done: set[str] = set()

    def run(self) -> None:
        cases = [filed.case for filed in self._waiting if footprints.can_be_taken(filed.case)]
        self._prints = self._survey(cases) if len(self._waiting) > 1 else {}
        kinds = collections.defaultdict(list)
        for filed in self._waiting:
            filed.path = kinship.path_of(filed.case, self._print(filed), self._root)
            kinds[kinship.kind_of(filed.case, self._print(filed), filed.gathered, self._root)].append(filed)
        # One of each kind first, so that a short budget is not spent on a single cause. Hangs cost the most.
        for hangs in (False, True):
            chosen = [kind for kind in kinds.values() if (kind[0].case.failure.symptom == "hang") == hangs]
            for kind in sorted(chosen, key=lambda kind: (len(kind) <= _MOST_IN_FULL, kind[0].case.path)):
                self._settle(kind[0])
            for first, *others in chosen:
                self._settle_others(first, [each for each in others if each.case.nodeid not in self._done])
        with contextlib.suppress(OutOfTime):
            self._join_by_parts()
        if len(self._waiting) == 1 and cases:
            self._place_the_only(self._waiting[0])

    def _join_by_parts(self) -> None:
        """One wrong lowering spoils each op that is decomposed into it, as log1p does logsigmoid and softplus."""
        heads = {filed.entry["group"]: (filed, filed.inquiry) for filed in self._leaders if filed.inquiry}
        sharing = collections.defaultdict(list)
        for filed, inquiry in heads.values():
            for part in kinship.parts_of(inquiry):
                sharing[part].append((filed, inquiry))
        shared = sorted((part for part in sharing if len(sharing[part]) > 1), key=lambda part: (-rarity(part), part))
        for part in shared[:_MOST_CAUSES_TO_TRY]:
            suspects = [(filed, inquiry) for filed, inquiry in sharing[part] if not inquiry.finding.part]
            mended = [filed for filed, inquiry in suspects if len(suspects) > 1 and self._lacks(inquiry, part)]
            for tested in mended if len(mended) > 1 else ():
                for filed in [each for each in self._waiting if each.entry["group"] == tested.entry["group"]]:
                    filed.narrow_to(part, tested)
            for filed in sorted(self._waiting, key=lambda each: each.like is not None):
                if (finding := filed.own_finding) and finding.part == part:
                    self._desk.conclude(filed)

    def _lacks(self, inquiry: Inquiry, part: str) -> bool:
        """Whether the test passes when that part falls back to eager."""
        inquiry.trials = Bench(self._lab, inquiry.case, inquiry.is_cold, alone=True)
        with contextlib.closing(inquiry.trials):
            return kinship.is_mended_without(inquiry, part)

    def _place_the_only(self, filed: Filed) -> None:
        """Other shards may have more of its kind."""
        if filed.inquiry and not (filed.notes or filed.inquiry.finding.line or filed.inquiry.finding.test):
            found = self._survey([filed.case]).get(filed.case.nodeid)
            filed.path = kinship.path_of(filed.case, found, self._root)
            filed.place_in_group()

    def _print(self, filed: Filed) -> Footprint | None:
        return self._prints.get(filed.case.nodeid)

    def _survey(self, cases: list[Case], base: Switches | None = None) -> dict[str, Footprint]:
        alike = collections.defaultdict(list)
        for case in cases:
            alike[tuple(sorted(case.start_environ.items()))].append(case)
        found: dict[str, Footprint] = {}
        # Without footprints, diagnosis is only slower.
        with contextlib.suppress(OutOfTime, OSError):
            for each in alike.values():
                traces = {name: value for case in each for name, value in case.traces.items() if value}
                first = dataclasses.replace(each[0], traces=each[0].traces | traces)
                shares = 1 if len(each) < _MANY or traces.get("gpu") else max(1, width())
                once = any(case.path != first.path for case in each)
                with contextlib.closing(Bench(self._lab, first, cold=False, alone=shares == 1, once=once)) as bench:
                    found |= footprints.take(each, bench, shares, base or Switches())
        self._lab.tidy()
        return found

    def _settle(self, filed: Filed) -> None:
        """By trials of its own: the few of a known cause that many share, or else all."""
        if filed.case.nodeid in self._done:
            return
        known = [each for each in self._leaders if self._fits(each, filed) and self._reach(each) > _MOST_ALL_TESTED]
        if not any(self._confirm(filed, leader) for leader in known[: -_MOST_CAUSES_TO_TRY - 1 : -1]):
            self._diagnose(filed)

    def _diagnose(self, filed: Filed) -> None:
        began = time.monotonic()
        self._done.add(filed.case.nodeid)
        self._desk.diagnose(filed)
        self._seconds[filed.case.nodeid] = time.monotonic() - began
        if (inquiry := filed.inquiry) and not filed.notes:
            self._leaders.append(filed)
            if inquiry.finding.cause == "order" and self._reach(filed) > _MOST_IN_FULL:
                self._find_victims(filed, inquiry)

    def _find_victims(self, leader: Filed, known: Inquiry) -> None:
        """One more survey, after the guilty test, confirms them all."""
        suspects = [each for each in self._waiting if each.case.nodeid not in self._done and self._fits(leader, each)]
        # One that compiles has not been seen to pass as it is written.
        suspects = [each for each in suspects if not any(op.is_compiled for op in self._prints[each.case.nodeid].ops)]
        trigger = known.finding.proof and known.finding.proof.but(
            imports=(*known.finding.proof.imports, known.case.path)
        )
        after = self._survey([each.case for each in suspects], trigger)
        for filed in suspects:
            there = after.get(filed.case.nodeid)
            if there and there.failure and there.failure.signature[:3] == filed.case.failure.signature[:3]:
                self._adopt(filed, leader, "confirmed", kinship.victim(known.finding))

    def _settle_others(self, first: Filed, others: list[Filed]) -> None:
        leader = first.like or first
        known = leader.inquiry
        # That a test only failed now and then, or for no known reason, says nothing of another.
        if len(others) < _MOST_IN_FULL or not known or leader.notes or known.finding.cause in ("inconclusive", "flaky"):
            for filed in others:
                self._settle(filed)
            return
        covered = kinship.features(first.case, self._print(first))
        features = {each.case.nodeid: kinship.features(each.case, self._print(each)) for each in others}
        end = time.monotonic() + _SHARE_FOR_SAMPLES * self._seconds.get(first.case.nodeid, 0)
        is_small, samples = len(others) < _MOST_ALL_TESTED, 0
        while others and self._lab.has_time():
            # The one that differs most from those tested, and else the last: parameters tend to grow.
            filed = max(reversed(others), key=lambda each: len(features[each.case.nodeid] - covered))
            is_owed = samples < (_MOST_SAMPLES_OWED if features[filed.case.nodeid] - covered else first is leader)
            if not (is_small or is_owed or (time.monotonic() < end and kinship.can_confirm(known.finding))):
                break
            others.remove(filed)
            covered, samples = covered | features[filed.case.nodeid], samples + 1
            if not self._agrees(filed, leader):
                self._settle_mixed(others, [leader, filed.like or filed])
                return
        for filed in others:
            if known.finding.proof and self._fits(leader, first) and not self._fits(leader, filed):
                self._settle(filed)
            else:
                sites = kinship.sites_of(known.finding, self._print(filed))
                self._adopt(filed, leader, "matched", kinship.matched(known.finding, sites, self._root))

    def _agrees(self, filed: Filed, leader: Filed) -> bool:
        if self._confirm(filed, leader):
            return True
        self._settle(filed)
        return filed.entry["group"] == leader.entry["group"] or (
            not filed.path and filed.entry["summary"] == leader.entry["summary"]
        )

    def _settle_mixed(self, others: list[Filed], leaders: list[Filed]) -> None:
        """Their footprints do not tell their causes apart, so each needs trials."""
        for filed in others:
            if found := next((each for each in leaders if self._confirm(filed, each)), None):
                leaders.sort(key=lambda each: each is not found)
            else:
                self._settle(filed)
                leaders = [*leaders[: _MOST_CAUSES_TO_TRY - 1], filed.like or filed]

    def _confirm(self, filed: Filed, leader: Filed) -> bool:
        known, case = leader.inquiry, filed.case
        if not (
            known and kinship.can_confirm(known.finding) and self._lab.has_time() and footprints.can_be_taken(case)
        ):
            return False
        if known.finding.cause == "order" and not self._fits(leader, filed):
            return False

        def confirm() -> None:
            alone = bool(case.traces.get("gpu"))
            with contextlib.closing(Bench(self._lab, case, known.is_cold, alone)) as bench:
                facts = filed.gathered.facts
                inquiry = Inquiry(case, bench, self._root, self._desk.dot, is_cold=known.is_cold, facts=facts)
                if finding := kinship.confirmed(inquiry, known, self._print(filed), self._root):
                    filed.take_after(leader, "confirmed", finding, inquiry)
                    self._done.add(case.nodeid)

        self._desk.work(filed, "confirming", confirm)
        return case.nodeid in self._done

    def _adopt(self, filed: Filed, leader: Filed, basis: str, finding: Finding) -> None:
        self._done.add(filed.case.nodeid)
        filed.take_after(leader, basis, finding)
        self._desk.conclude(filed)

    def _fits(self, leader: Filed, filed: Filed) -> bool:
        return leader.inquiry is not None and kinship.fits(leader.inquiry, filed.case, self._print(filed), self._root)

    def _reach(self, leader: Filed) -> int:
        if leader.reach is None:
            leader.reach = sum(self._fits(leader, each) for each in self._waiting)
        return leader.reach
