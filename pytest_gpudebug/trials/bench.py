"""Runs the trials of one failed test, within their timeouts and the run's budget."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil

from .. import history
from ..cases import Case
from ..execution.sandboxes.manager import SandboxManager
from ..execution.sandboxes.selection import SandboxUnavailableError
from ..execution.sandboxes.spec import DENIAL_LOG_NAME, Denial, Operation, SandboxSpec
from ..failures import Failure
from ..faults import death, ranks
from ..faults.journal import Ending, Journal
from ..faults.sentry import Sentry
from ..stacks import huggingface
from . import events
from .lab import Lab
from .spec import UNCOMPILED, OutOfTime, Result, Switches
from .templates import Launcher, Process

_MOST_AT_ONCE = 4
_SLOWER_UNDER_SANITIZER = 3
_SECONDS_ELSEWHERE = 300
_MAX_SANDBOX_EXTENSIONS = 8


class Bench:
    """The trials of one case. Each is run once, and some ahead of being asked for.

    They may also write to `output_directory`.
    """

    def __init__(
        self, lab: Lab, case: Case, cold: bool, alone: bool, once: bool = False, output_directory: Path | None = None
    ) -> None:
        self._lab, self._case, self._output_directory = lab, case, output_directory
        self._create_launchers = functools.partial(lab.launchers, case, cold, once)
        self._launchers: dict[object, tuple[Launcher, Launcher]] = {}
        self._sandbox: SandboxManager | None = None
        with contextlib.suppress(SandboxUnavailableError):
            self._get_launchers()
        at_once = 0 if alone or (self._sandbox and self._sandbox.get_spec(case.path).uses_copy) else width()
        self._pool = ThreadPoolExecutor(at_once) if at_once > 1 else None
        self.overlapped = self._pool is not None
        self._trials: dict[Switches, Future[Result]] = {}
        self._closing = threading.Event()
        self._is_large = False
        """Two such trials at once would take more than twice the test's memory."""
        # This limit is for the whole process. The test's own is kept inside it, and leaves out the compiling.
        own, self._hung = case.timeout or 0.0, case.failure.symptom == "hang"
        self._limit = own + max(60.0, own) if self._hung else max(300.0, 10 * case.seconds, 3 * own)

    def expect(self, *trials: Switches) -> None:
        for switches in trials:
            if self._pool and switches not in self._trials and not self._is_large:
                self._trials[switches] = self._pool.submit(self._run, switches)

    def run(self, switches: Switches) -> Result:
        # A trial that is wanted now does not queue behind guesses.
        if switches not in self._trials or self._trials[switches].cancel():
            result = self._run(switches)
            self._trials[switches] = Future()
            self._trials[switches].set_result(result)
        result = self._trials[switches].result()
        self._is_large |= switches.rung == UNCOMPILED and not switches.probe and result.is_large
        if switches == Switches() and not self._hung and result.status != "timeout":
            self._limit = max(60.0, 10 * result.seconds)
        return result

    def script(self, source: str, files: dict[str, bytes]) -> tuple[int | None, str]:
        process, folder = self._lab.script(self._case, source, files)
        return self._wait(process, self._limit), events.text_of(folder / "output.txt")

    def close(self) -> None:
        self._closing.set()
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _get_sandbox_state(self) -> object:
        path = self._case.path
        return self._sandbox and (self._sandbox.get_spec(path), self._sandbox.allows_fork_server(path))

    def _get_launchers(self) -> tuple[object, tuple[Launcher, Launcher]]:
        """Return the state of the sandbox, and the launchers for it: a module's template has its sandbox for good."""
        if not self._launchers:
            launchers, self._sandbox = self._create_launchers(), self._lab.get_sandbox()
            self._launchers[self._get_sandbox_state()] = launchers
        if (state := self._get_sandbox_state()) not in self._launchers:
            self._launchers[state] = self._create_launchers()
        return state, self._launchers[state]

    def _run(self, switches: Switches) -> Result:
        """Repeat the trial while its sandbox can be extended by a directory that it was denied."""
        result = Result("unusable", reason="its sandbox was extended too often")
        for _ in range(_MAX_SANDBOX_EXTENSIONS):
            self._lab.time_left()
            try:
                state, (bare, launcher) = self._get_launchers()
            except SandboxUnavailableError as error:
                return Result("unusable", reason=str(error))
            with self._lab.reserve_sandbox(self._case) as spec:
                if state != self._get_sandbox_state():
                    continue
                result = self._run_once(
                    switches, bare if switches.imports or switches.probe == "cute" else launcher, spec
                )
            if not (self._sandbox and spec and self._sandbox.extend_sandbox(self._case.path, spec, result.denials)):
                break
        return result

    def _run_once(self, switches: Switches, launcher: Launcher, spec: SandboxSpec | None) -> Result:
        if spec and self._output_directory:
            spec = spec._replace(writable_paths=(*spec.writable_paths, os.path.realpath(self._output_directory)))
        folder, limit = self._lab.order(self._case, switches, sandbox=spec), self._limit
        if switches.variables:
            launcher = self._lab.with_variables(self._case, dict(switches.variables), switches.sanitizer)
        if switches.python:
            # It has none of the user's kernels, headers or probes of the CPU.
            launcher, limit = self._lab.elsewhere(self._case, switches.python), max(limit, _SECONDS_ELSEWHERE)
        if switches.probe == "survey":
            # Most of the budget is for finding causes.
            limit = self._lab.time_left() / 3
        elif switches.after:
            tests = history.read(self._case).tests
            limit += 10 * sum(tests[index].seconds for index in switches.after)
        began = time.monotonic()
        journal, limit = Journal(folder), limit * (_SLOWER_UNDER_SANITIZER if switches.sanitizer else 1)
        try:
            process = launcher.launch(folder)
        except OSError as error:
            return Result("unusable", reason=f"the trial did not start: {error}", folder=str(folder))
        status = self._wait(process, limit, Sentry(journal, folder))
        if self._sandbox and spec:
            self._sandbox.finish_job(spec, folder)
        result = _read(journal, status, switches, self._hung)
        result.has_timed_out = status is None or result.status == "timeout"
        if spec:
            _add_sandbox_effects(result, spec, folder)
        if result.failure and (seen := _among_ranks(journal, self._lab.root, result.failure)):
            result.events.append({"event": "ranks", "seen": seen})
        result.seconds, result.folder = time.monotonic() - began, str(folder)
        return result

    def _wait(self, process: Process, limit: float, sentry: Sentry | None = None) -> int | None:
        began = time.monotonic()
        try:
            while (status := process.wait(0.02)) is None and time.monotonic() - began < limit:
                self._lab.time_left()
                if sentry:
                    sentry.look()
                if self._closing.is_set():
                    raise OutOfTime
        finally:
            process.stop()
        return status


def width() -> int:
    """How many trials may run at once."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A trial needs about as much memory as the test did, and one more runs when it is wanted at once.
    fits = psutil.virtual_memory().available // (2 * psutil.Process().memory_info().rss) - 1
    return int(min(cores, fits, _MOST_AT_ONCE))


def _among_ranks(journal: Journal, root: str, failure: Failure) -> ranks.Seen | None:
    return ranks.examine(journal.children, (journal.running.get() or {}).get("began", 0.0), root, failure)


def _add_sandbox_effects(result: Result, spec: SandboxSpec, job_directory: Path) -> None:
    result.sandbox = spec.kind
    result.denials = list(map(Denial.load, events.read(job_directory / DENIAL_LOG_NAME)))
    if spec.isolates_network and result.failure and huggingface.is_offline_error(result.all("phase")):
        result.denials.append(Denial(Operation.CONNECT, huggingface.ADDRESS))
    if stop := next((denial for denial in result.denials if denial.stops_trial), None):
        result.status, result.failure, result.reason = "unusable", None, stop.format_description()
    # Unlike the other results, this one is not read from a text file.
    for event in result.all("line"):
        event["place"] = event["place"][0].removeprefix(spec.copy_directory), event["place"][1]


def _read(journal: Journal, status: int | None, switches: Switches, hung: bool) -> Result:
    """`hung`: so did the run, and only then is a hang a result."""
    result = Result("unusable", events=events.read(journal.folder / "events.jsonl"))
    ending = journal.ending() or Ending(None if switches.sanitizer else status)
    phases = result.all("phase")
    failure = next((Failure.load(phase["failure"]) for phase in phases if phase["failure"]), None)
    if unusable := result.all("unusable"):
        result.reason = unusable[0]["reason"]
    elif failure:
        result.status, result.failure = "failed", failure
    elif result.all("ended"):
        if any(phase["when"] == "call" and phase["outcome"] == "passed" for phase in phases):
            result.status = "passed"
        else:
            result.reason = "the test was skipped"
    elif result.all("exit"):
        result.reason = "the test called pytest.exit()"
    elif status is None or (ending.limit and not hung):
        result.status, result.reason = "timeout", "it ran out of time"
    elif result.all("began"):
        phase = {0: "setup", 1: "call"}.get(len(phases), "teardown")
        result.status = "failed"
        result.failure = death.failure_of(ending, journal.last_stacks(ending.status), phase)
        if (line := journal.line.get()) and line[0]:
            result.events.append({"event": "line", "place": line[0], "seconds": ending.time - line[1]})
    else:
        result.reason = f"the trial did not start: {events.summarize_output(journal.folder / 'output.txt')}"
    return result
