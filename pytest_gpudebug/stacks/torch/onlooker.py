"""A dispatch mode that sees each eager op, and changes neither its result nor what torch.compile does."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import mode_visibility, subclasses
from .redispatch import PASS_THROUGH_KEY, call_from_caller_module, convert_number

_KEYS = torch._C.DispatchKey
# Without the first two, linalg.pinv ignores its own conjugate views. Without the last, a traced conv is a constant.
_FOR_KERNELS = (_KEYS.Conjugate, _KEYS.Negative, torch._C._parse_dispatch_key("Tracer"))
_AUTOCAST, _AUTOGRAD = (_KEYS.AutocastCPU, _KEYS.AutocastCUDA), (_KEYS.AutogradCPU, _KEYS.AutogradCUDA)
_NO_KEYS = torch._C.DispatchKeySet(_KEYS.Undefined)
_OVERLOAD = torch._ops.OpOverload
_BACKENDS = torch._C._dispatch_keyset_full_after(_KEYS.BackendSelect)
_TORCHS_OWN = ("aten", "prim", "prims", "profiler", "quantized", "mkldnn", "c10d", "_c10d_functional", "inductor")
_exclude = torch._C._dispatch_tls_set_dispatch_key_excluded


class Onlooker(TorchDispatchMode):  # type: ignore[misc]
    """A subclass's handler is `untraced`, lets `is_for_subclass` ops go, and runs the others through `run`."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise Dynamo would compile nothing, and not say so.
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # torch's own way to hide a handler imports Dynamo, which takes seconds.
        return False

    @contextlib.contextmanager
    def looking(self) -> Iterator[None]:
        with mode_visibility.hide_modes(Onlooker), subclasses.constructible(self, self._aside), self.beneath():
            yield

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        modes = self.take_off()
        try:
            yield
        finally:
            restack(lambda _: modes)

    @contextlib.contextmanager
    def beneath(self) -> Iterator[None]:
        """Below this thread's other modes, so that those see none of our ops and may come and go in any order."""
        restack(lambda modes: [self, *modes])
        try:
            yield
        finally:
            self.take_off()

    def take_off(self) -> list[Any]:
        """From this thread. Returns its modes as they were."""
        return restack(lambda modes: [each for each in modes if each is not self])


def per_op[T](function: Callable[[Any], T]) -> Callable[[Any], T]:
    """A cache by identity, since an op's hash is worked out in Python."""
    known: dict[int, tuple[T, Any]] = {}
    return lambda op: (known.get(id(op)) or known.setdefault(id(op), (function(op), op)))[0]


def is_for_subclass(types: tuple[Any, ...]) -> bool:
    """The subclass goes first, and its ops on plain tensors come back. Not so while a tracing mode lies beneath."""
    return any(map(subclasses.handles_ops, types)) and not torch._C._len_torch_dispatch_stack()


def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """As if there were no mode. In a handler, torch switches off dispatch keys that kernels rely on."""
    __tracebackhide__ = True
    if type(op) is not _OVERLOAD:
        return op(*args, **kwargs)
    for key in _FOR_KERNELS:
        _exclude(key, False)
    if (manner := _manner(op)) is not None:
        return manner(op, args, kwargs)
    try:
        return _call(op, args, kwargs)
    except RuntimeError as error:
        if "Expected a value of type 'Tensor'" not in str(error):
            raise
    # A tensor that wraps a Python number, as a traced constant does, reaches a mode as that number.
    wanted = (isinstance(each.type, torch.TensorType) for each in op._schema.arguments)
    return _call(op, tuple(map(_as_tensor, args, wanted)), kwargs)


def _call(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calling the op itself would end the user's traceback in a frame of torch's."""
    __tracebackhide__ = True
    # A running profiler has already recorded the op.
    if torch.autograd._profiler_enabled() and _is_dispatched(op) and not torch._C._len_torch_dispatch_stack():
        return call_from_caller_module(op._op_dk, PASS_THROUGH_KEY, *args, **kwargs)
    return call_from_caller_module(op._op, *args, **kwargs)


@per_op
def _is_dispatched(op: Any) -> bool:
    """Return False for an op that only TorchScript defines."""
    return bool(torch._C._dispatch_has_kernel(op.name()))


@per_op
def _manner(op: Any) -> Callable[[Any, Any, dict[str, Any]], Any] | None:
    if op.namespace not in _TORCHS_OWN:
        return _run_custom
    return _run_on_lists if is_on_lists(op.__name__) and op._schema.is_mutable else None


def _run_on_lists(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """These leave it to the ops inside them to count versions."""
    __tracebackhide__ = True
    with torch._C._SetExcludeDispatchKeyGuard(_KEYS.ADInplaceOrView, False):
        return _call(op, args, kwargs)


def _run_custom(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Its body may use autocast, autograd or torch.func, so it gets the keys that its caller had."""
    __tracebackhide__ = True
    if torch._C._len_torch_dispatch_stack():
        return op._op(*args, **kwargs)
    tensors = [each for each in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    keys = functools.reduce(operator.or_, map(torch._C._dispatch_keys, tensors), _NO_KEYS)
    remaining = keys & _BACKENDS
    if _has_kernel(op, _KEYS.BackendSelect):
        remaining = remaining.add(_KEYS.BackendSelect)
    included = torch._C._dispatch_tls_local_include_set()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._C._RestorePythonTLSSnapshot())
        # The kernels that have run on the way here each switch off their own key.
        excluded = torch._C._dispatch_tls_local_exclude_set()
        for key in (key for key in _AUTOCAST if keys.has(key) and _has_kernel(op, key)):
            excluded = excluded.add(key)
        stack.enter_context(torch._C._ForceDispatchKeyGuard(included, excluded))
        if any(keys.has(key) and (_has_kernel(op, key) or _has_kernel(op, _KEYS.Autograd)) for key in _AUTOGRAD):
            stack.enter_context(torch._C._AutoDispatchBelowAutograd())
        return op._handle.redispatch_boxed(remaining, *args, **kwargs)


def _has_kernel(op: Any, key: Any) -> bool:
    is_there = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    return bool(is_there and not torch._C._dispatch_kernel_for_dispatch_key_is_fallthrough(op.name(), key))


def _as_tensor(value: Any, is_wanted: bool) -> Any:
    return convert_number(value) if is_wanted and isinstance(value, (int, float, complex)) else value


def restack(change: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """Rearrange this thread's dispatch modes, bottom first. Returns them as they were."""
    modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())][::-1]
    for mode in change(modes):
        torch._C._push_on_torch_dispatch_stack(mode)
    return modes


def may_copy(op: Any) -> bool:
    """Under inference_mode a mode also sees views such as `to`, which may or may not copy."""
    return bool(op.is_view and op.has_kernel_for_dispatch_key(_KEYS.CompositeImplicitAutograd))


def is_on_lists(name: str) -> bool:
    return name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach"))
