"""Keeps torch's C++ code on the algorithms of a plain run while only observing dispatch modes are active.

Composite ops, backward formulas and the autograd engine ask `dispatch_mode_enabled()`. If it is true they choose code
that a tracer can follow, which rounds differently. Backward formulas are not ops, so no kernel can intercept them, and
torch has no setting for this. So the function is replaced in the import tables of torch's libraries.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._python_dispatch

from .. import symbols
from .unobserved import untraced

_SYMBOL = "_ZN3c104impl21dispatch_mode_enabledEv"
# Not libtorch_python, which asks in order to call the mode.
_LIBRARIES = ("libtorch_cpu.so", "libtorch_cuda.so", "libtorch_hip.so")
_MODES = torch.utils._python_dispatch


def can_hide_modes() -> bool:
    return bool(_find_slots())


@contextlib.contextmanager
def hide_modes(observer_class: type) -> Iterator[None]:
    """Hide modes of `observer_class`, except while any thread has another mode: a tracer needs the true answer."""
    slots = _find_slots()
    if not slots or slots[0].value == _get_replacement():
        yield
        return
    originals = [slot.value for slot in slots]
    other_modes = [mode for mode in _MODES._get_current_dispatch_mode_stack() if not isinstance(mode, observer_class)]
    other_mode_count = len(other_modes)
    push_mode: Callable[..., None] = _MODES._push_mode
    pop_mode: Callable[..., Any] = _MODES._pop_mode

    def update_slots(is_hidden: bool) -> None:
        for slot, original in zip(slots, originals, strict=True):
            slot.value = _get_replacement() if is_hidden else original

    def count_mode(mode: object, change: int) -> None:
        nonlocal other_mode_count
        if not isinstance(mode, observer_class):
            other_mode_count = max(0, other_mode_count + change)
            update_slots(not other_mode_count)

    @untraced
    def push(mode: object) -> None:
        push_mode(mode)
        count_mode(mode, 1)

    @untraced
    def pop(*args: Any) -> Any:
        count_mode(mode := pop_mode(*args), -1)
        return mode

    _MODES._push_mode, _MODES._pop_mode = push, pop
    update_slots(not other_mode_count)
    try:
        yield
    finally:
        _MODES._push_mode, _MODES._pop_mode = push_mode, pop_mode
        update_slots(False)
        # A module that has imported `push` or `pop` by name may still call them.
        slots, originals = [], []


@functools.cache
def _find_slots() -> list[ctypes.c_void_p]:
    return [slot for library in _LIBRARIES for slot in symbols.find_import_slots(library, _SYMBOL)]


@functools.cache
def _get_replacement() -> int | None:
    """Return the address of a native function that returns 0.

    A Python callback could deadlock in a thread of a parallel kernel. This one returns a hint that Linux ignores.
    """
    return ctypes.cast(ctypes.CDLL(None).pthread_getconcurrency, ctypes.c_void_p).value
