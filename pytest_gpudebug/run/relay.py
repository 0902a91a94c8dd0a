"""Gives a test a clean process, and reports it as if it had run here."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import faulthandler
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import pytest

from ..faults.journal import Journal
from ..modes import sanitize
from ..settings import plan_of
from ..stacks import runner
from ..stacks.torch import state
from ..trials import events
from ..trials.lab import Lab
from . import aids, coverage_journal, sanitized, transcript
from .watcher import Watcher, attach, capture_of, case_of


class Relay:
    def __init__(self, config: pytest.Config, scratch: Path, watcher: Watcher) -> None:
        self._config, self._scratch, self._watcher = config, scratch, watcher
        self._lab = Lab(config, Path(tempfile.mkdtemp(prefix="relay-", dir=scratch)), is_real=True)
        self._in_file: collections.Counter[Path] = collections.Counter()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if not self._why(item):
            return None
        self._stop_timers(item)
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        left = self._leave_fixtures(item, nextitem)
        reports = self._run(item)
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=left if left.failed and report is reports[-1] else report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._lab.close()

    def _why(self, item: pytest.Item) -> str:
        # Where no new process can take over the run, this is how it goes on.
        dead = "an earlier test killed the CUDA context" * self._watcher.context_is_dead
        return aids.why_apart(item.config, plan_of(item)) or dead

    def _is_alone(self, item: pytest.Item) -> bool:
        """No other test of its file needs a clean process."""
        if not self._in_file:
            self._in_file.update(each.path for each in item.session.items if self._why(each))
        return self._in_file[item.path] == 1

    def _stop_timers(self, item: pytest.Item) -> None:
        """The clean process has its own, which do not count its start."""
        faulthandler.cancel_dump_traceback_later()
        if cancel := getattr(self._config.hook, "pytest_timeout_cancel_timer", None):
            cancel(item=item)

    def _leave_fixtures(self, item: pytest.Item, nextitem: pytest.Item | None) -> pytest.TestReport:
        """The last test left its wider fixtures up for this one. If this one ends their scope, they end now."""
        with capture_of(item):
            call = pytest.CallInfo.from_call(
                lambda: runner.tear_down(item, nextitem),
                "teardown",
                (KeyboardInterrupt, pytest.exit.Exception),
            )
        return pytest.TestReport.from_item_and_call(item, call)

    def _run(self, item: pytest.Item) -> list[pytest.TestReport]:
        case = self._watcher.runs_elsewhere(item)
        plan = plan_of(item)
        checked = sanitize.NAME in plan.modes and not sanitize.lacks(plan.settings)
        tools, folders = sanitize.tools_of(plan.settings) * checked, []
        try:
            # A process takes one tool. The first one's run is the test's own, and the others give only their logs.
            for tool in tools or [""]:
                folders.append(self._lab.run_for_real(case, self._surroundings(), tool, self._is_alone(item)))
                if len(folders) == 1:
                    coverage_journal.adopt_isolated_journal(folders[0], self._scratch)
                    reports = self._read(item, folders[0])
                if not any(report.when == "call" and not report.skipped for report in reports):
                    break
        except OSError as error:
            return self._not_run(item, str(error))
        if logs := {tool: events.text_of(each / f"{tool}.txt") for tool, each in zip(tools, folders, strict=False)}:
            runs = {tool: events.read(each / "events.jsonl") for tool, each in zip(logs, folders, strict=True)}
            sanitized.add(reports, logs, runs, case, str(self._config.rootpath), self._scratch)
        for folder in folders:
            # The report takes its files from there later.
            if not any(folder.glob("evidence-*")):
                shutil.rmtree(folder, ignore_errors=True)
        return reports

    def _surroundings(self) -> dict[str, Any]:
        worker = getattr(self._config, "workerinput", {})
        factory = runner.temp_factory(self._config)
        return {
            "sentry": os.getpid(),
            "basetemp": factory and factory.mktemp("clean"),
            "worker": {name: value for name, value in worker.items() if isinstance(value, (str, int, float))},
            "coverage": coverage_journal.get_isolated_options(self._config),
        }

    def _read(self, item: pytest.Item, folder: Path) -> list[pytest.TestReport]:
        written, output = events.read(folder / "events.jsonl"), events.text_of(folder / "output.txt")
        by_name = {event["event"]: event for event in written}
        if "began" not in by_name:
            reason = by_name.get("unusable", {}).get("reason", "pytest stopped before it reached the test")
            return self._not_run(item, f"{reason}\n{output[-4000:]}")
        sys.stdout.write(output)
        if "exit" in by_name:
            pytest.exit(by_name["exit"]["reason"], by_name["exit"]["status"])
        reports = transcript.reports(self._config, written)
        if ended := by_name.get("ended"):
            # The next test draws what it would have if this one had run here. CUDA is not started for that.
            ended["conditions"].pop("cuda", None)
            with contextlib.suppress(Exception):
                state.set_random_state(state.conditions() | ended["conditions"])
        elif (journal := Journal(folder)).running.get():
            reports += transcript.after_death(self._config, journal, reports)
        else:
            return self._not_run(item, f"its process ended early\n{output[-4000:]}")
        for report in reports:
            # xdist may have added a group to the id.
            report.nodeid = item.nodeid
            if its_case := case_of(report):
                attach(report, dataclasses.replace(its_case, nodeid=item.nodeid))
        transcript.repeat_warnings(self._config, written)
        needed = ", ".join(aids.read_too_early(self._config, plan_of(item)))
        for report in (report for report in reports if report.failed):
            debugs = self._config.getoption("usepdb", False) or self._config.getoption("trace", False)
            hint = f" For a debugger, start pytest with {needed} set." * (debugs and bool(needed))
            words = f"The test ran in a clean process, with all its fixtures set up anew: {self._why(item)}."
            report.sections.append(("gpudebug", words + hint))
        return reports

    def _not_run(self, item: pytest.Item, reason: str) -> list[pytest.TestReport]:
        text = f"the test needs a clean process, as {self._why(item)}, and did not run there: {reason}"
        return transcript.failing(item.nodeid, item.location, "setup", text.strip())
