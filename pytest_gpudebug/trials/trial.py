"""A clean process's session when it is a trial: the test is run again under the trial's switches."""

from __future__ import annotations

import contextlib
import importlib.metadata
import io
import itertools
import json
import os
import sys
import traceback
from collections.abc import Callable, Generator, Iterator
from time import monotonic
from typing import cast

import pytest

from .. import history, locations
from ..cases import Case
from ..failures import Failure
from ..faults import family, lines, post
from ..faults.journal import Journal
from ..faults.post import Post
from ..modes import distributed
from ..plans import Plan
from ..run import aids
from ..run.contexts import ContextGuard
from ..run.secret_sources import SecretScanner, list_inherited_secrets
from ..settings import EVIDENCE_ATTRIBUTE, PLAN, SETTINGS, plan_of
from ..stacks import docc
from ..stacks.cute import messages
from ..stacks.torch import leftovers, state
from . import processes, server, survey
from .session import Session
from .spec import UNCOMPILED, Switches

# These would repeat the test, or stop a trial that compiles without the user's warm cache.
_BLOCKED = ("rerunfailures", "pytest_rerunfailures", "flaky", "timeout", "pytest_timeout", "faulthandler")
_MOST_TEXT = 20_000


class TrialSession(Session):
    overrides = {**Session.overrides, "capture": "no"}  # noqa: RUF012

    def take(self, job: server.Job) -> None:
        super().take(job)
        self.switches = Switches.load(self.order["switches"])
        every = history.read(self.case).tests if self.switches.after else []
        self._earlier = [every[index] for index in self.switches.after]
        self._switched_on = self._began = False
        self._at_end: list[Callable[[], None]] = []
        self._before_imports: leftovers.Snapshot | None = None

    def prepare(self) -> None:
        # As under pytest's capture, which a trial does without, no text is refused.
        for stream in (sys.stdout, sys.stderr):
            cast("io.TextIOWrapper", stream).reconfigure(encoding="utf-8", errors="backslashreplace")
        if self.switches.probe == "cute":
            from ..stacks.cute import trial

            self._at_end.append(trial.install(self.log, self.job.folder, self.case.environ))
        if self.job.channel is None and "torch._dynamo" in sys.modules:
            self._switch_on()
        elif "torch._dynamo" in sys.modules:
            from ..stacks.torch import warmup

            warmup.prepare_cpp()

    def files(self) -> list[str]:
        wanted = {*self.switches.imports, self.case.path}
        in_order = history.read(self.case).files if self.switches.imports else []
        return list(
            dict.fromkeys([*(file for file in in_order if file in wanted), *self.switches.imports, self.case.path])
        )

    def can_be_template(self) -> bool:
        if docc.is_loaded():
            from ..stacks.docc import trial

            trial.prepare()
        return not state.has_compiled()

    def run_test(self, item: pytest.Item) -> None:
        if not self._switched_on:
            if state.has_compiled():
                self.give_up("it compiles while it is imported, which only a warm process can reach")
            self._switch_on()
        self._secret_scanner = SecretScanner(self.log.write, list_inherited_secrets(item.config))
        self._traceback_style = item.config.getoption("tbstyle", "auto")
        self._post = Post(item.config, Journal(self.job.folder), False, os.getppid())
        item.config.pluginmanager.register(self._post, post.NAME)
        self._add_aids(item)
        if self._earlier or (self.switches.imports and self.switches.probe != "survey"):
            self._run_earlier(item)
            sys.stdout.flush()
            self.log.write("output_start", offset=os.fstat(self.output).st_size)
        item.config.pluginmanager.register(ContextGuard(lambda item: True))
        self._began = True
        if self.switches.probe == "survey":
            self._survey(item.config)
        else:
            self._run_case(item)
        self._finish()

    def _finish(self) -> None:
        while self._at_end:
            self._at_end.pop(0)()

    def _survey(self, config: pytest.Config) -> None:
        """Many failed tests, one after the other."""
        config.option.tbstyle = "native"
        cases = [Case.load(each) for each in json.loads(self.switches.subject)]
        found = [(case, item) for case in cases if (item := self.collected.find(case.path, case.name, case.params))]
        for (case, item), following in zip(found, [*(item for _, item in found[1:]), None], strict=False):
            self.case = case
            self._add_modes(item)
            state.restore(case.conditions, None, threads=not self.switches.after)
            self.log.write("surveying", nodeid=case.nodeid)
            with self._guarded(item), survey.followed() as seen:
                config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            self.log.write("surveyed", **seen)

    def _run_case(self, item: pytest.Item) -> None:
        state.restore(self.case.conditions, self.switches.seed, threads=not self._earlier)
        if self.switches.seed is not None:
            # pytest-randomly would put the run's seed in its place.
            item.config.option.randomly_reset_seed = False
        compiled, before = leftovers.CompiledCode(), processes.private_memory()
        with self._guarded(item), self._probed():
            self.log.write("began", versions=state.versions())
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        self.log.write("ended", compiled=compiled.news(), memory=processes.private_memory(at_peak=True) - before)

    @contextlib.contextmanager
    def _guarded(self, item: pytest.Item) -> Iterator[None]:
        # Trials run side by side and under probes, so one that is to fail in another way gets more time.
        slack = 1 if self.case.failure.symptom == "hang" else 2 * (1 + 9 * bool(self.switches.sanitizer))
        self._post.begin({}, self.case.timeout and self.case.timeout * slack, ranks=True)
        if self.case.timeout and self.case.traces.get("compiler") and self.switches.probe != "survey":
            from ..stacks.torch import tracing

            # A trial has none of the user's compiled graphs.
            tracing.around_compiling(self._post.paused)
        checks = distributed.NAME in self.case.modes and plan_of(item).settings["check"]
        with family.recorded(self._post.journal.children, checks):
            self._post.watch_for_ranks()
            yield
        self._post.end()

    def _probed(self) -> contextlib.AbstractContextManager[None]:
        if self.switches.probe == "lines":
            frames: list[locations.Frame] = []
            slot = self._post.journal.line
            return lines.followed(frames, after_step=lambda: slot.set([locations.user_line(frames), monotonic()]))
        if self.switches.probe != "launches":
            return contextlib.nullcontext()
        if not self.case.traces.get("torch"):
            return lines.until_dead_context(self.log)
        from ..stacks.torch import launches

        return launches.watched(self.log)

    def _switch_on(self) -> None:
        self._switched_on = True
        if self.case.traces.get("compiler"):
            from ..stacks.torch import trial

            self._at_end.append(trial.install(self.switches, self.log, self.job.folder, self.case.traces["cache"]))
        if self.case.traces.get("docc"):
            from ..stacks.docc import trial as doccs

            doccs.install(self.switches, self.log, self.job.folder)
        if self.switches.rung == UNCOMPILED:
            os.environ.update(state.UNCOMPILED_CHILDREN)

    def _add_aids(self, item: pytest.Item) -> None:
        wanted = self.switches.modes
        plan = self._add_modes(item)
        if "deterministic" in wanted:
            # The seed is the trial's business, and cuBLAS may have read its variable already.
            plan.settings.update(seed=self.switches.seed or 0, cublas=False)
        plugin = aids.Aids(self.job.folder, None, lambda mode: mode.alters or mode.name in wanted, bool(wanted))
        item.config.pluginmanager.register(plugin, aids.NAME)

    def _add_modes(self, item: pytest.Item) -> Plan:
        item.stash[PLAN] = item.config.stash[SETTINGS].catalogue.add(plan_of(item), self.switches.modes, {}, "a trial")
        return item.stash[PLAN]

    def _run_earlier(self, victim: pytest.Item) -> None:
        state.restore(self.case.conditions, None)
        before = self._before_imports or leftovers.snapshot()
        found = (self.collected.find(test.path, test.name, test.params) for test in self._earlier)
        for item, following in itertools.pairwise([*filter(None, found), victim]):
            self._add_modes(item)
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        self.log.write("left", changes=leftovers.changes(before, leftovers.snapshot()))
        leftovers.put_back(before, self.switches.undo)

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_cmdline_main")
    def pytest_block_plugins(self, config: pytest.Config) -> Generator[None, object, object]:
        for name in _BLOCKED:
            config.pluginmanager.set_blocked(name)
        return (yield)

    def pytest_addoption(self, pluginmanager: pytest.PytestPluginManager) -> None:
        """In another environment, skip borrowed plugins whose extension modules are for another Python."""
        if not self.switches.python:
            return
        load_plugins = pluginmanager.load_setuptools_entrypoints

        def load_importable_plugins(group: str, name: str | None = None) -> int:
            plugin_count = 0
            for entry_point in importlib.metadata.entry_points(group=group):
                try:
                    plugin_count += load_plugins(group, entry_point.name)
                except Exception as error:
                    pluginmanager.set_blocked(entry_point.name)
                    print(f"gpudebug: skipped the plugin {entry_point.name}: {error.__cause__ or error}")
            return plugin_count

        pluginmanager.load_setuptools_entrypoints = load_importable_plugins  # type: ignore[method-assign]

    def pytest_configure(self, config: pytest.Config) -> None:
        for name in ("flaky", "timeout"):
            config.addinivalue_line("markers", f"{name}: has no effect in a trial")

    def pytest_collection(self) -> None:
        if self.switches.imports and not self._earlier:
            self._before_imports = leftovers.snapshot()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        in_compiler = bool(call.excinfo and state.unwrap_error(call.excinfo.value)[2])
        if in_compiler and self._traceback_style not in ("no", "line"):
            # pytest's own styles parse each of the compiler's files, which takes seconds.
            item.config.option.tbstyle = "native"
        report = yield
        self._secret_scanner.scan_phase(call.excinfo.value if report.failed and call.excinfo else None)
        if not self._began:
            return report
        failure, text, shown_text = None, "", ""
        if report.failed:
            text = self._format_for_diagnosis(item, call, in_compiler) or report.longreprtext
            shown_text = _format_for_log(report, self._traceback_style)
            print(f"\n{shown_text}", flush=True)
            failure = (
                Failure.from_exception(call.excinfo.value, call.when)
                if call.excinfo
                else Failure(call.when, "assertion", "Failed", "strict xfail passed")
            )
        if (
            report.failed
            and call.excinfo
            and self.switches.probe == "cute"
            and (found := messages.error_in(call.excinfo.value))
        ):
            self.log.write("cute_error", error=vars(found))
        details = {"failure": failure and vars(failure), "text": text[-_MOST_TEXT:], "traceback": shown_text}
        self.log.write("phase", when=call.when, outcome=report.outcome, **details)
        return report

    def _format_for_diagnosis(self, item: pytest.Item, call: pytest.CallInfo[None], in_compiler: bool) -> str | None:
        """Return the long traceback if the report has another style. The diagnosis searches it, and never saves it."""
        if not call.excinfo or self._traceback_style in ("auto", "long") or self.switches.probe == "survey":
            return None
        if in_compiler:
            return "".join(traceback.format_exception(call.excinfo.value))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(item.config.option, "tbstyle", "auto", raising=False)
            return str(item.repr_failure(call.excinfo))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._began and report.failed and type(report) is pytest.TestReport and self.switches.probe == "values":
            # What is compiled for the checks must meet the same compiler, which a fixture may have changed.
            with self._post.paused():
                self._finish()
        if self._began and (gathered := getattr(report, EVIDENCE_ATTRIBUTE, None)):
            self.log.write("evidence", gathered=gathered)


def _format_for_log(report: pytest.TestReport, traceback_style: str) -> str:
    """Return what pytest prints of a failure under `--tb=traceback_style`."""
    if traceback_style == "line":
        return str(getattr(report.longrepr, "reprcrash", report.longreprtext)).partition("\n")[0]
    return "" if traceback_style == "no" else report.longreprtext
