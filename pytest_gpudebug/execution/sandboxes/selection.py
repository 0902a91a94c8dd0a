"""Selects the strongest sandbox that passes its self-test on this machine."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from . import landlock, overlay_roots
from .spec import SandboxKind, SandboxSettings, SandboxSpec, is_beneath

RunCommand = Callable[[Path, Sequence[str]], str | None]
"""Runs a command as the job in a directory, and returns its error, or None if it succeeded."""

# Root can move the directories of a lower layer. In a user namespace, only `user.` attributes can be set.
_OVERLAY_OPTIONS = ("redirect_dir=on", "userxattr")


class SandboxUnavailableError(OSError):
    pass


class Selection(NamedTuple):
    spec: SandboxSpec | None
    """None if the requested kind does not work."""
    errors: dict[SandboxKind, str]
    """Why each stronger kind does not work."""

    def format_errors(self) -> str:
        return "; ".join(f"{kind}: {error}" for kind, error in self.errors.items())


def select_sandbox(
    settings: SandboxSettings,
    scratch_directory: Path,
    project_directories: Sequence[str],
    run_command: RunCommand,
    checks_cuda: bool,
) -> Selection:
    addresses = (entry for entries in psutil.net_if_addrs().values() for entry in entries)
    local_addresses = {entry.address for entry in addresses if entry.family in (socket.AF_INET, socket.AF_INET6)}
    base = SandboxSpec(
        SandboxKind.NONE,
        os.path.realpath(scratch_directory),
        os.path.realpath(tempfile.gettempdir()),
        os.getpid(),
        settings.writable_paths,
        settings.permissions,
        tuple(sorted(address.partition("%")[0] for address in local_addresses if not address.startswith("127."))),
    )
    run_test = functools.partial(_run_self_test, run_command)
    errors: dict[SandboxKind, str] = {}
    for kind in [settings.kind] if settings.kind else SandboxKind:
        try:
            for spec in _list_variants(base._replace(kind=kind), project_directories):
                if kind in (SandboxKind.COPY, SandboxKind.NONE):
                    return Selection(spec, errors)
                error = run_test(spec, checks_cuda=False)
                if error is None and checks_cuda and (error := run_test(spec, checks_cuda=True)):
                    # If CUDA fails outside as well, a weaker sandbox would not help.
                    error = None if run_test(base, checks_cuda=True) else error
                if error is None:
                    return Selection(spec, {name: text for name, text in errors.items() if name != kind})
                errors[kind] = error
        except OSError as error:
            errors[kind] = error.strerror or str(error)
    return Selection(None, errors)


def _list_variants(spec: SandboxSpec, project_directories: Sequence[str]) -> Iterator[SandboxSpec]:
    if spec.kind in (SandboxKind.COPY, SandboxKind.NONE):
        yield spec
    elif sys.platform != "linux":
        raise SandboxUnavailableError("it needs Linux")
    elif spec.kind == SandboxKind.LANDLOCK:
        spec = spec._replace(landlock_abi=landlock.get_abi_version())
        yield spec._replace(has_monitor=True)
        if spec.landlock_abi >= landlock.TRUNCATE_ABI:
            yield spec
    else:
        spec = spec._replace(private_roots=_list_overlay_roots(spec, project_directories))
        for has_monitor in (True, False):
            for is_in_memory in (False, True):
                for options in _OVERLAY_OPTIONS:
                    yield spec._replace(
                        has_monitor=has_monitor, has_layers_in_memory=is_in_memory, overlay_options=options
                    )


def _list_overlay_roots(spec: SandboxSpec, project_directories: Sequence[str]) -> tuple[str, ...]:
    required = [*project_directories, spec.temporary_directory]
    directories = [*required, os.path.expanduser("~"), "/tmp", "/dev/shm"]
    roots = overlay_roots.add_roots((), directories, spec.writable_paths)
    for directory in map(os.path.realpath, required):
        if not is_beneath(directory, (*roots, *spec.writable_paths)):
            raise SandboxUnavailableError(f"{directory} has a mount beneath it, which an overlay would hide")
    for directory in project_directories:
        if not overlay_roots.can_copy_up(directory):
            raise SandboxUnavailableError(
                f"{directory} has another owner or group, so an overlay cannot copy its files"
            )
    return roots


def _run_self_test(run_command: RunCommand, spec: SandboxSpec, checks_cuda: bool) -> str | None:
    with contextlib.ExitStack() as cleanup:
        job_directory = Path(tempfile.mkdtemp(prefix="self-test-", dir=spec.scratch_directory))
        protected_directory = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gpudebug-"))
        (canary := Path(protected_directory, "data", "file")).parent.mkdir()
        canary.touch()
        mode = canary.stat().st_mode
        if spec.kind != SandboxKind.NONE:
            # The user may have made the canary writable.
            paths = tuple(path for path in spec.writable_paths if not is_beneath(spec.temporary_directory, [path]))
            roots = spec.private_roots
            if spec.kind == SandboxKind.NAMESPACES:
                roots = overlay_roots.add_roots(roots, [spec.temporary_directory], paths)
            spec._replace(writable_paths=paths, private_roots=roots).save(job_directory)
        script, checks = (
            Path(__file__).with_name("self_test.py"),
            ["monitor"] * spec.has_monitor + ["cuda"] * checks_cuda,
        )
        arguments = [str(script), spec.kind, protected_directory, str(job_directory), *checks]
        error = run_command(job_directory, [sys.executable, "-I", "-S", *arguments])
        return error or (None if canary.exists() and canary.stat().st_mode == mode else "a write was not confined")
