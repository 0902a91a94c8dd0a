"""Has the kernel deny writes outside a list of paths, with no privilege and no namespace."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable

from . import linux

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_GET_VERSION = _RULE_PATH_BENEATH = 1
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = (1 << 13) - (1 << 4)
REFER_ABI, TRUNCATE_ABI = 2, 3


def get_abi_version() -> int:
    return linux.call_libc("syscall", _CREATE_RULESET, None, 0, _GET_VERSION, description="landlock_create_ruleset")


def restrict_writes(writable_paths: Iterable[str], abi_version: int) -> None:
    """Restrict this thread and its descendants, for good."""
    file_rights = _WRITE_FILE | _TRUNCATE * (abi_version >= TRUNCATE_ABI)
    directory_rights = file_rights | _REMOVE_AND_MAKE | _REFER * (abi_version >= REFER_ABI)
    ruleset = linux.call_libc("syscall", _CREATE_RULESET, struct.pack("Q", directory_rights), 8, 0)
    # cuInit fails unless it can write to /dev/nvidia* and name its threads in /proc.
    for path in filter(os.path.exists, ("/dev", "/proc", *writable_paths)):
        descriptor = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", directory_rights if os.path.isdir(path) else file_rights, descriptor)
        linux.call_libc("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0, description=f"landlock {path}")
        os.close(descriptor)
    linux.forbid_new_privileges()
    linux.call_libc("syscall", _RESTRICT_SELF, ruleset, 0, description="landlock_restrict_self")
    os.close(ruleset)
