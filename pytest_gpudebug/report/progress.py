"""What has happened since report.json was last written, so that a run that is killed can still be read."""

from __future__ import annotations

import collections
from pathlib import Path
from typing import Any

from ..trials import events

NAME = ".gpudebug-progress.jsonl"


def merged(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The record of an unfinished run, with its latest entries, its counts and the tests that it was in."""
    entries = {entry["nodeid"]: entry for entry in record["tests"]}
    running: list[str] = []
    counts: collections.Counter[str] = collections.Counter()
    results = dict(record.get("results", {}))
    for event in events.read(folder / NAME):
        if event["event"] == "began":
            running.append(event["nodeid"])
        elif event["event"] == "ended":
            counts[event["outcome"]] += 1
            results[event["nodeid"]] = event["outcome"]
            if event["nodeid"] in running:
                running.remove(event["nodeid"])
        elif event["event"] == "entry":
            entries[event["entry"]["nodeid"]] = event["entry"]
    state = {"counts": dict(counts), "running": running}
    run = {**record.get("run", {}), "counts": state["counts"]}
    return {**record, "run": run, "tests": list(entries.values()), "results": results, "unfinished": state}


def lines(record: dict[str, Any]) -> list[str]:
    states = {f"The shard {shard['name']}": shard["run"].get("unfinished") for shard in record.get("shards", ())}
    told = []
    for who, state in {"The run": record.get("unfinished"), **states}.items():
        if state:
            counts = ", ".join(f"{count} {outcome}" for outcome, count in sorted(state["counts"].items()))
            told.append(f"{who} was killed, or is still going. So far: {counts or 'no test has ended'}.")
            told += [f"It was in {nodeid}" for nodeid in dict.fromkeys(state["running"])]
    return told
