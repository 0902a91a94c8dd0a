"""Opens and closes each test's account, and keeps the wider fixtures out of it."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from ..diagnosis.finding import Finding
from ..evidence import Evidence
from ..stacks.torch.memory import recording, roots
from . import files
from .accounts import Account
from .analysis import Analysis
from .fixtures import Fixtures

_PLUGIN = "gpudebug-memory"


def open_for(evidence: Evidence) -> None:
    manager = evidence.item.config.pluginmanager
    if not manager.has_plugin(_PLUGIN):
        manager.register(_Books(), _PLUGIN)
    manager.getplugin(_PLUGIN).open(evidence)


def keep_snapshot(evidence: Evidence, name: str) -> Analysis:
    """For the `gpudebug` fixture, with or without the mode."""
    state = recording.analyse([*roots.running(), *Fixtures().starts(evidence.item)], str(evidence.item.config.rootpath))
    files.write(state, evidence.path(name), title=f"{evidence.item.nodeid}: {name}")
    evidence.keep()
    return state


class _Books:
    """The process's plugin. What a wider fixture allocates is its own, whichever test first asks for it."""

    def __init__(self) -> None:
        self._account: Account | None = None
        self._fixtures = Fixtures()

    def open(self, evidence: Evidence) -> None:
        self.pytest_sessionfinish()
        self._fixtures.begin_test()
        self._account = Account(evidence, self._fixtures)
        evidence.on_failure(self._account.explain)
        evidence.on_pass(self._account.check_peak)
        evidence.on_done(self._close, may_fail=evidence.settings["max_leak"] is not None)

    def _close(self) -> Finding | None:
        try:
            return self._account.close() if self._account else None
        finally:
            self.pytest_sessionfinish()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[object]) -> Generator[None, object, object]:
        self._fixtures.add(fixturedef)
        if fixturedef.scope == "function" or self._account is None:
            return (yield)
        with self._account.lent_to(fixturedef.argname):
            return (yield)

    def pytest_sessionfinish(self) -> None:
        account, self._account = self._account, None
        if account:
            account.stop()
