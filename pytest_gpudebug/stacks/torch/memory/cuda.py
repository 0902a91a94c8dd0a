"""The CUDA allocator's own history and counters, on every device. Nothing here starts CUDA."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ....memory import snapshots
from ....memory.claims import Claims, compute_peak
from ....memory.holders import Key, Owner
from ....memory.shortage import Refusal
from ....memory.snapshots import Block, Snapshot
from ... import hooks
from ..unobserved import untraced
from .stacks import Stacks

_PEAK_RESETS = ("torch._C:_cuda_resetPeakMemoryStats", "torch._C:_accelerator_resetPeakStats")
_TOTAL_RESETS = ("torch._C:_cuda_resetAccumulatedMemoryStats", "torch._C:_accelerator_resetAccumulatedStats")
_RECORDERS = ("torch._C:_cuda_record_memory_history", "torch._C:_cuda_record_memory_history_legacy")
# cuBLAS before and from Hopper on, cuBLASLt, and their counterparts on ROCm.
_WORKSPACES = (8_519_680, 2**25, 2**20, 2**27, 76 * 2**20)


class _Counters(NamedTuple):
    bytes: int = 0
    blocks: int = 0
    allocations: int = 0
    peak: int = 0


class Recorder:
    """The counters cost microseconds, so a snapshot is taken only when they cannot answer.

    The counters belong to the project, and are never reset here. While the peak counter still shows a peak from before
    the current owner, the owner's peak comes from the history.
    """

    def __init__(self) -> None:
        self.owner = Owner("")
        self.limit: float = math.inf
        self.on_limit: Callable[[Any, Any], None] = lambda op, tensor: None
        self.on_refusal: Callable[[Refusal], None] = lambda refusal: None
        self.problem: str | None = None
        self._max_events: int | None = None
        self._stack = contextlib.ExitStack()
        self._claims = Claims()
        self._at_switch: dict[str, _Counters] = {}
        self._claimed: dict[str, _Counters] = {}
        """The counters at the last snapshot."""
        self._hidden_peaks: set[str] = set()
        """The devices on which the owner has allocated below an earlier peak since the last snapshot."""
        self._resolved_counts: dict[str, int] = {}
        """The number of allocations on each device up to which the owner's peak is known."""
        self._reset_counts: collections.Counter[str] = collections.Counter()
        """The allocations that the project has removed from torch's totals."""
        self._at_most = 0
        """What the owner can have on any device, going by the results seen since the counters were read."""
        self._waits = self._observes = self._counts = self._owns_history = False

    @contextlib.contextmanager
    def on(self, max_events: int) -> Iterator[None]:
        self._max_events, self.problem = max(1, max_events), None
        try:
            if torch.cuda.is_initialized():
                self._start()
            elif not self._waits:
                self._waits = True
                torch.cuda._lazy_call(self._start)
            yield
        finally:
            self._max_events, self._counts, self.owner = None, False, Owner("")
            self._stack.close()
            if self._owns_history:
                self._owns_history = False
                torch.cuda.memory._record_memory_history(None)

    @untraced
    def _start(self) -> None:
        """Also called from within CUDA's start, before its first allocation."""
        if self._max_events is None:
            return
        try:
            self.problem = why_blind()
            if not self.problem:
                self._record(self._max_events)
        except Exception as error:
            # Raised from here, it would keep CUDA from starting.
            self.problem, self._counts = repr(error), False

    def _record(self, max_events: int) -> None:
        if not self._observes:
            # It cannot be detached.
            self._observes = True
            torch._C._cuda_attach_out_of_memory_observer(self._observe)
        # A project that records for itself keeps its own settings.
        if not torch._C._cuda_isHistoryEnabled():
            record = torch.cuda.memory._record_memory_history
            record("all", context="alloc", stacks="python", max_entries=max_events, clear_history=True)
            self._owns_history = True
        self._counts = True
        self._begin_stretch()
        wrappers = {_PEAK_RESETS: self._keep_peak, _TOTAL_RESETS: self._keep_totals, _RECORDERS: self._give_up_history}
        for names, wrapper in wrappers.items():
            for name in names:
                self._stack.callback(hooks.around(name, wrapper))

    def switch(self, owner: Owner) -> None:
        self.settle(exact=False)
        for name, now in self._read().items():
            self.owner.held[name] = max(0, self._held(name, now.bytes))
        self.owner = owner
        self._begin_stretch()

    def has_changed(self) -> bool:
        return any(now[:2] != self._at_switch[name][:2] for name, now in self._read().items())

    def settle(self, exact: bool) -> None:
        """Book the peak and the new blocks to the owner. `exact`: also if as much was freed as was left."""
        counters = self._read()
        self._book_peaks(counters)
        if self._hidden_peaks:
            self._claim(counters)
        is_known = all(now[:3] == self._claimed.get(name, _Counters())[:3] for name, now in counters.items())
        if is_known:
            return
        # An earlier snapshot of this stretch may have shown blocks that are gone now.
        if self._claims.blocks_of(self.owner) or (any(self._made(counters).values()) and (exact or self.has_changed())):
            self._claim(counters)

    def note_result(self, op: Any, tensor: Any) -> None:
        """Reads the counters only when the results since the last reading could have passed the limit."""
        if not (self._counts and tensor.is_cuda and self.limit < math.inf):
            return
        self._at_most += max(512, tensor.numel() * tensor.element_size())
        if self._at_most > self.limit:
            counters = self._read()
            self._book_peaks(counters)
            self._at_most = max(self._held(name, now.bytes) for name, now in counters.items())
            if self._at_most > self.limit:
                self.on_limit(op, tensor)

    def blocks_of(self, owner: Owner) -> list[Block]:
        """As of `settle`."""
        return self._claims.blocks_of(owner) if self._counts else []

    def owners(self) -> dict[Key, Owner]:
        if counters := self._read():
            self._book_peaks(counters)
            self._claim(counters)
        return self._claims.owners()

    def snapshot(self) -> Snapshot:
        found: Snapshot = torch.cuda.memory._snapshot()
        return found

    def _begin_stretch(self) -> None:
        self._at_switch, self._at_most = self._read(), max(self.owner.held.values(), default=0)
        self._hidden_peaks.clear()
        self._resolved_counts = {name: now.allocations for name, now in self._at_switch.items()}

    def _made(self, counters: dict[str, _Counters]) -> dict[str, int]:
        return {name: max(0, now.allocations - self._at_switch[name].allocations) for name, now in counters.items()}

    def _claim(self, counters: dict[str, _Counters]) -> None:
        devices, made = snapshots.devices(self.snapshot()), self._made(counters)
        self._claims.update(devices, self.owner, made, workspace_sizes())
        events = {device.name: device.events for device in devices}
        for name in self._hidden_peaks:
            peak, is_complete = compute_peak(events.get(name, ()), made[name], counters[name].bytes)
            self._raise_peak(name, peak)
            self._resolved_counts[name] = counters[name].allocations
            if not is_complete:
                self.owner.incomplete_devices.add(name)
        self._hidden_peaks.clear()
        self._claimed = counters

    def _read(self) -> dict[str, _Counters]:
        found = {}
        for index in range(torch._C._cuda_getDeviceCount() if self._counts else 0):
            stats = torch._C._cuda_memoryStats(index)
            size, count = stats["requested_bytes"]["all"], stats["allocation"]["all"]
            allocations = count["allocated"] + self._reset_counts[name := f"cuda:{index}"]
            found[name] = _Counters(size["current"], count["current"], allocations, size["peak"])
        return found

    def _held(self, device: str, on_device: int) -> int:
        return self.owner.held.get(device, 0) + on_device - self._at_switch[device].bytes

    def _book_peaks(self, counters: dict[str, _Counters]) -> None:
        for name, now in counters.items():
            if now.allocations == self._resolved_counts[name]:
                continue
            start = self._at_switch[name]
            if start.bytes < start.peak == now.peak:
                self._hidden_peaks.add(name)
                self._raise_peak(name, now.bytes)
            else:
                self._raise_peak(name, now.peak)
                if now.peak > start.peak:
                    # No hidden peak can have been higher.
                    self._hidden_peaks.discard(name)

    def _raise_peak(self, device: str, on_device: int) -> None:
        self.owner.peaks[device] = max(self.owner.peaks.get(device, 0), self._held(device, on_device))

    @untraced
    def _keep_peak(self, reset: Callable[..., None], *args: Any) -> None:
        self._book_peaks(self._read())
        reset(*args)

    @untraced
    def _keep_totals(self, reset: Callable[..., None], *args: Any) -> None:
        before = self._read()
        reset(*args)
        for name, now in self._read().items():
            self._reset_counts[name] += before[name].allocations - now.allocations

    def _give_up_history(self, record: Callable[..., None], *args: Any) -> None:
        self._owns_history = False
        record(*args)

    @untraced
    def _observe(self, device: int, request: int, limit: int, free: int) -> None:
        """An error from here would replace torch's. In the backward pass there may be no Python frame but this."""
        if self._counts:
            with contextlib.suppress(Exception):
                self.on_refusal(Refusal(f"cuda:{device}", request, free, limit, Stacks().here()))


def can_record(index: int) -> bool:
    return bool(index < torch.cuda.device_count()) and not why_blind()


def why_blind() -> str | None:
    """Why the allocator can keep no history in this process."""
    if "1" in (os.environ.get(f"PYTORCH_NO_{name}_MEMORY_CACHING") for name in ("CUDA", "HIP")):
        return "caching is off"
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        return f"the allocator is {backend}"
    return None


@functools.cache
def workspace_sizes() -> frozenset[int]:
    """cuBLAS keeps a block for each handle and stream. Freeing them could break a captured CUDA graph."""
    config = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    light = re.findall(r"\d+", os.environ.get("CUBLASLT_WORKSPACE_SIZE", ""))
    kibibytes = [sum(int(size) * int(count) for size, count in config), *map(int, light)]
    getters = (getattr(torch._C, f"_cuda_get{name}WorkspaceSize", None) for name in ("Cublas", "CublasLt"))
    asked = [getter() for getter in getters if getter and torch.cuda.is_initialized()]
    return frozenset([*_WORKSPACES, *asked, *(1024 * each for each in kibibytes)])
