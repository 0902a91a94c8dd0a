"""The seccomp filter that passes writes and connections to `syscall_monitor`, and lets all other calls through."""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import struct
from typing import NamedTuple

from . import linux
from .policy import WRITE_FLAGS, Access


class Operand(NamedTuple):
    """The indexes of the arguments that name one path."""

    access: Access
    path: int | None
    directory: int | None = None
    flags: int | None = None
    """Of `AT_*` flags."""


class Syscall(NamedTuple):
    x86_64: int
    aarch64: int | None
    operands: tuple[Operand, ...] = ()
    open_flags: int | None = None
    """The index of the `O_*` flags. The filter passes the call on only if they allow a write."""
    address: int | None = None
    """The index of a socket address, which its length follows. The filter passes the call on unless that is 0."""


def _at(access: Access, index: int = 0, flags: int | None = None) -> Operand:
    return Operand(access, index + 1, index, flags)


_OPEN, _CREATE, _CHANGE, _ENTRY = Access.OPEN, Access.CREATE, Access.CHANGE, Access.CHANGE_ENTRY
_PATH, _LINK, _DESCRIPTOR = (Operand(_CHANGE, 0),), (Operand(_ENTRY, 0),), (Operand(_CHANGE, None, 0),)
SYSCALLS = {
    "open": Syscall(2, None, (Operand(_OPEN, 0),), open_flags=1),
    "openat": Syscall(257, 56, (_at(_OPEN),), open_flags=2),
    "openat2": Syscall(437, 437, (_at(_OPEN),)),
    "creat": Syscall(85, None, (Operand(_OPEN, 0),)),
    "truncate": Syscall(76, 45, _PATH),
    "mkdir": Syscall(83, None, (Operand(_CREATE, 0),)),
    "mkdirat": Syscall(258, 34, (_at(_CREATE),)),
    "mknod": Syscall(133, None, (Operand(_CREATE, 0),)),
    "mknodat": Syscall(259, 33, (_at(_CREATE),)),
    "symlink": Syscall(88, None, (Operand(_CREATE, 1),)),
    "symlinkat": Syscall(266, 36, (_at(_CREATE, 1),)),
    "link": Syscall(86, None, (*_LINK, Operand(_CREATE, 1))),
    "linkat": Syscall(265, 37, (_at(_ENTRY, flags=4), _at(_CREATE, 2))),
    "unlink": Syscall(87, None, (Operand(Access.REMOVE, 0),)),
    "unlinkat": Syscall(263, 35, (_at(Access.REMOVE, flags=2),)),
    "rmdir": Syscall(84, None, _LINK),
    "rename": Syscall(82, None, (*_LINK, Operand(Access.REPLACE, 1))),
    "renameat": Syscall(264, 38, (_at(_ENTRY), _at(Access.REPLACE, 2))),
    "renameat2": Syscall(316, 276, (_at(_ENTRY), _at(Access.REPLACE, 2))),
    "chmod": Syscall(90, None, _PATH),
    "fchmod": Syscall(91, 52, _DESCRIPTOR),
    "fchmodat": Syscall(268, 53, (_at(_CHANGE),)),
    "fchmodat2": Syscall(452, 452, (_at(_CHANGE, flags=3),)),
    "chown": Syscall(92, None, _PATH),
    "fchown": Syscall(93, 55, _DESCRIPTOR),
    "lchown": Syscall(94, None, _LINK),
    "fchownat": Syscall(260, 54, (_at(_CHANGE, flags=4),)),
    "utime": Syscall(132, None, _PATH),
    "utimes": Syscall(235, None, _PATH),
    "futimesat": Syscall(261, None, (_at(_CHANGE),)),
    "utimensat": Syscall(280, 88, (_at(_CHANGE, flags=3),)),
    "setxattr": Syscall(188, 5, _PATH),
    "lsetxattr": Syscall(189, 6, _LINK),
    "fsetxattr": Syscall(190, 7, _DESCRIPTOR),
    "setxattrat": Syscall(463, 463, (_at(_CHANGE, flags=2),)),
    "removexattr": Syscall(197, 14, _PATH),
    "lremovexattr": Syscall(198, 15, _LINK),
    "fremovexattr": Syscall(199, 16, _DESCRIPTOR),
    "removexattrat": Syscall(466, 466, (_at(_CHANGE, flags=2),)),
    "bind": Syscall(49, 200, address=1),
    "connect": Syscall(42, 203, address=1),
    "sendto": Syscall(44, 206, address=4),
}

# The audit architecture, and the number of `seccomp`.
_ARCHITECTURES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
_INSTRUCTION = struct.Struct("HBBI")
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_SET, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x7FC00000)
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_SET_MODE_FILTER, _SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 1, 4, 8, 32


@functools.cache
def get_syscall_names() -> dict[int, str]:
    """Return the names of `SYSCALLS` by their numbers on this machine."""
    numbers = {name: getattr(syscall, os.uname().machine) for name, syscall in SYSCALLS.items()}
    return {number: name for name, number in numbers.items() if number is not None}


@functools.cache
def compile_filter() -> ctypes.Array[ctypes.c_char]:
    if (machine := os.uname().machine) not in _ARCHITECTURES:
        raise OSError(errno.ENOSYS, f"no system call numbers are known for {machine}")
    instructions = [(_LOAD, 0, 0, _ARCHITECTURE_OFFSET), (_JUMP_IF_EQUAL, 1, 0, _ARCHITECTURES[machine][0]), _ALLOW]
    instructions.append((_LOAD, 0, 0, _NUMBER_OFFSET))
    for number, name in get_syscall_names().items():
        body = _compile_condition(SYSCALLS[name])
        instructions += [(_JUMP_IF_EQUAL, 0, len(body), number), *body]
    code = b"".join(_INSTRUCTION.pack(*fields) for fields in (*instructions, _ALLOW))
    return ctypes.create_string_buffer(code, len(code))


def install_filter() -> int:
    """Filter this thread and its descendants, and return the descriptor that receives the notifications."""
    code = compile_filter()
    program = struct.pack("HP", len(code) // _INSTRUCTION.size, ctypes.addressof(code))
    linux.forbid_new_privileges()
    arguments = "syscall", _ARCHITECTURES[os.uname().machine][1], _SET_MODE_FILTER
    try:
        # From Linux 5.19 on, a signal need not interrupt a call that the monitor is checking.
        return linux.call_libc(*arguments, _NEW_LISTENER | _SPEC_ALLOW | _WAIT_KILLABLE_RECV, program)
    except OSError:
        return linux.call_libc(*arguments, _NEW_LISTENER | _SPEC_ALLOW, program, description="seccomp")


def _compile_condition(syscall: Syscall) -> list[tuple[int, int, int, int]]:
    if syscall.open_flags is not None:
        offset = _ARGUMENTS_OFFSET + 8 * syscall.open_flags
        return [(_LOAD, 0, 0, offset), (_JUMP_IF_SET, 0, 1, WRITE_FLAGS), _NOTIFY, _ALLOW]
    if syscall.address is not None:
        length_offset = _ARGUMENTS_OFFSET + 8 * (syscall.address + 1)
        return [(_LOAD, 0, 0, length_offset), (_JUMP_IF_EQUAL, 1, 0, 0), _NOTIFY, _ALLOW]
    return [_NOTIFY]
