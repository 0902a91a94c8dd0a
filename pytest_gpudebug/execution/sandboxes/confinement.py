"""Puts one job in its sandbox. The subreaper prepares it and then forks, and the child enters it."""

from __future__ import annotations

import contextlib
import os
import runpy
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import psutil

from . import audit, landlock, linux, policy, private_copy
from .path_mapping import PathMapping
from .policy import AccessPolicy
from .spec import SandboxKind, SandboxSpec

if sys.platform == "linux" or TYPE_CHECKING:
    from . import overlay, syscall_filter
    from .syscall_monitor import SyscallMonitor


class Confinement:
    """With `reject_fork_server`, the job collects a test module and becomes a fork server.

    It gets no seccomp filter, since a process can have only one listener and each of its trials needs its own.
    """

    fork_server: ClassVar[Confinement | None] = None
    """That of the fork server that this process is, or was forked from."""

    def __init__(
        self, spec: SandboxSpec, job_directory: Path, reject_fork_server: Callable[[str], None] | None = None
    ) -> None:
        self._spec, self._job_directory = spec, Path(os.path.realpath(job_directory))
        self._reject_fork_server = reject_fork_server
        self._is_monitored = spec.has_monitor and not reject_fork_server
        self.namespaces: overlay.Namespaces | None = None
        self.access_policy: AccessPolicy | None = None

    def _create_policy(self, subreaper_pid: int) -> AccessPolicy:
        return AccessPolicy(self._spec, self._job_directory, subreaper_pid, self._reject_fork_server)

    def prepare(self) -> None:
        """In the subreaper, which shares the namespaces so that it resolves paths as the job does."""
        # The monitor writes on the job's behalf, which the policy of the fork server would refuse.
        audit.disable_hook()
        if self._spec.kind == SandboxKind.NAMESPACES:
            parent = self.fork_server.namespaces if self.fork_server else None
            self.namespaces = overlay.Namespaces(self._spec, parent)
            self.namespaces.enter(self._job_directory, is_fork_server=bool(self._reject_fork_server))
        if self._is_monitored:
            self._receiver, self._sender = socket.socketpair()
        elif self._spec.has_monitor:
            # Once for all trials of this fork server.
            syscall_filter.compile_filter()

    def create_monitor(self, job_pid: int) -> SyscallMonitor | None:
        """In the subreaper, after the fork."""
        if not self._is_monitored:
            return None
        self._sender.close()
        with self._receiver:
            descriptors = socket.recv_fds(self._receiver, 1, 1)[1]
        if not descriptors:
            return None
        devices = self.namespaces.devices if self.namespaces else {}
        return SyscallMonitor(descriptors[0], self._create_policy(os.getpid()), job_pid, devices)

    def clean_up(self) -> None:
        """In the subreaper, once the job's processes are dead."""
        if self.namespaces:
            self.namespaces.remove_written_files()
        for path in policy.read_path_log(self._job_directory / policy.SHARED_MEMORY_LOG_NAME):
            private_copy.remove_tree(path)

    def restrict_process(self) -> None:
        """In the job: apply what lasts across `exec`."""
        spec = self._spec
        if self.namespaces:
            linux.set_effective_capabilities(self.namespaces.user_capabilities)
        if spec.uses_copy:
            PathMapping(spec).map_process()
        if not spec.is_script:
            self._set_temporary_directory()
        if spec.kind == SandboxKind.LANDLOCK:
            landlock.restrict_writes((spec.scratch_directory, *spec.writable_paths), spec.landlock_abi)
        if self._is_monitored:
            descriptor = syscall_filter.install_filter()
            with self._receiver, self._sender:
                socket.send_fds(self._sender, [b"+"], [descriptor])
            os.close(descriptor)

    def _set_temporary_directory(self) -> None:
        spec, fork_server = self._spec, self.fork_server
        if fork_server and os.environ.get("TMPDIR") != fork_server.get_temporary_directory():
            # A conftest has set it.
            return
        directory = self.get_temporary_directory()
        if not self.namespaces:
            os.mkdir(directory)
            for name in spec.temporary_entries:
                os.symlink(os.path.join(spec.temporary_directory, name), os.path.join(directory, name))
        os.environ["TMPDIR"], tempfile.tempdir = directory, None

    def get_temporary_directory(self) -> str:
        if self.namespaces:
            return self._spec.temporary_directory
        return str(self._job_directory / policy.TEMPORARY_DIRECTORY_NAME)

    def restrict_interpreter(self) -> None:
        """In the interpreter that will run the job, before any of the project's code."""
        self.access_policy = self._create_policy(os.getppid())
        import_policy = self.fork_server.access_policy if self.fork_server else None
        for denial in import_policy.denials if import_policy else ():
            self.access_policy.log_denial(denial)
        if self._spec.uses_copy and not self.fork_server:
            PathMapping(self._spec).map_imports()
        audit.install_hook(self.access_policy, self._is_monitored)
        Confinement.fork_server = self if self._reject_fork_server else None

    @classmethod
    def find_fork_obstacle(cls) -> str | None:
        """Return what a sandboxed fork server holds that its trials would share, or could not reach."""
        if cls.fork_server is None:
            return None
        process = psutil.Process()
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                for connection in member.net_connections("inet"):
                    return f"a socket on port {connection.laddr.port} is open"
        return cls.fork_server.namespaces.find_pinned_file() if cls.fork_server.namespaces else None


def restrict_interpreter(job_directory: Path) -> None:
    """In a new interpreter. Its process has been restricted before its `exec`, except on a platform without `fork`."""
    if spec := SandboxSpec.load(job_directory):
        if spec.uses_copy:
            PathMapping(spec).map_process()
        Confinement(spec, job_directory).restrict_interpreter()


def run_script(name: str) -> None:
    """Run the script `name` in the working directory, where nothing but the audit hook confines it."""
    restrict_interpreter(Path.cwd())
    sys.argv[:] = [name]
    runpy.run_path(name, run_name="__main__")
