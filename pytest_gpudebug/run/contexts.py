"""Notices a dead CUDA context in the test that killed it, also if no error reached that test."""

from __future__ import annotations

from collections.abc import Callable, Generator

import pytest

from ..failures import Failure
from ..stacks.cuda import errors
from ..stacks.torch import state

_LATE = "The test's own code saw no error, but a kernel that it launched has faulted."


class ContextGuard:
    """`guards` says whether a test is to be checked."""

    def __init__(self, guards: Callable[[pytest.Item], bool]) -> None:
        # If importing the tests has killed it, no test is guilty, and a new process would fare no better.
        self._guards = (lambda item: False) if state.context_error() else guards
        self._probe: object = None
        self._is_on = self._has_failed = False
        self.is_dead = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        self._is_on, self._has_failed = self._guards(item), self.is_dead
        self._probe = state.context_probe()
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        yield
        # The test's fixtures are still up, and may have put mocks in the way.
        if self._is_on and self._probe in (None, state.context_probe()) and (error := state.context_error()):
            raise _late(error)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        __tracebackhide__ = True
        try:
            yield
        finally:
            error = state.context_error() if self._is_on else None
            self.is_dead |= error is not None
        if error and not self._has_failed:
            raise _late(error)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._is_on and call.excinfo and (report.failed or hasattr(report, "wasxfail")):
            self._has_failed = True
            # Another library than torch may own the context.
            self.is_dead |= errors.kills_context(Failure.from_exception(call.excinfo.value, call.when).message)
        return report


def _late(error: Exception) -> Exception:
    return type(error)(f"{str(error).rstrip()}\n{_LATE}")
