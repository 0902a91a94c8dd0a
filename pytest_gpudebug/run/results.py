"""What became of every test, watched or not. Only with those that passed can two runs be compared."""

from __future__ import annotations

import time

import pytest

# Tests mock it.
_now = time.time


class Results:
    def __init__(self) -> None:
        self.ended: dict[str, str] = {}
        self._running: dict[str, str] = {}
        self._start = _now()

    @property
    def began(self) -> str:
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._start))

    def seconds(self) -> float:
        return round(_now() - self._start, 2)

    def add(self, report: pytest.TestReport) -> None:
        nodeid = report.nodeid
        # A process that has taken over is told of the earlier tests.
        self._start = min(self._start, report.start or self._start)
        if report.failed and self._running.get(nodeid) != "failed":
            self._running[nodeid] = "failed" if report.when not in ("setup", "teardown") else "error"
        elif report.skipped and type(report) is pytest.TestReport:
            self._running.setdefault(nodeid, "xfailed" if hasattr(report, "wasxfail") else "skipped")
        if report.when == "teardown":
            outcome = self._running.pop(nodeid, "passed")
            # Under `--dist each`, a test that fails anywhere has failed.
            self.ended[nodeid] = self.ended[nodeid] if self.ended.get(nodeid) in ("failed", "error") else outcome
        elif report.failed and report.when not in ("setup", "call"):
            # xdist's account of a worker that died has no teardown.
            self.ended[nodeid] = self._running.pop(nodeid)
