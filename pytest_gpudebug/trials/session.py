"""The pytest session inside a clean process: the user's own command line, cut down to one test."""

from __future__ import annotations

import collections
import contextlib
import faulthandler
import json
import os
import socket
import sys
import traceback
from collections.abc import Generator
from pathlib import Path
from typing import Any, NoReturn

import pytest

from .. import cases
from ..cases import Case
from ..settings import TRIAL_PLUGIN
from . import events, fork_safety, server

# Options that would pick other tests, start workers, wait for a person or write the run's files.
_OVERRIDES: dict[str, Any] = {
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "stepwise", "stepwise_skip", "stepwise_reset"), False),
    **dict.fromkeys(("usepdb", "trace", "cacheclear", "pyargs", "looponfail", "distload"), False),
    **dict.fromkeys(("json_report", "testmon", "clean_alluredir", "store_durations"), False),
    **dict.fromkeys(("xmlpath", "htmlpath", "report_log", "basetemp", "debug", "pastebin"), None),
    **dict.fromkeys(("numprocesses", "deselect", "splits", "group", "allure_report_dir"), None),
    "keyword": "",
    "markexpr": "",
    "maxfail": 0,
    "dist": "no",
    "tx": [],
    "cov_source": [],
    "log_file": os.devnull,
    "color": "no",
}


class Session:
    """Collects, becomes a template if the job asks for that, and hands the test to `run_test`."""

    __name__ = TRIAL_PLUGIN
    overrides = _OVERRIDES

    def __init__(self, job: server.Job) -> None:
        self.take(job)

    def take(self, job: server.Job) -> None:
        self.job = job
        self.order = order_of(job)
        self.case = Case.load(self.order["case"])
        self.log = events.Log(job.folder / "events.jsonl")
        self.output = os.open(job.folder / "output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(self.output, 1)
        os.dup2(self.output, 2)
        faulthandler.enable(self.output)
        os.environ.update(PYTEST_DEBUG_TEMPROOT=str(job.folder), PYTHONBREAKPOINT="0")

    def main(self) -> NoReturn:
        try:
            self.prepare()
            sys.argv[:] = self.order["argv"]
            pytest.main(self.order["args"], plugins=[self])
        except BaseException:
            traceback.print_exc()
        _leave()

    def prepare(self) -> None:
        """Before pytest starts."""

    def files(self) -> list[str]:
        return [self.case.path]

    def can_be_template(self) -> bool:
        return True

    def run_test(self, item: pytest.Item) -> None:
        raise NotImplementedError

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        self._override(early_config.known_args_namespace)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        self._override(config.option)
        config.args = self.files()
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        import pdb

        pdb.set_trace = lambda *args, **kwargs: None

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_collection")
    def pytest_serve_before_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        if self.job.channel is not None and self.order["path"] is None:
            self._serve(self.job.channel, True)
            session.config.args = self.files()
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        self.collected = Collected(session.items)
        if self.job.channel is not None:
            self._serve(self.job.channel, bool(session.items))
        item = self.collected.find(self.case.path, self.case.name, self.case.params)
        try:
            if item is None and session.testsfailed:
                self.give_up(f"collection failed: {events.summarize_output(self.job.folder / 'output.txt')}")
            self.run_test(item or self.give_up("the test could not be found again with the same parameters"))
        except pytest.exit.Exception as error:
            self.log.write("exit", reason=error.msg, status=error.returncode)
        except BaseException:
            traceback.print_exc()
        _leave()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collectreport(self, report: pytest.CollectReport) -> Generator[None]:
        if report.failed:
            os.write(self.output, report.longreprtext.encode(errors="backslashreplace") + b"\n")
        return (yield)

    def _serve(self, channel: socket.socket, is_of_use: bool) -> None:
        """Returns in a fork, for each job."""
        if not (is_of_use and self.can_be_template()):
            _leave()
        self.take(server.serve(channel))

    def give_up(self, reason: str) -> NoReturn:
        self.log.write("unusable", reason=reason)
        _leave()

    def _override(self, options: object) -> None:
        vars(options).update({name: value for name, value in self.overrides.items() if hasattr(options, name)})


def order_of(job: server.Job) -> dict[str, Any]:
    order: dict[str, Any] = json.loads((job.folder / "job.json").read_text())
    return order


class Collected:
    """Finds the tests of the real run among those of this process."""

    def __init__(self, items: list[pytest.Item]) -> None:
        self._items = collections.defaultdict(list)
        for item in items:
            self._items[item.path, cases.name_of(item).partition("[")[0], cases.params_of(item)].append(item)

    def find(self, path: str, name: str, params: str) -> pytest.Item | None:
        same = self._items[Path(path), name.partition("[")[0], params]
        if not same and "'/" in params:
            # In the private copy a path among the parameters has a prefix, and is truncated elsewhere.
            same = [item for key, items in self._items.items() if key[0] == Path(path) for item in items]
            same = [item for item in same if cases.name_of(item) == name]
        # Parameters that come out of a set keep their values but not their numbered ids.
        found = [item for item in same if cases.name_of(item) == name] or same
        return found[0] if len({item.nodeid for item in found}) == 1 else None


def _leave() -> NoReturn:
    # No sessionfinish and no atexit: that is where plugins would overwrite the real run's reports.
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    # Otherwise multiprocessing reports the lock's semaphore as leaked.
    fork_safety.unshare_progress_bar_lock()
    os._exit(0)
