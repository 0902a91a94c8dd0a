"""The command that finds the commit with which a failure began."""

from __future__ import annotations

import os
from pathlib import Path

from ..failures import relative
from ..trials import processes
from . import outcomes, rerun
from .folder import Record

_SECONDS = 10


def top_of(directory: Path) -> Path | None:
    """Of the git checkout. `git bisect run` starts its command there."""
    told = processes.output_of(["git", "-C", str(directory), "rev-parse", "--show-toplevel"], _SECONDS).rstrip("\n")
    return Path(told) if os.path.isabs(told) and os.path.isdir(told) else None


def add_commands(record: Record, folder: Path, top: Path | None, good: str | None) -> None:
    """`good` is the baseline's commit, which is of use only for a failure that the baseline did not have."""
    where = relative(str(folder.resolve()), str((top or Path.cwd()).resolve()))
    new = set((record.get("baseline") or {}).get("new", ()))
    runs = outcomes.runs(record)
    for entry in record["tests"]:
        if entry["symptom"] and (bad := runs.get(entry.get("shard"), {}).get("commit")):
            words = ["git", "bisect", "run", "gpudebug", "recheck", where, entry["nodeid"]]
            words += ["--shard", entry["shard"]] if entry.get("shard") else []
            is_known = good and good != bad and entry["nodeid"] in new
            start = f"{rerun.joined(['git', 'bisect', 'start', bad, str(good)])} && " if is_known else ""
            entry["bisect"] = start + rerun.joined(words)
