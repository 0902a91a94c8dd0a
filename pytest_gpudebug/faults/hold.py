"""Keeps a crashed process alive, with its stacks intact, until the sentry has read them.

faulthandler writes the Python stacks and then raises the signal again, for the handler that was there before it.
That handler is libc's `pause`. It runs with a signal mask that nothing else would set, and which so tells the
sentry which threads have crashed, and of what.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import platform
import re
import signal
import sys
from pathlib import Path

_FATAL = [getattr(signal, f"SIG{name}", 0) for name in ("SEGV", "ABRT", "FPE", "BUS", "ILL")]
_SA_ONSTACK = 0x08000000
_FIRST_FREE_SIGNAL = 40
_TGKILL = {"x86_64": 234, "aarch64": 131}
_BLOCKED = re.compile(rb"SigBlk:\s*(\w+)")
_STATUS = Path("/proc/self/status")


class _Action(ctypes.Structure):
    """`struct sigaction`, as glibc and musl have it on the machines in `_TGKILL`."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


@functools.cache
def is_possible() -> bool:
    known = sys.platform == "linux" and platform.machine() in _TGKILL
    return known and _STATUS.exists() and bool(_BLOCKED.search(_STATUS.read_bytes()))


def switch(on: bool, descriptor: int) -> None:
    """Leaves faulthandler writing to `descriptor`. A library's own handler, such as a JVM's, stays as it is."""
    libc = ctypes.CDLL(None)
    pause = ctypes.cast(libc.pause, ctypes.c_void_p).value

    def current(number: int) -> _Action:
        libc.sigaction(number, None, ctypes.byref(action := _Action()))
        return action

    before = {number: current(number) for number in _FATAL}
    faulthandler.disable()
    for number in _FATAL:
        if current(number).handler in (None, pause):
            action = _Action(pause, (_mask(number),), _SA_ONSTACK) if on else _Action()
            libc.sigaction(number, ctypes.byref(action), None)
    beneath = {number: current(number).handler for number in _FATAL}
    faulthandler.enable(descriptor)
    for number, action in before.items():
        if action.handler not in (None, pause, beneath[number], current(number).handler):
            libc.sigaction(number, ctypes.byref(action), None)


@functools.cache
def signal_at_exit() -> None:
    """`exit()` in native code then has the stacks printed. At Python's own exit, nothing listens any more."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["raise"], ctypes.c_void_p(signal.SIGURG), None)


def held(pid: int) -> dict[int, int]:
    """The signal of each thread that has crashed."""
    signals, found = {_mask(number): number for number in _FATAL}, {}
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                blocked = _BLOCKED.search((task / "status").read_bytes())
                if blocked and (number := signals.get(int(blocked[1], 16))):
                    found[int(task.name)] = number
    return found


def send(pid: int, thread: int, number: int) -> None:
    """A held thread takes SIGURG, which has it print the stacks, and SIGTRAP, which ends the process with a core."""
    ctypes.CDLL(None).syscall(_TGKILL[platform.machine()], pid, thread, int(number))


def _mask(number: int) -> int:
    let_through = (signal.SIGKILL, signal.SIGSTOP, signal.SIGURG, signal.SIGTRAP, _FIRST_FREE_SIGNAL + number)
    return 2**64 - 1 - sum(1 << each - 1 for each in let_through)
