"""Passes an op on from Python, with the profile entries and the warnings of a plain run."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

import torch

_NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)
_DTYPES = {float: torch.float64, complex: torch.complex128}
_PACKAGES = (__package__, f"{__package__}.memory", f"{__package__}.nans")
# Its fallback only redispatches to the lower keys, which adds no entry to a profile.
PASS_THROUGH_KEY = torch._C.DispatchKey.PythonTLSSnapshot


class Redispatcher:
    def __init__(self, handle: Any) -> None:
        self._handle, self._schema = handle, handle.schema()
        kinds = (argument.type for argument in self._schema.arguments if not argument.kwarg_only)
        self._tensor_indexes = [
            index for index, kind in enumerate(kinds) if str(kind) in ("Tensor", "Optional[Tensor]")
        ]
        self._accepts_numbers = torch._C._should_allow_numbers_as_tensors(self._schema.name.partition("::")[2])

    def redispatch(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        for index in self._tensor_indexes:
            # A tensor that wraps a Python number reaches Python as that number.
            if index < len(args) and isinstance(args[index], _NUMBERS):
                if self._accepts_numbers:
                    return self._call_with_numbers(args, kwargs)
                args = (*args[:index], convert_number(args[index]), *args[index + 1 :])
        return call_from_caller_module(self._handle.redispatch_boxed, keys, *args, **kwargs)

    def _call_with_numbers(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Only this entry point wraps the number again, which type promotion depends on."""
        __tracebackhide__ = True
        packet = getattr(torch.ops.aten, self._schema.name.partition("::")[2])
        op = getattr(packet, self._schema.overload_name or "default")
        with torch._C.DisableTorchFunction():
            return call_from_caller_module(op._op_dk, PASS_THROUGH_KEY, *args, **kwargs)


def call_from_caller_module(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` from a frame that has the globals of the code that called the op.

    torch issues a kernel's warnings from the innermost Python frame, and warning filters match that frame's module.
    """
    __tracebackhide__ = True
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__", "") in _PACKAGES:
        frame = frame.f_back
    return types.FunctionType(_call.__code__, frame.f_globals)(function, args, kwargs)


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    return function(*args, **kwargs)


def convert_number(number: Any) -> Any:
    """Return a zero-dimensional tensor with the precision of `number`."""
    with torch._C.DisableTorchFunction():
        return torch.tensor(number, dtype=_DTYPES.get(type(number)), device="cpu")
