"""The tests that take most memory and leave most behind, from the record."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..quantities import size
from .folder import Entry
from .text import printable

_TESTS, _HOLDERS = 5, 3


def says_it_all(entry: Entry) -> bool:
    """Whether the entry has nothing but its figures."""
    more = entry["symptom"] or entry["notes"] or entry["evidence"]
    return not more and list(entry.get("facts", ())) == ["memory"]


def lines(entries: Sequence[Entry]) -> Iterator[str]:
    measured = [
        (each["nodeid"], facts) for each in entries if "peak" in (facts := each.get("facts", {}).get("memory", {}))
    ]
    for figure, title, none in (
        ("peak", "highest peaks", "allocated any on the devices that were watched"),
        ("retained", "most left behind", "left any behind"),
    ):
        ranked = sorted((each for each in measured if each[1][figure]), key=lambda each: -each[1][figure])
        if measured:
            yield (
                f"memory, {title} ({len(ranked):,} of {len(measured):,} tests):"
                if ranked
                else f"memory: no test {none}"
            )
        for nodeid, facts in ranked[:_TESTS]:
            yield printable(f"{size(facts[figure]):>11}  {facts['device']}  {nodeid}")
            for holder in facts["holders"][:_HOLDERS] if figure == "retained" else ():
                yield printable(f"{'':>13}{size(holder['bytes'])}: {holder['text']}")
