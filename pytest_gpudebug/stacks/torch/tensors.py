"""Copying tensors and random state, so that looking at a test does not change it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree


def among(tree: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def each(function: Any, tree: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, function, tree)


def copies(tree: Any, dtypes: Mapping[Any, Any] | None = None) -> Any:
    """New tensors with the same values, strides, overlaps and need for gradients, cast as `dtypes` says."""
    storages: dict[tuple[int, Any], Any] = {}
    done: dict[int, Any] = {}

    def copy(tensor: Any) -> Any:
        if id(tensor) in done:
            return done[id(tensor)]
        dtype = (dtypes or {}).get(tensor.dtype, tensor.dtype)
        if is_plain(tensor):
            storage = tensor.untyped_storage()
            key = storage.data_ptr(), dtype != tensor.dtype and tensor.dtype
            if key not in storages:
                whole = tensor.new_empty(0).set_(storage)
                storages[key] = whole.to(dtype).untyped_storage() if key[1] else storage.clone()
            new = tensor.new_empty(0, dtype=dtype)
            new.set_(storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())
        else:
            new = tensor.detach().to(dtype, copy=True)
        if tensor.requires_grad:
            new.requires_grad_()
            if not tensor.is_leaf:
                # A graph may write to such an input, which autograd refuses for a leaf.
                new = non_leaf(new)
        done[id(tensor)] = new
        return new

    return each(copy, tree)


def non_leaf(tensor: Any) -> Any:
    with torch.enable_grad():
        return _Alias.apply(tensor)


class _Alias(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tensor: Any) -> Any:
        return tensor.data

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient


def is_plain(tensor: Any) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def version(value: Any) -> int:
    """How often it has been written to, or 0 for what keeps no count."""
    return int(value._version) if isinstance(value, torch.Tensor) and not value.is_inference() else 0


def autocasts(devices: Iterable[str] = ("cpu", "cuda")) -> dict[str, Any]:
    return {device: torch.get_autocast_dtype(device) for device in devices if torch.is_autocast_enabled(device)}


def random_state() -> list[Any]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


def set_random_state(state: list[Any]) -> None:
    torch.set_rng_state(state[0])
    if state[1:]:
        torch.cuda.set_rng_state(state[1])


def drew_since(state: list[Any]) -> bool:
    return not all(map(torch.equal, state, random_state()))


@contextlib.contextmanager
def drawing_from(state: list[Any]) -> Iterator[None]:
    """Draw from `state`, and leave the test's own stream where it was."""
    outer = random_state()
    set_random_state(state)
    try:
        yield
    finally:
        set_random_state(outer)
