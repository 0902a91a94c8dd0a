"""Chooses the directories that get an overlay. In a user namespace, not every directory can have one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from . import linux
from .spec import is_beneath


def can_copy_up(path: str) -> bool:
    """Return False if the owner or group of `path` has no id in the user namespace, so overlayfs cannot copy it."""
    status = os.lstat(path)
    is_privileged = bool(linux.get_effective_capabilities() & linux.CAP_SYS_ADMIN)
    return is_privileged or (status.st_uid, status.st_gid) == (os.getuid(), os.getgid())


def can_overlay(directory: str, mount_points: Iterable[str]) -> bool:
    """An overlay would hide the mounts beneath it, which the kernel refuses in a user namespace."""
    has_mounts = any(path != directory and is_beneath(path, [directory]) for path in mount_points)
    return os.path.isdir(directory) and not has_mounts and not is_beneath(directory, ("/proc", "/sys"))


def list_mount_points() -> list[str]:
    return [mount.path for mount in linux.list_mounts()]


def add_roots(roots: Sequence[str], directories: Iterable[str], writable_paths: Sequence[str]) -> tuple[str, ...]:
    """Return `roots`, and those of `directories` that can have an overlay and are not yet writable through one."""
    mount_points, extended = list_mount_points(), list(roots)
    for directory in sorted(set(map(os.path.realpath, directories))):
        if can_overlay(directory, mount_points) and not is_beneath(directory, writable_paths):
            extended += [directory] * (_find_highest_root(directory, mount_points, extended) not in extended)
    return tuple(extended)


def find_root(path: str, roots: Sequence[str]) -> str:
    """Return the directory whose overlay would allow a write to `path`, and to as much beside it as possible."""
    while not os.path.isdir(path := os.path.dirname(path)):
        pass
    return _find_highest_root(path, list_mount_points(), roots)


def _find_highest_root(directory: str, mount_points: Sequence[str], roots: Sequence[str]) -> str:
    while directory not in roots and can_copy_up(directory) and can_overlay(os.path.dirname(directory), mount_points):
        directory = os.path.dirname(directory)
    return directory
