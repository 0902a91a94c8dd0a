"""Applies the access policy to Python's own calls, through an audit hook, where no `syscall_monitor` sees them."""

from __future__ import annotations

import errno
import functools
import ipaddress
import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

from . import native_code
from .policy import WRITE_FLAGS, Access, AccessPolicy, format_address
from .spec import Denial, Operation, SandboxKind

# For each path of an event: the access, the index of the path, and that of its directory's descriptor.
_PATH_EVENTS: dict[str, tuple[tuple[Access, int, int | None], ...]] = {
    "os.mkdir": ((Access.CREATE, 0, 2),),
    "os.symlink": ((Access.CREATE, 1, 2),),
    "os.link": ((Access.CHANGE, 0, 2), (Access.CREATE, 1, 3)),
    "os.remove": ((Access.REMOVE, 0, 1),),
    "os.rmdir": ((Access.CHANGE_ENTRY, 0, 1),),
    "os.rename": ((Access.CHANGE_ENTRY, 0, 2), (Access.REPLACE, 1, 3)),
    "os.truncate": ((Access.CHANGE, 0, None),),
    "os.chmod": ((Access.CHANGE, 0, 2),),
    "os.chown": ((Access.CHANGE, 0, 3),),
    "os.utime": ((Access.CHANGE, 0, 3),),
    "os.setxattr": ((Access.CHANGE, 0, None),),
    "os.removexattr": ((Access.CHANGE, 0, None),),
}
_handlers: dict[str, Callable[..., None]] = {}
_thread_state = threading.local()


def install_hook(policy: AccessPolicy, is_monitored: bool) -> None:
    """Replace the policy that a fork server had installed, if any: an audit hook cannot be removed."""
    _add_hook(policy.spec.kind)
    disable_hook()
    _handlers.update(_EventChecker(policy).create_handlers(is_monitored))


def disable_hook() -> None:
    _handlers.clear()


@functools.cache
def _add_hook(kind: SandboxKind) -> None:
    sys.addaudithook(_handle_event)
    if kind != SandboxKind.NAMESPACES:
        native_code.raise_missing_events(kind == SandboxKind.COPY)


def _handle_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _handlers and not getattr(_thread_state, "is_checking", False):
        _thread_state.is_checking = True
        try:
            _handlers[event](event, *arguments)
        finally:
            _thread_state.is_checking = False


class _EventChecker:
    def __init__(self, policy: AccessPolicy) -> None:
        self._policy, self._spec, self._trial_pid = policy, policy.spec, os.getpid()

    def create_handlers(self, is_monitored: bool) -> dict[str, Callable[..., None]]:
        spec = self._spec
        handlers: dict[str, Callable[..., None]] = {"shutil.rmtree": self._expand_directory}
        if spec.isolates_network:
            handlers |= dict.fromkeys(("socket.getaddrinfo", "socket.gethostbyname"), self._check_host_name)
        if is_monitored:
            return handlers
        handlers |= dict.fromkeys(_PATH_EVENTS, self._check_path_event) | {"open": self._check_open}
        handlers |= dict.fromkeys(("socket.bind", "socket.connect", "socket.sendto"), self._check_socket)
        is_copy, is_fork_server = spec.kind == SandboxKind.COPY, bool(self._policy.reject_fork_server)
        if is_copy or is_fork_server:
            handlers |= {"sqlite3.connect": self._check_database, native_code.WRITE_EVENT: self._check_native_write}
        if spec.refuses_native_code:
            handlers |= dict.fromkeys(native_code.LOAD_EVENTS, self._check_native_code)
        if spec.refuses_native_code or (is_fork_server and spec.kind != SandboxKind.NAMESPACES):
            handlers |= dict.fromkeys(native_code.PROCESS_EVENTS, self._check_process)
        return handlers

    def _check_write(self, path: Any, access: Access, directory_descriptor: int | None = None) -> None:
        absolute_path = _get_absolute_path(path, directory_descriptor)
        if status := self._policy.check_write(absolute_path, access, os.getpid(), os.getpid() != self._trial_pid):
            raise OSError(status, os.strerror(status), path)

    def _check_open(self, event: str, path: Any, mode: object, flags: int) -> None:
        if flags & WRITE_FLAGS and not isinstance(path, int):
            is_exclusive = flags & os.O_EXCL and flags & os.O_CREAT and not os.path.isdir(path)
            self._check_write(path, Access.CREATE if is_exclusive else Access.OPEN)

    def _check_path_event(self, event: str, *arguments: Any) -> None:
        for access, path_index, descriptor_index in _PATH_EVENTS[event]:
            self._check_write(arguments[path_index], access, descriptor_index and arguments[descriptor_index])

    def _expand_directory(self, event: str, path: Any, directory_descriptor: int | None = None) -> None:
        """`rmtree` refuses a symbolic link, and so a placeholder, before it makes any call that writes."""
        self._policy.resolve_path(_get_absolute_path(path, directory_descriptor), Access.CHANGE_ENTRY, os.getpid())

    def _check_database(self, event: str, database: Any) -> None:
        name = os.fsdecode(database)
        path, _, query = name.removeprefix("file:").partition("?") if name.startswith("file:") else (name, "", "")
        if path not in ("", ":memory:") and not {"mode=ro", "mode=memory"} & set(query.split("&")):
            self._check_write(path, Access.OPEN)

    def _check_native_write(self, event: str, path: Any) -> None:
        self._check_write(path, Access.OPEN)

    def _check_host_name(self, event: str, host: Any, port: object = None, *_: object) -> None:
        """Names the host: the resolver's own connection would name only the DNS server."""
        name = os.fsdecode(host or "localhost")
        if not _is_address(name) and not _is_resolved_locally(name):
            self._policy.log_denial(Denial(Operation.CONNECT, format_address(name, port)))
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    def _check_socket(self, event: str, connection: socket.socket, address: Any) -> None:
        policy, status = self._policy, 0
        if connection.family == getattr(socket, "AF_UNIX", None):
            name = os.fsdecode(address)
            name = name.replace("\0", "@") if name[:1] in ("", "\0") else _get_absolute_path(name)
            if event != "socket.bind" and self._spec.isolates_network:
                status = policy.check_unix_connection(name, os.getpid())
            elif event == "socket.bind" and os.path.isabs(name):
                status = policy.check_write(name, Access.CREATE, os.getpid())
        elif connection.family in (socket.AF_INET, socket.AF_INET6) and self._spec.isolates_network:
            host, port = address[:2]
            if event == "socket.bind":
                policy.note_bind(port)
                return
            self._check_host_name(event, host, port)
            numeric_host = str(socket.getaddrinfo(host or None, port, connection.family)[0][4][0])
            status = policy.check_connection(numeric_host, port, connection.type == socket.SOCK_DGRAM)
        if status:
            status = errno.EADDRINUSE if status == errno.EEXIST else status
            raise OSError(status, os.strerror(status))

    def _check_process(self, event: str, *arguments: Any) -> None:
        if program := native_code.find_untrusted_program(event, arguments):
            denial = Denial(Operation.START_PROCESS, program)
            # pytest-benchmark asks git for the commit in every session, and goes on without it.
            if native_code.is_called_by_plugin():
                raise PermissionError(errno.EACCES, denial.format_description())
            if self._policy.reject_fork_server:
                self._policy.reject_fork_server(f"it starts {program}")
            self._stop_trial(denial)

    def _check_native_code(self, event: str, *arguments: Any) -> None:
        if library := native_code.find_untrusted_library(event, arguments, self._spec):
            self._stop_trial(Denial(Operation.LOAD_NATIVE_CODE, library))

    def _stop_trial(self, denial: Denial) -> None:
        self._policy.log_denial(denial)
        os._exit(1)


def _get_absolute_path(path: Any, directory_descriptor: int | None = None) -> str:
    if isinstance(path, int):
        return f"/proc/self/fd/{path}/."
    has_descriptor = directory_descriptor is not None and directory_descriptor >= 0
    directory = f"/proc/self/fd/{directory_descriptor}" if has_descriptor else None
    name = os.fsdecode(path)
    return name if os.path.isabs(name) else os.path.join(directory or os.getcwd(), name)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.partition("%")[0])
    except ValueError:
        return False
    return True


def _is_resolved_locally(name: str) -> bool:
    name = name.lower().rstrip(".")
    if (
        name.rpartition(".")[2] == "localhost"
        or name.partition(".")[0] == socket.gethostname().lower().partition(".")[0]
    ):
        return True
    with open("/etc/hosts", errors="replace") as hosts:
        return any(name in line.partition("#")[0].lower().split()[1:] for line in hosts)
