"""Under xdist: gives each worker its GPU, and a new process when a test has ended the old one.

xdist is never told of such a death. Left to itself it counts them against a limit, sends the test again under
`loadfile`, and loses tests under `each`. Here the same node gets a new process and the commands that were still open,
so every scheduler works, and the worker keeps its name and its GPU.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from ..faults import lifecycle
from ..faults.journal import EXIT, Journal, Notices
from ..modes import distributed
from ..settings import FIRST_IDS, SETTINGS
from .controller import Controller
from .worker_input import WORKER_JOURNAL_KEY, WORKER_LIFE_KEY, WORKER_SCRATCH_KEY

_SECONDS_BETWEEN_LOOKS = 0.1
# execnet interrupts a worker that is still running this long after its gateway has closed, and later kills it.
_EXECNET_INTERRUPT_SECONDS = 5.0
# A worker's timeout is enforced before execnet's, also if reading its stacks is slow.
_EXIT_MARGIN_SECONDS = 60.0


class Workers:
    def __init__(self, config: pytest.Config, scratch: Path, controller: Controller) -> None:
        self._config, self._scratch, self._controller = config, scratch, controller
        self._errors: dict[str, pytest.CollectReport] = {}
        self._node_error: object = None
        self._has_collection = False
        self._workers: dict[object, _Worker] = {}
        self._gpus: dict[str, str] = {}

    @pytest.hookimpl(optionalhook=True, trylast=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        plan = self._config.stash[SETTINGS].plan
        each = plan.settings["gpus_per_worker"]
        if each is None:
            # The ranks of a test need a GPU each.
            each = int(bool(plan.modes) and distributed.NAME not in plan.modes)
        if not each:
            return
        from ..stacks.cuda import devices

        if len(gpus := devices.visible()) > each:
            turns = itertools.cycle(gpus)
            # execnet sets these before the worker imports anything.
            for spec in (spec for spec in specs if spec.popen and devices.VARIABLE not in spec.env):
                spec.env[devices.VARIABLE] = self._gpus[spec.id] = ",".join(itertools.islice(turns, each))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for report in self._errors.values():
            from ..report import github, text

            terminalreporter.section(f"error in an xdist worker: {report.nodeid}", red=True)
            sections = "".join(f"\n--- {title}\n{content}" for title, content in report.sections)
            terminalreporter.line(github.inert(text.printable(report.longreprtext + sections)))
        if self._gpus:
            shares = ", ".join(f"{name} {gpus}" for name, gpus in self._gpus.items())
            terminalreporter.line(f"gpudebug: each worker saw only its own GPU ({shares}); see gpus_per_worker")

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if node.gateway.spec.popen and not node.gateway.spec.via:
            if node not in self._workers:
                self._workers[node] = _Worker(node, self._scratch, self._add_error)
            self._workers[node].prepare()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self) -> None:
        self._has_collection = True

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: object) -> None:
        self._node_error = self._node_error or error

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if worker := self._workers.get(getattr(report, "node", None)):
            worker.note(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for worker in self._workers.values():
            worker.is_wanted = False
        if exiting_workers := [worker for worker in self._workers.values() if worker.is_exiting()]:
            with lifecycle.pause_timeout(self._config):
                self._wait_for_exit(exiting_workers)
        if self._node_error and not (self._has_collection or self._errors):
            self._controller.add_exception(RuntimeError(f"no xdist worker finished collection: {self._node_error}"))
        if self._errors and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _wait_for_exit(self, workers: list[_Worker]) -> None:
        """Shut the workers down before any plugin reports. xdist would do it later, and ignore how they end."""
        manager = self._config.pluginmanager.getplugin("dsession").nodemanager
        timeout_seconds = lifecycle.get_timeout(self._config, self._config.stash[SETTINGS].plan.settings["timeout"])
        # After an interrupt, other workers are still in tests, and xdist's shorter timeout applies.
        if timeout_seconds and all(worker.has_finished for worker in self._workers.values()):
            manager.EXIT_TIMEOUT = timeout_seconds + _EXIT_MARGIN_SECONDS
            for worker in workers:
                worker.channel_closed.wait(manager.EXIT_TIMEOUT)
        start_time = time.monotonic()
        manager.teardown_nodes()
        for worker in workers:
            worker.check_exit(may_be_killed=time.monotonic() - start_time >= _EXECNET_INTERRUPT_SECONDS)

    def _add_error(self, journal: Journal) -> None:
        from ..faults.lifecycle_errors import create_crash_report

        Notices(self._scratch).give("fault")
        if (report := create_crash_report(self._config, journal)).nodeid not in self._errors:
            self._errors[report.nodeid] = report
            self._controller.add_error(report)


class _Worker:
    """Events arrive in execnet's thread. Everything that tells xdist anything is done in its own loop."""

    def __init__(self, node: Any, scratch: Path, add_error: Callable[[Journal], None]) -> None:
        self._node, self._scratch, self._add_error = node, scratch, add_error
        self._session = node.config.pluginmanager.getplugin("dsession")
        self._session.worker_gpudebug = lambda action: action()
        self._receive, self._send = node.process_from_remote, node.sendcommand
        node.process_from_remote, node.sendcommand = self._on_event, self._on_command
        self._lock = threading.Lock()
        self._ids: list[str] = []
        self._open: list[int] = []
        """The tests that it was given and has not finished."""
        self._steal: list[int] | None = None
        self._reports: list[pytest.TestReport] = []
        self._lives = itertools.count()
        self._is_away = self._is_to_stop = self._has_collected = False
        self.channel_closed = threading.Event()
        self.is_wanted = True

    def prepare(self) -> None:
        life = next(self._lives)
        self._journal = Journal(self._scratch / f"{self._node.gateway.id}-{life}")
        given = {
            WORKER_SCRATCH_KEY: str(self._scratch),
            WORKER_JOURNAL_KEY: str(self._journal.folder),
            WORKER_LIFE_KEY: life,
            FIRST_IDS: self._ids,
        }
        self.channel_closed.clear()
        self._node.workerinput.update(given, **{"rampdelay": 0.0} if life else {})
        self._process = self._node.gateway._io.popen
        self._watch = threading.Thread(target=self._stand_guard, args=(self._journal, self._process), daemon=True)
        self._watch.start()

    def note(self, report: pytest.TestReport) -> None:
        self._reports = [report] if report.when == "setup" else [*self._reports, report]

    @property
    def has_finished(self) -> bool:
        return bool(self._node._down)

    def is_exiting(self) -> bool:
        return self.has_finished and (self._journal.stage.get() or {}).get("name") == EXIT

    def check_exit(self, may_be_killed: bool) -> None:
        """Report an abnormal exit, unless `may_be_killed` and execnet's termination explains its status."""
        if (status := self._process.poll()) is None:
            return
        self._watch.join()
        ending = self._journal.note_status(status)
        if ending.status == 0 or (may_be_killed and ending.status in (1, -signal.SIGKILL)):
            return
        from ..faults.lifecycle_errors import is_error

        if is_error(self._journal.stage.get(), ending):
            self._add_error(self._journal)

    def _stand_guard(self, journal: Journal, process: Any) -> None:
        sentry = None
        while process.poll() is None:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            if sentry:
                sentry.look()
            elif journal.folder.exists():
                from ..faults.sentry import Sentry

                sentry = Sentry(journal, self._scratch)
        if journal.running.get() or (process.returncode and journal.stage.get()):
            from ..trials import processes

            # Until its forks are gone, its pipes stay open, and execnet sees no end.
            marks = {"PYTEST_XDIST_WORKER": "workerid", "PYTEST_XDIST_TESTRUNUID": "testrunuid"}
            processes.kill_strays(journal.stacks, {name: self._node.workerinput[key] for name, key in marks.items()})

    def _on_command(self, name: str, **details: Any) -> None:
        with self._lock:
            if name == "runtests":
                self._open += details["indices"]
            elif name == "runtests_all":
                self._open += range(len(self._ids))
            elif name == "steal":
                self._steal = list(details["indices"])
            self._is_to_stop |= name == "shutdown"
        # If the process has just died, its successor gets the command.
        with contextlib.suppress(OSError):
            if not self._is_away:
                self._send(name, **details)

    def _on_event(self, event: Any) -> None:
        if not isinstance(event, tuple):
            self.channel_closed.set()
            is_unexpected = self.is_wanted and not self._node._down
            if is_unexpected and self._journal.running.get():
                self._is_away = True
                self._later(self._replace)
            # An exception also closes the channel, but leaves the process and its gateway running.
            elif is_unexpected and self._journal.stage.get() and hasattr(self._node.gateway, "_error"):
                self._is_away = True
                self._later(lambda: self._handle_lifecycle_error(event))
            else:
                self._receive(event)
            return
        name, details = event
        if self._is_away and name == "collectionfinish":
            self._later(self._hand_over)
        if self._is_away and (name == "workerready" or (name == "collectionfinish" and self._has_collected)):
            return
        with self._lock:
            if name == "collectionfinish":
                self._ids, self._has_collected = list(details["ids"]), True
            elif name == "runtest_protocol_complete":
                self._open.remove(details["item_index"])
            elif name == "unscheduled":
                gone, self._steal = set(details["indices"]), None
                self._open = [index for index in self._open if index not in gone]
        self._receive(event)

    def _later(self, action: Any) -> None:
        self._node.putevent(("gpudebug", {"action": action}))

    def _replace(self) -> None:
        from . import transcript

        node, running = self._node, self._journal.running.get()
        self._watch.join()
        self._journal.note_status(self._process.returncode)
        Notices(self._scratch).give("fault")
        nodeid = running["case"]["nodeid"]
        is_open = bool(self._open) and self._ids[self._open[0]] == nodeid
        reports = transcript.after_death(node.config, self._journal, self._reports)
        again = _Again(self._session.sched)
        for report in reports:
            report.node, report.worker_id = node, node.gateway.id  # type: ignore[attr-defined]
            if report.failed and is_open:
                node.config.hook.pytest_handlecrashitem(crashitem=nodeid, report=report, sched=again)
            self._session.worker_testreport(node, report)
        if reports:
            node.config.hook.pytest_runtest_logfinish(nodeid=nodeid, location=reports[-1].location)
        if self._session.shouldstop:
            self._finish(self._session.shouldstop)
            return
        if is_open and not again.is_asked_for:
            self._session.worker_runtest_protocol_complete(node, self._open.pop(0), 0.0)
        self._start_process()

    def _handle_lifecycle_error(self, end_marker: object) -> None:
        """The channel has closed outside tests, before the worker reported that it had finished."""
        from ..faults import lifecycle_errors

        self._watch.join()
        ending, stage = self._journal.note_status(self._process.returncode), self._journal.stage.get()
        if lifecycle_errors.save_collection_error(self._node.config, self._journal, self._scratch):
            Notices(self._scratch).give("fault")
            self._start_process()
            return
        if lifecycle_errors.is_error(stage, ending):
            self._add_error(self._journal)
        if stage["name"] == EXIT and self._has_collected:
            self._finish(bool(self._open) and f"{self._node.gateway.id} stopped with tests pending")
            return
        if ending.limit is not None:
            # Each of xdist's replacements would take the whole timeout again.
            self._session._max_worker_restart = 0
        self._receive(end_marker)

    def _finish(self, failure_reason: str | bool) -> None:
        self._node._down = True
        self._node.workeroutput = {"exitstatus": 1, "shouldfail": failure_reason, "shouldstop": False}
        self._session.worker_workerfinished(self._node)

    def _start_process(self) -> None:
        node = self._node
        node.gateway.exit()
        node.gateway = node.nodemanager.group.makegateway(node.gateway.spec)
        node.gateway.node = node
        node.config.hook.pytest_xdist_newgateway(gateway=node.gateway)
        node.setup()

    def _hand_over(self) -> None:
        self._is_away = False
        commands: list[tuple[str, dict[str, Any]]] = [("runtests", {"indices": list(self._open)})]
        commands += [("steal", {"indices": self._steal})] * (self._steal is not None)
        commands += [("shutdown", {})] * self._is_to_stop
        with contextlib.suppress(OSError):
            for name, details in commands:
                self._send(name, **details)


def as_first_collected(session: pytest.Session, items: list[pytest.Item], ids: list[str]) -> list[pytest.Item]:
    """In a worker's new process. xdist names tests by their place, which a set or a new file may have changed."""
    found = collections.defaultdict(list)
    for item in reversed(items):
        found[item.nodeid].append(item)
    return [found[each].pop() if found[each] else _Lost.from_parent(session, name=each, nodeid=each) for each in ids]


class _Lost(pytest.Item):
    def runtest(self) -> None:
        pytest.fail("a fault ended this test's worker, and the new process did not collect the test", pytrace=False)


class _Again:
    """The scheduler, as a plugin that runs a crashed test again sees it."""

    def __init__(self, scheduler: object) -> None:
        self._scheduler, self.is_asked_for = scheduler, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scheduler, name)

    def mark_test_pending(self, nodeid: str) -> None:
        self.is_asked_for = True
