"""Keeps the coverage data of a process that crashes, is killed or runs one isolated test.

coverage.py holds its data in memory, and saving it costs a SQLite transaction and a scan of the source tree. Instead,
each test phase appends the newly covered lines or arcs to a journal, which the reporting process merges into its data.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
import os
import sys
import threading
import uuid
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from ..stacks import runner
from ..trials import events

_DIRECTORY_NAME = _FILE_NAME = "coverage-journal"
_COPIED_OPTIONS = ("source", "source_pkgs", "branch", "cover_pylib", "timid", "context")
# Tests mock it.
_get_pid = os.getpid


def get_active_coverage() -> Any:
    """Return the `Coverage` that is measuring this process, or None. Does not import coverage.py."""
    coverage_class = getattr(sys.modules.get("coverage"), "Coverage", None)
    return coverage_class.current() if hasattr(coverage_class, "current") else None  # type: ignore[union-attr]


def start_journal(config: pytest.Config, scratch_directory: Path) -> None:
    if coverage := get_active_coverage():
        # A full disk or an unknown release of coverage.py must not fail the run.
        with contextlib.suppress(OSError, AttributeError):
            config.pluginmanager.register(_JournalWriter(coverage, _create_journal_path(scratch_directory)))


def _create_journal_path(scratch_directory: Path) -> Path:
    (scratch_directory / _DIRECTORY_NAME).mkdir(exist_ok=True)
    return scratch_directory / _DIRECTORY_NAME / uuid.uuid4().hex


class _JournalWriter:
    """The `add_*` methods are those of `coverage.CoverageData`, and receive the output of the collector."""

    def __init__(self, coverage: Any, path: Path) -> None:
        self.path, self._coverage, self._pid = path, coverage, _get_pid()
        self._collector = runner.CoverageCollector(coverage)
        self._log, self._lock = events.Log(path), threading.RLock()
        self._written: dict[str, set[Any]] = collections.defaultdict(set)
        self._point_counts: list[int] = []
        self._collector.call_before_flush(self._write_before_flush)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self) -> None:
        self.write_new_points()

    def pytest_sessionfinish(self) -> None:
        # pytest-cov has stopped and saved this measurement.
        if get_active_coverage() is not self._coverage:
            self.path.unlink(missing_ok=True)

    def write_new_points(self) -> None:
        if _get_pid() != self._pid:
            return
        # After an error, the next call writes the same points again.
        with contextlib.suppress(Exception), self._lock:
            # The sets only grow between flushes, so their sizes identify the changed files without a Python loop.
            points_by_file = self._collector.get_points()
            counts = list(map(len, points_by_file.values()))
            if counts == self._point_counts:
                return
            is_changed = map(operator.ne, counts, itertools.chain(self._point_counts, itertools.repeat(0)))
            changed_files = itertools.compress(points_by_file, is_changed)
            new_points = {file: points_by_file[file] - self._written[file] for file in changed_files}
            self._collector.export_points(new_points, self)
            for file, points in new_points.items():
                self._written[file] |= points
            self._point_counts = counts

    def _write_before_flush(self) -> None:
        """A flush empties the sets into a data file that the next process may erase, and precedes a context switch."""
        self.write_new_points()
        self._written.clear()
        self._point_counts = []

    def add_lines(self, points_by_file: dict[str, Any]) -> None:
        self._write_points("lines", points_by_file)

    def add_arcs(self, points_by_file: dict[str, Any]) -> None:
        self._write_points("arcs", points_by_file)

    def add_file_tracers(self, plugins_by_file: dict[str, str]) -> None:
        if plugins_by_file:
            self._log.write("file_tracers", files=plugins_by_file)

    def _write_points(self, kind: str, points_by_file: dict[str, Any]) -> None:
        if files := {file: list(points) for file, points in points_by_file.items()}:
            self._log.write(kind, context=self._collector.get_context(), files=files)


class JournalMerger:
    """Merges the journals of other processes after the last test, before pytest-cov saves and reports."""

    def __init__(self, scratch_directory: Path) -> None:
        self._directory = scratch_directory / _DIRECTORY_NAME
        self._error: Exception | None = None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            plugins = session.config.pluginmanager.get_plugins()
            own_paths = {plugin.path for plugin in plugins if isinstance(plugin, _JournalWriter)}
            if (coverage := get_active_coverage()) and (paths := set(self._directory.glob("*")) - own_paths):
                try:
                    _merge_journals(paths, runner.CoverageCollector(coverage))
                except Exception as error:
                    self._error = error

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._error:
            message = f"gpudebug could not merge the coverage data of other processes: {type(self._error).__name__}"
            terminalreporter.line(message, yellow=True)


def _merge_journals(paths: set[Path], collector: runner.CoverageCollector) -> None:
    points: dict[tuple[str, str | None], dict[str, set[Any]]] = {}
    file_tracers: dict[str, str] = {}
    for event in itertools.chain.from_iterable(map(events.read, paths)):
        if (kind := event["event"]) == "file_tracers":
            file_tracers |= event["files"]
            continue
        points_by_file = points.setdefault((kind, event["context"]), {})
        for file, values in event["files"].items():
            points_by_file.setdefault(file, set()).update(map(tuple, values) if kind == "arcs" else values)
    with collector.open_data() as data:
        for (kind, context), points_by_file in points.items():
            data.set_context(context)
            (data.add_arcs if kind == "arcs" else data.add_lines)(points_by_file)
        data.add_file_tracers(file_tracers)


def get_isolated_options(config: pytest.Config) -> dict[str, Any] | None:
    """Return the argument of `measure_isolated_test` that repeats this process's measurement."""
    if not (coverage := get_active_coverage()):
        return None
    settings = coverage.config
    arguments = {name: getattr(settings, name) or None for name in (*_COPIED_OPTIONS, "concurrency")}
    arguments |= {"omit": settings.run_omit or None, "include": settings.run_include or None}
    return {
        "arguments": {**arguments, "config_file": settings.config_file or False},
        "has_test_contexts": config.getoption("cov_context", None) == "test",
        "is_pytest_cov": bool(config.getoption("cov_source", None)),
    }


@contextlib.contextmanager
def measure_isolated_test(config: pytest.Config, options: dict[str, Any] | None, job_directory: Path) -> Iterator[None]:
    if not options:
        yield
        return
    import coverage

    measurement = coverage.Coverage(**options["arguments"], data_file=None)
    # The main process has issued these warnings.
    measurement.set_option("run:disable_warnings", ["module-not-measured", "no-sysmon", "no-sysmon-context"])
    if options["is_pytest_cov"]:
        config.pluginmanager.register(_IsolatedTestHooks(measurement, options["has_test_contexts"]))
    with measurement.collect():
        config.pluginmanager.register(writer := _JournalWriter(measurement, job_directory / _FILE_NAME))
        try:
            yield
        finally:
            writer.write_new_points()


def adopt_isolated_journal(job_directory: Path, scratch_directory: Path) -> None:
    if (job_directory / _FILE_NAME).exists():
        (job_directory / _FILE_NAME).rename(_create_journal_path(scratch_directory))


class _IsolatedTestHooks:
    """Implements `--cov-context=test` and `no_cover` in a clean process, where pytest-cov is disabled."""

    def __init__(self, coverage: Any, has_test_contexts: bool) -> None:
        self._coverage, self._has_test_contexts = coverage, has_test_contexts

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._switch_context(f"{item.nodeid}|setup")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        self._switch_context(f"{item.nodeid}|run")
        if not (item.get_closest_marker("no_cover") or "no_cover" in getattr(item, "fixturenames", ())):
            return (yield)
        self._coverage.stop()
        try:
            return (yield)
        finally:
            self._coverage.start()

    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        self._switch_context(f"{item.nodeid}|teardown")

    def _switch_context(self, context: str) -> None:
        if self._has_test_contexts:
            self._coverage.switch_context(context)
