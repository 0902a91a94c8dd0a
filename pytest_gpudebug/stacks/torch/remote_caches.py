"""Disconnects a trial from torch's and Triton's remote compile caches. Imports no torch.

A disabled pass or lowering is not part of a cache key. A trial could therefore read the miscompiled graph,
or publish its altered graph under the ordinary key.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ... import imports
from .. import hooks

_VARIABLE = re.compile(r"TORCH\w+_REMOTE_(CACHE|PGO)|TRITON_CACHE_MANAGER|TRITON_REMOTE_CACHE_BACKEND")


def remove_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return `environ` without the variables that enable a remote cache. Setting them to 0 would change cache keys."""
    return {name: value for name, value in environ.items() if value == "0" or not _VARIABLE.fullmatch(name)}


@functools.cache
def disconnect() -> None:
    """Block the creation of cache clients, so that no later config assignment or compile option can enable one."""
    imports.call_after_import("torch._inductor.remote_cache", _patch_cache_factory)
    imports.call_after_import("triton.knobs", _pin_triton_cache_manager)


def _patch_cache_factory(module: Any) -> None:
    original = module.create_cache
    replacement = hooks.wrapped(original, _create_local_cache)
    # Most callers import the function by name.
    for name, importer in list(sys.modules.items()):
        if name.startswith("torch.") and getattr(importer, "__dict__", {}).get("create_cache") is original:
            vars(importer)["create_cache"] = replacement


def _create_local_cache(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch treats None as an unavailable cache."""
    return original(*args, **kwargs) if kwargs.get("local_cache_cls") else None


def _pin_triton_cache_manager(knobs: Any) -> None:
    """None selects the file cache. Any other manager may be remote. The setter and deleter have no effect."""
    type(knobs.cache).manager_class = property(lambda _: None, lambda _, value: None, lambda _: None)
