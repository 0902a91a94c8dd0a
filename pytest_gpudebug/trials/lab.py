"""Starts a run's trials from the warmest process that is safe, each in its sandbox."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from ..cases import Case
from ..execution.sandboxes.manager import SandboxManager, map_job_text
from ..execution.sandboxes.private_copy import remove_tree
from ..execution.sandboxes.selection import SandboxUnavailableError
from ..execution.sandboxes.spec import Permission, SandboxKind, SandboxSpec
from ..failures import relative
from ..faults.journal import Journal
from ..faults.sentry import SECONDS_BETWEEN_LOOKS, Sentry
from ..settings import SETTINGS, START, same_seed
from ..stacks import cute, huggingface
from ..stacks.cuda import devices
from ..stacks.torch import remote_caches
from . import events, fork_safety, processes, sandboxing, scratch_directory
from .spec import OutOfTime, Switches
from .templates import Command, Interpreters, Launcher, Process, ProcessSpec, Template, start_command

# These name files that belong to the real run.
_OUTPUT_VARIABLES = {"TORCH_TRACE", "TORCH_LOGS_OUT", "GITHUB_STEP_SUMMARY"}


class Lab:
    """The templates and the clock that all of a run's trials share.

    With `is_real`, each job is a test's only run, so it keeps the user's caches, files and variables.
    """

    def __init__(self, config: pytest.Config, scratch: Path, is_real: bool = False) -> None:
        self._is_real = is_real
        self._start = config.stash[START]
        self._cwd, self.root = config.invocation_params.dir, str(config.rootpath)
        ours = [] if is_real else ["-o", f"cache_dir={scratch / 'pytest-cache'}"]
        ours += same_seed(config)
        args = list(config.invocation_params.args)
        end = args.index("--") if "--" in args else len(args)
        self._args = args[:end] + ours + args[end:]
        self._scratch = scratch
        self._numbers = itertools.count()
        self._held: dict[str, tuple[object, Template]] = {}
        # In the run's own directory, so that those of xdist workers reach the controller.
        self._warnings_path = (scratch.parent if is_real else scratch) / "warnings.jsonl"
        self._sandbox_settings = config.stash[SETTINGS].sandbox
        self._sandbox_error: str | None = None
        self._sandbox: SandboxManager | None = None
        self._template_lock = threading.RLock()
        self.sandbox_kind: SandboxKind | None = None
        """None until the first trial is due, and if the requested kind does not work."""
        self.deadline = float("inf")

    def get_sandbox(self) -> SandboxManager | None:
        """Select it on first use. Return None if jobs get none, and raise if the requested kind does not work."""
        with self._template_lock:
            if not (self._is_real or self.sandbox_kind or self._sandbox_error):
                self._select_sandbox()
        if self._sandbox_error:
            raise SandboxUnavailableError(
                f"the sandbox that --gpudebug-sandbox names does not work ({self._sandbox_error})"
            )
        return self._sandbox

    def _select_sandbox(self) -> None:
        settings, directories = self._sandbox_settings, (self.root, str(self._cwd))
        if settings.kind == SandboxKind.NONE:
            self.sandbox_kind = settings.kind
            return
        selection = sandboxing.run_self_tests(self._get_spawner(), settings, self._scratch, directories)
        if selection.spec is None:
            self._sandbox_error = selection.format_errors()
            return
        named_paths = [*self._args, *self._start.sys_path, *self._start.environ.values()]
        self._sandbox = SandboxManager(selection.spec, directories, named_paths)
        self.sandbox_kind = selection.spec.kind
        for path in itertools.filterfalse(os.path.exists, settings.writable_paths):
            self._record_warning(
                path, f"gpudebug: the writable path {path} does not exist, so trials cannot write to it"
            )

    def _get_spawner(self) -> Template | None:
        """Return the template that starts new interpreters, so that they too have a keeper and a sandbox."""
        if self._is_real or not processes.CAN_FORK or self._sandbox_settings.kind == SandboxKind.NONE:
            return None
        environ = {**self._start.environ, scratch_directory.CLEANUP_VARIABLE: str(self._scratch)}
        spawner = self._hold("spawner", None, lambda: sandboxing.start_spawner(environ, self._scratch))
        if spawner.ready(self.time_left()):
            return spawner
        self.time_left()
        raise SandboxUnavailableError(f"no sandbox can be set up: {spawner.describe_failure()}")

    @contextlib.contextmanager
    def reserve_sandbox(self, case: Case) -> Iterator[SandboxSpec | None]:
        """Yield the sandbox for one job of `case`, whose files no other job changes meanwhile."""
        if (sandbox := self.get_sandbox()) is None:
            yield None
            return
        with sandbox.reserve_files(spec := sandbox.get_spec(case.path)):
            yield spec

    def warm_up(self, environ: dict[str, str], traces: dict[str, Any]) -> Template | None:
        """Start loading torch in the background, with the switches that the run had when it did."""
        if not processes.CAN_FORK_TORCH or not traces.get("torch"):
            return None
        preload = "modules" if self._is_real else "compiler"
        key = sorted(environ.items()), list(traces.get("interpreter_options", ()))
        if self._held.get("warm", (None,))[0] == (key, preload):
            return self._held["warm"][1]
        preload = preload if traces["compiler"] or self._is_real else "torch"
        return self._hold("warm", (key, preload), lambda: self._start_template(environ, traces, preload))

    def launchers(self, case: Case, cold: bool, once: bool = False) -> tuple[Launcher, Launcher]:
        """One that has collected nothing, and one that has collected the test's file if that was safe.

        With `cold`, nothing of torch or the project is loaded before the trial begins.
        With `once`, there is one job for that file, so a template of it would not pay.
        """
        with self._template_lock:
            return self._create_launchers(case, cold, once)

    def _create_launchers(self, case: Case, cold: bool, once: bool) -> tuple[Launcher, Launcher]:
        base: Launcher | None = None if cold else self.warm_up(case.start_environ, case.traces)
        # While torch loads.
        sandbox = self.get_sandbox()
        once |= sandbox is not None and not sandbox.allows_fork_server(case.path)
        if not (isinstance(base, Template) and self._wait_until_ready(base, "importing torch", "imports torch again")):
            base = self._cold(case)
            if cold or case.traces.get("torch"):
                return base, base
        if self._is_real:
            base = self._derived("session", base, case, None)
        return base, base if once else self._derived("module", base, case, case.path)

    def _derived(self, role: str, base: Launcher, case: Case, path: str | None) -> Launcher:
        """A template that has started pytest and collected `path`, if any. `base`, if that rules out a fork."""
        if not isinstance(base, Template):
            return base
        step = f"importing {relative(path, self.root)} and the conftests" if path else "importing the conftests"
        with self.reserve_sandbox(case) as spec:
            # A trial may still be running under the template of a sandbox that has since been extended.
            derived = self._hold(
                f"{role} {len(spec.private_roots) if spec else 0}",
                (base, path),
                lambda: base.derive(self.order(case, Switches(), role, spec, path=path)),
            )
            return derived if self._wait_until_ready(derived, step, "repeats that", is_optional=True) else base

    def _wait_until_ready(self, template: Template, step: str, cost: str, is_optional: bool = False) -> bool:
        """Return False if `template` cannot fork after `step`, and record a warning that names `cost`.

        With `is_optional`, an exit that gives no fork obstacle is expected, and not recorded.
        """
        if template.ready(self.time_left()):
            return True
        self.time_left()
        if template.has_fork_obstacle or not is_optional:
            process = "clean process" if self._is_real else "trial"
            warning = f"gpudebug: cannot fork after {step}, so each {process} {cost}: {template.describe_failure()}"
            self._record_warning(cost, warning)
        return False

    def _record_warning(self, topic: str, text: str) -> None:
        with contextlib.suppress(OSError), contextlib.closing(events.Log(self._warnings_path)) as log:
            log.write(topic, text=text)

    def read_warnings(self) -> list[str]:
        """Return the first warning on each topic, such as a kind of template that could not be used."""
        warnings: dict[str, str] = {}
        for event in events.read(self._warnings_path):
            warnings.setdefault(event["event"], event["text"])
        return list(warnings.values())

    def _start_template(self, environ: dict[str, str], traces: dict[str, Any], preload: str) -> Template:
        output_path = self._scratch / f"template-{os.getpid()}-{next(self._numbers)}.txt"
        return Template.start(self._start_with(environ, traces), preload, output_path)

    def run_for_real(self, case: Case, surroundings: dict[str, Any], tool: str | None, once: bool) -> Path:
        """The job's folder. `tool` is the sanitizer's to run it under."""
        folder = self.order(case, Switches(), surroundings=surroundings)
        launcher = self.with_variables(case, {}, tool) if tool else self.launchers(case, False, once)[1]
        process, journal = launcher.launch(folder), Journal(folder)
        sentry = Sentry(journal, self._scratch.parent)
        try:
            while (status := process.wait(SECONDS_BETWEEN_LOOKS)) is None:
                sentry.look()
        finally:
            process.stop()
        # The sanitizer does not pass on how its program ended.
        journal.note_status(None if tool else status)
        return folder

    def _cold(self, case: Case) -> Launcher:
        variables = _own_variables(case)
        if processes.CAN_FORK:
            key = variables, list(case.traces.get("interpreter_options", ()))
            template = self._hold("cold", key, lambda: self._start_template(variables, case.traces, ""))
            if self._wait_until_ready(template, "starting Python", "starts a new interpreter"):
                return template
        return self.with_variables(case, {}, None)

    def with_variables(self, case: Case, variables: dict[str, str], tool: str | None) -> Launcher:
        spec = self._start_with({**_own_variables(case), **variables}, case.traces)
        return Interpreters(spec, self._get_spawner(), tool)

    def elsewhere(self, case: Case, python: str) -> Launcher:
        """In another environment, whose torch must share no cache with this one's."""
        start, cache = (
            self._start_with(_own_variables(case), {**case.traces, "cache": None}),
            str(self._scratch / "other-cache"),
        )
        environ = start.environ | dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "GPUDEBUG_CACHE"), cache)
        environ |= {"TRITON_CACHE_DIR": os.path.join(cache, "triton"), "GPUDEBUG_USERS_CACHE": f"{cache}-none"}
        environ["PATH"] = os.pathsep.join([os.path.dirname(python), environ.get("PATH", "")])
        # Neither environment is ours to write to.
        environ["PYTHONDONTWRITEBYTECODE"] = "1"
        return Interpreters(start._replace(environ=environ, python=python), self._get_spawner())

    def _hold(self, role: str, key: object, start: Callable[[], Template]) -> Template:
        if role in self._held and self._held[role][0] != key:
            self._held.pop(role)[1].stop()
        if role not in self._held:
            self._held[role] = (key, start())
        return self._held[role][1]

    def _start_with(self, environ: dict[str, str], traces: dict[str, Any]) -> ProcessSpec:
        spec = ProcessSpec({}, self._start.sys_path, self._cwd, traces.get("interpreter_options", ()))
        merged = {**self._start.environ, **environ, **fork_safety.VARIABLES}
        if self._is_real:
            # Loading the compiler sets it, before a conftest's `setdefault` could.
            cache = {"TORCHINDUCTOR_CACHE_DIR": traces["cache"]} if traces["cache"] else {}
            return spec._replace(environ={**merged, **cache, **environ})
        (self._scratch / "tmp").mkdir(exist_ok=True)
        ours = {
            # What a conftest makes there is not removed by its own hooks, which a trial never reaches.
            "TMPDIR": str(self._scratch / "tmp"),
            "GPUDEBUG_SCRIPT_TMP": str(self._scratch / "tmp"),
            "GPUDEBUG_USERS_TMP": tempfile.gettempdir(),
            "TORCHINDUCTOR_CACHE_DIR": str(self._scratch / "cache"),
            "TRITON_CACHE_DIR": str(self._scratch / "cache" / "triton"),
            "TORCH_COMPILE_DEBUG_DIR": str(self._scratch / "debug"),
            **cute.variables("DISABLE_FILE_CACHING", "1"),
            **cute.variables("DUMP_DIR", str(self._scratch / "tmp")),
            "DOCC_TMP": str(self._scratch / "tmp" / "docc"),
            "GPUDEBUG_CACHE": str(self._scratch / "cache"),
            "GPUDEBUG_USERS_CACHE": traces.get("cache") or os.environ.get("TORCHINDUCTOR_CACHE_DIR", ""),
        }
        settings = self._sandbox_settings
        if settings.kind != SandboxKind.NONE and Permission.NETWORK not in settings.permissions:
            ours |= huggingface.get_offline_variables(merged)
        merged = remote_caches.remove_variables(merged | ours)
        return spec._replace(environ={name: merged[name] for name in merged.keys() - _OUTPUT_VARIABLES})

    def order(
        self, case: Case, switches: Switches, kind: str = "trials", sandbox: SandboxSpec | None = None, **more: Any
    ) -> Path:
        folder = self._scratch / kind / f"{os.getpid()}-{next(self._numbers)}"
        folder.mkdir(parents=True)
        job: dict[str, Any] = {"args": self._args, "argv": sys.argv, "case": case.dump(), "switches": switches.dump()}
        job |= {"scratch": self._scratch, "is_real": self._is_real, **more}
        if sandbox:
            sandbox.save(folder)
        if sandbox and sandbox.uses_copy and case.history and (switches.after or switches.imports):
            (folder / "history").write_text(map_job_text(sandbox, events.text_of(Path(case.history[0]))))
            job["case"]["history"] = folder / "history", case.history[1]
        (folder / "job.json").write_text(map_job_text(sandbox, json.dumps(job, default=os.fspath)))
        return folder

    def script(self, case: Case, source: str, files: dict[str, bytes]) -> tuple[Process, Path]:
        """Start a program in a new interpreter and a folder of its own, with nothing of the project in reach."""
        sandbox, args = self.get_sandbox(), ["script.py"]
        spec = sandbox.get_script_spec(case.path) if sandbox else None
        if spec and spec.kind == SandboxKind.COPY:
            package_parent = str(Path(__file__).parents[2])
            load = "from pytest_gpudebug.execution.sandboxes.confinement import run_script"
            args = [
                "-c",
                f"import sys; sys.path.append({package_parent!a}); {load}; sys.path.pop(); run_script('script.py')",
            ]
        folder = self.order(case, Switches(), sandbox=spec)
        for name, data in {**files, "script.py": source.encode()}.items():
            (folder / name).write_bytes(data)
        environ = self._start_with(case.start_environ, case.traces).environ
        # Without pytest's filters, `-W error` would stop the script at any warning of torch's.
        options = [option for option in case.traces.get("interpreter_options", ()) if not option.startswith("-W")]
        # A graph that another script left in the shared cache must not answer for this one.
        environ |= {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}
        command = Command([sys.executable, *options, *args], environ, folder)
        return start_command(command, folder, self._get_spawner()), folder

    def tidy(self) -> None:
        """Drop the folders of finished trials, with what the tests left in their temporary folders."""
        remove_tree(self._scratch / "trials")

    def has_time(self, seconds: float = 0) -> bool:
        return time.monotonic() + seconds < self.deadline

    def time_left(self) -> float:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return left

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1][1].stop()


def _own_variables(case: Case) -> dict[str, str]:
    """Those that no conftest will set again: the modes', and the GPU of the test's worker."""
    gpu = {name: value for name, value in case.environ.items() if name == devices.VARIABLE}
    return {**gpu, **case.variables}
