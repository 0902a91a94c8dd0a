"""The entry point: options, markers and fixtures. Everything else loads only when asked for."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

from . import imports

imports.keep_from_rewriting(__package__)

from . import hookspecs, settings, target_option
from .modes import Mode
from .stacks import runner
from .stacks.torch import BACKENDS

if TYPE_CHECKING:
    from .toolbox import Toolbox


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    settings.add_options(parser)
    text = "timeout in seconds for startup, one file's collection and exit (default: --gpudebug-timeout, at least 60)"
    parser.addini("gpudebug_lifecycle_timeout", text, "float", "")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> Generator[None]:
    # Clean processes must start from what pytest started from, before any conftest changed it.
    early_config.stash[settings.START] = settings.Start(dict(os.environ), list(sys.path))
    plan = settings.early_plan(early_config)
    worker_input = runner.get_early_worker_input() or {}
    is_restart = settings.RESUME_VARIABLE in os.environ or worker_input.get(settings.FIRST_IDS)
    if is_restart or (plan.is_watched and not settings.in_trial(early_config)):
        from .run import begin, report_startup_errors

        begin(early_config, plan)
        with report_startup_errors(early_config, plan):
            yield
    else:
        yield
    if target_option.borrow(early_config, args) and not settings.in_trial(early_config):
        from .run import begin_late

        begin_late(early_config)


@pytest.hookimpl(tryfirst=True, specname="pytest_load_initial_conftests")
def pytest_keep_conftest_output(early_config: pytest.Config) -> None:
    # Unlike the wrapper above, this runs after pytest has started capturing.
    if monitor := early_config.pluginmanager.get_plugin("gpudebug-lifecycle"):
        monitor.keep_conftest_output(early_config)


def pytest_configure(config: pytest.Config) -> None:
    chosen = config.stash[settings.SETTINGS] = settings.read(config)
    modes = chosen.catalogue.modes
    for line in (
        "compile_bisect(**settings): if this test fails or crashes, find the compiler stage, op and line.",
        f"gpudebug(*modes, **settings): switch on modes for this test ({', '.join(modes)}).",
    ):
        config.addinivalue_line("markers", line)
    config.pluginmanager.register(_fixtures_of(list(modes.values())), "gpudebug-fixtures")
    # An xdist controller collects nothing, so it cannot know whether a test is marked.
    distributes = config.getoption("dist", "no") != "no"
    wanted = chosen.plan.is_watched or distributes or config.stash.get(settings.RESUMED, False)
    if wanted and not settings.in_trial(config):
        from .run import activate

        activate(config)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    chosen = metafunc.config.stash[settings.SETTINGS]
    chosen.catalogue.parametrize(metafunc, chosen.plan)


def pytest_collectstart(collector: pytest.Collector) -> None:
    # Importing a file can spoil a later test, also if all its own tests are deselected.
    if isinstance(collector, pytest.Module):
        collector.config.stash.setdefault(settings.TEST_FILES, []).append(str(collector.path))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(session: pytest.Session, items: list[pytest.Item]) -> Generator[None]:
    yield
    if ids := getattr(session.config, "workerinput", {}).get(settings.FIRST_IDS):
        from .run.workers import as_first_collected

        items[:] = as_first_collected(session, items, ids)


@pytest.hookimpl(trylast=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    chosen = config.stash[settings.SETTINGS]
    if (settings.read_markers(session) or chosen.plan.is_watched or chosen.baseline) and not settings.in_trial(config):
        from .run import collected

        collected(session)


def _fixtures_of(modes: list[Mode]) -> object:
    def declare(mode: Mode) -> object:
        def switch_on(request: pytest.FixtureRequest) -> object:
            from .run import value_for

            return value_for(request, mode.name)

        switch_on.__doc__ = f"Switch on the mode `{mode.name}`: {mode.help}."
        return pytest.fixture(switch_on, name=mode.fixture)

    holder = type(sys)("pytest_gpudebug.fixtures")
    vars(holder).update({mode.fixture: declare(mode) for mode in modes if mode.fixture})
    return holder


@pytest.fixture
def gpudebug(request: pytest.FixtureRequest) -> Toolbox:
    """Attach text, files and tensors to this test's evidence, take a snapshot of the memory, and compare."""
    from .run import evidence_for
    from .toolbox import Toolbox

    return Toolbox(evidence_for(request))


@pytest.fixture(params=BACKENDS)
def compile_backend(request: pytest.FixtureRequest) -> Iterator[str]:
    """Run the test once on each torch.compile backend, from "inductor" down to "eager".

    The value is the backend's name. Code that would have used a higher backend uses this one,
    also when it was decorated at import.
    """
    from .stacks.torch.backends import forced

    with forced(request.param):
        yield request.param
