"""The operating system's side of trials: forking, and leaving nothing behind."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

CAN_FORK = hasattr(os, "fork")
# Elsewhere, system libraries that torch loads do not survive a fork.
CAN_FORK_TORCH = sys.platform == "linux"
CAN_ADOPT_ORPHANS = sys.platform == "linux"

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _PR_SET_PTRACER = 1, 36, 0x59616D61
_RESOURCE_TRACKER_CODE = "from multiprocessing.resource_tracker import main"


def fork() -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings():
        # Python counts OpenBLAS's threads, which stop themselves for a fork.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@contextlib.contextmanager
def die_when_closed(descriptor: int) -> Iterator[None]:
    """Have SIGIO end this process if the peer of the socket `descriptor`, which sends nothing, closes it."""
    import fcntl

    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_ASYNC
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_ASYNC)
    yield
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)


def adopt_orphans() -> None:
    """Keep descendants that leave their session, or lose their parent, within `kill_descendants`."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants(pid: int, spared: Collection[int] = ()) -> None:
    """`spared` are children that stay, with their own."""
    # Most processes have started nothing, and psutil would read every process on the machine to learn that.
    if pid == os.getpid() and set(list_children(pid)) <= set(spared):
        return
    safe = {each for child in spared for each in (child, *_descendants(child))}
    # Again and again, because a process may start another just before it is killed.
    while [each for each in _descendants(pid) if each not in safe and _kill(each)]:
        time.sleep(0.005)


def _descendants(pid: int) -> list[int]:
    import psutil

    with contextlib.suppress(psutil.Error):
        return [each.pid for each in psutil.Process(pid).children(recursive=True)]
    return []


def kill_group(group_id: int) -> None:
    """Like `os.killpg` with SIGKILL, but includes descendants and spares multiprocessing's resource tracker."""
    import psutil

    def is_member(pid: int) -> bool:
        with contextlib.suppress(OSError, AttributeError):
            return os.getpgid(pid) == group_id
        return False

    while [pid for pid in psutil.pids() if is_member(pid) and kill_tree(pid)]:
        time.sleep(0.005)


def kill_tree(pid: int) -> bool:
    """Return True if `pid` itself was alive and has been killed."""
    kill_descendants(pid)
    return _kill(pid)


def kill_strays(held: Path, marks: Mapping[str, str]) -> None:
    """The orphans of a dead process: its forks have the file `held` open, and its programs inherited `marks`."""
    import psutil

    inherited = marks.items() - os.environ.items()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid == os.getpid() or process.create_time() < psutil.Process().create_time():
                continue
            is_marked = inherited and marks.items() <= process.environ().items()
            if is_marked or any(file.path == os.path.realpath(held) for file in process.open_files()):
                kill_tree(process.pid)


def list_children(parent_pid: int) -> list[int]:
    if (lists := list(Path(f"/proc/{parent_pid}/task").glob("*/children"))) and sys.platform == "linux":
        with contextlib.suppress(OSError):
            return [int(pid) for path in lists for pid in path.read_bytes().split()]
    import psutil

    return [child.pid for child in psutil.Process(parent_pid).children()]


def is_traced(pid: int) -> bool:
    """Whether a debugger such as gdb is attached."""
    status = Path(f"/proc/{pid}/status")
    return status.exists() and bool(re.search(rb"TracerPid:\t[1-9]", status.read_bytes()))


def is_debugged() -> bool:
    return "pydevd" in sys.modules or is_traced(os.getpid())


@contextlib.contextmanager
def readable_at_exit(pid: int) -> Iterator[list[int]]:
    """Descriptors for `select`. Where there are none, its time limit has to do."""
    descriptors = []
    with contextlib.suppress(OSError, AttributeError):
        descriptors.append(os.pidfd_open(pid))
    try:
        yield descriptors
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def allow_inspection_by(pid: int) -> None:
    """Most systems let only a process's ancestors read it, and pystack and gdb are the sentry's children."""
    _prctl(_PR_SET_PTRACER, pid)


def output_of(command: list[str], seconds: float) -> str:
    """What a tool prints, or why it printed nothing."""
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # With a server named there, a debugger would download symbols.
    environ = {**os.environ, "DEBUGINFOD_URLS": ""}
    try:
        output: bytes = subprocess.run(command, **pipes, env=environ, timeout=seconds, check=False).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return output.decode(errors="replace")


def _kill(pid: int) -> bool:
    import psutil

    try:
        process = psutil.Process(pid)
        alive = process.status() != psutil.STATUS_ZOMBIE
        # It exits after its last client, once it has unlinked the semaphores and shared memory that they left.
        if alive and any(word.startswith(_RESOURCE_TRACKER_CODE) for word in process.cmdline()):
            return False
        process.kill()
    except psutil.Error:
        return False
    return alive


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def private_memory(at_peak: bool = False) -> int:
    """This process's bytes that no file backs. Where the peak is not known, those of now."""
    import psutil

    now = psutil.Process().memory_info()
    peak = 0
    if at_peak and sys.platform == "linux":
        # getrusage would give the peak of the process that started this one, if that was higher.
        peak = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return int(max(peak, now.rss) - getattr(now, "shared", 0))
