"""GitHub Actions: the step's summary, annotations, and keeping a test's text from being taken for a command."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..trials import events
from . import groups, markdown, outcomes, text
from .folder import Entry, Record

SUMMARY_VARIABLE, ACTIONS_VARIABLE = "GITHUB_STEP_SUMMARY", "GITHUB_ACTIONS"

# GitHub drops a step's further errors, and cuts a message at 4,096 characters.
_MOST_ANNOTATIONS, _LONGEST_MESSAGE, _LONGEST_TITLE = 10, 4000, 250
# The runner obeys `::name::` at the start of a line, after any blanks, and the older `##[name]` anywhere.
_COMMAND = re.compile(r"^[^\S\n]*(?=::)|##(?=\[)", re.MULTILINE)
_IN_MESSAGE = {ord(each): f"%{ord(each):02X}" for each in "%\r\n"}
_IN_PROPERTY = _IN_MESSAGE | {ord(each): f"%{ord(each):02X}" for each in ":,"}


def inert(words: str) -> str:
    """For a log. Also without GitHub's variables, which a container is often not given."""
    return _COMMAND.sub(r"\g<0>\\", words)


def add_summary(record: Record, folder: str) -> None:
    if not (name := os.environ.get(SUMMARY_VARIABLE)):
        return
    used = events.size_of(Path(name))
    # What is there may not end its last line.
    gap = "\n\n" * bool(used)
    if summary := markdown.render(record, folder, markdown.MOST_BYTES - used - len(gap)):
        with open(name, "ab") as file:
            file.write((gap + summary).encode())


def errors(record: Record, folder: str, root: Path) -> Iterator[str]:
    """An annotation for each group, on the guilty line."""
    if os.environ.get(ACTIONS_VARIABLE) != "true":
        return
    if (prefix := record["run"].get("prefix")) is None:
        prefix = os.path.relpath(root.resolve(), os.path.realpath(os.environ.get("GITHUB_WORKSPACE") or root))
    for group, (first, *others), _ in outcomes.by_urgency(record)[:_MOST_ANNOTATIONS]:
        title = markdown.clipped(inert(f"gpudebug: {text.headline(first)}"), _LONGEST_TITLE)
        properties = {**_place(first, root, prefix), "title": title}
        who = text.printable(first["nodeid"] + f" ({groups.tally(group)})" * bool(others) + f": {first['failure']}")
        message = markdown.clipped(inert(f"{who}\n{text.verdict(first, folder)}"), _LONGEST_MESSAGE)
        listed = ",".join(f"{name}={value.translate(_IN_PROPERTY)}" for name, value in properties.items())
        yield f"::error {listed}::{message.translate(_IN_MESSAGE)}"


def _place(entry: Entry, root: Path, prefix: str) -> dict[str, str]:
    """The first that lies in the repository: the culprit, the line that failed, the test's file."""
    for place in (entry["culprit"], entry.get("excerpt"), {"file": entry["nodeid"].partition("::")[0], "line": None}):
        if place and place["file"]:
            file = Path(os.path.normpath(os.path.join(prefix, os.path.relpath(root / place["file"], root))))
            if file.parts[:1] != ("..",):
                line = {"line": str(place["line"])} if place["line"] else {}
                return {"file": text.printable(file.as_posix()), **line}
    return {}
