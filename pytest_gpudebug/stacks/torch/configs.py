"""torch's switches that can be set at any time, each as a context that puts it back."""

from __future__ import annotations

import contextlib
import importlib
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .. import hooks
from . import state


@contextlib.contextmanager
def patched(**configs: Mapping[str, Any]) -> Iterator[None]:
    """Values for `torch._NAME.config`. Code compiled under other values is dropped, before and after."""
    with contextlib.ExitStack() as stack:
        for name, values in configs.items():
            if values:
                config = importlib.import_module(f"torch._{name}.config")
                for key, value in values.items():
                    if isinstance(operator.attrgetter(key)(config), bool) and isinstance(value, str):
                        raise ValueError(f"{key} takes True or False, and would read any text as true")
                stack.enter_context(config.patch(dict(values)))
                forget_compiled_code()
                stack.callback(forget_compiled_code)
        yield


def forget_compiled_code() -> None:
    if "torch._dynamo.convert_frame" in sys.modules:
        torch.compiler.reset()


@contextlib.contextmanager
def synchronised_kernels() -> Iterator[None]:
    def unless_capturing(original: Callable[..., str], *args: Any) -> str:
        # The line is Python, which a C++ wrapper cannot hold. Blocking launches cover its kernels.
        if hooks.find("torch._inductor.virtualized:V").graph.cpp_wrapper:
            return ""
        # A CUDA graph cannot be captured around a synchronisation.
        return f"torch.cuda.is_current_stream_capturing() or {original(*args)}"

    with contextlib.ExitStack() as stack:
        stack.enter_context(patched(inductor={"triton.debug_sync_kernel": True}))
        if state.has_cuda():
            line = "torch._inductor.codegen.cuda.device_op_overrides:CUDADeviceOpOverrides.synchronize"
            stack.callback(hooks.around(line, unless_capturing))
        yield


def sync_debug(mode: str | None) -> contextlib.AbstractContextManager[None]:
    # With no device there is nothing to wait for, and torch would raise.
    wanted = mode if mode and torch.cuda.is_available() else None
    return _set(wanted, torch.cuda.get_sync_debug_mode, torch.cuda.set_sync_debug_mode)


def warn_always(enabled: bool | None) -> contextlib.AbstractContextManager[None]:
    return _set(enabled, torch.is_warn_always_enabled, torch.set_warn_always)


def autograd_fallback(mode: str | None) -> contextlib.AbstractContextManager[None]:
    return _set(mode, torch._C._get_autograd_fallback_mode, torch._C._set_autograd_fallback_mode)


@contextlib.contextmanager
def _set(value: object, read: Callable[[], Any], write: Callable[[Any], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if value is not None:
            stack.callback(write, read())
            write(value)
        yield
