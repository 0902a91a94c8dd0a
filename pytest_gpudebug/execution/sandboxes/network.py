"""Finds out which process, inside or outside the sandbox, has bound a local address."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

# State 0A is a listening TCP socket, and 07 an unconnected UDP socket.
_BOUND_PORT = re.compile(r"^ *\d+: \w+:(\w{4}) \w+:0000 0[A7] ", re.MULTILINE)


def is_local_address(address: str, local_addresses: Sequence[str]) -> bool:
    parsed = ipaddress.ip_address(address.partition("%")[0])
    parsed = getattr(parsed, "ipv4_mapped", None) or parsed
    return parsed.is_loopback or parsed.is_unspecified or str(parsed) in local_addresses


def is_port_bound(port: int, pid: int) -> bool:
    """Return True if any process in the network namespace of `pid` listens on `port`."""
    tables = (_read_table(pid, name) for name in ("tcp", "tcp6", "udp", "udp6"))
    return any(f"{port:04X}" in _BOUND_PORT.findall(table) for table in tables)


def is_abstract_name_bound(name: str, pid: int) -> bool:
    return f" {name}\n" in _read_table(pid, "unix")


def is_own_port(port: int, subreaper_pid: int) -> bool:
    return any(not entry.raddr and entry.laddr.port == port for entry in _list_sockets(subreaper_pid, "inet"))


def is_own_unix_socket(name: str, subreaper_pid: int) -> bool:
    """`name` is a real path, or an abstract name after `@`. The kernel lists a path as it was given to `bind`."""
    bound_names = [entry.laddr for entry in _list_sockets(subreaper_pid, "unix") if entry.laddr]
    return any(name in (bound, os.path.realpath(bound)) or name.endswith(f"/{bound}") for bound in bound_names)


def _list_sockets(subreaper_pid: int, kind: str) -> Iterator[Any]:
    for process in psutil.Process(subreaper_pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            yield from process.net_connections(kind)


def _read_table(pid: int, name: str) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(Path(f"/proc/{pid}/net/{name}").read_bytes())
    return ""
