"""The Linux system calls of the sandboxes that the `os` module lacks."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import struct
from pathlib import Path
from typing import NamedTuple

MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC, MS_SLAVE = 1, 1 << 5, 1 << 12, 1 << 14, 1 << 19
CAP_SYS_PTRACE, CAP_SYS_ADMIN = 1 << 19, 1 << 21
_MNT_DETACH, _PR_SET_NO_NEW_PRIVS, _CAPABILITY_VERSION_3 = 2, 38, 0x20080522


class Mount(NamedTuple):
    path: str
    options: list[str]


@functools.cache
def _load_libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call_libc(function_name: str, *arguments: object, description: str = "") -> int:
    """Return the function's result, or raise OSError with `description` if it is negative."""
    widened = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    if (result := int(getattr(_load_libc(), function_name)(*widened))) < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, f"{description or function_name}: {os.strerror(error_number)}")
    return result


def mount(source: str, target: str, flags: int = 0, file_system: str = "", options: str = "") -> None:
    source_name, target_name, type_name, data = (os.fsencode(text) for text in (source, target, file_system, options))
    call_libc("mount", source_name, target_name, type_name, flags, data, description=f"mount {file_system} {target}")


def unmount(target: str) -> None:
    call_libc("umount2", os.fsencode(target), _MNT_DETACH)


def list_mounts() -> list[Mount]:
    mounts = []
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        path, options = line.split(b" ")[4:6]
        path = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), path)
        mounts.append(Mount(os.fsdecode(path), options.decode().split(",")))
    return mounts


def forbid_new_privileges() -> None:
    call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def _read_capabilities() -> tuple[ctypes.Array[ctypes.c_char], ctypes.Array[ctypes.c_uint32]]:
    """Return the header, and the effective, permitted and inheritable sets as their low and then their high words."""
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    call_libc("capget", header, words := (ctypes.c_uint32 * 6)())
    return header, words


def get_effective_capabilities() -> int:
    words = _read_capabilities()[1]
    return int(words[0] | words[3] << 32)


def set_effective_capabilities(mask: int = -1) -> None:
    """Make the permitted capabilities in `mask` effective, and no others."""
    header, words = _read_capabilities()
    words[0], words[3] = words[1] & mask, words[4] & mask >> 32
    call_libc("capset", header, words)
