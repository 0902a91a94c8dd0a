"""In a rank: logs each collective before it starts, so that the log is whole however the process ends.

torch's flight recorder cannot serve for this. It lives in memory, which an abort or a peer's SIGTERM takes
away, and it leaves out gloo's sends and receives. Its record is saved beside the log whenever the rank is idle.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import functools
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ... import locations
from ...faults.child import CHECK, RECORD, Child
from ...trials import events
from .. import hooks
from .unobserved import untraced

_C10D = "torch.distributed.distributed_c10d"
_SECONDS_IDLE, _SECONDS_TO_CHECK = 0.125, 1
# A test that sets so short a limit may expect its error, or wait for the ranks to report it.
_SECONDS_WORTH_WAITING = 60
# Any other error is torch's refusal of the arguments, before anything is sent.
_FROM_THE_GROUP = re.compile(r"Detected mismatch|monitoredBarrier|Connection|[Tt]imed? ?out|Dist\w*Error")
# The dispatcher's names, and what users call them.
_OPS = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce_coalesced",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather_into_tensor",
    "allgather_coalesced_": "all_gather_coalesced",
    "allgather_into_tensor_coalesced_": "all_gather_into_tensor",
    "gather_": "gather",
    "gather_into_tensor_": "gather_into_tensor",
    "scatter_": "scatter",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_tensor",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all_single",
    "barrier": "barrier",
    "monitored_barrier_": "monitored_barrier",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv",
}
# torch 2.16 has one flight recorder per backend name. Its backend `nccl` is named nccl2 there.
_NCCL_RECORDERS = ("nccl2", "nccl-lazy")
_REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")


class Recorder:
    """It does nothing until the process joins a group, and then only if the running test asks for it."""

    def __init__(self, child: Child) -> None:
        self._child = child
        self._log: events.Log | None = None
        self._pid = self._count = 0
        self._library: Any = None
        self._groups: set[str] = set()
        self._joining = self._gives_up = False

    def install(self) -> None:
        hooks.around(f"{_C10D}:rendezvous", self._rendezvous)
        hooks.around(f"{_C10D}:_new_process_group_helper", self._new_group)
        hooks.around(f"{_C10D}:_update_default_pg", self._update_default)

    def _rendezvous(self, original: Callable[..., Any], url: str, rank: int = -1, size: int = -1, **more: Any) -> Any:
        with contextlib.suppress(Exception):
            if url.startswith("env://"):
                rank = int(os.environ["RANK"]) if rank == -1 else rank
                size = int(os.environ["WORLD_SIZE"]) if size == -1 else size
            address = os.environ.get("MASTER_PORT") if url.startswith("env://") else url.partition("?")[0]
            if rank >= 0:
                self._join(rank, size, address)
        return original(url, rank, size, **more)

    def _new_group(
        self,
        original: Callable[..., Any],
        size: int,
        rank: int,
        members: list[int],
        backend: Any,
        *args: Any,
        **more: Any,
    ) -> Any:
        with contextlib.suppress(Exception):
            self._gives_up = self._gives_up or more["timeout"].total_seconds() <= _SECONDS_WORTH_WAITING
        with contextlib.suppress(Exception):
            if members:
                self._write("new_group", members=list(members), place=_place())
            elif not self._joining and rank >= 0 and str(backend) not in ("fake", "threaded"):
                self._join(rank, size, None)
        group = original(size, rank, members, backend, *args, **more)
        self._write("made")
        return group

    def _update_default(self, original: Callable[[Any], None], group: Any) -> None:
        self._joining = False
        self._groups.clear()
        if group is None:
            self._gives_up = False
            self._leave("left")
        original(group)

    def _join(self, rank: int, size: int, address: str | None) -> None:
        if self._log:
            log, self._log = self._log, None
            log.close()
        if not self._child.wants(RECORD):
            return
        self._log = events.Log(Path(self._child.path("rank")))
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._follow_process()
        self._joining = True
        self._write("join", rank=rank, size=size, address=address, place=_place())
        if self._library is None:
            self._library = torch.library.Library("c10d", "IMPL")
            for name in filter(lambda name: hasattr(torch.ops.c10d, name), _OPS):
                self._library.impl(name, self._kernel(name), "BackendSelect", with_keyset=True)

    def _follow_process(self) -> None:
        if not self._child.runs_tests:
            self._child.tell_of_end(crashes=True)
            self._child.on_error = self._on_error
            sys.excepthook = functools.partial(self._on_uncaught, sys.excepthook)
            atexit.register(self._leave, "exit")
        # Not through `threading`, where the test would see it.
        _thread.start_new_thread(self._watch, ())

    def _kernel(self, name: str) -> Callable[..., Any]:
        """At the dispatcher, so that the collectives which DDP and compiled code make in C++ are seen too."""
        op = getattr(torch.ops.c10d, name).default
        names = [argument.name for argument in op._schema.arguments]
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

        @untraced
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            is_noted = False
            # A call on meta or fake tensors sends nothing.
            if self._log and not keys.has(torch._C.DispatchKey.Meta):
                with contextlib.suppress(Exception):
                    self._note(_OPS[name], dict(zip(names, args, strict=False)))
                    is_noted = True
            try:
                return op._handle.redispatch_boxed(keys & below, *args, **kwargs)
            except Exception as error:
                if is_noted:
                    self._write("raised" if _FROM_THE_GROUP.search(f"{error!r}") else "refused")
                raise

        return kernel

    def _note(self, op: str, given: dict[str, Any]) -> None:
        group = torch.distributed.ProcessGroup.unbox(given["process_group"])
        if (name := group.group_name) not in self._groups:
            self._write("group", name=name, members=torch.distributed.get_process_group_ranks(group))
            self._groups.add(name)
        tensors = {key: _tensors(value) for key, value in given.items() if isinstance(value, (list, torch.Tensor))}
        outputs = [each for key, found in tensors.items() if key.startswith("output") for each in found]
        inputs = [each for key, found in tensors.items() if not key.startswith("output") for each in found]
        # What every rank must agree on. In a list that is gathered, each rank's part may have its own size.
        shared = [] if "barrier" in op else outputs if op in ("all_gather", "scatter") else inputs
        self._write(
            "op",
            op=op,
            group=name,
            shapes=[list(each.shape) for each in shared] * (not op.startswith("all_to_all")),
            dtype=str(shared[0].dtype).removeprefix("torch.") if shared else None,
            size=sum(each.numel() * each.element_size() for each in shared),
            root=given.get("root_rank"),
            reduction=_REDUCTIONS[given["reduce_op"].op()] if "reduce_op" in given else None,
            peer=given.get("dst", given.get("src")),
            # NCCL ignores tags.
            tag=given.get("tag", 0) if inputs and inputs[0].is_cpu else 0,
            place=_place(),
            handling=(error := sys.exc_info()[1]) and _told(error),
        )

    def _on_uncaught(self, hook: Callable[..., object], *details: Any) -> None:
        self._on_error(details[1])
        hook(*details)

    def _on_error(self, error: BaseException) -> None:
        cause = error.__context__ if isinstance(error, SystemExit) else error
        if cause is None and isinstance(error, SystemExit) and error.code:
            cause = error
        if cause is not None:
            self._write("error", **_told(cause), text="".join(traceback.format_exception(cause)))
        self._leave("exit")

    def _leave(self, event: str) -> None:
        if self._log:
            self._save_flight_record()
        # A rank that destroys its group in a `finally` may yet log the error that led there.
        self._write(event)

    def _write(self, event: str, **data: Any) -> None:
        if self._log and self._pid == os.getpid():
            self._count += 1
            with contextlib.suppress(OSError):
                self._log.write(event, time=_now(), **data)

    def _watch(self) -> None:
        seen = idle = 0
        while True:
            _sleep(_SECONDS_IDLE)
            idle, seen = (idle + 1) * (seen == self._count), self._count
            if idle == 1:
                self._save_flight_record()
            elif idle == _SECONDS_TO_CHECK // _SECONDS_IDLE and not self._gives_up and self._child.wants(CHECK):
                with contextlib.suppress(Exception):
                    self._end_if_mismatched()

    def _end_if_mismatched(self) -> None:
        """Otherwise the ranks would wait for their time limit, which is half an hour.

        torch's own check, TORCH_DISTRIBUTED_DEBUG=DETAIL, would open more ports and make every collective block.
        """
        from ...faults import ranks

        if not self._child.runs_tests and (summary := ranks.stuck_on_mismatch(Path(self._child.folder), self._pid)):
            self._child.print_stacks()
            os.write(2, f"gpudebug ends this rank: {summary}\n".encode(errors="backslashreplace"))
            os._exit(1)

    def _save_flight_record(self) -> None:
        records = {
            "flight": _dump_flight_record("_dump_fr_trace_json"),
            "nccl_flight": _dump_nccl_flight_record(),
        }
        for kind, record in records.items():
            if record:
                with contextlib.suppress(Exception):
                    draft = Path(self._child.path(f"draft{_thread.get_ident()}"))
                    draft.write_bytes(record)
                    draft.replace(self._child.path(kind))


def _dump_nccl_flight_record() -> bytes | None:
    """The first record with entries. The last candidate is that of the legacy ProcessGroupNCCL."""
    records = (_dump_flight_record("_dump_fr_trace_json", backend=name) for name in _NCCL_RECORDERS)
    return next(filter(None, records), None) or _dump_flight_record("_dump_nccl_trace_json")


def _dump_flight_record(function_name: str, **kwargs: str) -> bytes | None:
    """Return None if the record has no entries, or this torch lacks the function or a parameter in `kwargs`."""
    with contextlib.suppress(Exception):
        record: bytes = getattr(torch._C._distributed_c10d, function_name)(**kwargs)
        return record if b'"entries"' in record else None
    return None


_now, _sleep = time.monotonic, time.sleep


def _told(error: BaseException) -> dict[str, Any]:
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    headline = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}".removesuffix(": ")
    return {"error": headline, "place": locations.user_line(frames)}


def _place() -> locations.Frame | None:
    return locations.user_line(locations.live_stack())


def _tensors(value: object) -> list[Any]:
    if isinstance(value, list):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, torch.Tensor) else []
