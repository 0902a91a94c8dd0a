"""A template: a process that forks a clean copy of itself for each job.

A job arrives as a socket on the template's channel. The template forks a keeper, and the keeper
forks the runner, in the job's sandbox if it has one. The keeper reports how the runner ended and kills whatever it
started. It also does so when the socket closes, which is how a trial is cancelled and why none outlives pytest.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import json
import os
import select
import signal
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from ..execution.sandboxes.confinement import Confinement
from ..execution.sandboxes.spec import SandboxSpec
from . import fork_safety, processes, scratch_directory

if TYPE_CHECKING:
    from ..execution.sandboxes.syscall_monitor import SyscallMonitor

READY = b"+"
"""A template's first message. Any other is the reason why it cannot fork."""


class Job(NamedTuple):
    folder: Path
    channel: socket.socket | None = None
    """Given when the runner should become a template itself."""


def serve(channel: socket.socket) -> Job:
    """Fork for each job until the channel closes. Returns only in a runner, and exits if forking is unsafe."""
    if obstacle := fork_safety.find_template_obstacle() or Confinement.find_fork_obstacle():
        _refuse_jobs(channel, obstacle)
    # Otherwise each runner's first collection would copy every page of the heap.
    gc.freeze()
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError):
        channel.sendall(READY)
        while descriptors := socket.recv_fds(channel, 1, 2)[1]:
            line, *own_channel = (socket.socket(fileno=each) for each in descriptors)
            if processes.fork() == 0:
                channel.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                job = _keep(line, *own_channel)
                signal.signal(signal.SIGCHLD, on_child)
                return job
            for each in (line, *own_channel):
                each.close()
    if directory := os.environ.get(scratch_directory.CLEANUP_VARIABLE):
        scratch_directory.remove_if_abandoned(Path(directory))
    os._exit(0)


def _refuse_jobs(channel: socket.socket, obstacle: str) -> NoReturn:
    with contextlib.suppress(ConnectionError):
        channel.sendall(obstacle.encode(errors="backslashreplace"))
    os._exit(0)


def _keep(line: socket.socket, channel: socket.socket | None = None) -> Job:
    with line.makefile("rb") as reader:
        request = json.loads(reader.readline() or os._exit(0))
    job = Job(Path(request["directory"]), channel)
    processes.adopt_orphans()
    try:
        spec, reject = SandboxSpec.load(job.folder), functools.partial(_refuse_jobs, channel) if channel else None
        if confinement := Confinement(spec, job.folder, reject) if spec else None:
            confinement.prepare()
        if (pid := processes.fork()) == 0:
            line.close()
            _start_runner(job, confinement, request["command"])
            return job
    except Exception as error:
        # No job may run outside the sandbox that it was given.
        try:
            (job.folder / "output.txt").write_text(f"{type(error).__name__}: {error}\n", errors="backslashreplace")
            line.sendall(b"1")
        finally:
            os._exit(1)
    try:
        if channel:
            channel.close()
        status = _wait_for_runner(pid, line, confinement.create_monitor(pid) if confinement else None)
        if not processes.CAN_ADOPT_ORPHANS:
            processes.kill_group(pid)
        processes.kill_descendants(os.getpid())
        if confinement:
            confinement.clean_up()
        if status is not None:
            line.sendall(b"%d" % status)
    finally:
        os._exit(0)


def _start_runner(job: Job, confinement: Confinement | None, command: dict[str, Any] | None) -> None:
    os.setsid()
    if command:
        output = os.open(job.folder / "output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        for descriptor in (1, 2):
            os.dup2(output, descriptor)
        os.chdir(command["cwd"])
        os.environ.clear()
        os.environ.update(command["environ"])
    if confinement:
        confinement.restrict_process()
    if command:
        try:
            os.execvp(command["args"][0], command["args"])
        except OSError as error:
            error.filename = command["args"][0]
            raise
    if confinement:
        confinement.restrict_interpreter()


def _wait_for_runner(pid: int, line: socket.socket, monitor: SyscallMonitor | None) -> int | None:
    """Return the runner's exit status, or None if the job is cancelled first."""
    with processes.readable_at_exit(pid) as exits:
        poller = select.poll()
        for descriptor in (line.fileno(), *exits, *([monitor.descriptor] if monitor else [])):
            poller.register(descriptor, select.POLLIN)
        while line.fileno() not in (ready := dict(poller.poll(None if exits else 5))):
            if monitor and ready.get(monitor.descriptor, 0) & select.POLLIN:
                monitor.answer_notification()
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                return os.waitstatus_to_exitcode(ended[1])
    return None
