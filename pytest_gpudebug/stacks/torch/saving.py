"""Saves tensors so that `torch.load(..., weights_only=True)` opens them on any machine."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from . import tensors
from .unobserved import unobserved

MOST_BYTES = 8 * 2**20
LIMIT = f"{MOST_BYTES // 2**20} MiB"


def has_tensors(tree: Any) -> bool:
    return bool(tensors.among(_as_dicts(tree)))


def fits(tree: Any) -> bool:
    return bool(sum(each.numel() * each.element_size() for each in tensors.among(_as_dicts(tree))) <= MOST_BYTES)


def save(tree: Any, path: Path) -> None:
    torch.save(_plain(tree), path)


def describe(tree: Any) -> str:
    with unobserved():
        found = pytree.tree_leaves_with_path(_as_dicts(tree))
        return "\n".join(
            f"{pytree.keystr(place)} {each.dtype} {list(each.shape)} on {each.device}\n{each.detach()}".lstrip()
            for place, each in found
            if isinstance(each, torch.Tensor)
        )


def _as_dicts(tree: Any) -> Any:
    return dict(tree) if isinstance(tree, Mapping) else tree


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        # A copy, since a view would take all of its base along.
        with unobserved():
            return value.detach().as_subclass(torch.Tensor).to("meta" if value.is_meta else "cpu", copy=True)
    if isinstance(value, Mapping):
        return {key if type(key) in (int, str) else str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    return value if type(value) in (bool, int, float, str, type(None)) else repr(value)
