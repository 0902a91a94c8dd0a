"""The process's one recording, of the CPU and of every GPU."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from ....memory import host, snapshots
from ....memory.analysis import Analysis
from ....memory.holders import Index, Key, Owner
from ....memory.shortage import Refusal
from ....memory.snapshots import Block, Snapshot
from . import cpu, cuda, heap, roots

_cpu, _cuda = cpu.Recorder(), cuda.Recorder()
_cpu.on_gpu = _cuda.note_result
_RECORDERS: dict[str, cpu.Recorder | cuda.Recorder] = {"cpu": _cpu, "cuda": _cuda}
_running: set[str] = set()


@contextlib.contextmanager
def on(kinds: Sequence[str], max_events: int) -> Iterator[None]:
    """Inside another recording, it adds the kinds of device that are not yet recorded."""
    with contextlib.ExitStack() as stack:
        for kind in set(kinds) - _running:
            stack.enter_context(_RECORDERS[kind].on(max_events))
            _running.add(kind)
            stack.callback(_running.remove, kind)
        yield


def usual_kinds() -> tuple[str, ...]:
    """Following CPU tensors costs some microseconds an op, which a process that drives a GPU would notice."""
    return ("cuda",) if torch.cuda.is_initialized() else ("cpu", "cuda")


def kinds() -> set[str]:
    return _running


def why_blind() -> str | None:
    """Why the GPUs that there are cannot be recorded."""
    return cuda.why_blind() if torch.cuda.is_initialized() or torch.cuda.device_count() else None


def problem() -> str | None:
    return _cuda.problem


def get_limitation(owner: Owner, device: str) -> str | None:
    """Return why the figures of `owner` on `device` may be too low, or None."""
    if device == "cpu" and _cpu.may_have_missed_ops():
        return "eager ops at the graph breaks of a compiled function are not recorded"
    if device in owner.incomplete_devices:
        return "the allocator's history lacks some of the test's events; increase max_events"
    return None


@contextlib.contextmanager
def listening(
    on_refusal: Callable[[Refusal], None], on_limit: Callable[[str, Any, Any], None], limit: int | None
) -> Iterator[None]:
    """The listeners run inside the op, and must not raise."""
    for kind, recorder in _RECORDERS.items():
        recorder.on_refusal, recorder.on_limit = on_refusal, functools.partial(on_limit, kind)
        recorder.limit = math.inf if limit is None else limit
    try:
        yield
    finally:
        for recorder in _RECORDERS.values():
            recorder.on_refusal, recorder.on_limit, recorder.limit = _ignore, _ignore, math.inf


def _ignore(*args: object) -> None:
    pass


def raise_limit(kind: str, factor: float) -> None:
    recorder = _RECORDERS[kind]
    recorder.limit = factor * max(recorder.limit, *recorder.owner.peaks.values())


def switch(owner: Owner) -> None:
    """What is allocated from now on is `owner`'s."""
    _cpu.owner = owner
    _cuda.switch(owner)


def settle(exact: bool) -> None:
    """Bring the owner's peaks and blocks up to date."""
    _cuda.settle(exact)


def may_have_left(owner: Owner) -> bool:
    return bool(owner.held.get("cpu")) or _cuda.has_changed()


def blocks_of(owner: Owner) -> list[Block]:
    return _cpu.blocks_of(owner) + _cuda.blocks_of(owner)


def owners() -> dict[Key, Owner]:
    return _cpu.owners() | _cuda.owners()


def snapshot(kind: str, index: Index) -> Snapshot:
    if kind == "cpu":
        return _cpu.snapshot(index)
    if not torch.cuda.is_initialized():
        return {"segments": [], "device_traces": []}
    if why_blind():
        return snapshots.of_blocks(Block(*key, each.size) for key, each in index.items() if key[0].startswith("cuda"))
    return _cuda.snapshot()


def analyse(
    starts: Iterable[roots.Start],
    root: str = "",
    kinds: Collection[str] = ("cuda", "cpu"),
    only_for: Owner | None = None,
) -> Analysis:
    """Everything that is in use now. With `only_for`, libraries and tracebacks are searched for its blocks alone."""
    with host.limits_lifted():
        whose = owners()
        wanted = {key for key, owner in whose.items() if owner is only_for} if only_for else None
        index = heap.index(starts, wanted, whole_project=only_for is not None)
        # Not the one that gave the owners: the walk would have had to go through its events.
        taken = [snapshot(kind, index) for kind in ("cuda", "cpu") if kind in kinds]
        return Analysis(taken, index, whose, root, workspaces(), wanted)


def workspaces() -> frozenset[int]:
    return cuda.workspace_sizes() if torch.cuda.is_initialized() else frozenset()
