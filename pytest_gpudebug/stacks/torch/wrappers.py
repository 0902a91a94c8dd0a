"""Backends inside backends, as Dynamo nests them."""

from __future__ import annotations

from typing import Any

from . import backends
from .backends import Backend


def unwrapped(backend: Backend) -> tuple[Any, dict[str, Any]]:
    """The function that compiles, and the `mode=` and `options=` that torch.compile passes it."""
    inner = backends.innermost(backend)
    return getattr(inner, "compiler_fn", inner), getattr(inner, "kwargs", {})


def standing_for(backend: Backend, name: str, function: Backend) -> Backend:
    """`function`, which torch names by `name` in its errors, and through which `innermost` finds the backend."""
    function.__name__ = name
    vars(function).update(_torchdynamo_orig_backend=backend)
    return function
