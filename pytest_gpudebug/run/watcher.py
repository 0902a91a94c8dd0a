"""In the process that runs tests: notes what is needed to run a failed one again."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from .. import cases, history
from ..cases import Case
from ..failures import Failure
from ..faults import post
from ..faults.journal import Journal
from ..faults.post import Post
from ..modes import distributed, native
from ..settings import EVIDENCE_ATTRIBUTE, REPORT_ATTRIBUTE, plan_of
from ..stacks import runner
from ..stacks.torch import state
from . import secret_sources
from .contexts import ContextGuard


def case_of(report: pytest.TestReport) -> Case | None:
    text = getattr(report, REPORT_ATTRIBUTE, None)
    return Case.load(json.loads(text)) if text else None


def attach(report: pytest.TestReport, case: Case) -> None:
    # As JSON text it crosses to xdist's controller whatever it holds.
    setattr(report, REPORT_ATTRIBUTE, json.dumps(case.dump()))


class Watcher:
    """`first`: nothing has run, and no test file but one has been imported."""

    def __init__(self, first: bool, past: history.Writer | None = None) -> None:
        self._first, self._past = first, past
        self._threads = state.conditions().get("threads")
        self._ran_here = True
        self._environ = cases.switches_in(os.environ)
        self._case: Case | None = None
        self.item: pytest.Item | None = None
        self._began = 0.0
        self._post: Post | None = None
        self._contexts: ContextGuard | None = None
        self._guards: Callable[[pytest.Item], bool] = lambda item: False
        self._has_successor = False
        self._secret_scanner: secret_sources.SecretScanner | None = None

    def stand_guard(self, config: pytest.Config, journal: Journal, sentry: int | None, alone: bool = False) -> None:
        """Against crashes, hangs and dead contexts. `alone`: the process runs one test, whatever its modes."""
        self._guards = lambda item: alone or plan_of(item).survives
        self._has_successor = sentry is not None and not alone
        # A full disk costs the survival of a crash, not the run.
        with contextlib.suppress(OSError):
            self._post = Post(config, journal, True, sentry)
            config.pluginmanager.register(self._post, post.NAME)
        self._contexts = ContextGuard(self._guards)
        config.pluginmanager.register(self._contexts)

    @property
    def folder(self) -> Path | None:
        """Where a successor looks for the evidence of a test that died."""
        return self._post.journal.folder if self._post else None

    @property
    def context_is_dead(self) -> bool:
        return self._contexts is not None and self._contexts.is_dead

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        plan, guarded, self.item = plan_of(item), self._guards(item), item
        self._get_secret_scanner(item.config).scan_item(item)
        first, self._first = self._first, False
        self._began, self._ran_here = time.monotonic(), True
        if guarded:
            conditions = state.conditions()
            conditions.update({"first_threads": self._threads} if self._threads and conditions else {})
            self._case = self._describe(item, first, conditions)
        if self._post and self._case:
            running = {"case": self._case.dump(), "location": item.location}
            self._post.begin(running, self._case.timeout, self._case.max_core_count, distributed.NAME in plan.modes)
        elif self._post:
            self._post.stand_down()
        try:
            result = yield
        finally:
            self._case = None
            if self._post:
                self._post.end()
            if self._past and self._ran_here and not plan.is_exempt:
                self._past.add(item, time.monotonic() - self._began)
        if self.context_is_dead and self._post and self._has_successor:
            _wind_up(item)
            self._post.leave()
        return result

    def _get_secret_scanner(self, config: pytest.Config) -> secret_sources.SecretScanner:
        self._secret_scanner = self._secret_scanner or secret_sources.create_scanner(config)
        return self._secret_scanner

    @contextlib.contextmanager
    def tearing_down(self, fixture: pytest.FixtureDef[object], owner: pytest.Item | None) -> Iterator[None]:
        """A wide fixture ends with the last test of its scope, which may have nothing to do with it."""
        __tracebackhide__ = True
        before, used = self._case, getattr(self.item, "fixturenames", ())
        if not before or not owner or owner is self.item or fixture.argname in used:
            yield
            return
        named = f"the {fixture.scope} fixture {fixture.argname}", str(owner.path), cases.name_of(owner)
        self._set_case(dataclasses.replace(before, fixture=named))
        yield
        self._set_case(before)

    def _set_case(self, case: Case) -> None:
        self._case = case
        if self._post and (running := self._post.journal.running.get()):
            self._post.journal.running.set({**running, "case": case.dump()})

    def runs_elsewhere(self, item: pytest.Item) -> Case:
        """The running test is to have a clean process, and so has no earlier tests and is none."""
        self._ran_here = False
        if self._post:
            self._post.end()
        return dataclasses.replace(self._describe(item, True, state.conditions()), history=None)

    def _describe(self, item: pytest.Item, first: bool, conditions: dict[str, Any]) -> Case:
        plan = plan_of(item)
        reduces = plan.settings["reproducer"]
        return Case(
            nodeid=item.nodeid,
            path=str(item.path),
            name=cases.name_of(item),
            params=cases.params_of(item),
            first=first,
            timeout=plan.settings["timeout"],
            environ=self._environ,
            modes=list(plan.modes),
            runs_once=plan.is_exempt,
            history=(self._past.path, self._past.count) if self._past else None,
            reduces="bisect" in plan.modes if reduces is None else reduces,
            max_core_count=plan.settings["cores"] if native.NAME in plan.modes else 0,
            variables={name: value for name, value, _ in plan.variables},
            conditions=conditions,
            traces=state.traces(),
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # A strict xfail that passes has failed without an exception, and has no cause to find.
        error = call.excinfo.value if report.failed and call.excinfo else None
        if error is not None or call.when != "teardown":
            self._get_secret_scanner(item.config).scan_phase(error)
        if (error is not None or hasattr(report, EVIDENCE_ATTRIBUTE)) and plan_of(item).is_watched:
            self.mark(item, report, error)
        return report

    def mark(self, item: pytest.Item, report: pytest.TestReport, error: BaseException | None) -> None:
        """Put the test's case on a report that has a failure or evidence."""
        # The test's fixtures are still up, and may have replaced anything that this calls.
        with contextlib.suppress(Exception):
            case = self._case or self._describe(item, False, {})
            failure = case.failure if error is None else Failure.from_exception(error, str(report.when))
            case = case.failed(failure, traces=state.traces(), seconds=time.monotonic() - self._began)
            if failure.symptom == "hang" and self._post:
                case = dataclasses.replace(case, timeout=self._post.limit)
            attach(report, case)


def _wind_up(item: pytest.Item) -> None:
    """What can still be done in a process that is about to be left. Its errors would all be the dead context's."""
    with contextlib.suppress(Exception, pytest.fail.Exception), capture_of(item):
        runner.tear_down(item, None)
    with contextlib.suppress(Exception):
        sys.modules["coverage"].Coverage.current().save()
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()


def capture_of(item: pytest.Item) -> contextlib.AbstractContextManager[object]:
    """For fixtures that are torn down outside pytest's own protocol."""
    capture = item.config.pluginmanager.getplugin("capturemanager")
    return capture.item_capture("teardown", item) if capture else contextlib.nullcontext()
