"""The storages behind a tensor, of any layout."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ....memory.holders import Key

_ROWS, _COLUMNS = ("crow_indices", "col_indices", "values"), ("ccol_indices", "row_indices", "values")
_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: _ROWS,
    torch.sparse_bsr: _ROWS,
    torch.sparse_csc: _COLUMNS,
    torch.sparse_bsc: _COLUMNS,
}
_storage, _address = torch._C.TensorBase.untyped_storage, torch._C.StorageBase.data_ptr
_is_cpu = operator.attrgetter("is_cpu")


def of(tensor: Any) -> tuple[Any, ...]:
    """None for a tensor that wraps another, or whose memory torch does not show."""
    try:
        if (parts := _PARTS.get(tensor.layout)) is None:
            storage = _storage(tensor)
            storage.data_ptr()
            return (storage,)
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            return tuple(_storage(getattr(tensor, name)()) for name in parts)
    except RuntimeError:
        return ()


def keyed(tensors: Sequence[Any]) -> Iterable[tuple[Key, Any, Any]]:
    """Each storage of these tensors, with its key and its tensor. Most heaps take the first way, which is all C."""
    try:
        found = list(map(_storage, tensors))
        addresses = list(map(_address, found))
    except RuntimeError:
        return [((device_of(each), one.data_ptr()), each, one) for each in tensors for one in of(each)]
    devices = itertools.repeat("cpu") if all(map(_is_cpu, tensors)) else map(device_of, tensors)
    return zip(zip(devices, addresses, strict=False), tensors, found, strict=True)


def device_of(value: Any) -> str:
    return _name(value.device)


_name = functools.cache(str)
