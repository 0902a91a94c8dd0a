"""pytest's side of the processes in `server`: start a template, give it jobs, end them."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from .. import locations
from ..stacks.cuda import sanitizer
from . import events, processes, server

# A test may count, wait for or kill the children of its process, so a template is started as an orphan.
_DETACH = ("-I", "-S", "-c", "import os, sys; os.fork() or os.execv(sys.argv[1], sys.argv[1:])")
_DETACH_TIMEOUT_SECONDS = 60


class Process(Protocol):
    def wait(self, seconds: float) -> int | None:
        """The exit status, negative for a signal, or None if it still runs."""

    def stop(self) -> None:
        """End it and all that it started."""


class Launcher(Protocol):
    def ready(self, seconds: float) -> bool: ...

    def launch(self, folder: Path) -> Process: ...

    def stop(self) -> None: ...


class ProcessSpec(NamedTuple):
    """How to start an interpreter like the one that ran the test."""

    environ: dict[str, str]
    sys_path: list[str]
    cwd: Path
    interpreter_options: Sequence[str] = ()
    python: str | None = None
    """The interpreter of another environment."""


class Command(NamedTuple):
    args: list[str]
    environ: dict[str, str]
    cwd: Path


def create_entry_command(spec: ProcessSpec, source: str, preload: str = "", under: Sequence[str] = ()) -> Command:
    """Return the command of an interpreter that runs `entry.main(source, preload)`, after the words of `under`."""
    set_path = f"import sys; sys.path[:] = {spec.sys_path!a}"
    if spec.python:
        standard = sysconfig.get_path("stdlib")
        borrowed = [
            each for each in spec.sys_path if locations.is_installed(each + os.sep) or not each.startswith(standard)
        ]
        project = [each for each in borrowed[:1] if not locations.is_installed(each + os.sep)]
        script = str(Path(__file__).with_name("other_environment.py"))
        set_path = f"import runpy; runpy.run_path({script!a})['set_import_path']({project!a}, {borrowed!a})"
    code = f"{set_path}; from pytest_gpudebug.trials.entry import main; main({source!a}, {preload!a})"
    return Command(
        [*under, spec.python or sys.executable, *spec.interpreter_options, "-c", code], spec.environ, spec.cwd
    )


def start_command(command: Command, job_directory: Path, spawner: Template | None) -> Process:
    """Append its stdout and stderr to the job's `output.txt`. Only a `spawner` can put it in the job's sandbox."""
    if spawner:
        return spawner.launch(job_directory, command=command)
    with (job_directory / "output.txt").open("ab") as output:
        return Subprocess(command, output)


class Subprocess:
    """A child of this process, in a session of its own."""

    def __init__(self, command: Command, output: IO[bytes], descriptors: Sequence[int] = ()) -> None:
        self._process = subprocess.Popen(
            command.args,
            cwd=command.cwd,
            env=command.environ,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=descriptors,
            start_new_session=True,
        )

    def wait(self, seconds: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def stop(self) -> None:
        if self._process.poll() is None:
            processes.kill_descendants(self._process.pid)
            self._process.kill()
            self._process.wait()
        # What it has left behind is still in its group.
        processes.kill_group(self._process.pid)


class Interpreter(Subprocess):
    """A new Python process."""

    def __init__(self, args: list[str], environ: dict[str, str], cwd: Path, *, output: IO[bytes]) -> None:
        super().__init__(Command([sys.executable, *args], environ, cwd), output)


class Interpreters:
    """A new interpreter for each job: without fork, for other variables, or under a `tool` of the sanitizer."""

    def __init__(self, spec: ProcessSpec, spawner: Template | None, tool: str | None = None) -> None:
        self._spec, self._spawner, self._tool = spec, spawner, tool

    def ready(self, seconds: float) -> bool:
        return True

    def launch(self, folder: Path) -> Process:
        under = sanitizer.command(self._tool, folder / f"{self._tool}.txt") if self._tool else []
        return start_command(create_entry_command(self._spec, str(folder), under=under), folder, self._spawner)

    def stop(self) -> None:
        pass


class Fork:
    """A job that a template runs, seen through the socket to its keeper."""

    def __init__(self, line: socket.socket) -> None:
        self._line = line

    def wait(self, seconds: float) -> int | None:
        self._line.settimeout(seconds)
        try:
            answer = self._line.recv(16)
        except TimeoutError:
            return None
        if not answer:
            raise ConnectionError("the process that ran the trial was lost")
        return int(answer)

    def stop(self) -> None:
        with self._line, contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)
            # The keeper closes its end once everything is dead.
            self._line.settimeout(5)
            while self._line.recv(16):
                pass


class Template:
    def __init__(self, channel: socket.socket, process: Process, output_path: Path) -> None:
        self._channel, self._process, self._output_path = channel, process, output_path
        self._lock = threading.Lock()
        self._answer = b""

    @classmethod
    def start(cls, spec: ProcessSpec, preload: str, output_path: Path) -> Template:
        ours, theirs = socket.socketpair()
        with theirs, output_path.open("ab") as output:
            command = create_entry_command(spec, str(theirs.fileno()), preload, (sys.executable, *_DETACH))
            process = Subprocess(command, output, [theirs.fileno()])
        process.wait(_DETACH_TIMEOUT_SECONDS)
        return cls(ours, process, output_path)

    def ready(self, seconds: float) -> bool:
        """Wait until it takes jobs. False if it gave up or took too long."""
        if not self._answer:
            self._channel.settimeout(min(max(seconds, 0.001), threading.TIMEOUT_MAX))
            with contextlib.suppress(OSError):
                self._answer = self._channel.recv(4096)
        return self._answer == server.READY

    @property
    def has_fork_obstacle(self) -> bool:
        return self._answer not in (b"", server.READY)

    def describe_failure(self) -> str:
        """After `ready` has returned False, return the fork obstacle, or else the error that the process printed."""
        if self.has_fork_obstacle:
            return self._answer.decode(errors="replace")
        return f"the process did not start: {events.summarize_output(self._output_path)}"

    def launch(self, folder: Path, *channel: socket.socket, command: Command | None = None) -> Process:
        """With `command`, the runner executes that. It is sent and not saved, since its environment holds secrets."""
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            socket.send_fds(self._channel, [b"+"], [each.fileno() for each in (theirs, *channel)])
        request = {"directory": folder, "command": command and command._asdict()}
        ours.sendall(json.dumps(request, default=os.fspath).encode() + b"\n")
        return Fork(ours)

    def derive(self, folder: Path) -> Template:
        """A template that has also collected the test module, if that leaves it safe to fork."""
        ours, theirs = socket.socketpair()
        with theirs:
            return Template(ours, self.launch(folder, theirs), folder / "output.txt")

    def stop(self) -> None:
        self._process.stop()
        self._channel.close()
