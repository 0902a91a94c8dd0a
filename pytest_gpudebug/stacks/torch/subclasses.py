"""Tensor subclasses: which handle their own ops, and how one can be constructed while ops are observed.

torch cannot make a subclass of a tensor that has been through Python, as the result of every observed op has. So the
constructor runs unobserved. Dynamo knows the real one by its identity, and must never meet the stand-in.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.utils._python_dispatch

from .unobserved import untraced

_MODES = torch.utils._python_dispatch
_REAL = torch._C.TensorBase.__new__


def handles_ops(kind: Any) -> bool:
    """Such a subclass has no data of its own, only tensors among its attributes."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


class _Constructor:
    def __init__(self) -> None:
        self.asides: dict[object, Callable[[], AbstractContextManager[object]]] = {}

    @untraced
    def __get__(self, instance: object, kind: type) -> Any:
        # Dynamo looks it up when it is imported.
        return _REAL if str(sys._getframe(1).f_globals.get("__name__")).startswith("torch._dynamo") else self.construct

    @untraced
    def construct(self, kind: type, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with contextlib.ExitStack() as stack:
            for aside in list(self.asides.values()) if kind is not torch.Tensor else ():
                stack.enter_context(aside())
            return _REAL(kind, *args, **kwargs)

    def put_in_place(self, is_wanted: bool) -> None:
        if is_wanted:
            torch.Tensor.__new__ = self
        elif vars(torch.Tensor).get("__new__") is self:
            del torch.Tensor.__new__


_constructor = _Constructor()


@contextlib.contextmanager
def use_real_constructor() -> Iterator[None]:
    """Remove the stand-in within the block, in which Dynamo traces."""
    was_installed = vars(torch.Tensor).get("__new__") is _constructor
    _constructor.put_in_place(False)
    try:
        yield
    finally:
        if was_installed:
            _constructor.put_in_place(bool(_constructor.asides))


@contextlib.contextmanager
def suspend_in_constructor(observer: object, suspend: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """Within the block, construct each subclass inside the context `suspend()`."""
    _constructor.asides[observer] = suspend
    _constructor.put_in_place(True)
    try:
        yield
    finally:
        del _constructor.asides[observer]
        _constructor.put_in_place(bool(_constructor.asides))


@contextlib.contextmanager
def constructible(mode: object, aside: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """`aside` takes the mode off. While Dynamo has it off, to trace, the real constructor is back too."""

    real_pop, real_push = _MODES._pop_mode, _MODES._push_mode

    @untraced
    def pop(*args: Any) -> Any:
        if (popped := real_pop(*args)) is mode:
            _constructor.put_in_place(False)
        return popped

    @untraced
    def push(pushed: object) -> None:
        real_push(pushed)
        if pushed is mode:
            _constructor.put_in_place(True)

    _MODES._pop_mode, _MODES._push_mode = pop, push
    try:
        with suspend_in_constructor(mode, aside):
            yield
    finally:
        _MODES._pop_mode, _MODES._push_mode = real_pop, real_push
