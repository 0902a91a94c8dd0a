"""From each rank's calls to the one at which the ranks part ways. Imports no torch."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..failures import Failure
from ..locations import Frame
from .finding import Finding

CAUSE = "collective"
# A rank that is a little behind has not failed to come.
_SECONDS_OF_WAITING = 0.5
_OF_A_PEER = re.compile(
    r"Dist(Backend|Network|Store)?Error|gloo|NCCL|monitoredBarrier|Detected mismatch|Connection (closed|reset)",
    re.IGNORECASE,
)


@dataclass
class Call:
    op: str
    time: float
    place: Frame | None
    members: list[int]
    group: str = ""
    shapes: list[list[int]] = field(default_factory=list)
    dtype: str | None = None
    size: int = 0
    """In bytes."""
    root: int | None = None
    reduction: str | None = None
    peer: int | None = None
    """For a send or receive, by its place among the members."""
    tag: int = 0
    handling: tuple[str, Frame | None] | None = None
    """The error that was in flight, as in a `finally`, and where it was raised."""
    raised: bool = False
    number: int = 0
    """Among the group's collectives, as the flight recorder counts; or among the messages from or to that peer."""

    def __str__(self) -> str:
        return f"{self.op} #{self.number}{f' with tag {self.tag}' * bool(self.tag)}" if self.number else self.op

    @property
    def lane(self) -> object:
        return (self.group, self.op, self.peer, self.tag) if self.is_message else self.group

    @property
    def at(self) -> str:
        return _at(self.place)

    @property
    def is_message(self) -> bool:
        return self.op in ("send", "recv")

    @property
    def in_full(self) -> str:
        parts: dict[str, object] = {
            "shapes": self.shapes or None,
            "dtype": self.dtype,
            "root": self.root,
            "op": self.reduction,
        }
        parts |= {"peer": self.peer, "group": self.members}
        return f"{self}{self.at}: " + ", ".join(f"{name} {each}" for name, each in parts.items() if each is not None)


@dataclass
class Rank:
    number: int
    size: int
    address: str | None = None
    pid: int = 0
    joined: float = 0.0
    last: float = 0.0
    calls: list[Call] = field(default_factory=list)
    lanes: dict[object, list[Call]] = field(default_factory=lambda: collections.defaultdict(list))
    """The calls that are matched in order: a group's collectives, or its messages from or to one peer."""
    making: Call | None = None
    """The group that it had begun to make."""
    groups: int = 0
    left: float | None = None
    error: str | None = None
    raised: float = 0.0
    traceback: str = ""
    signal: str | None = None
    vanished: bool = False
    place: Frame | None = None
    """Where it raised, crashed or was last seen."""

    def add(self, call: Call) -> None:
        lane = self.lanes[call.lane]
        lane.append(call)
        call.number = len(lane)
        self.calls.append(call)

    def take_back(self) -> None:
        """The last call, which never left the process."""
        self.lanes[self.calls.pop().lane].pop()

    @property
    def lost_a_peer(self) -> bool:
        return bool(self.error and _OF_A_PEER.search(self.error))

    @property
    def has_ended(self) -> bool:
        return self.left is not None or self.signal is not None or self.vanished

    @property
    def fate(self) -> str:
        if self.error:
            return f"raised {self.error}{_at(self.place)}"
        if self.signal:
            return f"died of {self.signal}{_at(self.place)}"
        if self.left is not None:
            return "had finished"
        if self.vanished:
            return "ended without a word, as after SIGKILL or os._exit()"
        return f"was{_at(self.place)}" if self.place else "did not say where it was"


@dataclass
class _Wait:
    rank: Rank
    call: Call
    absent: list[int]


def explain(job: list[Rank], since: float, now: float, failure: Failure | None) -> Finding | None:
    """Only a mismatch is told of a launch with no `failure`."""
    ranks = {rank.number: rank for rank in job}
    mismatch = min(_mismatches(job, since, failure is not None), key=lambda found: found[0], default=None)
    if mismatch or failure is None:
        return mismatch and mismatch[1]
    waits = [wait for rank in job if (wait := _wait(rank, ranks, since, now))]
    if failure.symptom == "assertion" and not _OF_A_PEER.search(failure.message):
        # A rank that gave up waiting and finished has dealt with it.
        waits = [wait for wait in waits if wait.rank.error or wait.rank.left is None]
    # An error that no peer caused comes first: the others were only ended for it.
    own = [rank for rank in job if (rank.error and not rank.lost_a_peer) or rank.signal not in (None, "SIGABRT")]
    waiting = {wait.rank.number for wait in waits}
    own = own or [rank for rank in job if rank.signal and rank.number not in waiting]
    # Where several have vanished, the test has ended them.
    vanished = [rank for rank in job if rank.vanished]
    own = own or vanished * (len(vanished) == 1 and vanished[0].number not in waiting and len(job) > 1)
    if first := min(own, key=lambda rank: rank.raised or math.inf, default=None):
        return _failed_alone(first, next((wait for wait in waits if first.number in wait.absent), None))
    # Follow the waiting to a rank that waits for nobody. If there is none, they wait for each other.
    for wait in sorted(waits, key=lambda wait: wait.call.time):
        if idle := [number for number in wait.absent if number not in waiting]:
            return _absent(idle, wait, waits, ranks)
    return _deadlock(waits) if waits else None


_ASPECTS: dict[str, tuple[Callable[[Call], object], Callable[[Call], str]]] = {
    "op": (lambda call: call.op.removesuffix("_into_tensor").removesuffix("_tensor"), lambda call: call.op),
    "dtype": (lambda call: call.dtype, lambda call: f"dtype {call.dtype}"),
    "shape": (lambda call: call.shapes, lambda call: f"shape {', '.join(map(str, call.shapes[:4]))}"),
    "root": (
        lambda call: call.root,
        lambda call: f"root {dict(enumerate(call.members)).get(call.root or 0, call.root)}",
    ),
    "reduction": (lambda call: call.reduction, lambda call: f"ReduceOp.{call.reduction}"),
}


def _mismatches(job: list[Rank], since: float, failed: bool) -> Iterator[tuple[float, Finding]]:
    """The first in each lane, and when the last rank came to it."""
    refused = any("Detected mismatch" in (rank.error or "") for rank in job)
    for lanes in _matched_lanes(job):
        for index in range(max(map(len, lanes.values()))):
            calls = {number: lane[index] for number, lane in lanes.items() if index < len(lane)}
            when = max(call.time for call in calls.values())
            is_handled = not failed and any(call.raised for call in calls.values())
            if when >= since and not is_handled and (finding := _compare(calls, refused)):
                yield when, _after_an_error(calls, finding) or finding
                break


def _matched_lanes(job: list[Rank]) -> Iterator[dict[int, list[Call]]]:
    # Groups made side by side share a name, and differ in their members.
    lanes: dict[object, dict[int, list[Call]]] = collections.defaultdict(dict)
    for rank in job:
        for lane in filter(None, rank.lanes.values()):
            call = lane[0]
            if not call.is_message:
                lanes[(call.group, *call.members)][rank.number] = lane
    yield from lanes.values()


def _compare(calls: dict[int, Call], refused: bool) -> Finding | None:
    for aspect, (value, words) in _ASPECTS.items():
        sides: dict[str, list[int]] = collections.defaultdict(list)
        for number, call in calls.items():
            sides[repr(value(call))].append(number)
        # The same number of elements in another shape does no harm, unless torch's own check has refused it.
        if len(sides) == 1 or (aspect == "shape" and not refused and _only_reshaped(calls)):
            continue
        if aspect in ("dtype", "shape") and not refused and _differ_on_purpose(calls):
            continue
        most, *others = sorted(sides.values(), key=len, reverse=True)
        odd, usual = calls[others[-1][0]], calls[most[0]]
        who, rest = _ranks(others[-1]), _ranks(most)
        if aspect == "op":
            summary = f"{who} called {odd}{odd.at} where {rest} called {usual}{usual.at}"
        else:
            elsewhere = usual.at * (usual.place != odd.place)
            summary = f"{who} called {odd}{odd.at} with {words(odd)}, and {rest} with {words(usual)}{elsewhere}"
        finding = _finding(summary, f"{aspect}_mismatch", odd.op, odd.place, others[-1][0])
        finding.notes += ["as many ranks are on each side, so either may be the wrong one"] * (
            len(most) == len(others[0])
        )
        return finding
    return None


def _differ_on_purpose(calls: dict[int, Call]) -> bool:
    """One rank gathers into a list and another into a tensor, or one receives a broadcast as raw bytes."""
    ops, dtypes = {call.op for call in calls.values()}, {call.dtype for call in calls.values()}
    return len(ops) > 1 or (ops == {"broadcast"} and len(dtypes) > 1 and "uint8" in dtypes and _same_bytes(calls))


def _same_bytes(calls: dict[int, Call]) -> bool:
    return len({call.size for call in calls.values()}) == 1


def _after_an_error(calls: dict[int, Call], mismatch: Finding) -> Finding | None:
    """A barrier in a `finally` meets the others' next collective, and the error would never be seen."""
    raised = {number: call.handling for number, call in calls.items() if call.handling}
    if len(raised) == len(calls):
        return None
    for number, (error, place) in raised.items():
        if not _OF_A_PEER.search(error):
            summary = f"rank {number} raised {error}{_at(place)}, and called {calls[number]} while handling it"
            finding = _finding(summary, "rank_failed", calls[number].op, place, number)
            finding.notes.append(mismatch.summary)
            return finding
    return None


def _only_reshaped(calls: dict[int, Call]) -> bool:
    return len({tuple(map(math.prod, call.shapes)) for call in calls.values()}) == 1


def _wait(rank: Rank, ranks: dict[int, Rank], since: float, now: float) -> _Wait | None:
    """The first call of this rank that another has not answered, if it was held up by that."""
    for call in [*rank.calls, *filter(None, [rank.making])]:
        if call.time < since or not (absent := _absent_from(call, rank, ranks)):
            continue
        later = (each for each in rank.calls if each.time > call.time and not each.is_message)
        met = any(set(absent) <= set(each.members) and not _absent_from(each, rank, ranks) for each in later)
        if met and rank.left is not None and not rank.lost_a_peer:
            continue
        is_gone = all(n in ranks and ranks[n].has_ended for n in absent)
        if is_gone or rank.lost_a_peer or (rank.left or now) - call.time >= _SECONDS_OF_WAITING:
            return _Wait(rank, call, absent)
    return None


def _absent_from(call: Call, rank: Rank, ranks: dict[int, Rank]) -> list[int]:
    if call is rank.making:
        return [n for n in call.members if n not in ranks or ranks[n].groups + bool(ranks[n].making) <= rank.groups]
    # A rank with no log may have started where it could not be followed.
    others = [ranks[number] for number in call.members if number != rank.number and number in ranks]
    if not call.is_message:
        return [each.number for each in others if len(each.lanes.get(call.group, ())) < call.number]
    if call.peer is None:
        return []
    own = call.members.index(rank.number)
    ways = [("send", own)] if call.op == "recv" else [("recv", own), ("recv", None)]
    answers = [(call.group, *way, call.tag) for way in ways]
    peers = (each for each in others if each.number == call.members[call.peer])
    return [each.number for each in peers if sum(len(each.lanes.get(key, ())) for key in answers) < call.number]


def _failed_alone(rank: Rank, wait: _Wait | None) -> Finding:
    summary = f"rank {rank.number} {rank.fate}"
    if wait is None:
        file, line = rank.place or (None, None)
        return Finding("inconclusive", summary, file=file, line=line, rank=rank.number)
    summary = f"{summary}, and so {_never(wait)}"
    return _finding(summary, "rank_failed", wait.call.op, rank.place, rank.number)


def _absent(idle: list[int], wait: _Wait, waits: list[_Wait], ranks: dict[int, Rank]) -> Finding:
    finding = _finding(f"{_ranks(idle)} {_never(wait)}", "missing_rank", wait.call.op, wait.call.place, idle[0])
    same = [
        each.rank.number for each in waits if str(each.call) == str(wait.call) and each.call.group == wait.call.group
    ]
    finding.notes.append(f"{_ranks(same)} waited there")
    for rank in (ranks[number] for number in idle[:4] if number in ranks):
        last = f"; its last call was {rank.calls[-1]}{rank.calls[-1].at}" if rank.calls else ""
        finding.notes.append(f"rank {rank.number} {rank.fate}{last}")
    return finding


def _deadlock(waits: list[_Wait]) -> Finding:
    told = (
        f"rank {each.rank.number} waits for {_ranks(each.absent)} in {each.call}{each.call.at}" for each in waits[:4]
    )
    last = max(waits, key=lambda wait: wait.rank.number)
    return _finding(
        f"the ranks wait for each other: {'; '.join(told)}", "deadlock", last.call.op, last.call.place, last.rank.number
    )


def _never(wait: _Wait) -> str:
    if wait.call.is_message:
        return f"never answered rank {wait.rank.number}'s {wait.call}{wait.call.at}"
    return f"never reached {wait.call}{wait.call.at}"


def _finding(summary: str, subsystem: str, op: str, place: Frame | None, rank: int) -> Finding:
    file, line = place or (None, None)
    return Finding(
        CAUSE, summary, subsystem, op, file, line, rank=rank, confirmed="each rank logged its calls as it made them"
    )


def _ranks(numbers: list[int]) -> str:
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:8]))}{', ...' * (len(numbers) > 8)}"


def _at(place: Frame | None) -> str:
    return f" at {place[0]}:{place[1]}" if place else ""
