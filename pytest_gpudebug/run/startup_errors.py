"""Writes the report of a run that an exception ends before the controller exists."""

from __future__ import annotations

import contextlib

import pytest


class StartupErrorReporter:
    """Handles exceptions from `pytest_configure`. `controller_name` is the plugin that handles later ones."""

    def __init__(self, config: pytest.Config, controller_name: str) -> None:
        self._config, self._controller_name = config, controller_name

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.report_exception(excinfo.value)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if getattr(excinfo.value, "returncode", None) not in (pytest.ExitCode.OK, pytest.ExitCode.USAGE_ERROR):
            self.report_exception(excinfo.value)

    def report_exception(self, error: BaseException) -> None:
        if isinstance(error, pytest.UsageError) or self._config.pluginmanager.has_plugin(self._controller_name):
            return
        from ..faults.journal import STARTUP
        from ..faults.lifecycle_errors import create_exception_report
        from . import error_report

        # An exception here must not replace `error`.
        with contextlib.suppress(Exception):
            report = create_exception_report(self._config, STARTUP, error)
            error_report.write_error(self._config, report, error_report.create_entry(self._config, report), None)
