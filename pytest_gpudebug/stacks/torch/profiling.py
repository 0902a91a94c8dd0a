"""torch's profiler around one test."""

from __future__ import annotations

import contextlib
import gc
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import hooks
from .profile_filter import MODE_EVENT

_DRIVER_CALL = re.compile("(cuda|cu|hip)[A-Z]")


class Op(NamedTuple):
    """Times are the op's own, without the ops that it calls."""

    name: str
    calls: int
    cpu_ms: float
    device_ms: float

    def __str__(self) -> str:
        return f"{self.name} {max(self.cpu_ms, self.device_ms):.3g} ms"


class Profile:
    """`save_results` is called once, when the profile has ended. After that it holds no reference to a tensor."""

    def __init__(self, shapes: bool, stacks: bool, allocations: bool, save_results: Callable[[Profile], None]) -> None:
        self._save_results = save_results
        self._profiler: Any = torch.profiler.profile(
            record_shapes=shapes, with_stack=stacks, profile_memory=allocations
        )
        self._stack = contextlib.ExitStack()
        self._undo_swap_hook: Callable[[], None] = lambda: None
        self.early_end: str | None = None
        """What the test did that ended the profile."""

    def __enter__(self) -> Profile:
        if torch.autograd._profiler_enabled():
            raise RuntimeError("another profiler is running, and torch allows only one")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._stack.enter_context(self._profiler)
        self._stack.callback(hooks.around("torch.autograd.profiler:profile._prepare_trace", self._make_way))
        self._undo_swap_hook = hooks.around("torch._C:_swap_tensor_impl", self._swap_tensors)
        return self

    def __exit__(self, *details: object) -> None:
        self._undo_swap_hook()
        self._finish()

    def stop(self) -> None:
        self._stack.close()

    def _make_way(self, original: Callable[..., Any], *args: Any) -> Any:
        """Two profilers spoil each other's results, and the test may depend on its own."""
        self.early_end = "starts a profiler of its own"
        self.stop()
        return original(*args)

    def _swap_tensors(self, swap: Callable[..., None], *args: Any) -> None:
        """The profiler has a weak reference to each input whose shape it recorded, and torch refuses to swap those."""
        try:
            return swap(*args)
        except RuntimeError as error:
            if self._profiler is None or "weakrefs" not in str(error):
                raise
        self.early_end = self.early_end or "swaps two tensors"
        self._finish()
        gc.collect()
        return swap(*args)

    def _finish(self) -> None:
        self.stop()
        if self._profiler is not None:
            try:
                self._save_results(self)
            finally:
                self._profiler = None

    def ops(self) -> list[Op]:
        """From the raw events: torch's own tables make an object of each Python call too, which takes seconds."""
        totals: dict[str, list[float]] = {}
        by_id: dict[int, list[float]] = {}
        open_ops: dict[int, list[tuple[int, list[float]]]] = {}
        events = self._profiler.profiler.kineto_results.events()
        # Python calls and allocations have no id, and the driver's calls are linked to the op that made them.
        on_host = (e for e in events if e.correlation_id() and not e.linked_correlation_id())
        for event in sorted(on_host, key=lambda event: (event.start_ns(), -event.duration_ns())):
            if event.device_type().name != "CPU" or _DRIVER_CALL.match(event.name()):
                continue
            total = totals.setdefault(event.name(), [0, 0.0, 0.0])
            by_id.setdefault(event.correlation_id(), total)
            callers = open_ops.setdefault(event.start_thread_id(), [])
            while callers and callers[-1][0] < event.end_ns():
                callers.pop()
            if callers:
                callers[-1][1][1] -= event.duration_ns()
            callers.append((event.end_ns(), total))
            total[0] += 1
            total[1] += event.duration_ns()
        for kernel in (e for e in events if e.device_type().name != "CPU" and not e.is_user_annotation()):
            launcher = by_id.get(kernel.linked_correlation_id() or -1)
            total = launcher or totals.setdefault(kernel.name(), [0, 0.0, 0.0])
            total[0] += launcher is None
            total[2] += kernel.duration_ns()
        # This is the time that another mode spends watching.
        totals.pop(MODE_EVENT, None)
        ops = [Op(name, int(calls), cpu / 1e6, device / 1e6) for name, (calls, cpu, device) in totals.items()]
        return sorted(ops, key=lambda op: (op.device_ms, op.cpu_ms), reverse=True)

    def export(self, path: Path) -> None:
        self._profiler.export_chrome_trace(str(path))


def table(ops: Sequence[Op]) -> str:
    rows = (f"{op.calls:>8} {op.cpu_ms:>12.3f} {op.device_ms:>12.3f}  {op.name}\n" for op in ops)
    return f"{'calls':>8} {'CPU, ms':>12} {'device, ms':>12}  op\n{''.join(rows)}"
