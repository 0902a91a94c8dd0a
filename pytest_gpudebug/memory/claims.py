"""Whose each block is, from snapshots taken between tests. CUDA's allocator does not know."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from .holders import Key, Owner
from .snapshots import FREES, Block, Device

_NOBODY = Owner("")


class Claims:
    def __init__(self) -> None:
        self._known: dict[Key, tuple[Block, Owner]] = {}

    def update(
        self, devices: Sequence[Device], owner: Owner, allocations: Mapping[str, int], workspaces: Collection[int]
    ) -> None:
        """`owner` made the last so many `allocations` on each device. The history may have lost the first of them."""
        known, self._known = self._known, {}
        for device in devices:
            blocks, count = {each.key: each for each in device.blocks()}, allocations.get(device.name, 0)
            events, is_whole = _last(device.events, count)
            recent = {each["addr"] for each in events if each["action"] == "alloc"}
            # A test that left as much as it freed gave no cause for a snapshot, so its block only shows now.
            replaced = {block.size for key, (block, _) in known.items() if not _same(block, blocks.get(key))}
            for key, block in blocks.items():
                if block.address in recent:
                    self._known[key] = block, owner
                elif key in known and _same(known[key][0], block):
                    self._known[key] = known[key]
                else:
                    self._known[key] = block, _NOBODY if is_whole or block.size in replaced else owner
            lasting = {each.address for each in blocks.values() if each.size in workspaces}
            peaks = owner.at_peak.get(device.name, []), _at_peak(device.name, events, lasting)
            owner.at_peak[device.name] = max(peaks, key=lambda found: sum(each.size for each in found))

    def blocks_of(self, owner: Owner) -> list[Block]:
        return [block for block, its in self._known.values() if its is owner]

    def owners(self) -> dict[Key, Owner]:
        return {key: owner for key, (_, owner) in self._known.items()}


def compute_peak(events: Sequence[Mapping[str, Any]], allocation_count: int, current_bytes: int) -> tuple[int, bool]:
    """Return the device's peak since `allocation_count` allocations ago, and whether `events` has all of them.

    The replay goes backwards from `current_bytes`, so with events missing the result is still a lower bound.
    """
    events, is_complete = _last(events, allocation_count)
    peak = current_bytes
    for event in reversed(events):
        if event["action"] == "alloc":
            peak = max(peak, current_bytes)
            current_bytes -= event["size"]
        # The allocator's counters keep a block until every stream has finished with it.
        elif event["action"] == "free_completed":
            current_bytes += event["size"]
    return peak, is_complete


def _last(events: Sequence[Mapping[str, Any]], allocations: int) -> tuple[Sequence[Mapping[str, Any]], bool]:
    """The events from that many allocations ago, and whether all are there."""
    places = [place for place, event in enumerate(events) if event["action"] == "alloc"]
    if allocations > len(places):
        return events, False
    return events[places[-allocations] :] if allocations else (), True


def _at_peak(device: str, events: Sequence[Mapping[str, Any]], left_out: Collection[int]) -> list[Block]:
    """Of the blocks that these events allocate. The counters are net, so a free of an older block hides as much."""
    last = {event["addr"]: event for event in events if event["action"] == "alloc" and event["addr"] in left_out}

    def replay(count: int) -> tuple[int, Collection[Mapping[str, Any]]]:
        live: dict[int, Mapping[str, Any]] = {}
        held = peak = until = 0
        for place, event in enumerate(events[:count], 1):
            if event["action"] == "alloc" and last.get(event["addr"]) is not event:
                live[event["addr"]] = event
                if (held := held + event["size"]) > peak:
                    peak, until = held, place
            elif event["action"] in FREES and event["addr"] in live:
                held -= live.pop(event["addr"])["size"]
        return until, live.values()

    return [Block(device, e["addr"], e["size"], e.get("frames", ())) for e in replay(replay(len(events))[0])[1]]


def _same(old: Block, new: Block | None) -> bool:
    return new is not None and old.size == new.size and old.frames == new.frames
