"""The description of one process's sandbox, and of the accesses that it denied."""

from __future__ import annotations

import enum
import json
import os
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple


class SandboxKind(enum.StrEnum):
    """In order of preference."""

    NAMESPACES = "namespaces"
    LANDLOCK = "landlock"
    COPY = "copy"
    NONE = "none"


class Permission(enum.StrEnum):
    NETWORK = "network"
    NATIVE = "native"


class SandboxSettings(NamedTuple):
    kind: SandboxKind | None = None
    """None selects the strongest that works."""
    writable_paths: tuple[str, ...] = ()
    permissions: tuple[Permission, ...] = ()


class SandboxSpec(NamedTuple):
    kind: SandboxKind
    scratch_directory: str
    temporary_directory: str
    """The user's."""
    host_pid: int
    """A process outside the sandbox, whose network namespace has the services that a trial must not reach."""
    writable_paths: tuple[str, ...] = ()
    permissions: tuple[Permission, ...] = ()
    local_addresses: tuple[str, ...] = ()
    has_monitor: bool = False
    """System calls are checked by `syscall_monitor`, which also covers native code and child processes."""
    landlock_abi: int = 0
    overlay_options: str = ""
    has_layers_in_memory: bool = False
    private_roots: tuple[str, ...] = ()
    """The directories that get an overlay, or that are mapped into the private copy."""
    unmapped_paths: tuple[str, ...] = ()
    temporary_entries: tuple[str, ...] = ()
    """The names in `temporary_directory` that the process's own temporary directory shows too."""
    is_script: bool = False

    @property
    def copy_directory(self) -> str:
        return os.path.join(self.scratch_directory, "copy")

    @property
    def fork_server_directory(self) -> str:
        """Holds the job directories of the fork servers that have collected a test module."""
        return os.path.join(self.scratch_directory, "module")

    @property
    def refuses_native_code(self) -> bool:
        return self.kind == SandboxKind.COPY and Permission.NATIVE not in self.permissions

    @property
    def uses_copy(self) -> bool:
        return self.kind != SandboxKind.NAMESPACES and bool(self.private_roots)

    @property
    def isolates_network(self) -> bool:
        return Permission.NETWORK not in self.permissions

    def save(self, job_directory: Path) -> None:
        (job_directory / "sandbox.json").write_text(json.dumps(self._asdict()))

    @classmethod
    def load(cls, job_directory: Path) -> SandboxSpec | None:
        """Return None for a job that is not sandboxed."""
        if not (path := job_directory / "sandbox.json").exists():
            return None
        fields = json.loads(path.read_text())
        return cls(*(tuple(value) if isinstance(value, list) else value for value in fields.values()))  # type: ignore[arg-type]


class Operation(enum.StrEnum):
    WRITE = "write"
    CONNECT = "connect"
    BIND = "bind"
    START_PROCESS = "start_process"
    LOAD_NATIVE_CODE = "load_native_code"


class Denial(NamedTuple):
    operation: Operation
    target: str
    is_from_child: bool = False

    @classmethod
    def load(cls, data: Mapping[str, Any]) -> Denial:
        return cls(Operation(data["operation"]), data["target"], data["is_from_child"])

    @property
    def stops_trial(self) -> bool:
        return self.operation in (Operation.START_PROCESS, Operation.LOAD_NATIVE_CODE)

    def format_description(self) -> str:
        """Return what the sandbox did, and the setting that allows the access."""
        network, native = (f"--gpudebug-allow={permission}" for permission in Permission)
        match self.operation:
            case Operation.WRITE:
                setting = f"--gpudebug-writable={shlex.quote(os.path.dirname(self.target))}"
                return f"the sandbox denied a write to {self.target} ({setting} allows it, in every trial)"
            case Operation.CONNECT:
                return f"the sandbox denied a connection to {self.target} ({network} allows it, in every trial)"
            case Operation.BIND:
                return f"the sandbox hid the process that holds port {self.target} ({network} shares its network)"
            case Operation.START_PROCESS:
                return f"it starts {self.target}, whose writes the copy sandbox cannot confine ({native} allows that)"
        return f"it loads {self.target}, whose writes the copy sandbox cannot confine ({native} allows that)"


DENIAL_LOG_NAME = "denials.jsonl"


def is_beneath(path: str, directories: Iterable[str]) -> bool:
    """Return True if the normalized `path` is one of `directories`, or inside one."""
    return any(path == directory or path.startswith(directory.rstrip(os.sep) + os.sep) for directory in directories)
