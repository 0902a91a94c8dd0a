"""Whether a package is installed, found without importing any of it."""

from __future__ import annotations

import importlib.machinery
import importlib.metadata
import importlib.util
import sys


def is_installed(name: str) -> bool:
    """`name` may have one dot: `docc` and `cutlass` are also the names of unrelated packages."""
    if sys.modules.get(name):
        return True
    parent, dot, _ = name.partition(".")
    spec = getattr(sys.modules[parent], "__spec__", None) if parent in sys.modules else importlib.util.find_spec(parent)
    if not dot or spec is None:
        return spec is not None
    if parent in sys.modules:
        return spec.submodule_search_locations is not None and importlib.util.find_spec(name) is not None
    # By its last name: the spec of a namespace package would look for its parent among the loaded modules.
    folders = list(spec.submodule_search_locations or ())
    return importlib.machinery.PathFinder.find_spec(name.partition(".")[2], folders) is not None


def version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
