"""Reads the values of a tensor of any kind, where that does no harm."""

from __future__ import annotations

import cmath
from typing import Any

import torch

from ..subclasses import handles_ops

DEVICES = ("cpu", "cuda", "xpu", "mps")
_HALVES = (torch.float16, torch.bfloat16)


def tensors_in(value: Any) -> list[Any]:
    """The dense tensors that hold the values in an op's arguments or result. Far quicker than pytree."""
    if isinstance(value, torch.Tensor):
        return [] if (dense := _dense(value)) is None else [dense]
    if isinstance(value, (list, tuple)):
        return [tensor for each in value for tensor in tensors_in(each)]
    return tensors_in(list(value.values())) if isinstance(value, dict) else []


def _dense(tensor: Any) -> Any:
    if handles_ops(type(tensor)) or tensor.is_nested:
        return None
    if not tensor.is_cpu and (tensor.device.type not in DEVICES or (tensor.is_cuda and _must_not_wait())):
        return None
    if tensor.layout is not torch.strided:
        return None if tensor.is_mkldnn else _dense(tensor._values() if tensor.is_sparse else tensor.values())
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return _dense(torch._C._functorch.get_unwrapped(tensor))
    return None if tensor.is_quantized or tensor._is_zerotensor() or not tensor.numel() else tensor


def _must_not_wait() -> bool:
    return bool(torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode())


def is_float(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating_point or tensor.dtype.is_complex)


def is_bad(tensor: Any) -> bool:
    if not is_float(tensor):
        return False
    tensor = computable(tensor)
    total = tensor if not tensor.dim() else tensor.sum(dtype=torch.float32 if tensor.dtype in _HALVES else None)
    # The sum of finite values can overflow.
    return not cmath.isfinite(total.item()) and not tensor.isfinite().all().item()


def computable(tensor: Any) -> Any:
    if tensor.dtype is torch.complex32:
        return tensor.to(torch.complex64)
    return tensor.float() if tensor.dtype.is_floating_point and tensor.element_size() == 1 else tensor


def extent(tensor: Any) -> tuple[float, float]:
    """The least and the greatest value, or magnitude if they are complex. A NaN makes both NaN."""
    tensor = computable(tensor)
    low, high = (tensor.abs() if tensor.is_complex() else tensor).aminmax()
    return low.item(), high.item()


def span(low: float, high: float) -> str:
    return f"{low:.4g}" if low == high or low != low else f"{low:.4g} to {high:.4g}"


def fits(shape: Any, target: Any) -> bool:
    """Whether `shape` broadcasts to `target`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, other) for size, other in pairs)
