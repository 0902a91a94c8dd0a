"""What has changed between two runs: failures, the figures of passing tests, and the environment."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ..quantities import size
from . import outcomes
from .folder import Entry, Record

Comparison = dict[str, Any]
_Figures = dict[tuple[str, str], float]
"""By what is counted, and where."""

KINDS = ("new", "fixed", "unchanged", "gone")
_COUNTS = {"graph_breaks": "graph breaks", "recompiles": "recompiles", "recompile_limit": "recompile limits hit"}
_PEAK, _SPILLS, _ALL_KERNELS = "peak memory", "spills", " of all kernels"
# Workspaces and the allocator's rounding move a peak by less.
_NOISE_SHARE, _NOISE_BYTES = 0.1, 64 * 2**10

_SESSION_NODEID = "<session>"


def of(old: Record, new: Record) -> Comparison:
    before, now, results = outcomes.failures(old), outcomes.failures(new), outcomes.of(new)
    passed = {nodeid for nodeid, outcome in results.items() if outcome == "passed"}
    # A file that could not be collected has no outcome of its own once it can.
    passed |= {nodeid.partition("::")[0] for nodeid in passed}
    found: Comparison = {kind: [] for kind in KINDS}
    for nodeid, entries in now.items():
        is_new = nodeid not in before or any(_has_new_cause(entry, before[nodeid]) for entry in entries)
        found["new" if is_new else "unchanged"].append(nodeid)
    for nodeid in before:
        if nodeid not in now:
            found["fixed" if nodeid in passed else "gone"].append(nodeid)
    # A run that was killed has not shown that its remaining tests pass.
    if new.get("unfinished") or any(shard["run"].get("unfinished") for shard in new.get("shards", ())):
        found["new"] += [_SESSION_NODEID] * (_SESSION_NODEID not in found["new"])
    earlier = _figures_of_passing(old)
    growth = [
        each
        for nodeid, figures in _figures_of_passing(new).items()
        if nodeid not in now
        for each in _growth(nodeid, earlier.get(nodeid, {}), figures)
    ]
    return _whole(found, growth, list(_changes(old, new)))


def joined(parts: Sequence[Comparison], failing: set[str]) -> Comparison:
    """Of shards, to each of which the failures of the others are gone."""
    found: Comparison = {}
    placed: set[str] = set()
    for kind in ("new", "unchanged", "fixed", "gone"):
        nodeids = dict.fromkeys(nodeid for part in parts for nodeid in part[kind] if nodeid not in placed)
        found[kind] = [nodeid for nodeid in nodeids if kind in ("new", "unchanged") or nodeid not in failing]
        placed.update(nodeids)
    growth = {(each["nodeid"], each["text"]): each for part in parts for each in part["growth"]}
    changes = {change_text(each): each for part in parts for each in part["changes"]}
    return _whole(found, list(growth.values()), list(changes.values()))


def headline(found: Comparison) -> str:
    counts = [f"{len(found[kind]):,} {kind}" for kind in KINDS if found[kind] or kind != "gone"]
    grown = len({each["nodeid"] for each in found["growth"]})
    verdict = "a regression" if found["is_regression"] else "no regression"
    growth = f"; growth in {grown:,} that still pass{'es' * (grown == 1)}" if grown else ""
    return f"{verdict}: {', '.join(counts)}{growth}"


def change_text(change: dict[str, Any]) -> str:
    return f"{change['what']}: {change['old'] or 'none'} -> {change['new'] or 'none'}"


def _whole(found: Comparison, growth: list[dict[str, Any]], changes: list[dict[str, Any]]) -> Comparison:
    return {**found, "growth": growth, "changes": changes, "is_regression": bool(found["new"] or growth)}


def _has_new_cause(entry: Entry, earlier: list[Entry]) -> bool:
    return bool(earlier) and all(outcomes.causes_differ(entry, each) or _how(entry) != _how(each) for each in earlier)


def _how(entry: Entry) -> tuple[str, str]:
    """The symptom, and the class of an exception."""
    return entry["symptom"], (entry.get("failure") or "").partition(":")[0] * (entry["symptom"] == "exception")


def _figures_of_passing(record: Record) -> dict[str, _Figures]:
    """Of a test in several shards, the highest."""
    found: dict[str, _Figures] = {}
    for entry in record["tests"]:
        if entry["outcome"] == "passed":
            figures = found.setdefault(entry["nodeid"], {})
            for key, value in _figures(entry.get("facts", {})).items():
                figures[key] = max(value, figures.get(key, 0))
    return found


def _figures(facts: dict[str, Any]) -> _Figures:
    compiled, memory = facts.get("compile", {}), facts.get("memory", {})
    found: _Figures = {(what, ""): len(compiled[key]) for key, what in _COUNTS.items() if key in compiled}
    peaks = {device: each["peak"] for device, each in memory.get("devices", {}).items()}
    peaks |= {memory.get("device"): memory["peak"]} if "peak" in memory else {}
    found |= {(_PEAK, f" on {device}"): peak for device, peak in peaks.items()}
    for build in facts.get("cute", {}).get("builds", ()):
        on = f" on {build.get('arch')}"
        for kernel in build.get("kernels", ()):
            if (spilled := kernel.get("spill_bytes")) is not None:
                key, total = (_SPILLS, f" of {kernel.get('function')}{on}"), (_SPILLS, _ALL_KERNELS + on)
                more = max(spilled - found.get(key, 0), 0)
                found[key], found[total] = found.get(key, 0) + more, found.get(total, 0) + more
    return found


def _growth(nodeid: str, before: _Figures, now: _Figures) -> Iterator[dict[str, Any]]:
    grown = [key for key, value in now.items() if key in before and value > before[key] + _noise(key[0], before[key])]
    # The sum is there to catch a kernel that is new or has another name.
    names_kernel = any(what == _SPILLS and not where.startswith(_ALL_KERNELS) for what, where in grown)
    for what, where in grown:
        if not (names_kernel and where.startswith(_ALL_KERNELS)):
            old, new = before[what, where], now[what, where]
            shown = [size(each) if what in (_PEAK, _SPILLS) else str(each) for each in (old, new)]
            yield {
                "nodeid": nodeid,
                "what": what,
                "old": old,
                "new": new,
                "text": f"{what}{where}: {' -> '.join(shown)}",
            }


def _noise(what: str, value: float) -> float:
    return max(value * _NOISE_SHARE, _NOISE_BYTES) if what == _PEAK else 0


def _changes(old: Record, new: Record) -> Iterator[dict[str, Any]]:
    before, now = _environment(old), _environment(new)
    # What an earlier release did not record has not changed.
    for section in (section for section in now if section in before):
        for what in sorted(before[section].keys() | now[section].keys()):
            was, has = (" | ".join(sorted(each[section].get(what, ()))) or None for each in (before, now))
            if was != has and not (what == "torch" and _is_one_torch(was, has)):
                yield {"what": what, "old": was, "new": has}


def _is_one_torch(one: str | None, other: str | None) -> bool:
    """A run that never loaded torch has no version of it, or that of its package, which may lack the `+cu128`."""
    return not (one and other) or one.startswith(f"{other}+") or other.startswith(f"{one}+")


def _environment(record: Record) -> dict[str, dict[str, set[str]]]:
    """By section and name, the values that the shards have."""
    found: dict[str, dict[str, set[str]]] = {}
    for part in record.get("shards") or [record]:
        for section, content in part.get("environment", {}).items():
            values = found.setdefault(section, {})
            for name, value in (content if isinstance(content, dict) else {section: content}).items():
                if value not in (None, []):
                    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
                    values.setdefault(name, set()).add(text)
    return found
