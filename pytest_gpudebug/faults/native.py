"""Native stacks, through pystack, and core dumps."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import re
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

import psutil

from .. import locations
from ..stacks.cuda import cores
from ..trials import processes
from . import family, hold

_SECONDS_FOR_STACKS, _SECONDS_FOR_A_CORE = 30, 300
_NATIVE_FRAME = re.compile(r'\(C\) File "(.*?)", line (\d+), in (.*?)(?: \(inlined\))? \(([^()]*)\)$')
_PLUMBING = re.compile(r"/(lib(c|pthread|ffi|python|stdc\+\+|gcc_s)[-.\d][^/]*|python[\d.]*t?|lib-dynload/.*)$")


@functools.cache
def has_pystack() -> bool:
    return importlib.util.find_spec("pystack") is not None


def stacks_of(pid: int) -> str:
    """Python and C frames of every thread. No locals, which may hold secrets."""
    command = [sys.executable, "-m", "pystack", "remote", "--no-color", "--native-all", str(pid)]
    return processes.output_of(command, _SECONDS_FOR_STACKS)


def innermost(stacks: str, thread: int, most: int = 3) -> list[str]:
    """The native functions that a thread was in, below its last Python frame, the innermost first."""
    text = stacks.partition(f"Traceback for thread {thread} ")[2].partition("\n\n")[0]
    frames = [
        found.groups() for line in text.rpartition("(Python)")[2].splitlines() if (found := _NATIVE_FRAME.search(line))
    ]
    # What follows the trampoline is the handling of the signal.
    names = [frame[2] for frame in frames]
    frames = frames[: next((n for n, name in enumerate(names) if name.endswith(("restore_rt", "sigreturn"))), None)]
    telling = [frame for frame in frames if not _PLUMBING.search(frame[3])]
    return list(dict.fromkeys(_describe(*frame) for frame in reversed(telling)))[:most]


def _describe(file: str, line: str, name: str, library: str) -> str:
    place = f"{os.path.basename(file)}:{line}" if line != "0" else os.path.basename(library)
    return f"{locations.plain_function(name)} ({place})"


def take_turn(scratch: Path, most: int) -> bool:
    """Whether the run may keep one more core dump."""
    for number in range(most):
        with contextlib.suppress(OSError):
            (scratch / f"core-{number}").touch(exist_ok=False)
            return True
    return False


def dump_core(pid: int, thread: int | None) -> str | None:
    """The command that opens the dump. The kernel makes it of a crash, if it can do so without replacing a file."""
    core = cores.private_folder() / "core"
    with contextlib.suppress(OSError, psutil.Error):
        program = psutil.Process(pid).exe()
        if not (thread and _by_kernel(pid, thread, core)) and family.alive(pid) and shutil.which("gdb"):
            command = ["gdb", "-nx", "-batch", "-p", str(pid), "-ex", f"gcore {core}"]
            processes.output_of(command, _SECONDS_FOR_A_CORE)
        if core.exists():
            return shlex.join(["gdb", program, str(core)])
    core.parent.rmdir()
    return None


def end_as_crashed(pid: int, thread: int) -> None:
    """Leaves the core dump that the user's own `ulimit -c` asks for."""
    process = psutil.Process(pid)
    if process.rlimit(psutil.RLIMIT_CORE)[0]:
        process.resume()
        hold.send(pid, thread, signal.SIGTRAP)
        deadline = time.monotonic() + _SECONDS_FOR_A_CORE
        while family.alive(pid) and time.monotonic() < deadline:
            time.sleep(0.02)


def _by_kernel(pid: int, thread: int, core: Path) -> bool:
    process, settings = psutil.Process(pid), Path("/proc/sys/kernel")
    pattern = (settings / "core_pattern").read_text().strip()
    pattern += ".%p" * ("%p" not in pattern and (settings / "core_uses_pid").read_text().strip() != "0")
    target = Path(process.cwd(), pattern.replace("%p", str(pid)))
    hard = process.rlimit(psutil.RLIMIT_CORE)[1]
    usable = not pattern.startswith(("|", "@")) and "%" not in pattern.replace("%p", "") and hard
    if not usable or os.path.lexists(target) or not os.access(target.parent, os.W_OK):
        return False
    process.rlimit(psutil.RLIMIT_CORE, (hard, hard))
    end_as_crashed(pid, thread)
    shutil.move(target, core)
    return True
