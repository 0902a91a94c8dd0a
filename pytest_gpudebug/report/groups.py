"""Which failures have one cause."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from ..messages import compute_group_text
from ..quantities import plural
from .folder import Entry

Group = dict[str, Any]

_OF_THE_OP = {("inductor", "lowerings"), ("decomposition", "decomposition")}


def is_of_the_op(cause: str, subsystem: str | None, op: str | None) -> bool:
    """Whether the fault is that op's wherever it is used. A pass that is wrong merely meets an op at some line."""
    return op is not None and ((cause, subsystem) in _OF_THE_OP or cause in ("backend", "custom_op", "rng"))


def key_of(entry: Entry, path: object = None, group_text: str | None = None) -> str:
    """Equal for one cause, on any machine. Failures with no culprit go by `path`, or else each stands alone."""
    cause, culprit = entry["cause"], entry["culprit"]
    subsystem, op, file, line, test = (culprit[part] for part in ("subsystem", "op", "file", "line", "test"))
    if test:
        parts = [test]
    elif (part := culprit.get("part")) and subsystem != "lowerings":
        # One of torch's own passes does many things, and may be wrong in two.
        parts = [subsystem, part, "custom" in part or op]
    elif is_of_the_op(cause, subsystem, op):
        parts = [
            subsystem,
            part or op,
            entry["symptom"] == "exception",
            cause == "backend" and not subsystem and [*entry["ladder"]][:1],
        ]
    elif subsystem == "any_op":
        parts = [entry["summary"]]
    elif line:
        untested = cause in ("not_compiler", "inconclusive") and not op
        if group_text is None:
            # An entry has the test's parameters only in its id.
            parameter_ids = entry["nodeid"].partition("[")[2].removesuffix("]").split("-")
            group_text = compute_group_text(entry.get("failure") or "", parameter_ids)
        parts = [subsystem, op, file, line, untested and group_text]
    else:
        parts = [subsystem, (subsystem == "toolchain" and entry["notes"][:1]) or path or entry["nodeid"]]
    return hashlib.sha256(json.dumps([cause, *parts]).encode()).hexdigest()[:12]


def of(entries: Iterable[Entry]) -> list[Group]:
    """The largest first, each with a test that was diagnosed in full at its head. Victims follow the guilty test."""
    members: dict[str, list[Entry]] = {}
    for entry in (entry for entry in entries if entry["symptom"]):
        members.setdefault(entry.get("group") or key_of(entry), []).append(entry)
    groups = [_group(key, each) for key, each in sorted(members.items(), key=lambda each: -len(each[1]))]
    home = {nodeid: place for place, group in enumerate(groups) if not group["test"] for nodeid in group["nodeids"]}
    places = {}
    for place, group in enumerate(groups):
        group["under"] = groups[home[group["test"]]]["id"] if group["test"] in home else None
        places[group["id"]] = home.get(group["test"], place), group["under"] is not None
    return sorted(groups, key=lambda group: places[group["id"]])


def _group(key: str, entries: list[Entry]) -> Group:
    first = min(entries, key=lambda entry: (entry.get("basis") != "diagnosed", bool(entry.get("like"))))
    nodeids = [first["nodeid"], *(entry["nodeid"] for entry in entries if entry is not first)]
    by_basis = {
        basis: [entry["nodeid"] for entry in entries if entry.get("basis") == basis]
        for basis in ("diagnosed", "confirmed", "matched")
    }
    about = {"id": key, "cause": first["cause"], "summary": first["summary"], "test": first["culprit"]["test"]}
    return {**about, "nodeids": nodeids, **by_basis}


def tally(group: Group) -> str:
    """Such as `100 tests: 1 diagnosed, 4 confirmed, 95 only matched`."""
    counts = {"diagnosed": group["diagnosed"], "confirmed": group["confirmed"], "only matched": group["matched"]}
    how = ", ".join(f"{len(nodeids):,} {name}" for name, nodeids in counts.items() if nodeids)
    return plural(len(group["nodeids"]), "victim" if group["test"] else "test") + f": {how}" * bool(how)
