"""Calls a hook around each op that may allocate, without a dispatch mode.

While a dispatch mode is active, torch's composite ops and backward formulas choose other algorithms. So the hooks are
kernels on a dispatch key that torch does not use. They pass the op on to the kernel that would have run, and the key
falls through for all other ops. Only a thread that includes the key pays for it.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .... import imports
from ... import hooks
from .. import subclasses
from ..redispatch import Redispatcher
from ..unobserved import untraced

# Reserved for torchdistx. It is above autocast and autograd, and below the transforms of torch.func.
_KEY_NAME = "DeferredInit"
_KEY = torch._C._parse_dispatch_key(_KEY_NAME)
_FAKE_KEY = torch._C._parse_dispatch_key("Fake")
_KEYS = torch._C.DispatchKey
# Kernels of other libraries allocate through aten's ops.
_NAMESPACES = ("aten", "mkl", "mkldnn", "onednn", "quantized")
_AUTOCAST_KEYS = (_KEYS.AutocastCPU, _KEYS.AutocastCUDA)
_is_included = torch._C._dispatch_tls_is_dispatch_key_included
_set_included = torch._C._dispatch_tls_set_dispatch_key_included
_set_excluded = torch._C._dispatch_tls_set_dispatch_key_excluded

Hook = Callable[[Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]
"""Takes a function that runs the op, and the op's arguments. Returns the op's result."""


class _ThreadState(threading.local):
    is_enabled = False
    is_compiling = False


class _FrameState(NamedTuple):
    """What one of Dynamo's wrappers saves on entry and restores on exit, in place of the callback alone."""

    callback: Any
    is_key_included: bool


_thread = _ThreadState()
# A library removes its kernels when it is collected.
_libraries: list[Any] = []
_compiled_call_count = 0


def register_hooks(create_hook: Callable[[Any], Hook | None]) -> None:
    """Register `create_hook(schema)` for each op, for the life of the process. Call it once."""
    _libraries.append(fallback := torch.library.Library("_", "IMPL"))
    fallback.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    libraries = {namespace: torch.library.Library(namespace, "IMPL") for namespace in _NAMESPACES}
    _libraries.extend(libraries.values())
    for name in torch._C._dispatch_get_all_op_names():
        if (library := libraries.get(name.partition("::")[0])) and not _is_composite(name):
            handle = torch._C._dispatch_find_schema_or_throw(*name.partition(".")[::2])
            if hook := create_hook(handle.schema()):
                library.m.impl(name, _KEY, _Kernel(name, handle, hook).call_hook, True)
    _patch_higher_order_ops()
    imports.call_after_import("torch._dynamo", _patch_dynamo)


@contextlib.contextmanager
def enable_hooks() -> Iterator[None]:
    """Enable the hooks in this thread, and in the threads that start within the block."""
    with _enable_in_thread(), subclasses.suspend_in_constructor(_thread, _suspend_hooks):
        undo = hooks.around("threading:Thread._bootstrap_inner", _run_thread)
        try:
            yield
        finally:
            undo()


def get_compiled_call_count() -> int:
    """Return how often a thread with hooks has given control to Dynamo, which runs eager ops without them."""
    return _compiled_call_count


@contextlib.contextmanager
def _enable_in_thread() -> Iterator[None]:
    _thread.is_enabled = True
    _set_included(_KEY, True)
    try:
        yield
    finally:
        _thread.is_enabled = False
        _set_included(_KEY, False)


def _suspend_hooks() -> contextlib.AbstractContextManager[object]:
    guard: contextlib.AbstractContextManager[object] = torch._C._SetExcludeDispatchKeyGuard(_KEY, True)
    return guard


def _run_thread(bootstrap: Callable[[object], None], thread: object) -> None:
    with _enable_in_thread():
        bootstrap(thread)


def _is_composite(name: str) -> bool:
    """Return True if the op only calls other ops, which have their own hooks."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    return bool(has_kernel(_KEYS.CompositeImplicitAutograd) and not has_kernel(_KEYS.CPU))


class _Kernel:
    def __init__(self, name: str, handle: Any, hook: Hook) -> None:
        self._name, self._handle, self._hook = name, handle, hook

    @functools.cached_property
    def _redispatch(self) -> Callable[..., Any]:
        return Redispatcher(self._handle).redispatch

    @functools.cached_property
    def _autocast_keys(self) -> list[Any]:
        return [key for key in _AUTOCAST_KEYS if torch._C._dispatch_has_kernel_for_dispatch_key(self._name, key)]

    @untraced
    def call_hook(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        keys = keys.remove(_KEY)
        if any(map(keys.has, self._autocast_keys)):
            # Autocast copies the arguments and calls the op again, and each of those calls has a hook.
            return self._redispatch(keys, args, kwargs)
        _set_excluded(_KEY, True)
        try:
            if keys.has(_FAKE_KEY):
                return self._redispatch(keys, args, kwargs)
            return self._hook(functools.partial(self._redispatch, keys, args, kwargs), args, kwargs)
        finally:
            _set_excluded(_KEY, False)


def _patch_higher_order_ops() -> None:
    """They dispatch in Python, where a key without a kernel is an error."""
    original = hooks.find("torch._ops:key_extractor")

    @untraced
    def extract_keys(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs).remove(_KEY)

    torch._ops.key_extractor = extract_keys


def _patch_dynamo(dynamo: Any) -> None:
    """Dynamo's guards compare the thread's dispatch keys, so the key must be absent whenever they can run.

    `torch.compile` wraps a function in `compile_wrapper`, which removes the key. It wraps each compiled graph in `_fn`,
    as `torch.compiler.disable` does, which includes the key again. Both begin with `set_eval_frame(None)`.
    """
    original = hooks.find("torch._dynamo.eval_frame:set_eval_frame")

    def set_eval_frame(callback: Any) -> Any:
        global _compiled_call_count
        if type(callback) is _FrameState:
            _set_included(_KEY, callback.is_key_included)
            return original(callback.callback)
        previous, was_included = original(callback), _is_included(_KEY)
        if not (_thread.is_enabled or was_included):
            return previous
        if callback is not None:
            _compiled_call_count += 1
            _set_included(_KEY, False)
        elif (caller := sys._getframe(1).f_code.co_name) == "compile_wrapper":
            # Already here, since the wrapper may save the thread's keys before it sets its callback.
            _set_included(_KEY, was_included and dynamo.eval_frame._stance.stance == "force_eager")
            return _FrameState(previous, was_included)
        elif caller == "_fn" or previous is not None:
            _set_included(_KEY, was_included or not _thread.is_compiling)
            return _FrameState(previous, was_included) if caller == "_fn" else previous
        return previous

    @contextlib.contextmanager
    def enter_compile_context(create_context: Callable[..., Any], *args: Any) -> Iterator[Any]:
        was_compiling, _thread.is_compiling = _thread.is_compiling, True
        try:
            with subclasses.use_real_constructor(), create_context(*args) as context:
                yield context
        finally:
            _thread.is_compiling = was_compiling

    # Not `untraced`: Dynamo would restore its callback when the function returns.
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(set_eval_frame.__code__, strategy)
    for name in ("set_eval_frame", "_maybe_set_eval_frame"):
        if getattr(dynamo.eval_frame, name, None) is original:
            setattr(dynamo.eval_frame, name, set_eval_frame)
    hooks.around("torch._dynamo.convert_frame:compile_context", enter_compile_context)
