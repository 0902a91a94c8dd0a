"""Inside a watched pytest process: journals the stage outside tests, which is startup, collection or exit."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import sys
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from ..modes.declaration import seconds
from ..stacks import runner
from ..trials import processes
from . import hold
from .child import Child
from .journal import COLLECTION, EXIT, STARTUP, TIMEOUT_KEY, Clock, Journal, get_collection_error_path

NAME = "gpudebug-lifecycle"
MIN_DEFAULT_TIMEOUT_SECONDS = 60.0
# Tests mock it, and another process reads the deadline.
_now = time.monotonic


def get_timeout(config: pytest.Config, test_timeout_seconds: float | None) -> float | None:
    """Return the timeout of one stage. A per-test timeout says nothing about the time that imports take."""
    try:
        if value := str(config.getini(TIMEOUT_KEY)).strip():
            return seconds(value)
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"{TIMEOUT_KEY} in the ini file: {error}") from None
    return max(test_timeout_seconds, MIN_DEFAULT_TIMEOUT_SECONDS) if test_timeout_seconds else None


def pause_timeout(config: pytest.Config) -> contextlib.AbstractContextManager[None]:
    monitor: LifecycleMonitor | None = config.pluginmanager.get_plugin(NAME)
    return monitor.pause_timeout() if monitor else contextlib.nullcontext()


class LifecycleMonitor:
    """The parent process reads `journal.stage` after an exit, and enforces the deadline in `journal.clock`."""

    def __init__(self, journal: Journal, scratch_directory: Path, timeout_seconds: float | None) -> None:
        self._journal, self._scratch_directory = journal.create(), scratch_directory
        self._timeout_seconds, self._pid = timeout_seconds, os.getpid()
        self._stage: dict[str, Any] | None = None
        self._is_paused = False
        self._session: pytest.Session | None = None
        self._exit_statuses: list[int] = []
        self._imported_names: set[str] = set()
        self._patch = pytest.MonkeyPatch()
        self._stacks = os.open(journal.stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._child = Child(str(journal.children), runs_tests=True)
        processes.allow_inspection_by(os.getppid())
        if hold.is_possible():
            hold.signal_at_exit()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._detach_fork)

    def begin_startup(self, config: pytest.Config) -> None:
        self._enter_stage({"name": STARTUP})
        config.add_cleanup(self._finish_cleanup)
        if self._timeout_seconds:
            sys.meta_path.insert(0, self)
        # A conftest may replace the process, for example to set LD_PRELOAD. The new program does not write the journal.
        for name in ("execv", "execve"):
            self._patch.setattr(os, name, self._wrap_exec(getattr(os, name)))

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Restart the timeout at each new module: importing a large library is slow, but makes progress."""
        if self._stage and name not in self._imported_names:
            self._imported_names.add(name)
            self._restart_timeout()

    def keep_conftest_output(self, config: pytest.Config) -> None:
        if capture := config.pluginmanager.get_plugin("capturemanager"):
            capture.suspend_global_capture()
            with contextlib.suppress(OSError):
                runner.redirect_capture(config, self._journal.output)
            capture.resume_global_capture()

    @contextlib.contextmanager
    def pause_timeout(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        self._restart_timeout()
        try:
            yield
        finally:
            self._is_paused = was_paused
            self._restart_timeout()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self) -> Generator[None, int, int]:
        # A plugin may run its own main loop here, such as a file watcher, before pytest is configured.
        self._is_paused = True
        self._restart_timeout()
        try:
            status = yield
        except pytest.UsageError:
            self._expect_exit_status(pytest.ExitCode.USAGE_ERROR)
            raise
        self._expect_exit_status(status)
        return status

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self) -> None:
        # pytest's faulthandler plugin has redirected the stacks to stderr.
        self._enter_stage(self._stage)

    def pytest_plugin_registered(self, plugin: object) -> None:
        # The session is registered just before `pytest_configure`.
        if isinstance(plugin, pytest.Session):
            self._session, self._is_paused = plugin, False
            self._restart_timeout()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        self._enter_stage({"name": COLLECTION})
        try:
            return (yield)
        finally:
            self._end_imports()
            self._enter_stage(None)

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_make_collect_report")
    def pytest_journal_collector(self, collector: pytest.Collector) -> Generator[None, object, object]:
        outer_stage = self._stage
        if outer_stage is None or isinstance(collector, pytest.Session):
            return (yield)
        self._enter_stage({"name": COLLECTION, "nodeid": collector.nodeid, "path": str(collector.path)})
        try:
            return (yield)
        finally:
            self._enter_stage(outer_stage)

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        """Report the error of a collector that ended an earlier process, instead of collecting it again."""
        path = get_collection_error_path(self._scratch_directory, collector.nodeid, str(collector.path))
        if not os.path.exists(path):
            return None
        from .lifecycle_errors import load_report

        return load_report(path)

    def pytest_enter_pdb(self) -> None:
        self._timeout_seconds = None
        self._restart_timeout()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> Generator[None]:
        self._expect_exit_status(exitstatus)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_unconfigure(self) -> Generator[None]:
        self._expect_exit_status(self._session.exitstatus if self._session else None)
        try:
            return (yield)
        finally:
            # pytest's faulthandler plugin has disabled the stacks, which atexit handlers and finalizers still need.
            self._enter_stage(self._stage)

    def _finish_cleanup(self) -> None:
        self._end_imports()
        self._is_paused = False
        # Without a session, an exception that pytest or Python reports determines the exit status.
        self._enter_stage({"name": EXIT, "statuses": self._exit_statuses if self._session else None})

    def _expect_exit_status(self, status: int | None) -> None:
        self._exit_statuses += [int(status)] if isinstance(status, int) else []
        self._enter_stage({"name": EXIT, "statuses": self._exit_statuses})

    def _end_imports(self) -> None:
        self._patch.undo()
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def _enter_stage(self, stage: dict[str, Any] | None) -> None:
        if not self._pid:
            return
        self._stage = stage
        self._journal.stage.set(stage)
        # A test may have closed the descriptor.
        with contextlib.suppress(OSError, ValueError):
            faulthandler.enable(self._stacks)
            self._child.forget_stacks()
        self._write_clock()

    def _restart_timeout(self) -> None:
        if self._stage:
            self._write_clock()

    def _write_clock(self) -> None:
        limit = self._timeout_seconds if self._stage and not self._is_paused else None
        self._journal.set_clock(Clock(self._pid, "done", limit and _now() + limit, limit, native=True))

    def _wrap_exec(self, execute: Callable[..., None]) -> Callable[..., None]:
        def execute_unmonitored(*args: Any, **kwargs: Any) -> None:
            stage = self._stage
            self._enter_stage(None)
            try:
                execute(*args, **kwargs)
            finally:
                self._enter_stage(stage)

        return execute_unmonitored

    def _detach_fork(self) -> None:
        """A forked child's crash and exit are not this process's."""
        self._pid, self._stage = 0, None
        if faulthandler.is_enabled():
            faulthandler.enable(2)
