"""The processes that a test starts: gets `startup` into them, and fetches what they wrote."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil
import pytest

from ..trials import processes
from . import child, forkserver

# It runs in any Python that a test starts, also one without the plugin, and hands over to the user's own.
_SITECUSTOMIZE = """\
import os, sys
here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if entry != here]
try:
    from pytest_gpudebug.faults.startup import start
    start(os.path.dirname(here))
except Exception:
    pass
ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError as error:
    if "sitecustomize" not in str(error):
        raise
finally:
    sys.modules.setdefault("sitecustomize", ours)
"""
_SECONDS_TO_ANSWER = 0.5
_FORK_SERVER = re.compile(r"from multiprocessing\.forkserver import main")
_HELPER = re.compile(r"\.resource_tracker import main|/compile_worker/|/torch_shm_manager$|\.trials\.entry import main")


@contextlib.contextmanager
def reached(folder: Path) -> Iterator[None]:
    """Python processes that start meanwhile load `startup`."""
    hook = folder / child.HOOK_DIRECTORY_NAME
    if not hook.exists():
        with contextlib.suppress(OSError):
            hook.mkdir()
            (hook / "draft").write_text(_SITECUSTOMIZE)
            (hook / "draft").rename(hook / "sitecustomize.py")
    forkserver.forward_variables(["PYTHONPATH"])
    before = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = _with_hook(before, folder)
    try:
        yield
    finally:
        # A fixture of wider scope may have added to it.
        entries = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
        if (rest := os.pathsep.join(each for each in entries if each != str(hook))) or before == "":
            os.environ["PYTHONPATH"] = rest


@contextlib.contextmanager
def recorded(folder: Path, check: bool) -> Iterator[None]:
    """Ranks that join a group meanwhile log their collectives, also those that are given their own environment."""
    switches = [folder / child.RECORD, *[folder / child.CHECK] * check]
    start = subprocess.Popen.__init__

    def start_with_hook(process: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        if isinstance(path := dict(kwargs.get("env") or {"PYTHONPATH": None}).get("PYTHONPATH", ""), str):
            kwargs["env"] = {**kwargs["env"], "PYTHONPATH": _with_hook(path, folder)}
        start(process, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess.Popen, "__init__", start_with_hook)
        try:
            for switch in switches:
                switch.touch()
            yield
        finally:
            for switch in switches:
                switch.unlink(missing_ok=True)


def pids(folder: Path, kind: str) -> list[int]:
    return sorted(int(path.stem) for path in folder.glob(f"[0-9]*.{kind}"))


def alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def ask_for_stacks(folder: Path, asked: Iterable[int]) -> None:
    """The signal ends a C `sleep` or `pause`, so this is only for the processes of a test that has failed."""
    files = []
    for pid in filter(alive, asked):
        with contextlib.suppress(OSError):
            os.truncate(file := folder / f"{pid}.stacks", 0)
            if child.ASK:
                os.kill(pid, child.ASK)
                files.append(file)
    await_writing(files, _SECONDS_TO_ANSWER)


def await_writing(files: list[Path], seconds: float) -> None:
    """Until each has something in it, and none grows."""
    deadline, last = time.monotonic() + seconds, None
    with contextlib.suppress(OSError):
        while files and time.monotonic() < deadline:
            sizes = [file.stat().st_size for file in files]
            if all(sizes) and sizes == last:
                return
            last = sizes
            time.sleep(0.01)


def list_test_children() -> list[int]:
    """Return the children of this process and of its fork server, without the helpers that serve all tests."""
    child_pids = []
    for pid in processes.list_children(os.getpid()):
        with contextlib.suppress(psutil.Error):
            # A plain fork has this process's command line, whatever that matches.
            if (command := psutil.Process(pid).cmdline()) == psutil.Process().cmdline():
                child_pids.append(pid)
            elif any(map(_FORK_SERVER.search, command)):
                child_pids += processes.list_children(pid)
            elif not any(map(_HELPER.search, command)):
                child_pids.append(pid)
    return child_pids


def end_all_but(older: Collection[int]) -> None:
    for pid in list_test_children():
        if pid not in older:
            processes.kill_tree(pid)


def forget_the_dead(folder: Path) -> None:
    with contextlib.suppress(OSError):
        own = str(os.getpid())
        for name in os.listdir(folder):
            pid = name.partition(".")[0]
            if pid != own and pid.isdigit() and not alive(int(pid)):
                (folder / name).unlink()


def _with_hook(path: str | None, folder: Path) -> str:
    hook = str(folder / child.HOOK_DIRECTORY_NAME)
    # An empty entry would put the working directory on the path.
    return os.pathsep.join([hook, *(each for each in path.split(os.pathsep) if each != hook)]) if path else hook
