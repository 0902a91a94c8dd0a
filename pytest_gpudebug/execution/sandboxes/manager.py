"""In pytest's process: gives each trial its sandbox, and extends what is private when a trial is denied a write."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ... import locations
from . import overlay_roots, policy
from .path_mapping import PathMapping
from .private_copy import PrivateCopy
from .spec import Denial, Operation, Permission, SandboxKind, SandboxSpec, is_beneath

_MAX_TEMPORARY_ENTRY_COUNT = 32
# No test finds these by name.
_GENERATED_NAME = re.compile(r"gpudebug-|pytest-of-|torchinductor_|pymp-|tmp\w{8}")


class SandboxManager:
    """Most tests write to little, so a sandbox starts with few private roots, and each test file gets those it needs.

    `named_paths` are the texts from which a test may learn a path: arguments, `sys.path` and variables.
    """

    def __init__(self, spec: SandboxSpec, project_directories: Sequence[str], named_paths: Sequence[str]) -> None:
        self._project_directories = tuple(dict.fromkeys(project_directories))
        paths = (path for text in named_paths for path in re.split("[=:]", text) if os.path.isabs(path))
        self._named_paths = set(map(os.path.normpath, paths)) - {os.sep, spec.temporary_directory}
        if spec.kind != SandboxKind.NAMESPACES:
            spec = spec._replace(temporary_entries=_list_temporary_entries(spec.temporary_directory))
            # Without the monitor, a write to the project may be denied unseen, or not at all.
            spec = spec._replace(private_roots=() if spec.has_monitor else self._project_directories)
        self._initial_spec = spec._replace(unmapped_paths=_list_unmapped_paths(spec, project_directories))
        self._specs: dict[str, SandboxSpec] = {}
        self._files_without_fork_server: set[str] = set()
        self._copy: PrivateCopy | None = None
        self._copied_trees: set[str] = set()
        self._modified_paths: list[str] = []
        self._lock = threading.RLock()

    def get_spec(self, test_file: str) -> SandboxSpec:
        return self._specs.get(test_file, self._initial_spec)

    def get_script_spec(self, test_file: str) -> SandboxSpec:
        """A reproducer needs none of the project's files, and starts only itself and the compiler."""
        spec = self.get_spec(test_file)
        roots = () if spec.uses_copy else spec.private_roots
        return spec._replace(is_script=True, private_roots=roots, permissions=(*spec.permissions, Permission.NATIVE))

    def allows_fork_server(self, test_file: str) -> bool:
        return test_file not in self._files_without_fork_server

    @contextlib.contextmanager
    def reserve_files(self, spec: SandboxSpec) -> Iterator[None]:
        """There is one private copy, so wait for it, and reset it to what the first run left."""
        if not spec.uses_copy:
            yield
            return
        with self._lock:
            self._update_copy(spec)
            # Anything, unless the job ends and its log says otherwise.
            self._modified_paths = [os.sep]
            yield

    def _update_copy(self, spec: SandboxSpec) -> PrivateCopy:
        shared_paths = ("/dev", "/proc", "/sys", spec.scratch_directory, *spec.writable_paths)
        self._copy = self._copy or PrivateCopy(spec.copy_directory, shared_paths)
        self._copy.reset(self._modified_paths)
        self._modified_paths, roots = [], set(spec.private_roots) - self._copied_trees
        for root in roots:
            if root in self._project_directories:
                # A child process would write through a placeholder, to the original.
                self._copy.add_tree(root, spec.kind == SandboxKind.COPY and Permission.NATIVE in spec.permissions)
            else:
                self._copy.add_path(root)
        self._copied_trees |= roots
        return self._copy

    def finish_job(self, spec: SandboxSpec, job_directory: Path) -> None:
        """Inside `reserve_files`, after a job has ended: restore the original paths in its results."""
        if not spec.uses_copy:
            return
        if spec.has_monitor or spec.refuses_native_code:
            paths = policy.read_path_log(job_directory / policy.COPY_LOG_NAME)
            self._modified_paths = [path.removeprefix(spec.copy_directory) or os.sep for path in paths]
        mapping = PathMapping(spec)
        for directory, subdirectories, names in job_directory.walk():
            if directory == job_directory:
                subdirectories[:] = (name for name in subdirectories if not re.match("tmp$|pytest-of-", name))
            mapping.unmap_files(directory / name for name in names)

    def extend_sandbox(self, test_file: str, used_spec: SandboxSpec, denials: Sequence[Denial]) -> bool:
        """Make private what a trial under `used_spec` could not write. Return True if a repeat may succeed."""
        if not (paths := [denial.target for denial in denials if denial.operation == Operation.WRITE]):
            return False
        with self._lock:
            spec = self.get_spec(test_file)
            if any(is_beneath(path, [spec.fork_server_directory]) for path in paths):
                self._files_without_fork_server.add(test_file)
                return True
            if spec.kind == SandboxKind.NAMESPACES:
                directories = [overlay_roots.find_root(path, spec.private_roots) for path in paths]
                roots = overlay_roots.add_roots(spec.private_roots, directories, spec.writable_paths)
            else:
                # The project also for a path outside it, which the test may have reached through `..`.
                named_roots = (root for path in paths for root in self._find_roots(path))
                roots = tuple(dict.fromkeys([*spec.private_roots, *self._project_directories, *named_roots]))
            spec = self._specs[test_file] = spec._replace(private_roots=roots)
            has_expanded = spec.uses_copy and self._expand_paths(spec, paths)
            return has_expanded or roots != used_spec.private_roots

    def _expand_paths(self, spec: SandboxSpec, paths: Sequence[str]) -> bool:
        """A test leaves the copy when it resolves or enters a placeholder. Return True if `paths` had any."""
        with self._lock:
            copy = self._update_copy(spec)
            expanded_count = copy.expanded_count
            for path in paths:
                if is_beneath(path, map(os.path.realpath, self._project_directories)):
                    # A lock or temporary file is put beside the resolved path of a sibling.
                    copy.add_tree(os.path.dirname(path), is_unlimited=False)
                if is_beneath(path, map(os.path.realpath, spec.private_roots)):
                    copy.add_path(path)
            return copy.expanded_count > expanded_count

    def _find_roots(self, path: str) -> list[str]:
        """Return the named directories through which the test may have found `path`."""
        if is_beneath(path, self._initial_spec.unmapped_paths):
            return []
        roots = sorted(root for root in self._named_paths if is_beneath(path, [os.path.realpath(root)]))
        is_in_project = is_beneath(path, map(os.path.realpath, self._project_directories))
        # Of a path in the project, only a spelling through a symbolic link is not yet mapped.
        return [root for root in roots if not is_in_project or root != os.path.realpath(root)]


def map_job_text(spec: SandboxSpec | None, text: str) -> str:
    """Return the JSON `text` with its paths as a job under `spec` sees them."""
    return PathMapping(spec).map_json(text) if spec and spec.uses_copy else text


def _list_unmapped_paths(spec: SandboxSpec, project_directories: Sequence[str]) -> tuple[str, ...]:
    """Modules that a fork server has already imported must keep their paths."""
    installed = [path for path in sys.path if locations.is_installed(path + os.sep)]
    paths = {sys.prefix, sys.base_prefix, *installed, str(Path(__file__).parents[2]), *spec.writable_paths}
    paths = {path for path in paths if not any(is_beneath(directory, [path]) for directory in project_directories)}
    return (spec.scratch_directory, *sorted(paths))


def _list_temporary_entries(directory: str) -> tuple[str, ...]:
    times: Mapping[str, float] = {}
    with contextlib.suppress(OSError):
        times = dict(_read_change_times(directory))
    return tuple(sorted(times, key=times.__getitem__)[-_MAX_TEMPORARY_ENTRY_COUNT:])


def _read_change_times(directory: str) -> Iterator[tuple[str, float]]:
    for entry in os.scandir(directory):
        with contextlib.suppress(OSError):
            if not _GENERATED_NAME.match(entry.name):
                yield entry.name, entry.stat(follow_symlinks=False).st_ctime
