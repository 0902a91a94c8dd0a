"""In a trial's subreaper: applies the access policy to the system calls that `syscall_filter` passes on.

It covers what the kernel's own rules miss (metadata, Unix sockets, hosts), and names each denied path or address.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import shutil
import socket
import struct
import tempfile
from collections.abc import Mapping, Sequence

from . import landlock
from .policy import WRITE_FLAGS, Access, AccessPolicy
from .spec import SandboxKind, is_beneath
from .syscall_filter import SYSCALLS, Operand, get_syscall_names

_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_REMOVEDIR, _AT_SYMLINK_FOLLOW = -100, 0x100, 0x200, 0x400
_MAX_PATH_BYTES = 4096
_EMULATED = -1


class SyscallMonitor:
    """`devices` has the device of each overlay's root outside the sandbox."""

    def __init__(self, descriptor: int, policy: AccessPolicy, trial_pid: int, devices: Mapping[str, int]) -> None:
        self.descriptor, self._policy, self._trial_pid, self._devices = descriptor, policy, trial_pid, devices
        self._names = get_syscall_names()

    def answer_notification(self) -> None:
        buffer = bytearray(_NOTIFICATION.size)
        # Both calls fail if the thread has been interrupted or killed meanwhile.
        with contextlib.suppress(OSError):
            fcntl.ioctl(self.descriptor, _RECEIVE, buffer)
            identifier, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
            try:
                status = self._check_syscall(self._names[number], pid, arguments)
            except OSError as error:
                status = error.errno or errno.EACCES
            except (ValueError, OverflowError, struct.error):
                status = errno.EINVAL
            fcntl.ioctl(
                self.descriptor, _SEND, _RESPONSE.pack(identifier, 0, -max(status, 0), _CONTINUE * (not status))
            )

    def _check_syscall(self, name: str, pid: int, arguments: Sequence[int]) -> int:
        """Return 0 to let the call continue, `_EMULATED` if it has been carried out here, or an error number."""
        syscall, is_from_child = SYSCALLS[name], not os.path.exists(f"/proc/{self._trial_pid}/task/{pid}")
        if syscall.address is not None:
            address = _read_memory(pid, arguments[syscall.address], min(arguments[syscall.address + 1] & 0xFFFF, 128))
            return self._check_address(name, address, pid, is_from_child)
        open_flags = arguments[syscall.open_flags] if syscall.open_flags else os.O_CREAT
        if name == "openat2":
            (open_flags,) = struct.unpack("Q", _read_memory(pid, arguments[2], 8))
        if not open_flags & WRITE_FLAGS:
            return 0
        paths = []
        for operand in syscall.operands:
            path, access = _read_path(pid, operand, arguments), _get_access(operand, arguments)
            if open_flags & os.O_TMPFILE == os.O_TMPFILE:
                path = os.path.join(path, "unnamed-file")
            elif open_flags & os.O_EXCL and open_flags & os.O_CREAT:
                access = Access.CREATE
            elif not open_flags & os.O_CREAT and not os.path.exists(self._policy.resolve_path(path, access, pid)):
                return errno.ENOENT
            if status := self._policy.check_write(path, access, pid, is_from_child):
                return status
            paths.append((path, access, pid))
        if name.startswith("rename") and not (name == "renameat2" and arguments[4] & 0xFF):
            return self._emulate_rename(*(self._policy.resolve_path(*path) for path in paths))
        return 0

    def _check_address(self, name: str, address: bytes, pid: int, is_from_child: bool) -> int:
        policy, (family,) = self._policy, struct.unpack_from("H", address)
        if family == socket.AF_UNIX and address[2:3] not in (b"", b"\0"):
            path = os.path.join(os.readlink(f"/proc/{pid}/cwd"), os.fsdecode(address[2:].partition(b"\0")[0]))
            if name == "bind":
                status = policy.check_write(path, Access.CREATE, pid, is_from_child)
                return errno.EADDRINUSE if status == errno.EEXIST else status
            return policy.check_unix_connection(path, pid, is_from_child) if policy.spec.isolates_network else 0
        if not policy.spec.isolates_network:
            return 0
        if family == socket.AF_UNIX and name != "bind":
            return policy.check_unix_connection(os.fsdecode(address[2:].replace(b"\0", b"@")), pid, is_from_child)
        if family not in (socket.AF_INET, socket.AF_INET6):
            return 0
        (port,) = struct.unpack_from("!H", address, 2)
        if name == "bind":
            policy.note_bind(port)
            return 0
        host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
        # getaddrinfo connects to port 0 to sort its results, and sends nothing.
        return policy.check_connection(host, port, name == "sendto", is_from_child) if port else 0

    def _emulate_rename(self, source: str, destination: str) -> int:
        """Carry out a rename that only the sandbox would fail with EXDEV.

        An overlay refuses to move a directory of its lower layer, or anything to another mount, and the first version
        of Landlock to move anything to another directory.
        """
        spec = self._policy.spec
        if spec.kind != SandboxKind.NAMESPACES and spec.landlock_abi >= landlock.REFER_ABI:
            return 0
        try:
            os.rename(source, destination)
        except OSError as error:
            if error.errno != errno.EXDEV or self._get_device(source) != self._get_device(destination):
                raise
            _move_by_copy(source, destination)
        return _EMULATED

    def _get_device(self, path: str) -> int:
        spec = self._policy.spec
        roots = [root for root in self._devices if is_beneath(path, [root])]
        if roots and not is_beneath(path, (spec.scratch_directory, *spec.writable_paths)):
            return self._devices[max(roots)]
        return os.stat(os.path.dirname(path)).st_dev


def _move_by_copy(source: str, destination: str) -> None:
    is_directory = os.path.isdir(source) and not os.path.islink(source)
    # The last step is a real rename, so it replaces or refuses as the original one would.
    staged = tempfile.mktemp(dir=os.path.dirname(destination))
    if is_directory:
        shutil.copytree(source, staged, symlinks=True)
    else:
        shutil.copy2(source, staged, follow_symlinks=False)
    remove = shutil.rmtree if is_directory else os.unlink
    try:
        os.rename(staged, destination)
    except OSError:
        remove(staged)
        raise
    remove(source)


def _get_access(operand: Operand, arguments: Sequence[int]) -> Access:
    flags = 0 if operand.flags is None else arguments[operand.flags]
    if flags & (_AT_SYMLINK_NOFOLLOW | _AT_REMOVEDIR):
        return Access.CHANGE_ENTRY
    return Access.CHANGE if flags & _AT_SYMLINK_FOLLOW else operand.access


def _read_path(pid: int, operand: Operand, arguments: Sequence[int]) -> str:
    descriptor = _AT_FDCWD if operand.directory is None else ctypes.c_int(arguments[operand.directory]).value
    directory = f"/proc/{pid}/cwd" if descriptor == _AT_FDCWD else f"/proc/{pid}/fd/{descriptor}"
    address = 0 if operand.path is None else arguments[operand.path]
    name = os.fsdecode(_read_memory(pid, address, _MAX_PATH_BYTES).partition(b"\0")[0]) if address else ""
    # An empty name means the descriptor's own file, or is an error that the kernel reports.
    if not name and descriptor == _AT_FDCWD:
        raise FileNotFoundError(errno.ENOENT, "empty path")
    return os.path.join(directory, name or ".")


def _read_memory(pid: int, address: int, byte_count: int) -> bytes:
    descriptor = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return os.pread(descriptor, byte_count, address)
    finally:
        os.close(descriptor)
