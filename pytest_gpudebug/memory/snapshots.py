"""torch's allocator snapshots: reading anyone's safely, in every layout, and saving ours."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from ..quantities import size
from .sites import Frames

Snapshot = dict[str, Any]
"""As `torch.cuda.memory._snapshot()` gives it. Ours of the CPU also have `device_type`."""

MOST_BYTES = 2**30
MOST_ITEMS = 20_000_000
IN_USE = "active_allocated"
FREES = ("free_requested", "free_completed", "free")


class SnapshotError(ValueError):
    """The file is not an allocator snapshot, is damaged, or is too large."""


class Block(NamedTuple):
    device: str
    address: int
    size: int
    """As requested, before the allocator rounded it up."""
    frames: Frames = ()
    rounded: int = 0
    state: str = IN_USE
    in_graph_pool: bool = False

    @property
    def key(self) -> tuple[str, int]:
        return self.device, self.address


class Segment(NamedTuple):
    address: int
    size: int
    stream: int
    blocks: list[Block]


@dataclass
class Device:
    name: str
    segments: list[Segment] = field(default_factory=list)
    events: Sequence[Mapping[str, Any]] = ()

    def blocks(self) -> list[Block]:
        """Those in use."""
        return [block for segment in self.segments for block in segment.blocks if block.state == IN_USE]

    def totals(self) -> dict[str, int]:
        """As torch's `segsum` counts them: reserved is the sum of allocated, rounding and cached."""
        blocks = self.blocks()
        reserved, rounded = sum(each.size for each in self.segments), sum(each.rounded for each in blocks)
        allocated = sum(each.size for each in blocks)
        free = (block.rounded for each in self.segments for block in each.blocks if block.state == "inactive")
        return {
            "segments": len(self.segments),
            "reserved": reserved,
            "allocated": allocated,
            "rounding": rounded - allocated,
            "cached": reserved - rounded,
            "largest_cached": max(free, default=0),
        }


def devices(snapshot: Any) -> list[Device]:
    """Those that have segments or events."""
    snapshot = as_dict(snapshot)
    found: dict[int, Device] = {}

    def device(index: int) -> Device:
        name = "cpu" if snapshot.get("device_type") == "cpu" else f"cuda:{index:d}"
        return found.get(index) or found.setdefault(index, Device(name))

    with checked():
        traces = snapshot.get("device_traces") or []
        # A small file can refer to one list a million times over.
        if sum(len(each["blocks"]) for each in snapshot["segments"]) + sum(map(len, traces)) > MOST_ITEMS:
            raise SnapshotError(f"it has more than {MOST_ITEMS:,} blocks and events")
        for segment in snapshot["segments"]:
            home = device(segment.get("device", 0))
            home.segments.append(_segment(home.name, segment))
        for index, events in enumerate(traces):
            # Taking a snapshot leaves an event on every device.
            if any(each["action"] != "snapshot" for each in events):
                device(index).events = events
    return [found[index] for index in sorted(found)]


def _segment(device: str, segment: Mapping[str, Any]) -> Segment:
    start = address = int(segment["address"])
    pooled, blocks = any(segment.get("segment_pool_id", ())), []
    for block in segment["blocks"]:
        # Before torch 2.1 a block had a history, and no address.
        old = block["history"][0] if block.get("history") else {}
        rounded = int(block["size"])
        requested = int(old.get("real_size", block.get("requested_size", rounded)))
        frames = block.get("frames") or old.get("frames") or ()
        blocks.append(Block(device, address, requested, frames, rounded, str(block["state"]), pooled))
        address += rounded
    # A free block keeps the size that was last asked of it.
    too_large = any(not 0 <= each.size <= each.rounded for each in blocks if each.state == IN_USE)
    if too_large or address - start != segment["total_size"]:
        raise SnapshotError(f"it is damaged: the blocks of the segment at {start:#x} do not add up to its size")
    return Segment(start, address - start, int(segment.get("stream", 0)), blocks)


def of_blocks(blocks: Iterable[Block]) -> Snapshot:
    """For an allocator that caches nothing: each block is a segment."""
    segments: list[dict[str, Any]] = []
    for device, address, count, frames, *_ in sorted(blocks, key=lambda block: block.address):
        block = {"address": address, "size": count, "requested_size": count, "state": IN_USE, "frames": frames or []}
        where = {"device": int(device.partition(":")[2] or 0), "address": address, "stream": 0, "segment_type": "large"}
        segments.append(
            {**where, "total_size": count, "allocated_size": count, "active_size": count, "blocks": [block]}
        )
    # PyTorch's viewer needs a list for each device.
    last = max((each["device"] for each in segments), default=0)
    return {"segments": segments, "device_traces": [[] for _ in range(last + 1)]}


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Around code that reads a snapshot's parts. Checking each of them first would double the time."""
    try:
        with gc_paused():
            yield
    except SnapshotError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        problem = f"a part lacks {error}" if isinstance(error, KeyError) else f"a part has a wrong value ({error})"
        raise SnapshotError(f"it is damaged: {problem}") from error


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Making a million objects would set off collections that free nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise SnapshotError(f"it is not an allocator snapshot: it asks for {module}.{name}, which was not loaded")


def load(path: str | os.PathLike[str]) -> Snapshot:
    """Read a snapshot from a pickle. Nothing but lists, dicts, text and numbers is built, so no code in it runs."""
    with open(path, "rb") as file:
        if (length := os.fstat(file.fileno()).st_size) > MOST_BYTES:
            raise SnapshotError(f"it has {size(length)}, and the limit is {size(MOST_BYTES)}")
        if not (start := file.peek(2)[:2]).startswith(pickle.PROTO):
            what = {b"": "it is empty", b"PK": "it is a zip file, as torch.save writes"}.get(start, "it is no pickle")
            raise SnapshotError(f"it is not an allocator snapshot: {what}")
        try:
            with gc_paused():
                loaded = _PlainUnpickler(file).load()
        except SnapshotError:
            raise
        except Exception as error:
            raise SnapshotError(f"it is damaged or cut short: {str(error) or type(error).__name__}") from None
    return as_dict(loaded)


def as_dict(given: object) -> Snapshot:
    """`torch.cuda.memory_snapshot()` gives the segments alone."""
    snapshot = {"segments": given} if isinstance(given, list) else given
    if not isinstance(snapshot, dict) or not isinstance(snapshot.get("segments"), list):
        raise SnapshotError("it is not an allocator snapshot: it has no list of segments")
    return snapshot


def save(snapshot: Snapshot, path: str | os.PathLike[str]) -> None:
    """Equal stacks are written once, which makes the file several times smaller and changes nothing in it."""
    by_identity: dict[tuple[int, ...], Frames] = {}
    by_value: dict[str, Frames] = {}

    def shared(part: Mapping[str, Any]) -> Mapping[str, Any]:
        if "history" in part:
            return {**part, "history": list(map(shared, part["history"]))}
        if not (frames := part.get("frames")):
            return part
        # torch now makes one object for each distinct frame, so few stacks need to be compared by value.
        if (key := tuple(map(id, frames))) not in by_identity:
            by_identity[key] = by_value.setdefault(repr(frames), frames)
        return {**part, "frames": by_identity[key]}

    with gc_paused(), open(path, "wb") as file:
        segments = [{**shared(each), "blocks": list(map(shared, each["blocks"]))} for each in snapshot["segments"]]
        traces = [list(map(shared, events)) for events in snapshot.get("device_traces", ())]
        # PyTorch's viewer reads no later protocol.
        pickle.dump({**snapshot, "segments": segments, "device_traces": traces}, file, protocol=4)
