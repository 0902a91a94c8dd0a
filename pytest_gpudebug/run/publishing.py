"""Puts a finished run's record where its readers look."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import pytest

from ..report import bisecting, github, renderings, summary, text
from ..report.folder import Folder, Record
from ..settings import SETTINGS

Safely = Callable[[str], AbstractContextManager[None]]
"""Takes what is about to be done, in words. An error in it is then a line in the summary."""


class Publisher:
    """`folder` is None if it could not be opened, and `name` is its path as the user would type it."""

    def __init__(self, config: pytest.Config, record: Record, folder: Folder | None, name: str, safely: Safely) -> None:
        self._config, self._record, self._folder, self._name, self._safely = config, record, folder, name, safely
        self._page: str | None = None

    def write(self, pytest_nodeids: list[str]) -> None:
        """`pytest_nodeids` has the unredacted id of each entry, by which other plugins know the test."""
        config, record = self._config, self._record
        has_failures = any(entry["symptom"] for entry in record["tests"])
        if given := config.stash[SETTINGS].baseline:
            with self._safely("compare with the baseline"):
                from . import baseline

                baseline.compare(config, given, record)
        if self._folder:
            if has_failures and record["run"].get("commit"):
                with self._safely("make the commands for git bisect"):
                    self._add_bisect_commands(self._folder.path)
            with self._safely("write the report"):
                self._folder.write(record, is_final=True)
            with self._safely("write the summary"):
                renderings.write_markdown(record, self._folder.path)
            with self._safely("write the page"):
                self._page = renderings.write_page(record, self._folder.path)
        if self._folder or has_failures:
            with self._safely("write the step's summary"):
                github.add_summary(record, self._name)
        if has_failures:
            self._add_to_other_reports(pytest_nodeids)
        terminal = config.pluginmanager.getplugin("terminalreporter")
        # Some releases of pytest then skip `summarize`.
        if terminal and config.getoption("no_summary", False):
            self._annotate(terminal, gap="\n")

    def _add_bisect_commands(self, folder: Path) -> None:
        run, top = self._record["run"], bisecting.top_of(self._config.rootpath)
        start = self._config.invocation_params.dir.resolve()
        run["directory"] = start.relative_to(top).as_posix() if top and start.is_relative_to(top) else None
        bisecting.add_commands(self._record, folder, top, run.get("baseline", {}).get("commit"))

    def _add_to_other_reports(self, pytest_nodeids: list[str]) -> None:
        config, start = self._config, self._config.invocation_params.dir
        entries = zip(pytest_nodeids, self._record["tests"], strict=True)
        failures = {nodeid: entry for nodeid, entry in entries if entry["symptom"]}
        if xml := config.getoption("xmlpath", None):
            with self._safely("add the verdicts to the JUnit file"):
                from ..report import junit

                path = start / os.path.expanduser(os.path.expandvars(xml))
                prefix, family = config.getoption("junitprefix"), config.getini("junit_family")
                junit.add_verdicts(path, prefix, family, failures, self._name, start)
        if config.getoption("htmlpath", None):
            with self._safely("add the verdicts to pytest-html's report"):
                from ..report import pytest_html

                pytest_html.add_verdicts(config, failures, start / self._name, self._name, self._page)

    def summarize(self, terminal: pytest.TerminalReporter, in_full: bool, problems: list[str]) -> None:
        compared = list(summary.of_baseline(self._record))
        if not (self._record["tests"] or problems or compared):
            return
        terminal.section("gpudebug")
        for line, is_heading in (*summary.lines(self._record, self._name, in_full), *compared):
            terminal.line(github.inert(line), bold=is_heading)
        for problem in problems:
            terminal.line(github.inert(text.printable(problem)), yellow=True)
        if sandbox := self._record["run"].get("sandbox"):
            terminal.line(f"sandbox: {sandbox}")
        if self._page:
            terminal.line(text.printable(f"page: {os.path.join(self._name, self._page)}"))
        if self._folder:
            terminal.line(text.printable(f"report: {os.path.join(self._name, 'report.json')}"))
        if not self._config.getoption("no_summary", False):
            self._annotate(terminal)

    def _annotate(self, terminal: pytest.TerminalReporter, gap: str = "") -> None:
        with self._safely("make the annotations"):
            if lines := list(github.errors(self._record, self._name, self._config.rootpath)):
                terminal.line(gap + "\n".join(lines))
