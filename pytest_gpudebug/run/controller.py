"""Gathers a run's failures, has them diagnosed once the tests are over, and reports.

Diagnosis waits for the end because by then fixtures have let go of ports, files and GPU memory,
no test's timer runs, and a re-run can no longer change what a later test sees.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from ..execution.sandboxes.private_copy import remove_tree
from ..faults import lifecycle
from ..faults.journal import COLLECTION, EXIT, STARTUP, Journal, Notices
from ..settings import REMOTE_ATTRIBUTE, REPORT_ATTRIBUTE, SETTINGS
from .results import Results

if TYPE_CHECKING:
    from .casebook import Casebook


class Controller:
    def __init__(self, config: pytest.Config, scratch: Path, owns_scratch: bool, life: int) -> None:
        self._config, self.scratch, self._owns_scratch, self._life = config, scratch, owns_scratch, life
        self._casebook: Casebook | None = None
        self._results = Results()
        self._interrupted = self._is_reporting = self._has_collection_error = False
        self._stage_name = STARTUP
        self.guard: Journal | None = None
        """This process's journal, if another is to take over should it die in the diagnosis."""

    @property
    def casebook(self) -> Casebook:
        """Made when first needed: under xdist this plugin is there even if no test turns out to be watched."""
        if self._casebook is None:
            from .casebook import Casebook

            # Where crashes are many, each would take the warm process with it.
            self._casebook = Casebook(self._config, self.scratch, self._life < 2, self._results)
        return self._casebook

    def add_error(self, report: pytest.CollectReport) -> None:
        """Record a report from `faults.lifecycle_errors`."""
        self._results.ended[report.nodeid] = "error"
        if self._can_report():
            self._begin_report()
            self.casebook.add(report)  # type: ignore[arg-type]

    def _can_report(self) -> bool:
        # A process that has failed to take over must not replace what the dead one wrote.
        return not self._config.option.collectonly and not Notices(self.scratch).stands("handover")

    def _begin_report(self) -> None:
        if not self._is_reporting and self._config.stash[SETTINGS].plan.modes:
            from . import placeholder

            self._is_reporting = True
            placeholder.discard_previous_report(self._config.stash[SETTINGS].directory)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        self._stage_name = COLLECTION
        return (yield)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._stage_name = "session"
        if self._casebook or self._config.stash[SETTINGS].plan.modes:
            self._begin_report()
            self.casebook.note_start(nodeid)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._results.add(report)
        if hasattr(report, REMOTE_ATTRIBUTE):
            from . import remote

            # A full disk costs the files, not the run.
            with contextlib.suppress(OSError):
                remote.unpack(report, self.scratch)
        if hasattr(report, REPORT_ATTRIBUTE) or self._casebook:
            self.casebook.add(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object) -> None:
        if self._casebook and (output := getattr(node, "workeroutput", None)):
            from . import remote

            if remote.VERDICTS in output:
                remote.adopt_verdicts(output, self._casebook)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._results.ended[report.nodeid] = "error"
            self._has_collection_error = True
            if hasattr(report, REPORT_ATTRIBUTE):
                self.add_error(report)

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.add_exception(excinfo.value)

    def add_exception(self, error: BaseException) -> None:
        """Without an entry, a run that has ended early would compare as free of regressions."""
        if self._config.stash[SETTINGS].always_reports:
            from ..faults.lifecycle_errors import create_exception_report

            # An error here must not replace `error`.
            with contextlib.suppress(Exception):
                self.add_error(create_exception_report(self._config, self._stage_name, error))

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # xdist and --stepwise stop a run with a subclass.
        if excinfo.type is KeyboardInterrupt or isinstance(excinfo.value, pytest.exit.Exception):
            self._interrupted = True
            Notices(self.scratch).give("interrupt")
            if self._stage_name != "session" and getattr(excinfo.value, "returncode", None) != 0:
                self.add_exception(excinfo.value)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, exitstatus: int) -> None:
        self._stage_name = EXIT
        # A mistyped command must not cost the user the last report. A failed import also makes test ids unknown.
        is_mistyped = exitstatus == pytest.ExitCode.USAGE_ERROR and not self._has_collection_error
        if is_mistyped or not self._can_report():
            Notices(self.scratch).give("unreported")
        elif self._casebook or self._config.stash[SETTINGS].always_reports:
            with lifecycle.pause_timeout(self._config):
                self._diagnose_and_publish()

    def _diagnose_and_publish(self) -> None:
        try:
            # A kernel that failed a test may have damaged this process's heap as well.
            if self.guard and not self._interrupted:
                self.guard.running.set({"diagnosing": True})
            self.casebook.solve(interrupted=self._interrupted)
        except KeyboardInterrupt:
            Notices(self.scratch).give("interrupt")
        finally:
            if self.guard:
                self.guard.running.set(None)
            self._publish()

    def _publish(self) -> None:
        notices = Notices(self.scratch)
        self._begin_report()
        directory = notices.read("report")
        self.casebook.publish()
        if directory := notices.take("report") or directory:
            notices.give("published", directory)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._casebook:
            self._casebook.summarize(terminalreporter)

    def pytest_unconfigure(self) -> None:
        if self._casebook:
            # pytest skips `pytest_sessionfinish` after an error in startup.
            if self._stage_name == STARTUP and self._results.ended and self._can_report():
                self._publish()
            self._casebook.close()
        if self._owns_scratch:
            remove_tree(self.scratch)
