"""A private copy of the file system, for the sandboxes that have no overlay.

`/a/b` is at `<copy directory>/a/b`. What has not been copied is a *placeholder*, a symbolic link to the original,
which `policy` replaces by a copy before the first write to it or through it.
"""

from __future__ import annotations

import collections
import contextlib
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from .spec import is_beneath

_MAX_ENTRY_COUNT, _MAX_TOTAL_BYTES, _MAX_FILE_BYTES = 20_000, 2**29, 2**25
_LAZY_NAMES = (".git", ".tox", ".nox", "node_modules")
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
# pytest's bytecode holds the path of the original source.
_BYTECODE_DIRECTORY_NAME = "__pycache__"


def expand_placeholder(placeholder: str, original: str, copy_directory: str) -> bool:
    """Replace `placeholder` by a copy of the file or link `original`, or by a directory of placeholders.

    Return False if it has to stay, as for a socket or an unreadable file.
    """
    try:
        mode = os.lstat(original).st_mode
        names = os.listdir(original) if stat.S_ISDIR(mode) else []
    except OSError:
        return False
    if not (stat.S_ISLNK(mode) or stat.S_ISDIR(mode) or (stat.S_ISREG(mode) and os.access(original, os.R_OK))):
        return False
    with _make_writable(os.path.dirname(placeholder)):
        os.unlink(placeholder)
        if stat.S_ISLNK(mode):
            target = os.readlink(original)
            is_relocated = os.path.isabs(target) and os.path.isdir(copy_directory)
            os.symlink(copy_directory + target if is_relocated else target, placeholder)
        elif stat.S_ISREG(mode):
            shutil.copy2(original, placeholder)
        else:
            os.mkdir(placeholder)
            for name in set(names) - {_BYTECODE_DIRECTORY_NAME}:
                _create_placeholder(os.path.join(placeholder, name), os.path.join(original, name))
            shutil.copystat(original, placeholder)
    return True


def _create_placeholder(placeholder: str, original: str) -> None:
    # git does not recognize a repository whose HEAD is a link to elsewhere.
    if os.path.basename(original) == "HEAD" and os.path.isfile(original):
        shutil.copy2(original, placeholder)
    else:
        os.symlink(original, placeholder)


@contextlib.contextmanager
def _make_writable(directory: str) -> Iterator[None]:
    """Also keeps the modification time of `directory`, which a test may sort by."""
    status = os.stat(directory)
    if is_read_only := status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
        os.chmod(directory, status.st_mode | stat.S_IRWXU)
    try:
        yield
    finally:
        if is_read_only:
            os.chmod(directory, status.st_mode)
        os.utime(directory, ns=(status.st_atime_ns, status.st_mtime_ns))


def remove_tree(path: str | Path) -> None:
    """Remove a file or directory of ours, whatever permissions a trial has left in it. Follows no link."""
    if os.path.islink(path) or not os.path.isdir(path):
        with contextlib.suppress(OSError):
            os.unlink(path)
        return
    shutil.rmtree(path, ignore_errors=True)
    pending = [os.fspath(path)]
    while pending:
        with contextlib.suppress(OSError):
            os.chmod(directory := pending.pop(), stat.S_IRWXU)
            pending += [entry.path for entry in os.scandir(directory) if entry.is_dir(follow_symlinks=False)]
    shutil.rmtree(path, ignore_errors=True)


class PrivateCopy:
    """The copy in `directory`. `shared_paths` always stay placeholders."""

    def __init__(self, directory: str, shared_paths: Sequence[str]) -> None:
        self._directory, self._shared_paths = directory, shared_paths
        self._expanded_paths: set[str] = set()
        self._signatures: dict[str, dict[str, tuple[int, ...]]] = {}
        """For each expanded directory, the signature of each of its entries before any trial ran."""
        os.symlink(os.sep, directory)
        self._expand(os.sep)

    @property
    def expanded_count(self) -> int:
        return len(self._expanded_paths)

    def add_path(self, path: str) -> None:
        """Expand `path` and its ancestors."""
        for spelling in (path, os.path.realpath(path)):
            for ancestor in reversed([Path(spelling), *Path(spelling).parents]):
                self._expand(os.path.join(os.path.realpath(ancestor.parent), ancestor.name))

    def add_tree(self, root: str, is_unlimited: bool) -> None:
        """Copy `root` breadth first, within the size limits: a test can tell a placeholder from a file."""
        self.add_path(root)
        pending, entry_count, byte_count = collections.deque([os.path.realpath(root)]), 0, 0
        while pending:
            if not (self._expand(directory := pending.popleft()) and os.path.isdir(directory)):
                continue
            for entry in os.scandir(directory):
                entry_count += 1
                if entry_count > _MAX_ENTRY_COUNT and not is_unlimited:
                    return
                with contextlib.suppress(FileNotFoundError):
                    if entry.is_dir(follow_symlinks=False):
                        pending += [entry.path] * (not _is_lazy_directory(entry.path))
                        continue
                    size = entry.stat(follow_symlinks=False).st_size
                    if is_unlimited or size <= min(_MAX_FILE_BYTES, _MAX_TOTAL_BYTES - byte_count):
                        byte_count += size * self._expand(entry.path)

    def _expand(self, path: str) -> bool:
        """Return True if `path`, whose parent is a real path, is now a copy."""
        if path not in self._expanded_paths:
            copy = self._get_copy_path(path)
            is_parent_copied = path == os.sep or os.path.dirname(path) in self._expanded_paths
            if not is_parent_copied or is_beneath(path, self._shared_paths) or not os.path.islink(copy):
                return False
            if not expand_placeholder(copy, path, self._directory):
                return False
            self._expanded_paths.add(path)
            self._record(path)
        return True

    def _record(self, path: str) -> None:
        copy = self._get_copy_path(path)
        if path != os.sep:
            self._signatures[os.path.dirname(path)][os.path.basename(path)] = _compute_signature(os.lstat(copy))
        if os.path.isdir(copy) and not os.path.islink(copy):
            self._signatures[path] = _scan_directory(copy)

    def reset(self, paths: Iterable[str]) -> None:
        """Undo what a trial changed at and beneath the original `paths`, by copying those entries again."""
        # Ancestors first, since their reset may replace the rest.
        for path in sorted(paths, key=len):
            while path != os.sep and os.path.dirname(path) not in self._signatures:
                path = os.path.dirname(path)
            if path == os.sep:
                self._reset_directory(path)
            else:
                copy = self._get_copy_path(path)
                self._reset_entry(path, _compute_signature(os.lstat(copy)) if os.path.lexists(copy) else None)

    def _reset_directory(self, directory: str) -> None:
        signatures = _scan_directory(self._get_copy_path(directory))
        for name in (signatures.keys() | self._signatures[directory].keys()) - {_BYTECODE_DIRECTORY_NAME}:
            self._reset_entry(os.path.join(directory, name), signatures.get(name))

    def _reset_entry(self, path: str, signature: tuple[int, ...] | None) -> None:
        directory, name = os.path.split(path)
        if signature != (expected := self._signatures[directory].get(name)):
            with _make_writable(self._get_copy_path(directory)):
                remove_tree(self._get_copy_path(path))
                if expected:
                    self._restore(path)
        elif path in self._signatures:
            self._reset_directory(path)

    def _restore(self, path: str) -> None:
        """Create the missing copy of `path`, expanded as far as it was."""
        copy = self._get_copy_path(path)
        if not os.path.lexists(copy):
            _create_placeholder(copy, path)
        children = self._signatures.pop(path, {})
        if path in self._expanded_paths:
            self._expanded_paths.remove(path)
            self._expand(path)
        self._signatures[os.path.dirname(path)][os.path.basename(path)] = _compute_signature(os.lstat(copy))
        for name in children.keys() & self._signatures.get(path, {}).keys():
            self._restore(os.path.join(path, name))

    def _get_copy_path(self, path: str) -> str:
        return (self._directory + path).rstrip(os.sep)


def _is_lazy_directory(path: str) -> bool:
    is_environment = any(os.path.exists(os.path.join(path, name)) for name in _ENVIRONMENT_MARKERS)
    return is_environment or os.path.basename(path) in _LAZY_NAMES


def _scan_directory(directory: str) -> dict[str, tuple[int, ...]]:
    return {entry.name: _compute_signature(entry.stat(follow_symlinks=False)) for entry in os.scandir(directory)}


def _compute_signature(status: os.stat_result) -> tuple[int, ...]:
    # A directory's entries are compared one by one.
    if stat.S_ISDIR(status.st_mode):
        return (status.st_mode,)
    return status.st_mode, status.st_ino, status.st_size, status.st_ctime_ns
