"""The failures of a run, from the first report to the printed verdict."""

from __future__ import annotations

import contextlib
import functools
import os
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from ..cases import Case, switches_in
from ..diagnosis.ladder import Diagnosis
from ..evidence import Gathered
from ..failures import relative
from ..faults.journal import Notices
from ..modes import native
from ..redaction import redact_nodeid, redact_text
from ..report import environment, github, record, rerun, text
from ..report.folder import Entry, Folder, FolderError
from ..report.record_redaction import redact_entry
from ..settings import EVIDENCE_ATTRIBUTE, SETTINGS, START, same_seed
from ..stacks.torch import state
from ..trials import processes
from ..trials.bench import Bench
from ..trials.lab import Lab
from ..trials.spec import OutOfTime
from . import gpu_cores, secret_sources, trial_output, watcher
from .filing import Filed, encoded
from .publishing import Publisher
from .results import Results
from .triage import Triage

_SECONDS_BETWEEN_WRITES = 2
_MEMORY_WORTH_RELEASING = 384 * 2**20
"""torch and its compiler take less. The search for what holds the rest takes some tenths of a second."""


class Casebook:
    def __init__(
        self, config: pytest.Config, scratch: Path, warms_up: bool, results: Results, directory: Path | None = None
    ) -> None:
        self._directory = directory or config.stash[SETTINGS].directory
        self._results = results
        self._config, self._settings = config, config.stash[SETTINGS]
        self._root = str(config.rootpath)
        self._lab = Lab(config, scratch)
        self._first_attempts: dict[str, tuple[Case, pytest.TestReport]] = {}
        self._pending: dict[str, pytest.TestReport] = {}
        self._filed: dict[str, Filed] = {}
        self._warming = not warms_up
        self._notices = Notices(scratch)
        self._publisher: Publisher | None = None
        self._folder: Folder | None = None
        self._next_write = self._spent = 0.0
        self._waiting = 0
        self._polluters: list[str] = []
        self._problems: dict[str, None] = {}
        self._secret_log = secret_sources.SecretLogReader(scratch)
        secret_sources.register_config_secrets(config)

    def warm_up(self, case: Case | None = None) -> None:
        """Without a case yet, prepare for a failure under the compiler."""
        with self._safely("start a process for trials"):
            if case:
                self._lab.warm_up(case.start_environ, case.traces)
            else:
                self._lab.warm_up(switches_in(os.environ), {**state.traces(), "compiler": True})

    def note_start(self, nodeid: str) -> None:
        self._read_secrets()
        with self._safely("write the report"):
            if self._folder is None and not self._problems:
                # If the run is killed, the last one's report must not pass for this one's.
                self._write(at_once=True)
                self._next_write = 0.0
            if self._folder:
                self._folder.log_test("began", nodeid)

    def _read_secrets(self, filed: Filed | None = None) -> None:
        """Register the secrets that the processes of tests, and the trials of `filed`, have found."""
        with self._safely("read the secrets to redact"):
            self._secret_log.register_new_events()
            for result in filed.inquiry.results.values() if filed and filed.inquiry else ():
                secret_sources.register_events(result.all("secrets"))

    def _note_outcome(self, report: pytest.TestReport) -> None:
        if report.when == "teardown" and self._folder:
            with self._safely("write the report"):
                self._folder.log_test("ended", report.nodeid, outcome=self._results.ended[report.nodeid])

    def add(self, report: pytest.TestReport) -> None:
        """A test that is run again by another plugin counts if it fails in the end, with its first failure."""
        nodeid, case = report.nodeid, watcher.case_of(report)
        self._note_outcome(report)
        if case and report.outcome not in ("passed", "skipped"):
            self._first_attempts.setdefault(nodeid, (case, report))
        if report.failed and nodeid in self._first_attempts:
            self._pending.setdefault(nodeid, report)
        # Until teardown, the test's fixtures may have mocked files and processes.
        if report.when in ("setup", "call"):
            return
        gathered = Gathered.load(sent) if (sent := getattr(report, EVIDENCE_ATTRIBUTE, None)) else Gathered()
        if nodeid in self._pending:
            self._file_failure(self._pending.pop(nodeid), gathered)
        elif case and gathered.keep and nodeid not in self._filed:
            self._file(Filed(case, report, gathered, gathered.outcome))

    def _file_failure(self, report: pytest.TestReport, gathered: Gathered) -> None:
        if report.nodeid in self._filed and not self._filed[report.nodeid].outcome:
            return
        case, first_report = self._first_attempts[report.nodeid]
        filed = Filed(case, report, gathered)
        if filed.awaits_diagnosis and not filed.is_remote and not self._warming:
            self._warming = True
            self.warm_up(case)
        self._file(filed, first_report.longreprtext)

    def _file(self, filed: Filed, failure: str | None = None) -> None:
        self._filed[filed.case.nodeid] = filed
        self._enter(filed, f"not diagnosed: {'its worker' if filed.is_remote else 'the run'} ended first")
        with self._safely("write the report"):
            if failure is not None:
                self._open().attach(filed.entry, "failure.txt", encoded(failure))
            self._open().take(filed.entry, filed.gathered.files())
            self._write(at_once=False, changed=filed.entry)

    def solve(self, interrupted: bool) -> None:
        while self._pending:
            self._file_failure(self._pending.popitem()[1], Gathered())
        waiting = [filed for filed in self._filed.values() if filed.awaits_diagnosis and not filed.is_remote]
        faulted = list(filter(gpu_cores.needs_core_dump, self._filed.values()))
        if interrupted or not (waiting or faulted):
            return
        with self._safely("write the report"):
            self._write(at_once=True)
        with contextlib.suppress(Exception):
            if state.traces()["gpu"] or processes.private_memory() > _MEMORY_WORTH_RELEASING:
                state.release_memory()
        began, self._waiting = time.monotonic(), len(waiting)
        self._lab.deadline = began + self._settings.budget
        self._progress("\n")
        try:
            if "TORCHELASTIC_RUN_ID" in self._config.stash[START].environ and os.environ.get("WORLD_SIZE") != "1":
                for filed in waiting:
                    self._enter(filed, "not diagnosed: this pytest is one rank of several, and cannot run a test alone")
                return
            with self._safely("diagnose every failure"):
                Triage(waiting, self._lab, self).run()
            for index, filed in enumerate(faulted):
                if index < filed.case.max_core_count:
                    take_core_dump = functools.partial(gpu_cores.take_core_dump, filed, self._lab)
                    self.work(filed, "taking the GPU core dump of", take_core_dump)
            self._reduce(waiting)
        finally:
            self._spent = time.monotonic() - began

    def diagnose(self, filed: Filed) -> None:
        case, seen = filed.case, filed.gathered
        if not self._lab.has_time():
            self._enter(filed, f"not diagnosed: {self._budget_note()}")
        elif case.failure.symptom == "hang" and not (case.timeout and self._lab.has_time(case.timeout)):
            self._enter(filed, "not run again: its time limit is more than is left of --gpudebug-budget")
        else:
            bench = functools.partial(Bench, self._lab)
            filed.diagnosis = Diagnosis(
                case, self._root, bench, self.dot, self._polluters, seen.finding, seen.facts, self._settings.python
            )
            number = 1 + sum(bool(each.entry.get("basis")) for each in self._filed.values())
            self.work(filed, f"diagnosing {number}/{self._waiting}", filed.diagnosis.run)

    def dot(self) -> None:
        self._progress(".")

    def _reduce(self, diagnosed: list[Filed]) -> None:
        """Only when every verdict is out, and once for each culprit and kind of error."""
        reduced: dict[object, Filed] = {}
        for filed in diagnosed:
            if not (filed.case.reduces and filed.diagnosis and filed.diagnosis.can_reduce):
                continue
            fault = filed.entry["group"], filed.case.failure.kind
            if (first := reduced.setdefault(fault, filed)) is not filed:
                filed.entry["notes"].append(f"the same fault was reduced for {first.case.nodeid}")
            elif not self._lab.has_time():
                filed.entry["notes"].append(f"no reproducer: {self._budget_note()}")
            else:
                self._progress(f"gpudebug: {text.headline(filed.entry)}\n")
                with self._safely("write the report"):
                    self._write(at_once=True)
                self.work(filed, "reducing", filed.diagnosis.reduce)

    def export(self) -> list[tuple[Entry, dict[str, bytes]]]:
        """Of a worker on another machine: each entry that trials have changed, with the files that they added."""
        exported = []
        for filed in (filed for filed in self._filed.values() if filed.awaits_diagnosis):
            home, sent = f"{filed.entry['evidence']}/", {"failure.txt", *filed.gathered.files()}
            names = (name for path in filed.entry["artifacts"] if (name := path.removeprefix(home)) not in sent)
            exported.append((filed.entry, {name: (self._open().path / home / name).read_bytes() for name in names}))
        return exported

    def adopt(self, entry: Entry, files: dict[str, bytes]) -> None:
        """One of another casebook's `export`."""
        if (filed := self._filed.get(entry["nodeid"])) and filed.is_remote:
            with self._safely("save a worker's verdict"):
                filed.entry = {**entry, **{key: filed.entry[key] for key in ("evidence", "artifacts")}}
                verdict = encoded(text.verdict(redact_entry(filed.entry), self._folder_name()) + "\n")
                for name, data in {**files, "verdict.txt": verdict}.items():
                    self._open().attach(filed.entry, name, data)

    def publish(self) -> None:
        """Write the record and its renderings, and put each verdict under its failure."""
        self._notices.take("report")
        with self._safely("stop the processes of trials"):
            self._lab.close()
        with self._safely("write the report"):
            if self._filed or self._settings.always_reports:
                self._open()
        self._read_secrets()
        for filed in self._filed.values() if self._folder else ():
            with self._safely("redact the evidence"):
                self._open().redact_again(filed.entry)
        with self._safely("finish the report"):
            self._publisher = Publisher(
                self._config, self._record(True), self._folder, self._folder_name(), self._safely
            )
            self._publisher.write([entry["nodeid"] for entry in self._entries()])
        for failed in self._filed.values() if self._shows_tracebacks() else ():
            if not failed.outcome:
                failed.show_verdict(self._folder_name())

    def summarize(self, terminal: pytest.TerminalReporter) -> None:
        if self._publisher:
            warnings = self._lab.read_warnings()
            self._publisher.summarize(terminal, not self._shows_tracebacks(), [*self._problems, *warnings])
        else:
            terminal.line(text.printable("\n".join(self._problems)), yellow=True)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._lab.close()
        if self._folder:
            self._folder.close()

    def _shows_tracebacks(self) -> bool:
        return self._config.getoption("tbstyle", "no") not in ("no", "line")

    def work(self, filed: Filed, doing: str, work: Callable[[], None]) -> None:
        self._progress(f"gpudebug: {doing} {text.printable(redact_nodeid(filed.case.nodeid))} ")
        began = time.monotonic()
        try:
            work()
        except OutOfTime:
            filed.notes.append(f"cut short: {self._budget_note()}")
        except KeyboardInterrupt:
            filed.notes.append("cut short by an interrupt")
            raise
        except Exception as error:
            filed.notes.append(f"cut short by an error in gpudebug: {error!r}")
            with self._safely("save the evidence"):
                self._open().attach(filed.entry, "gpudebug-error.txt", encoded(traceback.format_exc()))
        finally:
            self._progress(f" {time.monotonic() - began:.1f}s\n")
            self.conclude(filed)

    def conclude(self, filed: Filed) -> None:
        self._enter(
            filed,
            "no trial has finished"
            if self._lab.has_time() or filed.diagnosis
            else f"not diagnosed: {self._budget_note()}",
        )
        with self._safely("save the evidence"):
            for name, data in filed.trial_files(trial_output.get_hiding_option(self._config)):
                self._open().attach(filed.entry, name, data)
            verdict = text.verdict(redact_entry(filed.entry), self._folder_name())
            self._open().attach(filed.entry, "verdict.txt", encoded(verdict + "\n"))
            self._write(at_once=False, changed=filed.entry)
        self._lab.tidy()

    def _enter(self, filed: Filed, why_none: str) -> None:
        self._read_secrets(filed)
        invocation, finding = self._config.invocation_params, filed.finding(why_none, self._root)
        paths = self._config.option.file_or_dir or []
        args = list(map(str, invocation.args))
        if seed := same_seed(self._config):
            # pytest-randomly would shuffle the tests that must come first.
            wanted = [*seed, *["--randomly-dont-reorganize"] * bool(finding.before)]
            args += [word for word in wanted if word not in args]
        run = filed.case, args, paths, invocation.dir, finding.before, self._config.stash[START].environ
        command = rerun.command(*run)
        if native.NAME in filed.case.modes and not finding.facts.get("process", {"debugger": True})["debugger"]:
            finding.notes.append(f"no core dump was kept. To catch it live: {rerun.command(*run, in_gdb=True)}")
        kept = {key: filed.entry[key] for key in ("evidence", "artifacts", "dropped") if filed.entry}
        filed.entry = {**record.entry(filed.case, finding, filed.inquiry, self._root, command, filed.outcome), **kept}
        if not filed.outcome:
            filed.place_in_group()

    def _entries(self) -> list[Entry]:
        return [filed.entry for filed in sorted(self._filed.values(), key=lambda filed: bool(filed.outcome))]

    def _record(self, is_final: bool) -> dict[str, Any]:
        cases = [filed.case for filed in self._filed.values()]
        run = {
            "began": self._results.began,
            "seconds": self._results.seconds(),
            "diagnosis_seconds": round(self._spent, 2),
            "sandbox": self._lab.sandbox_kind,
        }
        if is_final:
            return record.whole(
                self._entries(),
                self._results.ended,
                environment.in_full(self._config, cases),
                run | environment.checkout(self._root),
            )
        return record.whole(self._entries(), self._results.ended, environment.of_tests(cases), run)

    def _open(self) -> Folder:
        if self._folder is None:
            self._folder = Folder(self._directory)
            self._notices.give("report", str(self._folder.path))
        return self._folder

    def _write(self, at_once: bool, changed: Entry | None = None) -> None:
        if not self._filed and not self._settings.plan.modes:
            return
        if changed:
            self._open().log_entry(changed)
        if at_once or time.monotonic() > self._next_write:
            began = time.monotonic()
            self._open().write(self._record(False), is_final=False)
            # A record of many thousands of tests takes long to write.
            self._next_write = began + max(_SECONDS_BETWEEN_WRITES, 30 * (time.monotonic() - began))

    def _folder_name(self) -> str:
        path = self._folder.path if self._folder else self._directory
        return relative(str(path), str(self._config.invocation_params.dir))

    def _budget_note(self) -> str:
        return f"the budget of {self._settings.budget:g} s is spent (raise it with --gpudebug-budget)"

    def _progress(self, words: str) -> None:
        if self._config.pluginmanager.has_plugin("terminalreporter"):
            self._config.get_terminal_writer().write(github.inert(redact_text(words)), flush=True)

    @contextlib.contextmanager
    def _safely(self, action: str) -> Iterator[None]:
        """Nothing that goes wrong here may hide the real failure or change the exit status."""
        try:
            yield
        except Exception as error:
            reason = error if isinstance(error, (OSError, FolderError)) else repr(error)
            self._problems[f"gpudebug could not {action}: {reason}"] = None
