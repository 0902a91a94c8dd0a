"""Reads what the ranks of a test wrote: who ran together, what each called, and how each ended."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import locations
from ..diagnosis import collectives
from ..diagnosis.collectives import Call, Rank
from ..diagnosis.finding import Finding
from ..failures import Failure, relative
from ..trials import events
from . import dumps, family

_MOST_CALLS_LISTED = 200
_FILES = {"stacks": "stacks.txt", "flight": "flight.json", "nccl_flight": "nccl-flight.json", "nccl": "nccl.txt"}


@dataclass
class Seen:
    finding: Finding | None = None
    notes: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    is_silent: bool = True
    """No rank raised or crashed."""


def names(folder: Path) -> dict[int, str]:
    return {rank.pid: f"rank {rank.number}" for job in _jobs(folder, "") for rank in job}


def stuck_on_mismatch(folder: Path, pid: int) -> str | None:
    """If the latest call of that process is not the one that its peers made."""
    for job in _jobs(folder, os.getcwd()):
        for rank in (rank for rank in job if rank.pid == pid and rank.calls and rank.left is None):
            finding = collectives.explain(job, rank.calls[-1].time, 0.0, None)
            if finding and finding.subsystem in ("op_mismatch", "root_mismatch", "rank_failed"):
                return finding.summary
    return None


def examine(folder: Path, since: float, root: str, failure: Failure | None) -> Seen | None:
    """`since` is when the test began. Ranks may have served earlier tests too."""
    jobs = [job for job in _jobs(folder, root) if any(rank.last >= since for rank in job)]
    if not jobs:
        return None
    # Of several launches, the failure is the last one's.
    job, seen = jobs[-1], Seen()
    for each in reversed(jobs):
        if finding := collectives.explain(each, since, time.monotonic(), failure if each is job else None):
            job, seen.finding = each, finding
            break
    if seen.finding and job is not jobs[-1] and failure:
        seen.notes.append(f"in an earlier launch, {seen.finding.summary}")
        job, seen.finding = jobs[-1], None
    seen.is_silent = not any(rank.error or rank.signal for rank in job)
    rows = [{"rank": rank.number, "calls": len(rank.calls), "end": rank.fate} for rank in job]
    seen.facts["distributed"] = {"ranks": rows, "world_size": job[0].size}
    for rank in job:
        texts = {name: events.text_of(folder / f"{rank.pid}.{kind}") for kind, name in _FILES.items()}
        texts["collectives.txt"] = "\n".join(call.in_full for call in rank.calls[-_MOST_CALLS_LISTED:])
        texts["error.txt"] = rank.traceback
        seen.files |= {f"rank{rank.number}-{name}": text for name, text in texts.items() if text}
    return seen


def _jobs(folder: Path, root: str) -> list[list[Rank]]:
    """The ranks that met at one address, at one time."""
    ranks = [rank for pid in family.pids(folder, "rank") for rank in _read(folder, pid, root)]
    jobs: list[list[Rank]] = []
    for rank in sorted(ranks, key=lambda rank: rank.joined):
        for job in reversed(jobs):
            is_over = any(each.left is not None and each.left < rank.joined for each in job)
            same = (job[0].address, job[0].size) == (rank.address, rank.size)
            if same and not is_over and rank.number not in (each.number for each in job):
                job.append(rank)
                break
        else:
            jobs.append([rank])
    return [sorted(job, key=lambda rank: rank.number) for job in jobs]


def _read(folder: Path, pid: int, root: str) -> list[Rank]:
    """One for each time that the process joined."""

    def place(frame: Any) -> locations.Frame | None:
        return (relative(frame[0], root), frame[1]) if frame else None

    ranks: list[Rank] = []
    groups: dict[str, list[int]] = {}
    for event in events.read(folder / f"{pid}.rank"):
        kind, when, where = event["event"], event["time"], place(event.get("place"))
        if kind == "join":
            ranks.append(Rank(event["rank"], event["size"], event["address"], pid, when))
            ranks[-1].making = Call("init_process_group", when, where, members=list(range(event["size"])))
        elif not ranks:
            continue
        rank = ranks[-1]
        rank.last = when
        if kind == "group":
            groups[event["name"]] = event["members"]
        elif kind == "op":
            details = {
                key: event[key] for key in ("group", "shapes", "dtype", "size", "root", "reduction", "peer", "tag")
            }
            rank.add(Call(event["op"], when, where, members=groups.get(event["group"], []), **details))
            if handled := event["handling"]:
                rank.calls[-1].handling = handled["error"], place(handled["place"])
        elif kind == "refused":
            rank.take_back()
        elif kind == "raised":
            rank.calls[-1].raised = True
        elif kind == "new_group":
            rank.making = Call("new_group", when, where, members=event["members"])
        elif kind == "made":
            rank.making, rank.groups = None, rank.groups + 1
        elif kind == "error":
            rank.error, rank.traceback, rank.place, rank.raised = event["error"], event["text"], where, when
        if kind in ("left", "exit") and rank.left is None:
            rank.left = when
    if ranks and not ranks[-1].error:
        dump = events.text_of(folder / f"{pid}.stacks")
        ranks[-1].signal = dumps.signal_name(dump)
        ranks[-1].place = place(locations.user_line(dumps.frames(dump, crashed=bool(ranks[-1].signal))))
        is_silent = not dump and ranks[-1].left is None and not (folder / f"{pid}.name").exists()
        ranks[-1].vanished = is_silent and not family.alive(pid)
    return ranks
