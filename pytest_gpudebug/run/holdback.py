"""Holds back the report of a test's body until its teardown is over, so that a leak can still fail the test."""

from __future__ import annotations

from typing import Any

import pytest

_STRICT = "[XPASS(strict)] "


class Holdback:
    """It stands in for the item's hooks. Taking over the protocol would shut out plugins that repeat tests."""

    def __init__(self, item: pytest.Item) -> None:
        self.report: pytest.TestReport | None = None
        self._item, self._hooks, self._is_held = item, item.ihook, False
        self._patch = pytest.MonkeyPatch()
        usual = item.session.gethookproxy
        self._patch.setitem(vars(item.session), "gethookproxy", lambda path: self if path == item.path else usual(path))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hooks, name)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report is self.report:
            self._is_held = True
        else:
            self._hooks.pytest_runtest_logreport(report=report)

    def offer(self, report: pytest.TestReport) -> None:
        """One that has failed already is wanted at once, as by `--maxfail` and `--pdb`."""
        self.report = report if report.passed or str(report.longrepr).startswith(_STRICT) else None

    def fail(self, error: BaseException) -> pytest.TestReport | None:
        """The report, unless the test is expected to fail."""
        if (report := self.report) is None:
            return None
        if report.failed:
            report.wasxfail = str(report.longrepr).removeprefix(_STRICT)
        report.outcome = "skipped" if hasattr(report, "wasxfail") else "failed"
        try:
            raise error
        except type(error):
            report.longrepr = self._item.repr_failure(pytest.ExceptionInfo.from_current())
        return report if report.failed else None

    def release(self) -> None:
        self._patch.undo()
        if self.report and self._is_held:
            self._hooks.pytest_runtest_logreport(report=self.report)
