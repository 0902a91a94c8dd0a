"""torch's stream sanitizer, which finds ops on two streams that use one tensor with nothing to order them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ... import locations
from ...locations import Frame
from .. import hooks
from . import onlooker, state
from .unobserved import untraced


class Access(NamedTuple):
    op: str
    writes: bool
    place: Frame | None


class _Checker(onlooker.Onlooker):
    """Under torch's own mode, Dynamo would compile nothing and `torch.cond` would raise."""

    def __init__(self, theirs: Any) -> None:
        super().__init__()
        self._theirs = theirs

    @untraced
    def __torch_dispatch__(self, op: Any, types: tuple[Any, ...], args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if onlooker.is_for_subclass(types):
            return NotImplemented
        if not isinstance(op, torch._ops.OpOverload):
            return onlooker.run(op, args, kwargs or {})
        return self._theirs.__torch_dispatch__(op, types, args, kwargs)


@contextlib.contextmanager
def checked() -> Iterator[None]:
    if not state.has_cuda():
        raise RuntimeError("the stream sanitizer needs a CUDA device")
    with _Checker(hooks.find("torch.cuda._sanitizer:cuda_sanitizer").dispatch).looking():
        yield


def race_in(error: BaseException) -> tuple[Access, Access] | None:
    """The access that raised, and the earlier one."""
    if type(error).__name__ != "CUDASanitizerErrors":
        return None
    first = error.errors[0]  # type: ignore[attr-defined]
    return _access(first.current_access), _access(first.previous_access)


def _access(access: Any) -> Access:
    place = locations.user_line((frame.filename, frame.lineno) for frame in access.stack_trace)
    name = str(access.operator).partition("(")[0].partition(".")[0]
    return Access(name.replace("::", "."), access.type.name == "WRITE", place)
