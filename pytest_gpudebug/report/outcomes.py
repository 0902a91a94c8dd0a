"""What a record says of each test, whichever release wrote it and however many shards it has."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

from . import groups
from .folder import Entry, Record

FAILING = ("failed", "error")
_WORST_FIRST = (*FAILING, "passed", "xfailed", "skipped")
_MOST_FILES = 20


def worst(results: Iterable[tuple[str, str]]) -> dict[str, str]:
    """A test that fails anywhere has failed."""
    ranks = {outcome: rank for rank, outcome in enumerate(_WORST_FIRST)}
    found: dict[str, str] = {}
    for nodeid, outcome in results:
        if nodeid not in found or ranks.get(outcome, len(ranks)) < ranks.get(found[nodeid], len(ranks)):
            found[nodeid] = outcome
    return found


def of(record: Record) -> dict[str, str]:
    """A report without `results` knows only the tests that have an entry."""
    return {**worst((entry["nodeid"], entry["outcome"]) for entry in record["tests"]), **record.get("results", {})}


def failures(record: Record) -> dict[str, list[Entry]]:
    """Each test that failed, with an entry for each shard in which it was watched."""
    found: dict[str, list[Entry]] = {nodeid: [] for nodeid, outcome in of(record).items() if outcome in FAILING}
    for entry in record["tests"]:
        if entry["symptom"]:
            found.setdefault(entry["nodeid"], []).append(entry)
    return found


def unwatched(record: Record) -> list[str]:
    return [nodeid for nodeid, entries in failures(record).items() if not entries]


def runs(record: Record) -> dict[str | None, dict[str, Any]]:
    """By an entry's `shard`, the run that it comes from."""
    return {None: record.get("run", {})} | {shard["name"]: shard["run"] for shard in record.get("shards", ())}


def has_tested_cause(entry: Entry) -> bool:
    return entry["cause"] not in (None, "inconclusive") and entry.get("basis") != "matched"


def causes_differ(one: Entry, other: Entry) -> bool:
    """An op that only one of them names is no difference: the other's search may have been cut short."""
    ops = {one["culprit"]["op"], other["culprit"]["op"]} - {None}
    return has_tested_cause(one) and has_tested_cause(other) and (one["cause"] != other["cause"] or len(ops) > 1)


def main_files(entry: Entry) -> list[str]:
    """For a short list of links. A picture comes first, since GitLab shows one attachment."""
    by_use = sorted(
        entry["artifacts"], key=lambda path: (path.count("/"), not path.endswith(".png"), "/verdict." not in path)
    )
    return by_use[:_MOST_FILES]


def for_reading(record: Record) -> Record:
    """With today's groups, and a name of its own for each entry of a test that is in several shards."""
    counts = collections.Counter(entry["nodeid"] for entry in record["tests"])
    entries = [
        {**entry, "nodeid": f"{entry['nodeid']} (on {entry['shard']})", "real_nodeid": entry["nodeid"]}
        if counts[entry["nodeid"]] > 1 and entry.get("shard")
        else entry
        for entry in record["tests"]
    ]
    return {**record, "tests": entries, "groups": groups.of(entries)}


def by_urgency(record: Record) -> list[tuple[groups.Group, list[Entry], bool]]:
    """Each group with its entries, and whether any is new since the baseline. Those come first."""
    shown, new = for_reading(record), set((record.get("baseline") or {}).get("new", ()))
    entries = {entry["nodeid"]: entry for entry in shown["tests"]}
    found = []
    for group in shown["groups"]:
        members = [entries[nodeid] for nodeid in group["nodeids"]]
        found.append((group, members, any(each.get("real_nodeid", each["nodeid"]) in new for each in members)))
    return sorted(found, key=lambda each: not each[2])
