"""Inside a process that runs tests: keeps its journal, so that the sentry can end it and nothing is lost."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import logging
import os
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from typing import Any, NoReturn

import pytest

from ..failures import Failure
from ..stacks import runner
from ..trials import processes
from . import family, hold, startup
from .child import Child
from .journal import Clock, Journal, Notices

NAME = "gpudebug-post"
# pytest-timeout's signal cannot reach native code. This long after it was due, the sentry takes over.
_GRACE = 5.0
# Tests mock time, and the deadline is read by another process.
_now, _sleep = time.monotonic, time.sleep


class Post:
    """`sentry` is the process that watches this one, and `thorough` asks it for native stacks.

    With no sentry, a hang can only end the run.
    """

    def __init__(self, config: pytest.Config, journal: Journal, thorough: bool, sentry: int | None) -> None:
        attended = sentry is not None
        self.journal, self._attended = journal.create(), attended
        self._clock = Clock(os.getpid(), "done", native=thorough and attended)
        self._limit: float | None = None
        self._older: list[int] | None = None
        """The children that there were before the test's body."""
        self._deadlines: dict[str, tuple[float, float]] = {}
        self._failed = self._is_on = self._has_watchdog = self._has_logged = False
        self._test = contextlib.ExitStack()
        # There is one such watchdog in a process.
        self._owns_watchdog = not (config.pluginmanager.has_plugin("faulthandler") and _pytests_limit(config))
        # Capture is suspended between tests, so this is the real one.
        self._stderr = os.dup(2)
        self._stacks = _open(journal.stacks) if attended else self._stderr
        self._overdue = _open(journal.overdue) if attended else self._stderr
        self._log = _open(journal.output["log"])
        self._child = Child(str(journal.children), runs_tests=True)
        journal.set_ending(None)
        faulthandler.enable(self._stacks)
        if sentry is not None:
            processes.allow_inspection_by(sentry)
            self._child.tell_of_end(crashes=False)
            self._keep_output(config)
            if hold.is_possible():
                hold.signal_at_exit()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._stop_watchdog, after_in_child=self._after_fork)

    def begin(self, running: dict[str, Any], limit: float | None, cores: int = 0, ranks: bool = False) -> None:
        self._limit, self._failed, self._is_on, self._older = limit, False, True, None
        self._clock.cores = cores
        if self._attended and not self._clock.holds and hold.is_possible():
            self._clock.holds = True
            hold.switch(True, self._stacks)
        # A conftest or an earlier test may have pointed it elsewhere.
        faulthandler.enable(self._stacks)
        self.journal.running.set({**running, "began": _now()})
        family.forget_the_dead(self.journal.children)
        self._child.forget_stacks()
        if limit or ranks:
            self._child.listen()
            self._test.enter_context(family.reached(self.journal.children))

    def watch_for_ranks(self) -> None:
        startup.watch_for_ranks(self._child)

    def end(self) -> None:
        """The test stays in the journal: if the heap that it damaged kills the process now, it is the cause."""
        self._deadlines.clear()
        self._enter("done")
        self._is_on = False
        self._test.close()

    def leave(self) -> NoReturn:
        """The process is of no use to any other test. Its successor has no failure to add."""
        self.journal.running.set({**self.journal.running.get(), "left": True})
        os._exit(0)

    def stand_down(self) -> None:
        """A death from here on ends the run, as it would without the plugin."""
        self._await_sentry(None)
        self.journal.running.set(None)
        if self._clock.holds:
            self._clock.holds = False
            hold.switch(False, self._stacks)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Time that does not count against the limit."""
        deadlines, self._deadlines, began = self._deadlines, {}, _now()
        self._enter(self._clock.phase)
        try:
            yield
        finally:
            self._deadlines = {name: (due + _now() - began, limit) for name, (due, limit) in deadlines.items()}
            self._enter(self._clock.phase)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None]:
        self._enter("setup", restart=True)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        if self._is_on:
            runner.before_unittest_failure(item, self._note_failure)
        self._enter("call")
        if "theirs" in self._deadlines:
            self._older = family.list_test_children()
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        # pytest has stopped the watchdog if the test failed.
        self._enter("teardown", restart=self._failed)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, object, object]:
        self._await_sentry(self._clock.deadline)
        if call.excinfo:
            # The limit must not take the place of a real failure while that is being explained.
            self._failed = True
            self._enter(self._clock.phase, restart=True)
            if self._is_on and not isinstance(call.excinfo.value, pytest.skip.Exception):
                self._look_at_children(Failure.from_exception(call.excinfo.value, call.when).symptom == "hang")
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self) -> Generator[None]:
        # Recording a failure loads the diagnosis and writes the report, which is not the test's time.
        with self.paused() if self._failed else contextlib.nullcontext():
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_exception_interact(self, node: pytest.Item) -> None:
        # The traceback is printed before the debugger starts, which may take longer than the limit.
        if node.config.getoption("usepdb", False):
            self.pytest_enter_pdb()

    def pytest_enter_pdb(self) -> None:
        self._limit = None
        self._deadlines.clear()
        self._enter(self._clock.phase)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        self.stand_down()
        # The lifecycle monitor reports a later crash from the journal's stacks.
        if not session.config.pluginmanager.has_plugin("gpudebug-lifecycle"):
            faulthandler.enable(self._stderr)
        return (yield)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool | None:
        """Its thread would end the process too, but would leave the children, and no word of why."""
        if not (self._is_on and self._attended):
            return None
        replaces = settings.method == "thread"
        if self._clock.phase == "call":
            self._older = family.list_test_children()
        self._deadlines["theirs"] = _now() + settings.timeout + _GRACE * (not replaces), settings.timeout
        self._enter(self._clock.phase)
        return replaces or None

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> None:
        if self._deadlines.pop("theirs", None):
            self._enter(self._clock.phase)

    @property
    def limit(self) -> float | None:
        """The limit that is due first."""
        return self._clock.limit

    def _enter(self, phase: str, restart: bool = False) -> None:
        if not self._is_on:
            return
        if restart and self._limit:
            self._deadlines["ours"] = _now() + self._limit, self._limit
        clock, before = self._clock, self._clock.deadline
        clock.phase = phase
        clock.deadline, clock.limit = min(self._deadlines.values(), default=(None, None))
        self.journal.set_clock(clock)
        # The sentry notes the ending and then reads the clock again, so one of the two sees the other's step.
        if before is not None or phase == "done":
            self._await_sentry(before)
        if clock.deadline != before or not self._has_watchdog:
            self._stop_watchdog()
            self._start_watchdog()

    def _look_at_children(self, timed_out: bool) -> None:
        """Ranks that a failed test has left are asked where they are, before its fixtures end them."""
        folder = self.journal.children
        family.ask_for_stacks(folder, (pid for pid in family.pids(folder, "rank") if pid != os.getpid()))
        if timed_out and self._older is not None:
            # pytest-timeout leaves them, and Python would wait for them at exit.
            self._test.callback(family.end_all_but, self._older)
            Notices(self.journal.folder.parent).give("fault")

    def _start_watchdog(self) -> None:
        """A thread in C, which needs neither the GIL nor a signal."""
        if self._clock.deadline is not None and (
            self._owns_watchdog if self._attended else not processes.is_debugged()
        ):
            self._has_watchdog = True
            if self._attended:
                os.ftruncate(self._overdue, 0)
            seconds = min(max(self._clock.deadline - _now(), 0.001), 1e9)
            faulthandler.dump_traceback_later(seconds, file=self._overdue, exit=not self._attended)

    def _stop_watchdog(self) -> None:
        # Also before a fork: a child that inherits it waits for it at exit, for ever.
        if self._has_watchdog:
            self._has_watchdog = False
            faulthandler.cancel_dump_traceback_later()

    def _await_sentry(self, deadline: float | None) -> None:
        """Once it has begun to end this process, or another thread has crashed, no more may be reported."""
        if self._clock.holds and os.lseek(self._stacks, 0, os.SEEK_END):
            _sleep(_GRACE)
            os.ftruncate(self._stacks, 0)
        while deadline is not None and _now() >= deadline and self.journal.ending():
            _sleep(0.05)

    def _after_fork(self) -> None:
        """A child's crash is its own affair, and its tests, if it runs any, are not this journal's."""
        self._is_on = False
        if self._clock.holds:
            self._clock.holds = False
            hold.switch(False, 2)
        elif faulthandler.is_enabled():
            faulthandler.enable(2)

    def _keep_output(self, config: pytest.Config) -> None:
        """pytest captures into files with no name, and logs into memory. Both would go with the process."""
        runner.redirect_capture(config, self.journal.output)
        if handler := runner.log_handlers(config).get("report"):
            handler.format = self._also_written(handler.format)
            handler.reset = functools.partial(self._reset_log, handler.reset)

    def _note_failure(self, details: Any) -> None:
        """The unittest's `tearDown` may not return."""
        with contextlib.suppress(Exception):
            self._has_logged = True
            text = "".join(["The test had already failed:\n", *traceback.format_exception(*details)])
            os.write(self._log, text.encode(errors="backslashreplace"))

    def _reset_log(self, reset: Callable[[], None]) -> None:
        if self._has_logged:
            self._has_logged = False
            os.ftruncate(self._log, 0)
        reset()

    def _also_written(self, format_record: Callable[[logging.LogRecord], str]) -> Callable[[logging.LogRecord], str]:
        def format_and_write(record: logging.LogRecord) -> str:
            text, self._has_logged = format_record(record), True
            with contextlib.suppress(OSError):
                os.write(self._log, text.encode(errors="backslashreplace") + b"\n")
            return text

        return format_and_write


def _open(path: os.PathLike[str]) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def _pytests_limit(config: pytest.Config) -> float:
    return float(config.getini("faulthandler_timeout") or 0)
