"""Options and ini keys: declared, read and checked."""

from __future__ import annotations

import argparse
import os
import shutil
from pathlib import Path
from typing import Literal, NamedTuple

import pytest

from .defaults import DEFAULT_DIRECTORY
from .execution.sandboxes.spec import Permission, SandboxKind, SandboxSettings
from .modes import BUILT_IN, declaration
from .modes.declaration import words
from .paths import ExpansionError, expand_path
from .plans import GENERAL, Catalogue, Plan, parsed
from .stacks import runner

TRIAL_PLUGIN = "gpudebug-trial"
REPORT_ATTRIBUTE = "gpudebug_case"
EVIDENCE_ATTRIBUTE = "gpudebug_evidence"
REMOTE_ATTRIBUTE = "gpudebug_remote"
RESUME_VARIABLE = "PYTEST_GPUDEBUG_RESUME"
DEFAULT_BUDGET = 600.0

_TEXT_OR_LIST = ("gpudebug", "gpudebug_target")
_OPTIONS: dict[str, tuple[str, Literal["string", "float"], str]] = {
    "dir": ("DIR", "string", f"folder for report.json and the evidence (default: {DEFAULT_DIRECTORY})"),
    "baseline": ("DIR", "string", "an earlier run's report folder, to compare this run with"),
    "timeout": ("SECONDS", "float", "time limit for one test, also in native code (default: none)"),
    "python": ("PATH", "string", "another environment's Python, in which each cause's test is run again"),
    "budget": ("SECONDS", "float", f"time limit for all diagnosis in a run (default: {DEFAULT_BUDGET:g})"),
    "sandbox": (
        "KIND",
        "string",
        f"confinement of re-runs: {', '.join(SandboxKind)} (default: auto, the first that works)",
    ),
}
_LIST_OPTIONS = {
    "writable": ("PATH", "a file or directory that re-runs may really change"),
    "allow": (
        "WHAT[,WHAT]",
        "network: re-runs may connect to any service; native: the copy sandbox runs child processes and native code",
    ),
}


class Start(NamedTuple):
    environ: dict[str, str]
    sys_path: list[str]


class Settings(NamedTuple):
    catalogue: Catalogue
    plan: Plan
    """For a test with no marker."""
    directory: Path
    budget: float
    python: str | None
    """Of another environment."""
    baseline: Path | None
    sandbox: SandboxSettings

    @property
    def always_reports(self) -> bool:
        """Also if no test fails or keeps evidence."""
        return bool(self.plan.modes or self.baseline)


FIRST_IDS = "gpudebug_ids"
"""In the input of an xdist worker's new process: what its first one collected."""
START = pytest.StashKey[Start]()
SETTINGS = pytest.StashKey[Settings]()
RESUMED = pytest.StashKey[bool]()
TEST_FILES = pytest.StashKey[list[str]]()
PLAN = pytest.StashKey[Plan]()


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpudebug", "diagnosis of GPU and compiler failures")
    modes = "; ".join(f"{mode.name}: {mode.help}" for mode in BUILT_IN) + "; off: cancel earlier modes"
    group.addoption("--gpudebug", action="append", nargs="?", const="auto", metavar="MODE[,MODE]", help=modes)
    parser.addini("gpudebug", "default for --gpudebug")
    tables = (GENERAL, *(mode.settings for mode in BUILT_IN))
    known = "; ".join(f"{name}: {each.help}" for table in tables for name, each in table.items())
    text = f"a setting for every test, which also switches on its mode. {known}"
    group.addoption("--gpudebug-set", action="append", metavar="NAME=VALUE", help=text)
    parser.addini("gpudebug_set", "settings for every test, one NAME=VALUE to a line", "linelist")
    text = "docc's target, for calls that name none; several run each test once for each. Also spelled --target"
    group.addoption("--gpudebug-target", metavar="TARGET[,TARGET]", help=text)
    parser.addini("gpudebug_target", "default for --gpudebug-target")
    for name, (metavar, kind, text) in _OPTIONS.items():
        group.addoption(f"--gpudebug-{name}", metavar=metavar, help=text)
        parser.addini(f"gpudebug_{name}", f"default for --gpudebug-{name}", kind, "")
    for name, (metavar, text) in _LIST_OPTIONS.items():
        group.addoption(f"--gpudebug-{name}", action="append", metavar=metavar, help=text)
        parser.addini(f"gpudebug_{name}", f"values for --gpudebug-{name}, one to a line", "linelist")


def in_trial(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin(TRIAL_PLUGIN)


def early_plan(config: pytest.Config) -> Plan:
    """Before conftests have added their modes, and the command line has been parsed in full."""
    given = config.known_args_namespace
    return _run_plan(config, Catalogue(config, complete=False), given)


def read(config: pytest.Config) -> Settings:
    catalogue = Catalogue(config)
    plan = _run_plan(config, catalogue, config.option)
    directory = _folder(config, "dir") or config.invocation_params.dir / DEFAULT_DIRECTORY
    budget = _seconds(config, config.option, "budget") or DEFAULT_BUDGET
    given = config.option.gpudebug_baseline
    # An empty option cancels the ini file's, and so does `--gpudebug=off`.
    is_cancelled = config.option.gpudebug and not plan.modes if given is None else not given.strip()
    baseline = None if is_cancelled else _folder(config, "baseline")
    return Settings(catalogue, plan, directory, budget, _python(config), baseline, _read_sandbox_settings(config))


def same_seed(config: pytest.Config) -> list[str]:
    """The option that repeats this run's seed. pytest-randomly would pick another in each process."""
    seed = config.getoption("randomly_seed", None)
    return [f"--randomly-seed={seed}"] if isinstance(seed, int) else []


def plan_of(item: pytest.Item) -> Plan:
    return item.stash.get(PLAN, None) or item.config.stash[SETTINGS].plan


def read_markers(session: pytest.Session) -> bool:
    """Check the markers and fixtures of every test, and keep its plan on it. True if any test has its own."""
    settings, found = session.config.stash[SETTINGS], False
    for item in session.items:
        try:
            plan = settings.catalogue.for_item(item, settings.plan)
        except pytest.UsageError as error:
            if not hasattr(session.config, "workerinput"):
                raise
            # xdist shows a worker's UsageError as a crash of its own, without the message.
            report = pytest.CollectReport(item.nodeid, "failed", f"ERROR: {error}", [])
            session.config.hook.pytest_collectreport(report=report)
        else:
            if plan is not settings.plan:
                item.stash[PLAN], found = plan, True
    return found


def _run_plan(config: pytest.Config, catalogue: Catalogue, given: argparse.Namespace) -> Plan:
    modes, pairs = given.gpudebug, given.gpudebug_set
    for value in modes or ():
        is_path = "/" in value or "::" in value or (config.invocation_params.dir / value).exists()
        if is_path and catalogue.complete and not set(words(value)) <= {*catalogue.modes, "off"}:
            raise pytest.UsageError(f"--gpudebug took {value!r} for its mode. Name the mode: --gpudebug=auto {value}")
    plan = catalogue.nothing()
    if not modes:
        plan = catalogue.add(plan, _ini(config, "gpudebug"), {}, "gpudebug in the ini file")
    where = "gpudebug_set in the ini file"
    plan = catalogue.add(plan, (), _pairs(_ini(config, "gpudebug_set"), where), where)
    if targets := " ".join(_ini(config, "gpudebug_target")).strip():
        plan = catalogue.add(plan, (), {"target": targets}, "gpudebug_target in the ini file")
    plan = catalogue.add(plan, modes or (), {}, "--gpudebug")
    if modes and not plan.modes and given.gpudebug_timeout is None:
        # Unlike a marker, `--gpudebug=off` leaves nothing on.
        plan.settings["timeout"] = None
    else:
        plan.settings["timeout"] = _seconds(config, given, "timeout") or plan.settings["timeout"]
    plan = catalogue.add(plan, (), _pairs(pairs or [], "--gpudebug-set"), "--gpudebug-set")
    target = {} if given.gpudebug_target is None else {"target": given.gpudebug_target}
    return catalogue.add(plan, (), target, "--target or --gpudebug-target")


def _path(config: pytest.Config, name: str) -> tuple[str, Path]:
    """Return the expanded value of the option or ini key `name`, and the directory that it is relative to."""
    if path := (config.getoption(f"gpudebug_{name}") or "").strip():
        source, base = f"--gpudebug-{name}", config.invocation_params.dir
    else:
        path = " ".join(_ini(config, f"gpudebug_{name}")).strip()
        source, base = f"gpudebug_{name} in the ini file", config.rootpath
    return _expand_setting(config, path, source), base


def _expand_setting(config: pytest.Config, path: str, source: str) -> str:
    try:
        return expand_path(path)
    except ExpansionError as error:
        # The controller has validated it. A trial or a remote worker may lack the variable, and writes no report.
        if in_trial(config) or hasattr(config, "workerinput"):
            return path
        raise pytest.UsageError(f"{source}: {error}") from None


def _read_sandbox_settings(config: pytest.Config) -> SandboxSettings:
    kind = (config.option.gpudebug_sandbox or " ".join(_ini(config, "gpudebug_sandbox"))).strip().lower() or "auto"
    if kind not in ("auto", *SandboxKind):
        raise pytest.UsageError(f"--gpudebug-sandbox takes one of auto, {', '.join(SandboxKind)}, not {kind!r}")
    permissions = words(" ".join([*_ini(config, "gpudebug_allow"), *(config.option.gpudebug_allow or ())]))
    if unknown := set(permissions) - set(Permission):
        raise pytest.UsageError(f"--gpudebug-allow takes {' and '.join(Permission)}, not {min(unknown)!r}")
    sources = (
        (_ini(config, "gpudebug_writable"), config.rootpath, "gpudebug_writable in the ini file"),
        (config.option.gpudebug_writable or (), config.invocation_params.dir, "--gpudebug-writable"),
    )
    writable_paths = tuple(
        os.path.realpath(base / _expand_setting(config, path.strip(), source))
        for paths, base, source in sources
        for path in paths
        if path.strip()
    )
    return SandboxSettings(
        None if kind == "auto" else SandboxKind(kind), writable_paths, tuple(map(Permission, permissions))
    )


def _folder(config: pytest.Config, name: str) -> Path | None:
    given, base = _path(config, name)
    return Path(os.path.normpath(base / given)) if given else None


def _python(config: pytest.Config) -> str | None:
    given, base = _path(config, "python")
    if not given or in_trial(config):
        return None
    # Not resolved: a virtual environment's Python is a link to one without its packages.
    path = base / given
    if found := next(
        filter(None, map(shutil.which, map(str, (path, path / "bin/python", path / "Scripts/python", given)))), None
    ):
        return os.path.abspath(found)
    raise pytest.UsageError(f"--gpudebug-python: {given!r} is neither a program nor a virtual environment")


def _pairs(lines: list[str], where: str) -> dict[str, str]:
    pairs = {}
    for line in lines:
        name, equals, value = line.partition("=")
        if not equals:
            raise pytest.UsageError(f"{where} takes NAME=VALUE, not {line!r}")
        pairs[name.strip().lower().replace("-", "_")] = value.strip()
    return pairs


def _ini(config: pytest.Config, name: str) -> list[str]:
    try:
        value = runner.toml_list(config, name) if name in _TEXT_OR_LIST else None
        value = config.getini(name) if value is None else value
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise pytest.UsageError(f"{name} in the ini file: {error}") from None
    return list(map(str, value)) if isinstance(value, list) else [str(value)]


def _seconds(config: pytest.Config, given: argparse.Namespace, name: str) -> float | None:
    if (value := getattr(given, f"gpudebug_{name}")) is not None:
        return float(parsed(declaration.seconds, value, f"--gpudebug-{name}"))
    if value := " ".join(_ini(config, f"gpudebug_{name}")).strip():
        return float(parsed(declaration.seconds, value, f"gpudebug_{name} in the ini file"))
    return None
