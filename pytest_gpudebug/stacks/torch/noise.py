"""Adds noise to a graph's results and gradients, to see what the test makes of rounding alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from . import numerics, tensors


def added(compiled: Callable[..., Any], share: float) -> Callable[..., Any]:
    """The noise is at most `share` of each tensor's largest value."""
    generator = torch.Generator().manual_seed(0)

    def noise(tensor: Any) -> Any:
        steps = torch.randint(0, 2, tensor.shape, generator=generator, device="cpu") * 2 - 1
        return (steps * share * numerics.scale_of(tensor)).to(tensor)

    def with_noisy_gradient(tensor: Any) -> Any:
        if not (tensor.requires_grad and torch.is_grad_enabled() and _takes_noise(tensor)):
            return tensor
        view = tensor.view_as(tensor)
        view.register_hook(lambda gradient: None if gradient is None else gradient + noise(gradient))
        return view

    def run(*args: Any) -> Any:
        inputs = list(filter(_takes_noise, tensors.among(args)))
        versions = [tensor._version for tensor in inputs]
        outputs = compiled(*tensors.each(with_noisy_gradient, args))
        written = [tensor for tensor, version in zip(inputs, versions, strict=True) if tensor._version != version]
        given = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        new = [t for t in filter(_takes_noise, tensors.among(outputs)) if t.untyped_storage().data_ptr() not in given]
        for tensor in written + new:
            # In place, so that strides and shared memory stay as eager made them.
            tensor.data.add_(noise(tensor))
        return outputs

    return run


def _takes_noise(tensor: Any) -> bool:
    usable = tensors.is_plain(tensor) and not tensor.is_inference() and 0 not in tensor.stride()
    return bool(usable and tensor.is_floating_point() and tensor.numel())
