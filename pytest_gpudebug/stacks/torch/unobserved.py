"""Hides our own work from the modes that a test, or another aid, has switched on, and from Dynamo."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import hooks


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """A tensor subclass still handles its own ops, so values of any kind can be read."""
    with hooks.find("torch.utils._python_dispatch:_disable_current_modes")(), torch._C.DisableTorchFunction():
        yield


@contextlib.contextmanager
def undispatched() -> Iterator[None]:
    """For plain tensors, and cheap enough for every call: it leaves the modes where they are. Autograd is off too."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def untraced[F: Callable[..., Any]](function: F) -> F:
    """For code that may be called from within a compiled function: Dynamo leaves it, and what it calls, alone."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
