"""Lets a run outlive a test that kills the process, or that has to be killed.

The process that the user started only stands guard. The run goes on in a child, just as it would have,
so tests share state, fixtures and the terminal as ever. If the child dies in a watched test,
a new one takes over from the journal. If it dies while collecting a file, a new one reports that file's error.
Any other crash or timeout outside tests is the run's error, which this process reports.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import tempfile
import time
from pathlib import Path
from types import FrameType
from typing import NoReturn

import pytest

from ..execution.sandboxes.private_copy import remove_tree
from ..faults.journal import EXIT, Ending, Journal, Notices, journal_of
from ..settings import RESUME_VARIABLE, START
from . import events, processes

_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
# A test in native code never hears of a signal, and another may ignore it.
_SECONDS_TO_OBEY = 5.0


def is_possible(config: pytest.Config) -> bool:
    """Only if pytest is the whole program: a caller of pytest.main(), or a debugger, needs it in this process."""
    module = getattr(sys.modules["__main__"].__spec__, "name", "")
    is_main = module == "pytest.__main__" or Path(sys.argv[0]).name in ("pytest", "py.test")
    if not (processes.CAN_FORK and is_main and list(config.invocation_params.args) == sys.argv[1:]):
        return False
    return not processes.is_debugged()


def supervise(config: pytest.Config, scratch: Path, fork: bool) -> None:
    """Returns in the child if `fork`. Otherwise the child is a new interpreter, and this never returns."""
    # A shell's `> >(tee log)` is a child of this process.
    spared = processes.list_children(os.getpid())
    pid = processes.fork() if fork else None
    if pid == 0:
        processes.die_with_parent()
        return
    if capture := config.pluginmanager.get_plugin("capturemanager"):
        capture.stop_global_capturing()
    _Supervisor(config, scratch, spared).run(pid)


class _Supervisor:
    def __init__(self, config: pytest.Config, scratch: Path, spared: list[int]) -> None:
        self._config, self._scratch, self._spared = config, scratch, spared
        self._notices = Notices(scratch)
        self._child = self._life = 0
        self._stop: int | None = None
        """The signal that is to end the run."""
        self._unheard: tuple[float, object] | None = None
        """When it was passed on, and the test that was running."""

    @property
    def _journal(self) -> Journal:
        return journal_of(self._scratch, self._life)

    def run(self, child: int | None) -> NoReturn:
        processes.adopt_orphans()
        self._child = child or self._start()
        signal.signal(signal.SIGINT, self._interrupt)
        for name in _PASSED_ON:
            signal.signal(getattr(signal, name), self._pass_on)
        while True:
            status, journal = self._wait(), self._journal
            if -status in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                # If it was sent to the whole group, ours is on its way.
                time.sleep(0.1)
            ending = journal.note_status(status)
            is_stuck = self._stop == signal.SIGINT and ending.interrupted
            if not self._stop and not journal.running.get() and _is_lifecycle_error(journal, ending):
                self._handle_lifecycle_error(ending)
                continue
            if (self._stop and not is_stuck) or not journal.running.get():
                self._end(-self._stop if self._stop and ending.interrupted else ending.status or 0)
            if is_stuck:
                self._tell_where()
            self._notices.give("fault")
            self._notices.give("handover")
            processes.kill_descendants(os.getpid(), self._spared)
            self._life += 1
            self._child = self._start()

    def _handle_lifecycle_error(self, ending: Ending) -> None:
        """Start a process that skips the collector which failed, or else report the run's error and exit."""
        from ..faults import lifecycle_errors

        processes.kill_descendants(os.getpid(), self._spared)
        self._notices.give("fault")
        stage = self._journal.stage.get()
        # The evidence stays in this directory, and the next process gets an empty journal with the same number.
        journal = Journal(self._journal.folder)
        with contextlib.suppress(OSError):
            journal = Journal(journal.folder.rename(tempfile.mkdtemp(prefix="crashed-", dir=self._scratch)))
            if lifecycle_errors.save_collection_error(self._config, journal, self._scratch):
                self._notices.give("recollect")
                self._child = self._start()
                return
        self._report_run_error(journal)
        session_status = (stage["statuses"] or [0])[-1] if stage["name"] == EXIT else 0
        self._end(ending.status or session_status or pytest.ExitCode.INTERNAL_ERROR)

    def _report_run_error(self, journal: Journal) -> None:
        from ..faults import lifecycle_errors
        from ..report import summary, text
        from ..run import error_report

        try:
            report = lifecycle_errors.create_crash_report(self._config, journal)
            sections = "".join(f"\n--- {title}\n{content}" for title, content in report.sections)
            self._write_message(f"\ngpudebug: error: {report.longreprtext}\n{sections}\n")
            entry = error_report.create_entry(self._config, report)
            # pytest has printed no summary of an unfinished report, so all of it is printed below.
            if not (unfinished := self._notices.take("report")):
                self._write_message(f"{text.verdict(entry, '')}\n")
            if self._notices.stands("unreported"):
                return
            current = unfinished or self._notices.read("published")
            if directory := error_report.write_error(self._config, report, entry, Path(current) if current else None):
                self._write_message(
                    f"\n{summary.show(directory)}\n" * bool(unfinished) + f"report: {directory / 'report.json'}\n"
                )
        except Exception as error:
            self._write_message(f"gpudebug could not report the error: {error!r}\n")

    def _get_activity(self) -> object:
        """Return the running test, or else the stage of startup or collection."""
        stage = self._journal.stage.get()
        return self._journal.running.get() or (stage if stage and stage["name"] != EXIT else None)

    def _wait(self) -> int:
        from ..faults.sentry import SECONDS_BETWEEN_LOOKS, Sentry

        sentry = Sentry(self._journal, self._scratch)
        with processes.readable_at_exit(self._child) as descriptors:
            while True:
                # Orphans end here too.
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    if ended[0] == self._child:
                        return os.waitstatus_to_exitcode(ended[1])
                select.select(descriptors, [], [], SECONDS_BETWEEN_LOOKS)
                sentry.look()
                if self._unheard and time.monotonic() > self._unheard[0] + _SECONDS_TO_OBEY:
                    running, self._unheard = self._unheard[1], None
                    if running and running == self._get_activity() and not self._notices.take("interrupt"):
                        sentry.interrupt()

    def _start(self) -> int:
        sys.stdout.flush()
        os.chdir(self._config.invocation_params.dir)
        environ = {**self._config.stash[START].environ, RESUME_VARIABLE: f"{self._life}:{self._scratch}"}
        return os.posix_spawn(sys.executable, [sys.executable, *sys.orig_argv[1:]], environ)

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        if number not in (signal.SIGUSR1, signal.SIGUSR2):
            self._stop, self._unheard = number, self._unheard or (time.monotonic(), self._get_activity())
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._child, number)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        # Ctrl-C reaches the child by itself, and a second one would cut its summary short.
        self._stop = number
        for _ in range(50):
            if self._notices.take("interrupt"):
                return
            time.sleep(0.02)
        self._pass_on(number, frame)

    def _tell_where(self) -> None:
        from ..faults import dumps

        journal = self._journal
        if (running := journal.running.get()) and (clock := journal.clock()) and "case" in running:
            dump = events.text_of(journal.stacks) or events.text_of(journal.children / f"{clock.pid}.stacks")
            self._write_message(f"\ngpudebug: stopped in {running['case']['nodeid']}\n{dumps.without_noise(dump)}\n")

    def _tell_of_death(self) -> None:
        from ..faults.death import Death

        if "case" in (journal := journal_of(self._scratch, self._life - 1)).running.get():
            death = Death(journal, str(self._config.rootpath))
            case = death.case(death.phase)
            text = f"{case.nodeid}: {death.text(case.failure)}"
            self._write_message(f"\ngpudebug: pytest did not start again, so the run ends at {text}\n")

    def _write_message(self, message: str) -> None:
        """Write `message` to stderr, without the secrets that any process of the run has found."""
        if not message:
            return
        from ..report import github, text
        from ..run import secret_sources

        secret_sources.register_config_secrets(self._config)
        with contextlib.suppress(OSError):
            secret_sources.SecretLogReader(self._scratch).register_new_events()
            os.write(2, github.inert(text.printable(message)).encode(errors="backslashreplace"))

    def _end(self, status: int) -> NoReturn:
        # What a green run leaves running, such as a build server, it may have meant to.
        if self._stop or status < 0 or self._notices.take("fault"):
            processes.kill_descendants(os.getpid(), self._spared)
        if self._stop and status < 0:
            self._tell_where()
        else:
            self._write_message(events.text_of(self._journal.stacks))
        if is_orphaned := bool(self._notices.take("handover")) and not self._stop:
            self._tell_of_death()
            status = status or pytest.ExitCode.INTERNAL_ERROR
        if (status < 0 or is_orphaned) and (folder := self._notices.take("report")):
            from ..report.summary import show

            with contextlib.suppress(Exception):
                self._write_message(f"\n{show(Path(folder))}\n")
        remove_tree(self._scratch)
        if status < 0:
            import resource

            # The child's core dump is the one that matters.
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with contextlib.suppress(OSError):
                signal.signal(-status, signal.SIG_DFL)
            os.kill(os.getpid(), -status)
        # coverage.py's `patch = _exit` would replace the run's data with this process's.
        import posix

        posix._exit(status)


def _is_lifecycle_error(journal: Journal, ending: Ending) -> bool:
    stage = journal.stage.get()
    # A normal exit does not need the import.
    if not stage or (stage["name"] == EXIT and ending.status in (0, *(stage["statuses"] or ()))):
        return False
    from ..faults import lifecycle_errors

    return lifecycle_errors.is_error(stage, ending)
