"""Decides each write and connection of a sandboxed process, and logs those that it denies."""

from __future__ import annotations

import collections
import enum
import errno
import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from . import network, overlay_roots, private_copy
from .spec import DENIAL_LOG_NAME, Denial, Operation, SandboxKind, SandboxSpec, is_beneath

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
TEMPORARY_DIRECTORY_NAME = "tmp"
# What the job has created in /dev/shm, and what it has written in the private copy.
SHARED_MEMORY_LOG_NAME, COPY_LOG_NAME = "shared-memory-paths", "copy-paths"
_MAX_DENIAL_COUNT, _MAX_LINK_COUNT = 100, 40
# Caches whose owners go on without them: Python's bytecode, CUDA's JIT cache and torch's jiterator.
_OPTIONAL_CACHE = re.compile(r"/__pycache__(/|$)|\.pyc(\.\d+)?$|/\.nv(/|$)|/torch/kernels(/|$)")
# The C library looks up users and hosts through these, and CUDA talks to its daemons.
_SYSTEM_SOCKET = re.compile(r"/(nscd|sss|systemd/userdb|nvidia-[\w-]+)/")


class Access(enum.Enum):
    OPEN = enum.auto()
    """Opens a file for writing, or truncates it. Follows a final link."""
    CREATE = enum.auto()
    """Fails if the path exists."""
    REMOVE = enum.auto()
    REPLACE = enum.auto()
    """The destination of a rename."""
    CHANGE = enum.auto()
    """Changes metadata. Follows a final link."""
    CHANGE_ENTRY = enum.auto()
    """Renames, links or changes the entry itself, or removes a directory."""


class AccessPolicy:
    """`reject_fork_server` is given in a fork server, and ends it when it would change what its trials see."""

    def __init__(
        self,
        spec: SandboxSpec,
        job_directory: Path,
        subreaper_pid: int,
        reject_fork_server: Callable[[str], None] | None = None,
    ) -> None:
        self.spec, self._job_directory, self._subreaper_pid = spec, job_directory, subreaper_pid
        self.reject_fork_server = reject_fork_server
        self.denials: set[Denial] = set()
        self._has_overlays = spec.kind == SandboxKind.NAMESPACES
        temporary_directory = str(job_directory / TEMPORARY_DIRECTORY_NAME)
        self._originals = {spec.copy_directory: "", temporary_directory: spec.temporary_directory}
        self._shared_paths = ("/dev", "/proc", "/sys", spec.scratch_directory, *spec.writable_paths)
        self._logged_paths: set[str] = set()

    def resolve_path(self, path: str, access: Access, pid: int) -> str:
        """Return the real path that the absolute `path` names for `pid`, and expand the placeholders on the way."""
        directory, names, link_count = "/", collections.deque(path.rstrip("/").split("/")), 0
        while names and link_count < _MAX_LINK_COUNT:
            candidate = os.path.normpath(os.path.join(directory, name := names.popleft()))
            try:
                target = str(pid) if candidate in ("/proc/self", "/proc/thread-self") else os.readlink(candidate)
            except OSError:
                directory = candidate
                continue
            if not names and access in (Access.CREATE, Access.REMOVE, Access.REPLACE):
                return candidate
            if self._expand_placeholder(candidate, target):
                names.appendleft(name)
                continue
            if not names and access is Access.CHANGE_ENTRY:
                return candidate
            if candidate.startswith("/proc/") and target.endswith(" (deleted)"):
                return candidate
            link_count += 1
            directory = "/" if target.startswith("/") else directory
            names.extendleft(reversed(target.split("/")))
        return directory

    def _expand_placeholder(self, link: str, target: str) -> bool:
        for copy, original in self._originals.items():
            if link == copy + target.removeprefix(original) and not is_beneath(target, self._shared_paths):
                self._note_write(link)
                return private_copy.expand_placeholder(link, target, self.spec.copy_directory)
        return False

    def check_write(self, path: str, access: Access, pid: int, is_from_child: bool = False) -> int:
        """Return 0 if `pid` may access the absolute `path`, and else the error number that the call is to fail with."""
        path = self.resolve_path(path, access, pid)
        if access is Access.CREATE and os.path.lexists(path):
            return errno.EEXIST
        if self._is_writable(path, access):
            self._note_write(path)
            return 0
        may_create = access in (Access.OPEN, Access.CREATE, Access.REPLACE)
        is_optional = bool(_OPTIONAL_CACHE.search(path))
        if not (is_optional or os.path.lexists(os.path.dirname(path) if may_create else path)):
            return errno.ENOENT
        if not is_optional:
            self.log_denial(Denial(Operation.WRITE, path, is_from_child))
        return errno.EACCES

    def _is_writable(self, path: str, access: Access) -> bool:
        spec = self.spec
        if is_beneath(path, (str(self._job_directory), "/proc", *spec.writable_paths)):
            return True
        if is_beneath(path, [spec.scratch_directory]):
            # All trials of a fork server would share what one of them wrote in its temporary directory.
            return not is_beneath(path, [spec.fork_server_directory])
        if self._has_overlays and (roots := [root for root in spec.private_roots if is_beneath(path, [root])]):
            return self._can_copy_up(path if access is not Access.REMOVE else os.path.dirname(path), max(roots))
        if path.startswith("/dev/shm/") and not self._has_overlays:
            return self._claim_shared_memory("/".join(path.split("/")[:4]))
        return access is Access.OPEN and os.path.exists(path) and not (os.path.isfile(path) or _is_pipe(path))

    def _can_copy_up(self, path: str, root: str) -> bool:
        while path != root and len(path) > len(root):
            if os.path.lexists(path) and not overlay_roots.can_copy_up(path):
                return False
            path = os.path.dirname(path)
        return True

    def _claim_shared_memory(self, path: str) -> bool:
        """Semaphores and shared tensors need /dev/shm, so a trial may write to the entries that it creates there."""
        if not os.path.lexists(path):
            self._log_path(SHARED_MEMORY_LOG_NAME, path)
        # Under an audit hook, a fork logs its own entries.
        return path in self._logged_paths or path in read_path_log(self._job_directory / SHARED_MEMORY_LOG_NAME)

    def _note_write(self, path: str) -> None:
        if is_beneath(path, [self.spec.copy_directory]) and not _OPTIONAL_CACHE.search(path):
            if self.reject_fork_server:
                self.reject_fork_server(f"it writes to {path.removeprefix(self.spec.copy_directory)}")
            self._log_path(COPY_LOG_NAME, path)

    def _log_path(self, log_name: str, path: str) -> None:
        if path not in self._logged_paths:
            self._logged_paths.add(path)
            with (self._job_directory / log_name).open("ab") as log:
                log.write(os.fsencode(path) + b"\0")

    def check_connection(self, address: str, port: int, is_datagram: bool, is_from_child: bool = False) -> int:
        """Return 0, or the error number for a connection or datagram to the numeric `address`."""
        denial = Denial(Operation.CONNECT, format_address(address, port), is_from_child)
        if not network.is_local_address(address, self.spec.local_addresses):
            self.log_denial(denial)
            return errno.ENETUNREACH
        if self._has_overlays:
            if network.is_port_bound(port, os.getpid()):
                return 0
        elif network.is_own_port(port, self._subreaper_pid):
            return 0
        if network.is_port_bound(port, self.spec.host_pid):
            self.log_denial(denial)
            return errno.ECONNREFUSED
        # A firewall rule may forward a port that nothing listens on, as for a container's published port.
        return 0 if is_datagram or self._has_overlays else errno.ECONNREFUSED

    def check_unix_connection(self, name: str, pid: int, is_from_child: bool = False) -> int:
        """`name` is an absolute path, or an abstract name after `@`."""
        if name.startswith("@"):
            exists = network.is_abstract_name_bound(name, self.spec.host_pid)
        else:
            exists = os.path.exists(name := self.resolve_path(name, Access.OPEN, pid))
        is_private = is_beneath(name, [self.spec.scratch_directory]) or _SYSTEM_SOCKET.search(name)
        if not exists or is_private or network.is_own_unix_socket(name, self._subreaper_pid):
            return 0
        self.log_denial(Denial(Operation.CONNECT, name, is_from_child))
        return errno.ECONNREFUSED

    def note_bind(self, port: int) -> None:
        """A test that failed because its port was taken would pass in a network namespace."""
        if port and self._has_overlays and network.is_port_bound(port, self.spec.host_pid):
            self.log_denial(Denial(Operation.BIND, str(port)))

    def log_denial(self, denial: Denial) -> None:
        if denial not in self.denials and (denial.stops_trial or len(self.denials) < _MAX_DENIAL_COUNT):
            self.denials.add(denial)
            with (self._job_directory / DENIAL_LOG_NAME).open("a") as log:
                log.write(json.dumps({"event": "denied", **denial._asdict()}) + "\n")


def format_address(host: str, port: object) -> str:
    return (f"[{host}]" if ":" in host else host) + f":{port}" * bool(port)


def read_path_log(log_path: Path) -> list[str]:
    return os.fsdecode(log_path.read_bytes()).split("\0")[:-1] if log_path.exists() else []


def _is_pipe(path: str) -> bool:
    return Path(path).is_fifo()
