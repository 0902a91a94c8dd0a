"""Chooses the evidence that goes inside the page. The rest is only linked."""

from __future__ import annotations

import base64
import contextlib
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .folder import Entry, leaves

START = '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="generator" content="pytest-gpudebug">'

MOST_BYTES = 6 * 2**20
MOST_BYTES_PER_TEST = 2**20
MOST_BYTES_PER_TEXT = 64 * 2**10
MOST_BYTES_PER_PICTURE = 512 * 2**10
_GROUPS_IN_FULL = 20

# The first pattern that fits the name within the test's folder gives the section.
_SECTIONS = {
    "failure": r"failure\.txt",
    "cute": r"cute/.*",
    "docc": r"docc/.*",
    "tlparse": r"tlparse/.*",
    "modes": r"(compile|top-ops|(mem|race|init|sync)check)\.txt",
    "mismatch": r"(.*/)?(mismatch[^/]*\.(png|txt)|compare[^/]*\.txt)",
    "stacks": r".*(stacks|children|children-native|collectives)\.txt",
    "reproducer": r"repro\.py|bug-report\.md",
    "memory": r"(.*/)?memory(-\d+)?\.(html|txt)",
    "generated": r"generated(-\d+\.txt|\.diff)|.*(output_code\.py|_fusion\.txt)",
    "graphs": r"graph-\d+\.txt|(.*/)?(fx-[^/]*|autograd-graph)\.txt",
    "trials": r"trial-\d+\.txt",
    "verdict": r"verdict\.txt",
    "other": r".*",
}
_SECTION = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _SECTIONS.items()), re.DOTALL)
# The order in which sections get room. The page says all that verdict.txt does, and tlparse has pages of its own.
_RANKS = {
    name: rank
    for rank, names in enumerate(
        ("failure", "modes mismatch stacks reproducer", "memory generated graphs", "cute docc other", "trials")
    )
    for name in names.split()
}
_TEXTS = {"txt", "log", "md", "py", "diff", "mlir", "ptx", "sass", "ll", "c", "cpp", "cu", "h", "csv"}
_PICTURES = {"png": "image/png", "jpg": "image/jpeg", "jpeg": "image/jpeg"}

File = dict[str, Any]
"""`path`, `section`, `size` unless it is not a file of the folder, and `body` if it is inside the page."""


class Evidence:
    """`files` has a list for each entry. A file's `body` is an index into `bodies`, which equal files share."""

    def __init__(self, folder: Path, entries: Sequence[Entry], heads: Sequence[str]) -> None:
        self._root = os.path.join(os.path.realpath(folder), "")
        self._left = MOST_BYTES
        self._known: dict[tuple[tuple[str, str], ...], int] = {}
        self.bodies: list[dict[str, str]] = []
        self.files = [[self._describe(entry, path) for path in entry["artifacts"]] for entry in entries]
        shares = [MOST_BYTES_PER_TEST] * len(entries)
        for *_, test, number in sorted(self._wanted(entries, heads)):
            file = self.files[test][number]
            if 0 <= _cost(file) <= min(self._left, shares[test]) and (body := self._read(file)):
                shares[test] -= _cost(file)
                file["body"] = self._keep(body, _cost(file))

    def _describe(self, entry: Entry, path: str) -> File:
        found = _SECTION.fullmatch(path.removeprefix(f"{entry['evidence']}/"))
        file: File = {"path": path, "section": found and found.lastgroup}
        # A browser would take a backslash for a slash.
        if not leaves(path) and "\\" not in path:
            with contextlib.suppress(OSError, ValueError):
                if stat.S_ISREG((status := os.lstat(self._root + path)).st_mode):
                    file["size"] = status.st_size
        return file

    def _wanted(self, entries: Sequence[Entry], heads: Sequence[str]) -> list[tuple[int, ...]]:
        """The first groups' heads come whole. Then all heads share what is left, then other failures, then the rest."""
        places = {nodeid: place for place, nodeid in enumerate(heads)}
        wanted: list[tuple[int, ...]] = []
        for test, entry in enumerate(entries):
            place = places.get(entry["nodeid"], len(heads))
            tier = int(place >= _GROUPS_IN_FULL) if place < len(heads) else 2 if entry["symptom"] else 3
            wanted += (
                (tier, _RANKS[file["section"]], place, test, number)
                for number, file in enumerate(self.files[test])
                if "size" in file and file["section"] in _RANKS
            )
        return wanted

    def _read(self, file: File) -> dict[str, str] | None:
        # A folder on the way may be a link to somewhere else.
        if not (path := os.path.realpath(self._root + file["path"])).startswith(self._root):
            return None
        suffix = _suffix(file)
        try:
            with open(path, "rb") as stream:
                if suffix in _TEXTS and file["size"] > MOST_BYTES_PER_TEXT:
                    start = stream.read(MOST_BYTES_PER_TEXT // 2)
                    stream.seek(-MOST_BYTES_PER_TEXT // 2, os.SEEK_END)
                    end = stream.read(MOST_BYTES_PER_TEXT // 2)
                    start, end = start.rpartition(b"\n")[0] or start, end.partition(b"\n")[2] or end
                    return {"text": _decoded(start), "end": _decoded(end)}
                data = stream.read(file["size"])
        except OSError:
            return None
        if suffix in _PICTURES:
            return {"picture": f"data:{_PICTURES[suffix]};base64,{base64.b64encode(data).decode()}"}
        if suffix in _TEXTS:
            return {"text": _decoded(data)}
        return {"page": text} if (text := _decoded(data)).startswith(START) else None

    def _keep(self, body: dict[str, str], cost: int) -> int:
        index = self._known.setdefault(tuple(body.items()), len(self.bodies))
        if index == len(self.bodies):
            self.bodies.append(body)
        # Equal files are charged too, which bounds the reading.
        self._left -= cost
        return index


def _suffix(file: File) -> str:
    return str(file["path"].rpartition(".")[2].lower())


def _cost(file: File) -> int:
    """The bytes that showing it takes, or -1 if it cannot be shown."""
    size: int = file["size"]
    if (suffix := _suffix(file)) in _TEXTS:
        return min(size, MOST_BYTES_PER_TEXT)
    is_drawn = suffix in _PICTURES or (suffix == "html" and file["section"] == "memory")
    return size if is_drawn and size <= MOST_BYTES_PER_PICTURE else -1


def _decoded(data: bytes) -> str:
    return data.decode(errors="backslashreplace").replace("\r\n", "\n")
