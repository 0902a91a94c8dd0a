"""A record as Markdown. Whatever comes from a test is escaped, or stands in code."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Sequence

from . import comparison, groups, outcomes, progress, text, worst
from .folder import TOOL, Entry, Record

NAME = "summary.md"
MOST_BYTES = 2**20
"""GitHub shows nothing of a step's summary that is larger."""

_MOST_IN_FULL, _MOST_ITEMS, _LONGEST_LINE, _LONGEST_BLOCK = 30, 20, 500, 6000
_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$#!@:]")
_CUT = "The rest does not fit here. `gpudebug show` prints all of it.\n"
_TITLES = {
    "new": "New",
    "fixed": "Fixed",
    "unchanged": "Unchanged",
    "gone": "Gone: failed before, and did not run or was skipped",
}


def render(record: Record, folder: str, room: int = MOST_BYTES) -> str:
    """Whole blocks, as many as fit into `room` bytes. `folder` goes before the paths of evidence."""
    kept: list[str] = []
    room -= len(_CUT)
    for block in _blocks(record, folder):
        if (room := room - len(block.encode()) - 2) < 0:
            return "".join([*kept, _CUT]) if kept else ""
        kept.append(f"{block}\n\n")
    return "".join(kept)


def _blocks(record: Record, folder: str) -> Iterator[str]:
    counts = collections.Counter(outcomes.of(record).values())
    tally = ", ".join(f"{count:,} {outcome}" for outcome, count in sorted(counts.items())) or "no failures"
    yield f"<!-- {TOOL} -->\n## gpudebug: {_plain(tally)}"
    if shards := record.get("shards"):
        yield "Shards: " + ", ".join(_code(shard["name"]) for shard in shards[:100])
    yield from map(_plain, progress.lines(record))
    yield from _baseline(record)
    for place, (group, entries, is_new) in enumerate(outcomes.by_urgency(record)):
        if place < _MOST_IN_FULL:
            yield _group(group, entries, is_new, folder)
        else:
            yield f"- {_plain(text.headline(entries[0]))}: {_code(entries[0]['nodeid'])} ({groups.tally(group)})"
    if unwatched := outcomes.unwatched(record):
        yield "### Failures without a verdict\n\n" + _items([_code(nodeid) for nodeid in unwatched])
    if memory := "\n".join(worst.lines(record["tests"])):
        yield _folded("Memory", _fenced(memory))


def _baseline(record: Record) -> Iterator[str]:
    if problem := record.get("run", {}).get("baseline", {}).get("problem"):
        yield _plain(problem)
    if not (found := record.get("baseline")):
        return
    yield f"### Since the baseline, {comparison.headline(found)}"
    if found["new"]:
        yield f"**{_TITLES['new']}**\n\n" + _items([_code(nodeid) for nodeid in found["new"]])
    if found["growth"]:
        yield "**Growth**\n\n" + _items([f"{_code(each['nodeid'])}: {_code(each['text'])}" for each in found["growth"]])
    if found["changes"]:
        yield "**Changed**\n\n" + _items([_code(comparison.change_text(each)) for each in found["changes"]])
    for kind in comparison.KINDS[1:]:
        if found[kind]:
            yield _folded(f"{_TITLES[kind]} ({len(found[kind]):,})", _items([_code(each) for each in found[kind]]))


def _group(group: groups.Group, entries: list[Entry], is_new: bool, folder: str) -> str:
    first = entries[0]
    parts = [
        f"### {'New: ' * is_new}{_plain(text.headline(first))}",
        _code(first["nodeid"]) + (f" failed with {_code(first['failure'])}" if first.get("failure") else ""),
        _fenced(text.verdict(first, folder)),
    ]
    commands = [command for entry in entries if (command := entry.get("bisect"))]
    if is_new and commands:
        # Only that of a new failure can start from the baseline's commit.
        command = next((each for each in commands if each.startswith("git bisect start")), commands[0])
        parts += ["To find the commit:", _fenced(command)]
    if len(entries) > 1:
        members = [_code(each["nodeid"]) + f" ({_plain(each.get('basis') or 'not diagnosed')})" for each in entries]
        parts.append(_folded(groups.tally(group), _items(members)))
    return "\n\n".join(parts)


def _items(lines: Sequence[str]) -> str:
    rest = [f"and {len(lines) - _MOST_ITEMS:,} more"] * (len(lines) > _MOST_ITEMS)
    return "\n".join(f"- {line}" for line in (*lines[:_MOST_ITEMS], *rest))


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def _line(words: str) -> str:
    return clipped(text.printable(words).replace("\n", "\\n"), _LONGEST_LINE)


def _plain(words: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", _line(words))


def _code(words: str) -> str:
    return code_span(_line(words))


def _fenced(words: str) -> str:
    return code_block(clipped(text.printable(words), _LONGEST_BLOCK))


def code_span(words: str) -> str:
    ticks, pad = _ticks(words, 1), " " * ("`" in words or not words)
    return f"{ticks}{pad}{words}{pad}{ticks}"


def code_block(words: str, language: str = "text") -> str:
    ticks = _ticks(words, 3)
    return f"{ticks}{language}\n{words}\n{ticks}"


def _ticks(words: str, fewest: int) -> str:
    """More than the text has in a row, so that it cannot end its own code."""
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", words))])


def clipped(words: str, most: int) -> str:
    """The middle goes, since a verdict ends with its commands."""
    half = (most - 5) // 2
    return words if len(words) <= most else f"{words[:half]} ... {words[-half:]}"
