"""The spawner, a template that starts commands in a sandbox, and the self-tests that select one."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ..execution.sandboxes.selection import Selection, select_sandbox
from ..execution.sandboxes.spec import SandboxSettings
from . import events
from .templates import Command, ProcessSpec, Template

_SELF_TEST_TIMEOUT_SECONDS = 60
_CUDA_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg")


def start_spawner(environ: dict[str, str], scratch_directory: Path) -> Template:
    # Without `site`, since a .pth file or sitecustomize may start a thread, which would rule out a fork.
    spec = ProcessSpec(environ, [*sys.path, str(Path(__file__).parents[2])], scratch_directory, ("-S",))
    return Template.start(spec, "", scratch_directory / f"spawner-{os.getpid()}.txt")


def run_self_tests(
    spawner: Template | None, settings: SandboxSettings, scratch_directory: Path, project_directories: Sequence[str]
) -> Selection:
    """`spawner` is None on a platform without `fork`."""
    checks_cuda = any(map(os.path.exists, _CUDA_DEVICE_FILES))
    run_command = functools.partial(_run_command, spawner)
    return select_sandbox(settings, scratch_directory, project_directories, run_command, checks_cuda)


def _run_command(spawner: Template | None, job_directory: Path, args: Sequence[str]) -> str | None:
    if spawner is None:
        return "no process could be started for it"
    process = spawner.launch(job_directory, command=Command(list(args), dict(os.environ), job_directory))
    try:
        status = process.wait(_SELF_TEST_TIMEOUT_SECONDS)
    finally:
        process.stop()
    if status is None:
        return f"its self-test timed out after {_SELF_TEST_TIMEOUT_SECONDS} s"
    return events.summarize_output(job_directory / "output.txt") if status else None
