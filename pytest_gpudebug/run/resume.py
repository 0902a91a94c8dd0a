"""Journals a run's reports, and after a crash replays them so that the run ends as one."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Generator
from pathlib import Path

import pytest

from ..cases import Case
from ..faults.journal import Journal, Notices, Slot
from ..stacks import runner
from ..trials import events
from . import transcript


class Resumer:
    """`before` is the journal of the process that this one replaces."""

    def __init__(self, config: pytest.Config, scratch: Path, before: Journal | None) -> None:
        self._config, self._before, self._reports = config, before, scratch / "reports.jsonl"
        self._transcript = transcript.Transcript(config, events.Log(self._reports))
        self._running = (before and before.running.get()) or {}
        self.died_in_diagnosis = "diagnosing" in self._running
        self._notices = Notices(scratch)
        self._muted = contextlib.ExitStack()
        # pytest-randomly picks its seed anew in each process.
        self._seed = Slot(scratch / "seed")
        self._clocks = Slot(scratch / "clocks")
        if not before:
            config.pluginmanager.register(self._transcript)
        elif (seed := self._seed.get()) is not None:
            config.option.randomly_seed = seed

    @property
    def crashed_case(self) -> Case | None:
        from ..faults.death import Death

        return Death(self._before, "").case("call") if self._before and "case" in self._running else None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self) -> Generator[None]:
        # The header and the earlier results are on the screen already.
        has_collected = self._before or self._notices.stands("header")
        if has_collected or self._notices.stands("recollect"):
            self._muted.enter_context(runner.muted(self._config))
        try:
            yield
        except BaseException:
            self._muted.close()
            raise
        if not has_collected:
            self._muted.close()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None]:
        self._muted.close()
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_internalerror(self) -> None:
        self._muted.close()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if not self._before:
            self._muted.close()
            self._clocks.set([vars(start) for start in runner.starts(self._config)])
            self._seed.set(self._config.getoption("randomly_seed", None))
            return (yield)
        for start, first in zip(runner.starts(self._config), self._clocks.get() or (), strict=False):
            vars(start).update(first)
        # pytest takes any failure before its loop for an error in collection.
        self._config.option.continue_on_collection_errors |= not session.testsfailed
        session.items[:] = _remaining(session.items, self._replay(self._before))
        if (ending := self._before.ending()) and ending.interrupted:
            raise KeyboardInterrupt
        if session.shouldfail or session.shouldstop or self.died_in_diagnosis:
            session.items.clear()
        result = yield
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        if session.shouldstop:
            raise session.Interrupted(session.shouldstop)
        return result

    def _replay(self, before: Journal) -> list[pytest.TestReport]:
        written = events.read(self._reports)
        reports = transcript.reports(self._config, written)
        self._announce(reports)
        transcript.repeat_warnings(self._config, written)
        self._muted.close()
        self._config.pluginmanager.register(self._transcript)
        last = transcript.after_death(self._config, before, reports) if "case" in self._running else []
        self._announce(last)
        self._notices.take("handover")
        return reports + last

    def _announce(self, reports: list[pytest.TestReport]) -> None:
        hook = self._config.hook
        for report in reports:
            if report.when == "setup":
                hook.pytest_runtest_logstart(nodeid=report.nodeid, location=report.location)
            hook.pytest_runtest_logreport(report=report)
            if report.when == "teardown":
                hook.pytest_runtest_logfinish(nodeid=report.nodeid, location=report.location)


def _remaining(items: list[pytest.Item], reports: list[pytest.TestReport]) -> list[pytest.Item]:
    done = dict.fromkeys(report.nodeid for report in reports)
    # Parameters that are drawn at random have new ids now. As many of them have run as ids have gone.
    gone = collections.Counter(nodeid.partition("[")[0] for nodeid in done.keys() - {item.nodeid for item in items})
    remaining = []
    for item in (item for item in items if item.nodeid not in done):
        if gone[function := item.nodeid.partition("[")[0]] > 0:
            gone[function] -= 1
        else:
            remaining.append(item)
    return remaining
