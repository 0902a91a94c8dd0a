"""Decides whether a forked child of this process would work, and names the thread or library that prevents it."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ..stacks.torch import state
from . import events, processes

PLATFORM_OBSTACLE = "only Linux can fork a process that has loaded torch"
VARIABLES = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
"""With these, `torch.cuda.is_available()` in a skip condition does not initialize CUDA."""

_CUDA_ERROR_NOT_INITIALIZED = 3
_THREAD_EXIT_TIMEOUT_SECONDS = 0.05
# Python threads that block until they get work, and that a child either does not need or starts again.
_IDLE_THREAD_TARGETS = {
    # Waits for xdist workers, which a process that forks does not have.
    "pytest_rerunfailures.ServerStatusDB.run_server",
    "huggingface_hub.utils._telemetry._telemetry_worker",
}
# The idle thread that NVML starts to count the GPUs, and that of jemalloc (in pyarrow), which has fork handlers.
_IDLE_NATIVE_THREAD = re.compile(r"cuda[0-9a-f]+|jemalloc_bg_thd")
_SHARED_MAPPING = re.compile(r" rw.s .* (/dev/shm/\S+)")


def find_fork_obstacle() -> str | None:
    """Return why a child could hang or be unable to use OpenMP or CUDA, or None if forking is safe.

    Stops tqdm's monitor threads, which take a lock at intervals. The next progress bar starts a new one.
    """
    if state.loaded_torch() and not processes.CAN_FORK_TORCH:
        return PLATFORM_OBSTACLE
    for thread in threading.enumerate():
        if _get_target_name(thread) == "tqdm._monitor.TMonitor.run":
            thread.exit()  # type: ignore[attr-defined]
    other_threads = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    for thread in other_threads:
        if (target_name := _get_target_name(thread)) not in _IDLE_THREAD_TARGETS:
            return f"thread {thread.name!r} ({target_name}) is running"
    if obstacle := _find_multiprocessing_child():
        return obstacle
    # This fork also stops the thread pools that have fork handlers, such as OpenBLAS's.
    if (pid := processes.fork()) == 0:
        os._exit(int(state.fork_broke_cuda() or _is_driver_unusable()))
    if os.waitpid(pid, 0)[1]:
        return "CUDA is initialized"
    # After a fork, early releases of Python 3.12 keep the parent's `native_id` for the current thread.
    names = _wait_for_native_threads({threading.get_native_id(), *(thread.native_id for thread in other_threads)})
    return f"native thread {names[0]!r} is running, for example in OpenMP's pool" if names else None


def find_template_obstacle() -> str | None:
    """As `find_fork_obstacle`, for many forks: through a shared mapping, one would change what the next sees."""
    if obstacle := find_fork_obstacle():
        return obstacle
    unshare_progress_bar_lock()
    if mapping := _SHARED_MAPPING.search(events.text_of(Path("/proc/self/maps"))):
        return f"{mapping[1]} is shared memory, as of a multiprocessing Lock, Queue or Value, or a shared tensor"
    return None


def unshare_progress_bar_lock() -> None:
    """Remove tqdm's inter-process lock: a fork that is killed while it holds it would block all later forks."""
    lock_type = getattr(sys.modules.get("tqdm.std"), "TqdmDefaultWriteLock", None)
    if lock_type is None or getattr(lock_type, "mp_lock", None) is None:
        return
    lock_type.mp_lock = None
    bar_types = [sys.modules["tqdm.std"].tqdm]
    for bar_type in bar_types:
        bar_types += bar_type.__subclasses__()
        if isinstance(vars(bar_type).get("_lock"), lock_type):
            bar_type.set_lock(lock_type())


@contextlib.contextmanager
def suppress_progress_bar_state() -> Iterator[None]:
    """Keep the disabled progress bars of torch's compiler from changing this process.

    The first bar starts a thread, and its lock fixes multiprocessing's start method and starts its resource tracker.
    """
    bar_type = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    if bar_type is None or hasattr(bar_type, "_lock"):
        yield
        return
    monitor_interval, bar_type.monitor_interval = bar_type.monitor_interval, 0
    bar_type.set_lock(threading.RLock())
    try:
        yield
    finally:
        bar_type.monitor_interval = monitor_interval
        del bar_type._lock


def _find_multiprocessing_child() -> str | None:
    """multiprocessing waits for these by pid, which fails in a fork, since they are not its children."""
    if (multiprocessing := sys.modules.get("multiprocessing")) and (children := multiprocessing.active_children()):
        return f"child process {children[0].name!r} is running"
    fork_server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    return "multiprocessing's fork server is running" if getattr(fork_server, "_forkserver_pid", None) else None


def _get_target_name(thread: threading.Thread) -> str:
    target = getattr(thread, "_target", None) or thread.run
    return f"{getattr(target, '__module__', None)}.{getattr(target, '__qualname__', type(target).__name__)}"


def _wait_for_native_threads(python_thread_ids: set[int | None]) -> list[str]:
    """Return the names of the native threads that are not idle. A joined thread stays listed for a moment."""
    deadline = time.monotonic() + _THREAD_EXIT_TIMEOUT_SECONDS
    while True:
        names = []
        for task in Path("/proc/self/task").glob("*"):
            with contextlib.suppress(OSError):
                name = (task / "comm").read_text(errors="replace").strip()
                if int(task.name) not in python_thread_ids and not _IDLE_NATIVE_THREAD.fullmatch(name):
                    names.append(name)
        if not names or time.monotonic() > deadline:
            return names
        time.sleep(0.005)


def _is_driver_unusable() -> bool:
    """In a forked child, return True if any library, not only torch, had initialized CUDA in the parent."""
    import ctypes

    try:
        return bool(ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD).cuInit(0) == _CUDA_ERROR_NOT_INITIALIZED)
    except OSError:
        return False
