"""A history of CPU tensors in the form of CUDA's. torch keeps none, so this follows each op's results."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import math
import re
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ....memory import host, snapshots
from ....memory.holders import Holder, Key, Owner
from ....memory.shortage import Refusal
from ....memory.sites import Frames
from ....memory.snapshots import Block, Snapshot
from ... import hooks
from ..subclasses import handles_ops
from ..unobserved import untraced
from . import op_hooks, storages
from .stacks import Stacks

# PyTorch's viewer needs each block to lie in a segment.
_ACTIONS = {"alloc": ("segment_alloc", "alloc"), "free": ("free_requested", "free_completed", "segment_free")}
_REFUSED = re.compile(r"DefaultCPUAllocator: .*?allocate (\d+) bytes")
_NO_FRAMES: Frames = []
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MAX_SUBCLASS_DEPTH = 3
# torch.load and deepcopy fill a storage without an op, and then give it to a tensor.
_FILLS_A_STORAGE = ("_rebuild_tensor", "__deepcopy__")
_has_function_mode = torch._C._is_torch_function_mode_enabled
# A test may mock it, and count the calls.
_now = time.time
_COMPILED_BUFFER = "torch._C._dynamo.guards:_empty_strided_cpu"


class _Effect(enum.Enum):
    """How an op can give its result a new storage."""

    ALLOCATES = enum.auto()
    RESIZES = enum.auto()
    SETS_STORAGE = enum.auto()
    LIFTS_LITERAL = enum.auto()


class _Allocation(weakref.ref):  # type: ignore[type-arg]
    __slots__ = ("address", "frames", "key", "owner", "size")
    address: int
    frames: Frames
    key: int
    owner: Owner
    size: int


class Recorder:
    """It holds only weak references, and goes on counting frees while it is off."""

    def __init__(self) -> None:
        self.owner = Owner("")
        self.is_on = False
        self.limit: float = math.inf
        self.on_limit: Callable[[Any, Any], None] = lambda op, tensor: None
        self.on_gpu: Callable[[Any, Any], None] = lambda op, tensor: None
        self.on_refusal: Callable[[Refusal], None] = lambda refusal: None
        self._live: dict[int, _Allocation] = {}
        self._events: collections.deque[tuple[str, int, int, Frames, float]] = collections.deque(maxlen=1)
        self._stacks = Stacks()
        self._bytes = self._besides = 0
        """Of the tensors that it knows, and of all else in the process when it was switched on."""
        self._compiled_calls_at_start = 0

    @contextlib.contextmanager
    def on(self, max_events: int) -> Iterator[None]:
        self._events, self._stacks = collections.deque(maxlen=max_events), Stacks()
        self._besides = host.mapped() - self._bytes
        self._compiled_calls_at_start = op_hooks.get_compiled_call_count()
        _install_hooks(self)
        with contextlib.ExitStack() as stack:
            stack.enter_context(op_hooks.enable_hooks())
            stack.callback(hooks.around("torch:UntypedStorage.resize_", self._resize))
            stack.callback(setattr, self, "is_on", False)
            self.is_on = True
            yield

    def blocks_of(self, owner: Owner) -> list[Block]:
        if not owner.held.get("cpu"):
            return []
        return [Block("cpu", each.address, each.size, each.frames) for each in self._current() if each.owner is owner]

    def owners(self) -> dict[Key, Owner]:
        return {("cpu", each.address): each.owner for each in self._current()}

    def snapshot(self, index: Mapping[Key, Holder]) -> Snapshot:
        """Each storage is a segment. `index` adds those that were allocated while this was off."""
        recorded = {each.address: Block("cpu", each.address, each.size, each.frames) for each in self._current()}
        others = (Block(*key, each.size) for key, each in index.items() if key[0] == "cpu" and key[1] not in recorded)
        events = []
        for action, address, size, frames, moment in list(self._events):
            event = {"size": size, "stream": 0, "time_us": int(moment * 1e6), "frames": frames}
            event["device_free" if action == "oom" else "addr"] = address
            events += [{"action": each, **event} for each in _ACTIONS.get(action, [action])]
        return {**snapshots.of_blocks([*recorded.values(), *others]), "device_type": "cpu", "device_traces": [events]}

    def may_have_missed_ops(self) -> bool:
        """Return True if this recording ran a compiled function, and Dynamo has left some code uncompiled."""
        if not self.is_on or op_hooks.get_compiled_call_count() == self._compiled_calls_at_start:
            return False
        counters = hooks.find("torch._dynamo.utils:counters")
        return bool(counters.get("graph_break") or counters.get("unimplemented"))

    def create_hook(self, schema: Any) -> op_hooks.Hook | None:
        if (effect := _get_effect(schema)) is None:
            return None
        name = f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}"
        return functools.partial(self._record_op, name, effect)

    def _record_op(self, op: str, effect: _Effect, run_op: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not self.is_on:
            return run_op()
        before = _get_addresses([*args[:1], *kwargs.values()]) if effect is _Effect.RESIZES else ()
        try:
            result = run_op()
        except RuntimeError as error:
            self.note_error(error)
            raise
        if not (effect is _Effect.ALLOCATES and self._note_usual(op, result, args)):
            with torch._C.DisableTorchFunction():
                self._note_result(op, effect, result, before if effect is _Effect.RESIZES else args)
        return result

    def note_error(self, error: RuntimeError) -> None:
        if self.is_on and (refused := _REFUSED.search(str(error))):
            request, free, frames = int(refused[1]), host.room(), self._stacks.here()
            self._events.append(("oom", free, request, frames, _now()))
            # What NumPy or other code has taken since the start was there for tensors to have.
            taken = max(0, host.mapped() - self._bytes - self._besides)
            self.on_refusal(Refusal("cpu", request, free, free + taken, frames))

    def note_new(self, op: Any, tensor: Any, storage: Any) -> None:
        key, address, size, owner = id(storage), storage.data_ptr(), storage.nbytes(), self.owner
        # Autograd's zero tensors have a size but no memory.
        size = size if address else 0
        new = self._live[key] = _Allocation(storage, self._note_free)
        new.key, new.address, new.size, new.owner = key, address, size, owner
        new.frames = self._stacks.here() if size else ()
        if not size:
            return
        self._events.append(("alloc", address, size, new.frames, _now()))
        self._bytes += size
        held = owner.held["cpu"] = owner.held.get("cpu", 0) + size
        if held > owner.peaks.get("cpu", 0):
            owner.peaks["cpu"] = held
            if held > self.limit:
                self.on_limit(op, tensor)

    def _note_usual(self, op: Any, result: Any, args: Any) -> bool:
        """The short way for most ops, which give one dense CPU tensor. False if this is not such an op."""
        if type(result) is not torch.Tensor or _has_function_mode() or not result.is_cpu:
            return False
        try:
            storage = result.untyped_storage()
            for each in args:
                if type(each) in _PLAIN:
                    if each.untyped_storage() is storage:
                        return True
                elif isinstance(each, torch.Tensor):
                    return False
            if id(storage) not in self._live:
                self.note_new(op, result, storage)
        except RuntimeError:
            return False
        return True

    def _note_result(self, op: str, effect: _Effect, result: Any, args: Any) -> None:
        for tensor in _iterate_tensors(result):
            if not tensor.is_cpu:
                self.on_gpu(op, tensor)
                continue
            for storage in storages.of(tensor):
                if effect is _Effect.RESIZES:
                    if storage.data_ptr() not in args:
                        self._note_moved(op, tensor, storage)
                elif id(storage) not in self._live and _is_new(effect, storage, args):
                    self.note_new(op, tensor, storage)

    def _note_moved(self, op: Any, value: Any, storage: Any) -> None:
        if (known := self._live.get(id(storage))) is not None:
            self._note_free(known)
        self.note_new(op, value, storage)

    @untraced
    def _resize(self, resize: Callable[..., Any], storage: Any, size: int) -> Any:
        """As sharded training frees and restores its weights."""
        result = resize(storage, size)
        if storage.device.type == "cpu":
            self._note_moved("resize_", storage, storage)
        return result

    @untraced
    def _note_free(self, gone: _Allocation) -> None:
        if self._live.get(gone.key) is not gone:
            return
        del self._live[gone.key]
        if gone.size:
            gone.owner.held["cpu"] -= gone.size
            self._bytes -= gone.size
            if self.is_on:
                self._events.append(("free", gone.address, gone.size, _NO_FRAMES, _now()))

    def _current(self) -> list[_Allocation]:
        """A storage can be moved to shared memory, or resized by compiled code, without an op."""
        allocations = list(self._live.values())
        for each in allocations:
            if (storage := each()) is not None and storage.data_ptr() != each.address:
                address, size, moment = storage.data_ptr(), storage.nbytes(), _now()
                self._events.extend([("free", each.address, each.size, _NO_FRAMES, moment)] * bool(each.size))
                self._events.extend([("alloc", address, size, each.frames, moment)] * bool(size))
                each.owner.held["cpu"] = each.owner.held.get("cpu", 0) + size - each.size
                self._bytes += size - each.size
                each.address, each.size = address, size
        return [each for each in allocations if each.size]


def _get_effect(schema: Any) -> _Effect | None:
    """Return None for an op that returns only views of its arguments, or no tensor."""
    if (name := schema.name.partition("::")[2]) == "set_":
        return _Effect.SETS_STORAGE
    # `torch.tensor` disables the hooks while it builds its result, and then calls this op.
    if name == "lift_fresh":
        return _Effect.LIFTS_LITERAL
    if name.startswith(("resize", "_resize")) or any(each.is_out for each in schema.arguments):
        return _Effect.RESIZES
    # Reading the address of a copy-on-write storage would copy it.
    if name != "_lazy_clone" and any(not each.alias_info and "Tensor" in str(each.type) for each in schema.returns):
        return _Effect.ALLOCATES
    return None


def _iterate_tensors(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the tensors that have data. A wrapper subclass has them among its attributes."""
    if issubclass(type(value), (tuple, list)):
        for each in value:
            yield from _iterate_tensors(each, depth)
    elif not issubclass(type(value), torch.Tensor):
        return
    elif not handles_ops(type(value)):
        yield value
    elif depth < _MAX_SUBCLASS_DEPTH and not isinstance(value, torch._subclasses.FakeTensor):
        yield from _iterate_tensors(list(vars(value).values()), depth + 1)


def _get_addresses(values: list[Any]) -> set[int]:
    with torch._C.DisableTorchFunction():
        return {storage.data_ptr() for tensor in _iterate_tensors(values) for storage in storages.of(tensor)}


def _is_new(effect: _Effect, storage: Any, args: Any) -> bool:
    """Of a storage not seen before. It may be an argument's, from before the recording began."""
    if effect is _Effect.ALLOCATES:
        return not any(storage in storages.of(tensor) for tensor in _iterate_tensors(args))
    if effect is _Effect.LIFTS_LITERAL:
        # The memory of `from_numpy` is NumPy's, and so cannot be resized.
        return bool(storage.resizable())
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("pytest_gpudebug."):
        frame = frame.f_back
    return frame.f_code.co_name in _FILLS_A_STORAGE


@functools.cache
def _install_hooks(recorder: Recorder) -> None:
    op_hooks.register_hooks(recorder.create_hook)
    _follow_compiled_code(recorder)


def _follow_compiled_code(recorder: Recorder) -> None:
    """Inductor's buffers bypass the dispatcher. Its modules bind the function when they load, so this stays."""

    @untraced
    def allocate(original: Callable[..., Any], *args: Any) -> Any:
        try:
            buffer = original(*args)
        except RuntimeError as error:
            recorder.note_error(error)
            raise
        if recorder.is_on:
            with torch._C.DisableTorchFunction():
                recorder.note_new("compiled code", buffer, buffer.untyped_storage())
        return buffer

    hooks.around(_COMPILED_BUFFER, allocate)
    codecache = sys.modules.get("torch._inductor.codecache")
    for module in codecache.PyCodeCache.modules if codecache else ():
        if hasattr(module, "empty_strided_cpu"):
            module.empty_strided_cpu = hooks.find(_COMPILED_BUFFER)
