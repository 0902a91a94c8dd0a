"""Who holds the memory of a process, on CUDA or on the CPU, outside pytest as well.

    with memory.recording():
        train()
        memory.capture("evidence")

Reading a snapshot needs no torch.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..defaults import DEFAULT_MAX_EVENTS
from .analysis import Analysis
from .holders import Holder, Index, Key
from .snapshots import Snapshot, SnapshotError, load

__all__ = [
    "Analysis",
    "Holder",
    "SnapshotError",
    "attribute",
    "capture",
    "load",
    "recording",
    "snapshot",
    "start",
    "stop",
    "supported",
    "tensor_index",
    "write",
]

_KINDS = ("cpu", "cuda")

_started = contextlib.ExitStack()


def supported(device: object = None) -> bool:
    """Whether allocations can be recorded on this device: "cpu", "cuda", "cuda:1", 1 or a torch.device."""
    if importlib.util.find_spec("torch") is None or (kind := _name(device).partition(":")[0]) not in ("", *_KINDS):
        return False
    if kind != "cuda":
        return True
    from ..stacks.torch.memory import cuda

    return cuda.can_record(int(_name(device).partition(":")[2] or 0))


@contextlib.contextmanager
def recording(device: object = None, max_events: int = DEFAULT_MAX_EVENTS) -> Iterator[None]:
    """Record where memory is allocated, and the last `max_events` events of each device.

    Without a device: every GPU, and the CPU too unless CUDA has started. Recordings may be nested.
    """
    from ..stacks.torch.memory import recording

    if max_events < 0:
        raise ValueError(f"max_events must be 0 or more, not {max_events}")
    if not supported(device):
        raise RuntimeError(f"allocations on {_name(device)} cannot be recorded in this process")
    with recording.on(recording.usual_kinds() if device is None else [_kind(device)], max_events):
        yield


def start(device: object = None, max_events: int = DEFAULT_MAX_EVENTS) -> None:
    """As `recording`, until `stop`."""
    _started.enter_context(recording(device, max_events))


def stop() -> None:
    _started.close()


def tensor_index(device: object = None) -> Index:
    """Each live storage's holder, by its device and address. The index refers to no tensor."""
    from ..stacks.torch.memory import heap, roots

    return _only(heap.index(roots.running()), device)


def snapshot(device: object = None) -> Snapshot:
    """In torch's format: of every GPU if CUDA has started, else of the CPU tensors that were recorded."""
    from ..stacks.torch.memory import recording

    return recording.snapshot(recording.usual_kinds()[0] if device is None else _kind(device), {})


def attribute(snapshot: Any, index: Mapping[Key, Holder] | None = None) -> Analysis:
    """Join a snapshot's blocks to the tensors of an index that was made at the same moment."""
    return Analysis([snapshot], index)


def write(folder: str | os.PathLike[str], snapshot: Any, index: Mapping[Key, Holder] | None = None) -> list[Path]:
    """Save a snapshot with its analysis as text, as JSON and as a page. No file is overwritten."""
    from . import files

    return files.write(attribute(snapshot, index), Path(folder))


def capture(folder: str | os.PathLike[str], device: object = None) -> list[Path]:
    """`write` for this moment, of every kind of device or of one."""
    from ..stacks.torch.memory import recording, roots
    from . import files

    return files.write(
        recording.analyse(roots.running(), kinds=_KINDS if device is None else [_kind(device)]), Path(folder)
    )


def _name(device: object) -> str:
    return "" if device is None else f"cuda:{device}" if isinstance(device, int) else str(device).strip().lower()


def _kind(device: object) -> str:
    if (kind := _name(device).partition(":")[0]) not in _KINDS:
        raise ValueError(f"the device must be the CPU or a CUDA device, not {device!r}")
    return kind


def _only(index: Index, device: object) -> Index:
    if device is None:
        return index
    wanted = {_name(device), "cpu"} if _kind(device) == "cpu" else {_name(device)}
    return {key: each for key, each in index.items() if key[0] in wanted or key[0].partition(":")[0] in wanted}
