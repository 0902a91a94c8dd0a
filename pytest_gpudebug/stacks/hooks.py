"""Reaches the private names of torch, CuTe DSL and docc, which any release may drop."""

from __future__ import annotations

import functools
import pkgutil
import re
from collections.abc import Callable
from typing import Any


class Missing(Exception):
    """This release lacks a name that one feature needs."""


def find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        raise Missing(f"this {re.split('[.:]', path)[0]} has no {path.replace(':', '.')}") from None


def around(path: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Send calls of `module:Class.name` to `wrapper(original, *args, **kwargs)`. Returns the undo."""
    original = find(path)
    module, _, names = path.partition(":")
    parent, _, name = names.rpartition(".")
    owner = find(f"{module}:{parent}")
    setattr(owner, name, wrapped(original, wrapper))
    return lambda: setattr(owner, name, original)


def wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return replacement
