"""Why an allocation failed: whose memory stood between the request and what the device could give."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..diagnosis.finding import Finding
from ..quantities import size
from . import analysis, findings, holders, sites
from .analysis import Analysis
from .holders import Holding, Owner, Root
from .sites import Frames, Site

FRAGMENTATION, EARLIER, TRACEBACK, OTHERS = "fragmentation", "order", "retained_traceback", "other_process"
HUGE, LIVE = "huge_request", "live_tensors"

# A driver refuses some megabytes before it is full.
_SLACK = 64 * 2**20
# Anything at all is in the way of a loop that fills the device, so a share below this is not worth a word.
_LEAST_SHARE = 0.1
_LINES = 3
# torch asks NVML for these when it words its error.
_PROCESS = re.compile(r"(?:Process (\d+)|this process) has ([\d.]+) (bytes|[KMG]iB) memory in use")
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


class Refusal(NamedTuple):
    device: str
    request: int
    free: int
    """What the driver or the system had left."""
    limit: int
    """The most that the allocator may reserve. For the CPU, the most beyond the tensors that there are."""
    frames: Frames


def explain(refusal: Refusal, state: Analysis, test: Owner, message: str) -> Finding:
    """Each suspect's memory would have been enough for the request. One is blamed if it outweighs the test's own.

    `facts["oom"]["suspects"]` has a finding for each, largest first, which a trial can confirm.
    """
    device = next((each for each in state.devices if each.name == refusal.device), None)
    totals = collections.Counter(device.totals() if device else {})
    # On the CPU it is counted from the tensors, all of which only the snapshot knows.
    limit = refusal.limit + totals["reserved"] * (refusal.device == "cpu")
    allowed = max(0, limit - totals["reserved"])
    room = min(refusal.free, allowed)
    case = _Case(refusal, state, test, limit)
    processes = _other_processes(message, totals["reserved"])
    suspects = [
        *case.kept_by_tracebacks(),
        *case.left_by_tests(),
        (totals["cached"], case.fragmentation(totals["cached"], totals["largest_cached"])),
        # Under a limit of this process's own, what others use may be beside the point.
        (min(sum(processes.values()), allowed - room), case.others(processes)),
    ]
    suspects = sorted((each for each in suspects if each[0] >= max(1, refusal.request - room)), key=lambda s: -s[0])
    own = holders.total(case.own)
    unseen = allowed - room - sum(processes.values())
    if refusal.request > limit:
        finding, suspects = case.huge(f"more than all of the {size(limit)} that its tensors can have"), []
    elif refusal.request + _SLACK < room:
        finding = case.unclear(f"{size(room)} seemed free")
    elif suspects and suspects[0][0] >= own:
        finding = suspects[0][1]
    elif unseen > max(own, refusal.request, limit * _LEAST_SHARE):
        finding = case.unclear(f"{size(unseen)} are in use, but not by this process's tensors")
    elif rivals := [each for count, each in suspects if count >= limit * _LEAST_SHARE and each.cause != FRAGMENTATION]:
        finding = case.unclear(f"the test has {size(own)}, and {rivals[0].summary.partition(': ')[2]}")
    elif refusal.request > max(own, limit / 2):
        finding = case.huge(f"and {size(room)} of {size(limit)} were free")
    else:
        finding = case.live()
    numbers = {"device": refusal.device, "request": refusal.request, "free": room, "limit": limit, "own": own}
    listed = [dataclasses.asdict(each) for _, each in suspects]
    return dataclasses.replace(finding, facts={"oom": {**numbers, "processes": processes, "suspects": listed}})


class _Case:
    def __init__(self, refusal: Refusal, state: Analysis, test: Owner, limit: int) -> None:
        self._refusal, self._root, self._test, self._limit = refusal, state.root, test, limit
        self._site = sites.of(refusal.frames)
        self._opening = f"{refusal.device} has no room for {size(refusal.request)}"
        self._opening += f" at {analysis.place(self._site, state.root)}" * bool(self._site.file)
        self.own: list[Holding] = []
        self._in_tracebacks: list[Holding] = []
        self._left: list[Holding] = []
        for each in state.holdings.get(refusal.device, ()):
            if each.holder and each.holder.link.root is Root.TRACEBACK:
                self._in_tracebacks.append(each)
            elif each.is_left_by_other_than(test) and each.use != holders.WORKSPACE:
                self._left.append(each)
            else:
                self.own.append(each)

    def huge(self, comparison: str) -> Finding:
        refusal, where = self._refusal, f" at {analysis.place(self._site, self._root)}" * bool(self._site.file)
        summary = f"one request for {size(refusal.request)} on {refusal.device}{where}, {comparison}"
        return self._finding(HUGE, summary, self._site, self.own if refusal.request <= self._limit else ())

    def live(self) -> Finding:
        words = f"live tensors take {size(holders.total(self.own))} of {size(self._limit)}"
        return self._finding(LIVE, f"{self._opening}: {words}", None, self.own)

    def unclear(self, words: str) -> Finding:
        everything = [*self.own, *self._left, *self._in_tracebacks]
        return self._finding("inconclusive", f"{self._opening}: {words}", sites.UNKNOWN, everything)

    def kept_by_tracebacks(self) -> list[tuple[int, Finding]]:
        if not (count := holders.total(self._in_tracebacks)):
            return []
        owner = _largest_owner(self._in_tracebacks)
        earlier = owner is not None and owner.test != self._test.test
        whose = f"the traceback of {owner.name}" if owner and earlier else "the traceback of an earlier error"
        finding = self._finding(TRACEBACK, f"{self._opening}: {whose} keeps {size(count)}", None, self._in_tracebacks)
        finding.notes.append(
            "mend that test, or call gc.collect() before this one allocates, and keep no exception in a global"
            if earlier
            else "leave the `except` block, and drop the exception, before allocating again"
        )
        return [(count, _after(finding, owner) if earlier else finding)]

    def left_by_tests(self) -> list[tuple[int, Finding]]:
        if not (owner := _largest_owner(self._left)):
            return []
        count, others = holders.total(self._left), len({each.owner for each in self._left}) - 1
        name = f"{owner.name}, which {owner.test.nodeid} set up," if owner.fixture and owner.test else owner.name
        words = f"{name}{f' and {others} more' * bool(others)} left {size(count)} behind"
        return [(count, _after(self._finding(EARLIER, f"{self._opening}: {words}", None, self._left), owner))]

    def fragmentation(self, cached: int, largest: int) -> Finding:
        words = f"{size(cached)} are reserved and free, but in pieces of at most {size(largest)}"
        if largest >= self._refusal.request:
            words = f"{size(cached)} are reserved and free, but for another stream or pool"
        return self._finding(FRAGMENTATION, f"{self._opening}: {words}", self._site, self.own)

    def others(self, processes: dict[str, int]) -> Finding:
        words = f"other processes use {size(sum(processes.values()))} of it"
        finding = self._finding(OTHERS, f"{self._opening}: {words}", sites.UNKNOWN, ())
        largest = collections.Counter(processes).most_common(_LINES)
        finding.notes = [f"{size(count)}: process {number}" for number, count in largest]
        return finding

    def _finding(self, cause: str, summary: str, site: Site | None, shown: Sequence[Holding]) -> Finding:
        return findings.of(cause, summary, shown, self._root, self._test, site)


def _largest_owner(holdings: Sequence[Holding]) -> Owner | None:
    counts: collections.Counter[Owner] = collections.Counter()
    for each in holdings:
        if each.owner and each.owner.test:
            counts[each.owner] += each.block.size
    return max(counts, key=counts.__getitem__, default=None)


def _after(finding: Finding, owner: Owner | None) -> Finding:
    if owner and (test := owner.test):
        finding.test, finding.before = test.nodeid, [(test.path, test.name)]
    return finding


def _other_processes(message: str, reserved: int) -> dict[str, int]:
    found = {number: int(float(count) * _UNITS[unit]) for number, count, unit in _PROCESS.findall(message)}
    if found.pop("", None) is None and found:
        # In a container NVML knows this process by another number. It is the one that has least above our share.
        del found[min(found, key=lambda number: (found[number] < reserved * 0.99, abs(found[number] - reserved)))]
    return found
