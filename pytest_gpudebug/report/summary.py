"""A record in a few lines for each cause, for the end of a run and for `gpudebug show`."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..quantities import plural
from . import comparison, github, groups, outcomes, progress, text, worst
from .folder import Entry, Record, read_redacted

_MOST_GROUPS = _MOST_OTHERS = 30
_MOST_MEMBERS = 3
_MOST_COMPARED = 10

Line = tuple[str, bool]
"""The text, and whether it is a heading."""


def lines(record: Record, folder: str, in_full: bool, everything: bool = False) -> Iterator[Line]:
    """`in_full`: no traceback has a verdict under it. `everything`: leave out no group and no test."""
    record = outcomes.for_reading(record)
    entries, found = {entry["nodeid"]: entry for entry in record["tests"]}, record["groups"]
    if (failures := sum(len(group["nodeids"]) for group in found)) > len(found):
        yield f"{failures:,} failures in {plural(len(found), 'group')}", True
    shown = found if in_full else found[:_MOST_GROUPS]
    for group in shown:
        for line, is_heading in _group(group, entries, folder, in_full, everything):
            yield textwrap.indent(line, "    " * bool(group["under"])), is_heading
    if rest := found[len(shown) :]:
        yield (
            f"and {sum(len(group['nodeids']) for group in rest):,} more failures, in {plural(len(rest), 'group')}",
            False,
        )
    # A test that did not fail has no traceback for its verdict to stand under.
    others = [entry for entry in record["tests"] if not entry["symptom"] and not worst.says_it_all(entry)]
    for entry in others if everything else others[:_MOST_OTHERS]:
        yield text.printable(entry["nodeid"]), True
        yield text.verdict(entry, folder), False
    if len(others) > _MOST_OTHERS and not everything:
        yield f"and {len(others) - _MOST_OTHERS:,} more with evidence", False
    yield from ((line, False) for line in worst.lines(record["tests"]))


def show(path: Path) -> str:
    return whole(read_redacted(path), str(path))


def whole(record: Record, folder: str) -> str:
    """For a reader who has not seen the run."""
    told = [] if outcomes.failures(record) else [("no failures", False)]
    told += lines(record, folder, True, everything=True)
    told += [(text.printable(f"{nodeid} failed, and has no verdict"), True) for nodeid in outcomes.unwatched(record)]
    return joined([*told, *of_baseline(record, everything=True)], record)


def joined(given: Iterable[Line], record: Record) -> str:
    told = ["\n" * is_heading + line for line, is_heading in given]
    return github.inert("\n".join([*told, *map(text.printable, progress.lines(record))]).lstrip("\n"))


def of_baseline(record: Record, everything: bool = False) -> Iterator[Line]:
    if problem := record.get("run", {}).get("baseline", {}).get("problem"):
        yield text.printable(f"gpudebug: {problem}"), True
    if not (found := record.get("baseline")):
        return
    yield f"since the baseline, {comparison.headline(found)}", True
    failures = outcomes.failures(record)
    listed = {
        "new": [_new(nodeid, failures.get(nodeid, [])) for nodeid in found["new"]],
        "grown": [f"{each['nodeid']}: {each['text']}" for each in found["growth"]],
        **{kind: found[kind] for kind in comparison.KINDS[1:]},
        "changed": [comparison.change_text(each) for each in found["changes"]],
    }
    for label, items in listed.items():
        shown = items if everything else items[:_MOST_COMPARED]
        yield from ((text.printable(f"  {label}: {item}"), False) for item in shown)
        if len(items) > len(shown):
            yield f"  {label}: and {len(items) - len(shown):,} more", False


def _new(nodeid: str, entries: list[Entry]) -> str:
    told = [nodeid]
    for entry in entries:
        told.append(text.headline(entry) + f" (on {entry.get('shard')})" * bool(entry.get("shard")))
        told += [f"bisect: {entry['bisect']}"] if entry.get("bisect") else []
    return "\n    ".join(told)


def _group(
    group: groups.Group, entries: dict[str, Entry], folder: str, in_full: bool, everything: bool
) -> Iterator[Line]:
    first, *others = (entries[nodeid] for nodeid in group["nodeids"])
    yield text.printable(first["nodeid"]) + f" and {len(others):,} more" * bool(others), True
    yield text.verdict(first, folder) if in_full else text.brief(first), False
    if not others:
        return
    yield f"  {groups.tally(group)}", False
    for entry in others if everything else others[:_MOST_MEMBERS]:
        culprit, how = entry["culprit"], f" ({entry['basis']})" if entry.get("basis") else ""
        is_elsewhere = culprit["line"] and any(culprit[part] != first["culprit"][part] for part in ("file", "line"))
        where = f", at {culprit['file']}:{culprit['line']}" if is_elsewhere else ""
        yield text.printable(f"    {entry['nodeid']}{how}{where}"), False
    if len(others) > _MOST_MEMBERS and not everything:
        yield f"    and {len(others) - _MOST_MEMBERS:,} more", False
