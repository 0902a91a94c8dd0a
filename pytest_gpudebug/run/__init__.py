"""What happens in the pytest run itself: watching tests, surviving crashes, reporting."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from ..modes import Read, sanitize
from ..plans import Plan
from ..settings import PLAN, RESUME_VARIABLE, RESUMED, SETTINGS, START, TEST_FILES, early_plan, plan_of
from ..stacks import runner
from .worker_input import WORKER_JOURNAL_KEY, WORKER_LIFE_KEY, WORKER_SCRATCH_KEY

if TYPE_CHECKING:
    from ..evidence import Evidence
    from ..faults.journal import Journal

# A longer run warms up behind its remaining tests, from its first failure on.
_MOST_TESTS_TO_WARM_UP_FOR = 10


class _Supervised(NamedTuple):
    scratch: Path
    life: int
    """How many processes have died in this run."""


_SUPERVISED = pytest.StashKey[_Supervised]()
_HAS_PLACEHOLDER = pytest.StashKey[bool]()
_IS_WORKER = pytest.StashKey[bool]()


def begin(config: pytest.Config, plan: Plan) -> None:
    """Before any conftest is loaded, forking is nearly always safe, and most variables are still unread."""
    _set_variables(config, plan)
    if (worker_input := runner.get_early_worker_input()) is not None:
        _begin_worker(config, plan, worker_input)
    elif given := os.environ.pop(RESUME_VARIABLE, None):
        from ..trials.processes import die_with_parent

        die_with_parent()
        del config.stash[START].environ[RESUME_VARIABLE]
        life, _, scratch = given.partition(":")
        config.stash[_SUPERVISED], config.stash[RESUMED] = _Supervised(Path(scratch), int(life)), True
        if int(life):
            # pytest-cov would erase what the earlier processes have saved.
            config.known_args_namespace.cov_append = True
            from .output_backup import OutputBackup

            config.pluginmanager.register(OutputBackup(Path(scratch, "output-backup")))
        _replace_previous_report(config, plan, is_first_process=False)
        _monitor_supervised(config, plan, is_starting=True)
    else:
        _replace_previous_report(config, plan, is_first_process=True)
        if plan.survives:
            _supervise(config, plan, is_starting=True)


def _begin_worker(config: pytest.Config, plan: Plan, worker_input: dict[str, Any]) -> None:
    config.stash[_IS_WORKER] = True
    if not os.path.isdir(scratch_directory := worker_input.get(WORKER_SCRATCH_KEY, "")):
        return
    if worker_input[WORKER_LIFE_KEY]:
        # pytest-cov would erase the data files of the workers that have finished.
        config.known_args_namespace.cov_append = True
    if plan.survives:
        from ..faults.journal import Journal
        from ..trials.processes import die_with_parent

        die_with_parent()
        _monitor(config, plan, Journal(Path(worker_input[WORKER_JOURNAL_KEY])), Path(scratch_directory), True)


def _replace_previous_report(config: pytest.Config, plan: Plan, is_first_process: bool) -> None:
    if not plan.modes or _HAS_PLACEHOLDER in config.stash:
        return
    from . import placeholder

    config.stash[_HAS_PLACEHOLDER] = True
    if directory := placeholder.get_output_directory(config):
        if is_first_process:
            placeholder.install_placeholder(directory)
        # This has no effect once the run has begun its own report.
        config.add_cleanup(lambda: placeholder.restore_previous_report(directory))


@contextlib.contextmanager
def report_startup_errors(config: pytest.Config, plan: Plan) -> Iterator[None]:
    """Wraps the import of the initial conftests. If that or `pytest_configure` raises, pytest starts no session."""
    is_restart = _SUPERVISED in config.stash and config.stash[_SUPERVISED].life
    if not plan.modes or is_restart or _IS_WORKER in config.stash:
        yield
        return
    from .startup_errors import StartupErrorReporter

    config.pluginmanager.register(reporter := StartupErrorReporter(config, "gpudebug-controller"))
    try:
        yield
    except BaseException as error:
        reporter.report_exception(error)
        raise


def _monitor_supervised(config: pytest.Config, plan: Plan, is_starting: bool) -> None:
    from ..faults.journal import journal_of

    supervised = config.stash[_SUPERVISED]
    _monitor(config, plan, journal_of(*supervised), supervised.scratch, is_starting)


def _monitor(config: pytest.Config, plan: Plan, journal: Journal, scratch_directory: Path, is_starting: bool) -> None:
    from ..faults import lifecycle

    timeout_seconds = lifecycle.get_timeout(config, plan.settings["timeout"])
    # A full disk disables the monitor, and does not fail the run.
    with contextlib.suppress(OSError):
        monitor = lifecycle.LifecycleMonitor(journal, scratch_directory, timeout_seconds)
        config.pluginmanager.register(monitor, lifecycle.NAME)
        if is_starting:
            monitor.begin_startup(config)


def begin_late(config: pytest.Config) -> None:
    """The first conftests are loaded, and only now is it known that the run is to survive crashes."""
    if _SUPERVISED not in config.stash:
        _supervise(config, early_plan(config), is_starting=True)


def _set_variables(config: pytest.Config, plan: Plan) -> None:
    """What every test needs is set for the whole process, so that none needs a clean one."""
    from ..stacks.torch import state

    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    used = state.traces()
    for name, value, read in plan.variables:
        if read is not Read.ANY_TIME and not used["torch" if read is Read.IMPORT else "gpu"]:
            patch.setenv(name, value)
            config.stash[START].environ[name] = value


def activate(config: pytest.Config) -> None:
    """In the process that reports: the only one, or xdist's controller."""
    from ..faults.journal import journal_of
    from .controller import Controller
    from .coverage_journal import JournalMerger

    manager, plan = config.pluginmanager, config.stash[SETTINGS].plan
    if hasattr(config, "workerinput") or manager.has_plugin("gpudebug-controller"):
        return
    if plan.modes:
        _check_folder(config)
    if sanitize.NAME in plan.modes and (problem := sanitize.lacks(plan.settings)):
        raise pytest.UsageError(f"the gpudebug mode {sanitize.NAME} cannot work: {problem}")
    supervised = config.stash.get(_SUPERVISED, None)
    scratch, life = supervised or (_new_scratch(), 0)
    if config.stash[SETTINGS].baseline:
        from . import baseline

        baseline.protect(config, scratch)
    # A conftest may have declared the run's only mode.
    _replace_previous_report(config, plan, is_first_process=not config.stash.get(RESUMED, False))
    manager.register(JournalMerger(scratch))
    controller = Controller(config, scratch, owns_scratch=supervised is None, life=life)
    manager.register(controller, "gpudebug-controller")
    # Without a mode, collection is over by now.
    for report in getattr(manager.getplugin("terminalreporter"), "stats", {}).get("error", ()):
        controller.pytest_collectreport(report)
    if config.getoption("dist", "no") != "no":
        from .workers import Workers

        manager.register(Workers(config, scratch, controller), "gpudebug-workers")
    elif supervised:
        from .resume import Resumer

        resumer = Resumer(config, scratch, journal_of(scratch, life - 1) if life else None)
        manager.register(resumer, "gpudebug-resumer")
        controller.guard = None if resumer.died_in_diagnosis else journal_of(scratch, life).create()
        if life == 1 and plan.diagnoses and (case := resumer.crashed_case):
            controller.casebook.warm_up(case)
        if life:
            # What the first process wrote there is this run's too.
            config.option.log_file_mode, config.option.cacheclear = "a", False


def collected(session: pytest.Session) -> None:
    """In a process that is about to run tests, of which some are watched."""
    from .. import history
    from ..faults.journal import Journal
    from . import aids, coverage_journal
    from .watcher import Watcher

    config = session.config
    if config.option.collectonly:
        return
    plans = [config.stash[SETTINGS].plan, *(item.stash[PLAN] for item in session.items if PLAN in item.stash)]
    diagnoses, survives = (any(getattr(plan, name) for plan in plans) for name in ("diagnoses", "survives"))
    worker = getattr(config, "workerinput", None)
    scratch, journal, life = _as_worker(config, worker) if worker else _as_only_process(config, survives)
    if life:
        runner.keep_earlier_tmp_paths(config, life)
    one_file = len(config.args) == 1 and os.path.isfile(config.args[0].partition("::")[0])
    past = None
    # A full disk costs the search for an earlier test, not the run.
    with contextlib.suppress(OSError):
        past = history.Writer(scratch, config.stash.get(TEST_FILES, [])) if diagnoses else None
    watcher = Watcher(one_file and not life and not worker, past)
    if survives:
        watcher.stand_guard(config, journal or Journal(scratch / "unattended"), os.getppid() if journal else None)
    if survives and journal:
        coverage_journal.start_journal(config, scratch)
    config.pluginmanager.register(aids.Aids(watcher.folder or scratch, watcher), aids.NAME)
    config.pluginmanager.register(watcher, "gpudebug-watcher")
    if (survives and not journal) or any(aids.why_apart(config, plan) for plan in plans):
        from .relay import Relay

        config.pluginmanager.register(Relay(config, scratch, watcher), "gpudebug-relay")
    if diagnoses and not worker and life < 2 and "torch" in sys.modules and _wants_warm_process(session):
        config.pluginmanager.getplugin("gpudebug-controller").casebook.warm_up()


def _as_worker(config: pytest.Config, given: dict[str, Any]) -> tuple[Path, Journal | None, int]:
    from ..faults.journal import Journal
    from ..trials.processes import die_with_parent

    # A worker on this machine may yet be in a container.
    if not os.path.isdir(given.get(WORKER_SCRATCH_KEY, "")):
        from ..execution.sandboxes.private_copy import remove_tree
        from .coverage_journal import JournalMerger
        from .remote import Courier

        scratch = _new_scratch()
        config.add_cleanup(lambda: remove_tree(scratch))
        config.pluginmanager.register(Courier(config, scratch), "gpudebug-courier")
        config.pluginmanager.register(JournalMerger(scratch))
        return scratch, None, 0
    # A worker that is stuck would never notice that its controller has gone.
    die_with_parent()
    return Path(given[WORKER_SCRATCH_KEY]), Journal(Path(given[WORKER_JOURNAL_KEY])), given[WORKER_LIFE_KEY]


def _as_only_process(config: pytest.Config, survives: bool) -> tuple[Path, Journal | None, int]:
    from ..faults.journal import journal_of

    if not config.pluginmanager.has_plugin("gpudebug-controller"):
        _check_folder(config)
        if survives and _SUPERVISED not in config.stash:
            _supervise(config, config.stash[SETTINGS].plan, is_starting=False)
        activate(config)
    if supervised := config.stash.get(_SUPERVISED, None):
        return supervised.scratch, journal_of(*supervised), supervised.life
    return config.pluginmanager.getplugin("gpudebug-controller").scratch, None, 0


def evidence_for(request: pytest.FixtureRequest) -> Evidence:
    """For one of our fixtures. If the test asks for it by name, nothing may have been set up for it."""
    from . import aids

    manager = request.config.pluginmanager
    if not manager.has_plugin(aids.NAME):
        collected(request.session)
    found: aids.Aids = manager.getplugin(aids.NAME)
    return found.evidence_for(request.node, str(request.fixturename))


def value_for(request: pytest.FixtureRequest, mode: str) -> object:
    """For the fixture of a mode."""
    from . import aids

    evidence_for(request)
    return request.config.pluginmanager.getplugin(aids.NAME).values.get(mode)


def _wants_warm_process(session: pytest.Session) -> bool:
    few = len(session.items) <= _MOST_TESTS_TO_WARM_UP_FOR
    return few or any("bisect" in plan_of(item).modes for item in session.items)


def _supervise(config: pytest.Config, plan: Plan, is_starting: bool) -> None:
    from ..faults.journal import Notices
    from ..trials import fork_safety, supervisor

    if supervisor.is_possible(config):
        scratch = _new_scratch()
        config.stash[_SUPERVISED] = _Supervised(scratch, 0)
        if config.pluginmanager.has_plugin("terminalreporter"):
            Notices(scratch).give("header")
        supervisor.supervise(config, scratch, fork=not fork_safety.find_fork_obstacle())
        _monitor_supervised(config, plan, is_starting)


def _check_folder(config: pytest.Config) -> None:
    from ..report import folder

    try:
        folder.check(config.stash[SETTINGS].directory)
    except folder.FolderError as error:
        raise pytest.UsageError(f"{error}. Move it, or choose another folder with --gpudebug-dir.") from None


def _new_scratch() -> Path:
    from ..trials import scratch_directory

    return scratch_directory.create_directory()
