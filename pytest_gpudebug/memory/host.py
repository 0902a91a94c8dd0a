"""How much more main memory this process may have."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import psutil

# By the field of psutil's that each limit applies to. Only Linux and FreeBSD have them.
_LIMITS: dict[str, int] = {
    field: getattr(psutil, name)
    for field, name in (("vms", "RLIMIT_AS"), ("data", "RLIMIT_DATA"))
    if hasattr(psutil, name)
}


def room() -> int:
    used = psutil.Process().memory_info()
    rooms = (soft - getattr(used, name) for name, (soft, _) in _limits().items())
    return max(0, min([psutil.virtual_memory().available + psutil.swap_memory().free, *rooms]))


def mapped() -> int:
    return int(psutil.Process().memory_info().vms)


def limits_lifted() -> contextlib.AbstractContextManager[None]:
    """Explaining that memory has run out takes some more."""
    return _soft_limits({field: hard for field, (_, hard) in _limits().items()})


def growing_at_most(more: int) -> contextlib.AbstractContextManager[None]:
    wanted = mapped() + more
    soft, _ = _limits().get("vms", (wanted, wanted))
    return _soft_limits({"vms": min(soft, wanted)} if "vms" in _LIMITS else {})


@contextlib.contextmanager
def _soft_limits(wanted: dict[str, int]) -> Iterator[None]:
    process = psutil.Process()
    with contextlib.ExitStack() as stack:
        for field, soft in wanted.items():
            before = process.rlimit(_LIMITS[field])
            stack.callback(process.rlimit, _LIMITS[field], before)
            process.rlimit(_LIMITS[field], (soft, before[1]))
        yield


def _limits() -> dict[str, tuple[int, int]]:
    """The soft and the hard one, of those that are set."""
    limits = {field: psutil.Process().rlimit(limit) for field, limit in _LIMITS.items()}
    return {field: both for field, both in limits.items() if both[0] != psutil.RLIM_INFINITY}
