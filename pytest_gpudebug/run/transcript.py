"""Writes down one process's reports and warnings, and plays them back in another as if they were its own."""

from __future__ import annotations

import builtins
import contextlib
import copy
import itertools
import time
import warnings
from collections.abc import Iterable
from typing import Any

import pytest

from ..faults.journal import Journal
from ..serialization import convert_to_json
from ..settings import EVIDENCE_ATTRIBUTE
from ..trials import events
from . import watcher

_TERMINAL = "terminalreporter"


class Transcript:
    def __init__(self, config: pytest.Config, log: events.Log) -> None:
        self._config, self._log = config, log
        self._nodeids_with_failed_subtests: set[str] = set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        report = self._resolve_outcome(report)
        self._write("report", data=self._config.hook.pytest_report_to_serializable(config=self._config, report=report))

    def _resolve_outcome(self, report: pytest.TestReport) -> pytest.TestReport:
        """Return `report` with the outcome that it will have once the terminal reporter has seen it.

        pytest fails the parent of a failed subtest only then, from a count that the replaying process does not have.
        """
        if type(report) is not pytest.TestReport:
            if report.failed:
                self._nodeids_with_failed_subtests.add(report.nodeid)
        elif report.nodeid in self._nodeids_with_failed_subtests and self._config.pluginmanager.has_plugin(_TERMINAL):
            report = copy.copy(report)
            self._config.hook.pytest_report_teststatus(report=report, config=self._config)
        return report

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str, nodeid: str) -> None:
        if when == "runtest":
            where = warning_message.filename, warning_message.lineno
            category = warning_message.category.__name__
            self._write("warning", text=str(warning_message.message), category=category, where=where, nodeid=nodeid)

    def _write(self, event: str, **data: Any) -> None:
        # A full disk costs this report's replay and not the run.
        with contextlib.suppress(OSError):
            try:
                self._log.write(event, **data)
            except (TypeError, ValueError, RecursionError):
                # A user property may hold anything.
                self._log.write(event, **convert_to_json(data))


def reports(config: pytest.Config, written: Iterable[dict[str, Any]]) -> list[pytest.TestReport]:
    load = config.hook.pytest_report_from_serializable
    loaded = []
    for data in (each["data"] for each in written if each["event"] == "report"):
        loaded.append(_with_tuples(load(config=config, data=data)))
        # Loading a subtest takes the repr of its parameters once more.
        if subtest := data.get("_subtest.context"):
            loaded[-1].context.kwargs.update(subtest["kwargs"])
    return loaded


def repeat_warnings(config: pytest.Config, written: Iterable[dict[str, Any]]) -> None:
    for event in (each for each in written if each["event"] == "warning"):
        # xdist sends the class by name, so the controller must be able to import it.
        known = getattr(builtins, event["category"], None)
        category = known or (Warning if hasattr(config, "workerinput") else type(event["category"], (Warning,), {}))
        message = warnings.WarningMessage(category(event["text"]), category, *event["where"])
        details = {"warning_message": message, "when": "runtest", "nodeid": event["nodeid"], "location": None}
        config.hook.pytest_warning_recorded.call_historic(kwargs=details)


def after_death(config: pytest.Config, journal: Journal, so_far: list[pytest.TestReport]) -> list[pytest.TestReport]:
    """The reports that the running test did not get to make. `so_far` ends with those that it did."""
    from ..faults.death import Death

    running, death = journal.running.get(), Death(journal, str(config.rootpath))
    if running.get("left") or death.ending.interrupted:
        return []
    nodeid, location = running["case"]["nodeid"], running["location"]
    own = list(itertools.takewhile(lambda report: report.nodeid == nodeid, reversed(so_far)))
    last = next((report for report in own if type(report) is pytest.TestReport), None)
    phase = "teardown" if death.phase == "done" else death.phase
    if last and last.when == phase != "teardown" and last.outcome != "rerun":  # type: ignore[comparison-overlap]
        # It died between this report and the next phase.
        phase = "call" if last.passed and phase == "setup" else "teardown"
    case = death.case(phase)
    made = failing(nodeid, location, phase, death.text(case.failure))
    made[0].sections = [*(last.sections if last else ()), *death.sections(phase)]
    made[0].duration, made[0].start, made[0].stop = case.seconds, time.time() - case.seconds, time.time()
    watcher.attach(made[0], case)
    # A fault of ours must not hide the death.
    with contextlib.suppress(Exception):
        is_second = any(report.failed for report in own)
        setattr(made[-1], EVIDENCE_ATTRIBUTE, death.gathered(case, made[0].sections, is_second).dump())
    return made


def failing(nodeid: str, location: Any, phase: Any, text: str) -> list[pytest.TestReport]:
    teardown = pytest.TestReport(nodeid, tuple(location), {}, "passed", None, "teardown")
    return [pytest.TestReport(nodeid, tuple(location), {}, "failed", text, phase), *[teardown] * (phase != "teardown")]


def _with_tuples(report: Any) -> Any:
    """JSON has no tuples, and pytest checks for them."""
    report.location = tuple(report.location)
    if isinstance(report.longrepr, list):
        report.longrepr = tuple(report.longrepr)
    report.user_properties = [tuple(each) for each in report.user_properties]
    report.sections = [tuple(each) for each in report.sections]
    return report
