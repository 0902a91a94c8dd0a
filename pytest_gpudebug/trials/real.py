"""A clean process's session when it is the test's real and only run."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import pytest

from ..faults.journal import Journal
from ..run import aids, coverage_journal, transcript
from ..run.watcher import Watcher
from ..stacks import runner
from ..stacks.torch import state
from .session import Session


class RealSession(Session):
    def run_test(self, item: pytest.Item) -> None:
        config: Any = item.config
        around = self.order["surroundings"]
        if around["worker"]:
            config.workerinput = around["worker"]
        if around["basetemp"]:
            runner.use_basetemp(config, Path(around["basetemp"]))
        watcher = Watcher(first=True)
        watcher.stand_guard(config, Journal(self.job.folder), around["sentry"], alone=True)
        config.pluginmanager.register(aids.Aids(self.job.folder, watcher), aids.NAME)
        config.pluginmanager.register(watcher)
        config.pluginmanager.register(transcript.Transcript(config, self.log))
        state.take_over(self.case.conditions)
        with runner.muted(config), coverage_journal.measure_isolated_test(config, around["coverage"], self.job.folder):
            # What collection printed has been shown once already.
            print(end="", flush=True)
            os.ftruncate(self.output, 0)
            self.log.write("began")
            config.hook.pytest_runtest_protocol(item=item, nextitem=None)
            self.log.write("ended", conditions=state.conditions())
