"""In any process that runs tests: switches each test's modes on and off, and gathers its evidence."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import traceback
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from .. import mismatches
from ..diagnosis.finding import Finding
from ..evidence import Evidence, Gathered, OverBudget
from ..failures import Failure
from ..faults import forkserver
from ..modes import Mode, Read, cute
from ..plans import Plan
from ..settings import EVIDENCE_ATTRIBUTE, PLAN, SETTINGS, START, plan_of
from ..stacks import runner
from ..stacks.torch import state, trace_log
from .holdback import Holdback
from .watcher import Watcher

NAME = "gpudebug-aids"


def read_too_early(config: pytest.Config, plan: Plan) -> dict[str, str]:
    """The variables that a test needs and that this process did not start with."""
    started_with = config.stash[START].environ
    return {
        name: value
        for name, value, read in plan.variables
        if started_with.get(name) != value and read is not Read.ANY_TIME
        if read is not Read.CUDA_LIBRARY or state.has_cuda()
    }


def why_apart(config: pytest.Config, plan: Plan) -> str:
    """Why a test needs a clean process, if it does."""
    if modes := [name for name, mode in plan.modes.items() if mode.apart]:
        return f"the mode {modes[0]} asks for it"
    late = read_too_early(config, plan)
    return f"{', '.join(late)} is read early" if late else ""


class Aids:
    """A trial chooses which of a test's modes to switch on, and most have no use for explanations."""

    def __init__(
        self,
        scratch: Path,
        watcher: Watcher | None = None,
        choose: Callable[[Mode], bool] = lambda mode: True,
        explains: bool = True,
    ) -> None:
        self._scratch, self._watcher, self._choose, self._explains = scratch, watcher, choose, explains
        self._evidence: Evidence | None = None
        self._on: dict[str, contextlib.ExitStack] = {}
        self.values: dict[str, object] = {}
        """What the aid of each mode that is on has given."""
        self._ends_with_own_part = False
        self._first_failure: tuple[str, Gathered] | None = None
        self._holdback: Holdback | None = None

    def evidence_for(self, item: pytest.Item, fixture: str) -> Evidence:
        """A fixture that is asked for by name, while the test runs, was not in its plan."""
        plan = item.stash[PLAN] = item.config.stash[SETTINGS].catalogue.with_fixture(plan_of(item), fixture, item)
        if late := read_too_early(item.config, plan):
            problem = f"{fixture} needs {min(late)} from the start of the process: make it an argument of the test"
            pytest.fail(problem, pytrace=False)
        self._evidence = self._evidence or Evidence(item, plan.settings, self._scratch)
        self._begin_own_part()
        return self._evidence

    def pytest_configure(self, config: pytest.Config) -> None:
        # The handler of `caplog` stays attached, because a test's outcome may depend on its records.
        output_handlers = list(runner.log_handlers(config).values())
        config.add_cleanup(trace_log.exclude_handlers(output_handlers.__contains__))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        if not (plan := plan_of(item)).is_watched:
            return (yield)
        self._evidence = Evidence(item, plan.settings, self._scratch)
        # A fixture that outlives the test could save our switch as the value to restore, or lose its own to us.
        everywhere = item.config.stash[SETTINGS].plan.modes
        for mode in plan.modes.values():
            if not mode.alters or mode.name in everywhere:
                self._switch_on(mode, self._evidence)
        try:
            yield
        except BaseException:
            self._note_end()
            raise
        self._begin_own_part()
        self._holdback = Holdback(item) if self._evidence.may_fail_last and self._watcher else None
        return None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: Any
    ) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            self._begin_own_part()
        if not self._explains:
            return (yield)
        add, owner = request.addfinalizer, self._watcher and self._watcher.item
        request.addfinalizer = lambda finalizer: add(functools.partial(self._finalize, finalizer, fixturedef, owner))
        try:
            return (yield)
        finally:
            del request.addfinalizer

    def _finalize(self, finalizer: Callable[[], object], fixture: pytest.FixtureDef[object], owner: Any) -> None:
        """pytest reports a failed teardown only when all other fixtures have let go of what they held."""
        __tracebackhide__ = True
        try:
            with self._watcher.tearing_down(fixture, owner) if self._watcher else contextlib.nullcontext():
                finalizer()
        except (Exception, pytest.fail.Exception) as error:
            if self._evidence and not self._evidence.failed:
                self._explain(self._evidence, error)
            raise

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        try:
            yield
        finally:
            self._note_end()
        for check in self._evidence.checks if self._evidence else ():
            if finding := self._check(check):
                raise OverBudget(finding)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        try:
            return (yield)
        finally:
            self._switch_off()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if (evidence := self._evidence) is None:
            return report
        if report.failed and call.excinfo and not evidence.failed:
            evidence.failed = True
            if isinstance(call.excinfo.value, OverBudget):
                evidence.blame(call.excinfo.value.finding)
            if self._explains:
                self._explain(evidence, call.excinfo.value)
        if not report.passed:
            evidence.gathered.outcome = "xfailed" if hasattr(report, "wasxfail") else report.outcome
        if call.when == "call" and self._holdback:
            self._holdback.offer(report)
        if call.when == "teardown":
            self._check_last(evidence)
            self._evidence = None
            self._hand_over(evidence, report)
        return report

    def pytest_sessionfinish(self) -> None:
        # An interrupt skips the test's teardown.
        self._switch_off()

    def _begin_own_part(self) -> None:
        """The fixtures that the test shares with others are up, and its own come next."""
        if (evidence := self._evidence) is None:
            return
        for mode in plan_of(evidence.item).modes.values():
            self._switch_on(mode, evidence)
        if self._on and not self._ends_with_own_part:
            self._ends_with_own_part = True
            evidence.item.addfinalizer(self._switch_off)

    def _check(self, check: Callable[[], Finding | None]) -> Finding | None:
        with self._safely("check a limit"):
            return check()
        return None

    def _check_last(self, evidence: Evidence) -> None:
        holdback, self._holdback = self._holdback, None
        findings = [finding for check in evidence.last_checks if (finding := self._check(check))]
        if holdback and self._watcher:
            if findings and not evidence.failed:
                error = OverBudget(findings[0])
                evidence.gathered.outcome = "xfailed"
                if report := holdback.fail(error):
                    evidence.failed = True
                    evidence.blame(findings[0])
                    self._watcher.mark(evidence.item, report, error)
            holdback.release()

    def _note_end(self) -> None:
        for stop in self._evidence.stoppers if self._evidence else ():
            with self._safely("stop recording"):
                stop()

    def _switch_on(self, mode: Mode, evidence: Evidence) -> None:
        variables = list(mode.variables(evidence.settings))
        if mode.name in self._on or not (mode.aid or variables) or not self._choose(mode):
            return
        stack = self._on[mode.name] = contextlib.ExitStack()
        patch, environ_before = stack.enter_context(pytest.MonkeyPatch.context()), set(os.environ.items())
        for name, value, _ in variables:
            if os.environ.get(name) != evidence.item.config.stash[START].environ.get(name) == value:
                evidence.note(f"the project changed {name}, so {mode.name} may have had no effect")
                evidence.keep()
            patch.setenv(name, value)
        try:
            self.values[mode.name] = stack.enter_context(mode.aid(evidence) if mode.aid else contextlib.nullcontext())
        except Exception as error:
            problem = f"the gpudebug mode {mode.name} cannot be switched on: {error}"
        else:
            forkserver.forward_variables(name for name, _ in environ_before.symmetric_difference(os.environ.items()))
            return
        # To run the test without its mode would be a silent no-op.
        pytest.fail(problem, pytrace=False)

    def _switch_off(self) -> None:
        self._ends_with_own_part = False
        self.values.clear()
        while self._on:
            name, stack = self._on.popitem()
            with self._safely(f"finish the mode {name}"):
                stack.close()

    def _explain(self, evidence: Evidence, error: BaseException) -> None:
        if evidence.is_explained:
            return
        evidence.is_explained = True

        def ask_plugins(error: BaseException) -> None:
            evidence.item.ihook.pytest_gpudebug_failure(evidence=evidence, error=error)

        evidence.on_failure(functools.partial(cute.explain, evidence))
        evidence.on_failure(functools.partial(mismatches.explain, evidence))
        evidence.on_failure(ask_plugins)
        for explain in evidence.explainers:
            with self._safely("explain the failure"):
                explain(error)

    def _hand_over(self, evidence: Evidence, report: pytest.TestReport) -> None:
        gathered = evidence.gathered
        if evidence.failed:
            # A test that another plugin runs again keeps the evidence of its first failure.
            if not self._first_failure or self._first_failure[0] != report.nodeid:
                self._first_failure = report.nodeid, gathered
            gathered = self._first_failure[1]
        if evidence.failed or gathered.keep:
            with contextlib.suppress(Exception):
                setattr(report, EVIDENCE_ATTRIBUTE, gathered.dump())
        elif gathered.folder:
            shutil.rmtree(gathered.folder, ignore_errors=True)

    @contextlib.contextmanager
    def _safely(self, action: str) -> Iterator[None]:
        """A fault of ours, a full disk or a dead CUDA context must not hide the test's own outcome."""
        try:
            yield
        except Exception as error:
            if evidence := self._evidence:
                evidence.note(f"gpudebug could not {action}: {Failure.from_exception(error, 'call')}")
                evidence.keep()
                with contextlib.suppress(OSError):
                    evidence.attach("gpudebug-error.txt", traceback.format_exc())
