"""Which modes and settings a test gets: those of the run, then of its module, class, markers and fixtures."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import pytest

from .modes import BUILT_IN, Mode, Setting, Variable, declaration
from .modes.auto import DIAGNOSING
from .modes.declaration import words
from .packages import is_installed
from .stacks import runner

MARKERS = ("compile_bisect", "gpudebug")
EVIDENCE_FIXTURE = "gpudebug"

# These belong to no mode.
GENERAL = {
    "timeout": Setting(declaration.seconds, None, "the time limit for one test"),
    "gpus_per_worker": Setting(declaration.count, None, "how many GPUs an xdist worker sees; 0 is all"),
}


class Plan(NamedTuple):
    modes: dict[str, Mode]
    settings: dict[str, Any]
    """Every known setting, with its default if it was not given."""
    has_fixture: bool = False
    is_exempt: bool = False
    """It is marked "off", and so is never run again, not even as an earlier test."""

    @property
    def is_watched(self) -> bool:
        return bool(self.modes) or self.has_fixture or self.survives

    @property
    def survives(self) -> bool:
        return bool(self.settings["timeout"]) or any(mode.survives for mode in self.modes.values())

    @property
    def diagnoses(self) -> bool:
        return not DIAGNOSING.isdisjoint(self.modes)

    @property
    def variables(self) -> list[Variable]:
        return [variable for mode in self.modes.values() for variable in mode.variables(self.settings)]


class Catalogue:
    """The modes that this run knows. Until it is `complete`, an unknown name may yet come from a conftest."""

    def __init__(self, config: pytest.Config, complete: bool = True) -> None:
        self.complete = complete
        self.modes: dict[str, Mode] = {}
        self._settings: dict[str, tuple[str | None, Setting]] = {name: (None, each) for name, each in GENERAL.items()}
        added = (mode for modes in reversed(config.hook.pytest_gpudebug_modes()) for mode in modes)
        for mode in (*BUILT_IN, *added):
            if taken := {mode.name} & {*self.modes, "off"} or mode.settings.keys() & self._settings.keys():
                raise pytest.UsageError(f"the gpudebug mode {mode.name!r} reuses the name {min(taken)!r}")
            self.modes[mode.name] = mode
            self._settings.update({name: (mode.name, each) for name, each in mode.settings.items()})
        self._fixtures = {mode.fixture: mode.name for mode in self.modes.values() if mode.fixture}
        self._varying = {mode.varies: mode.fixture for mode in self.modes.values() if mode.varies and mode.fixture}

    def nothing(self) -> Plan:
        return Plan({}, {name: each.default for name, (_, each) in self._settings.items()})

    def add(self, plan: Plan, names: Iterable[object], given: Mapping[str, Any], where: str) -> Plan:
        """A setting also switches on its mode, so that none is given in vain."""
        modes, settings = set(plan.modes), dict(plan.settings)
        for name in (word for value in names for word in words(value)):
            if name == "off":
                modes, settings = set(), {**self.nothing().settings, "timeout": settings["timeout"]}
            elif name in self.modes:
                modes.add(name)
            elif self.complete:
                raise pytest.UsageError(f"{where}: unknown mode {name!r}. The modes are: {', '.join(self.modes)}, off")
        for key, value in given.items():
            if key in self._settings:
                owner, setting = self._settings[key]
                # A conftest may yet add to what is allowed there.
                unset = (value is None and setting.default is None) or (key in self._varying and not self.complete)
                new = None if unset else parsed(setting.parse, value, f"{where}: {key}")
                settings[key] = {**settings[key], **new} if isinstance(setting.default, dict) and new else new
                modes.update([owner] if owner else ())
            elif self.complete:
                known = ", ".join(self._settings)
                raise pytest.UsageError(f"{where}: unknown setting {key!r}. The settings are: {known}")
        for name in modes - plan.modes.keys():
            if missing := missing_package(self.modes[name]):
                install = self.modes[name].install or missing
                raise pytest.UsageError(f"{where}: the mode {name!r} needs {missing}: pip install {install}")
        # In the catalogue's order, so that the way in which aids nest does not depend on how they were named.
        return plan._replace(
            modes={name: each for name, each in self.modes.items() if name in modes}, settings=settings
        )

    def for_item(self, item: pytest.Item, plan: Plan) -> Plan:
        for mark in (mark for node in item.listchain() for mark in node.own_markers if mark.name in MARKERS):
            where = f"@pytest.mark.{mark.name} on {item.nodeid}"
            if mark.name == "gpudebug":
                names = mark.args or ["auto"] * (mark.kwargs.keys() <= {"timeout"})
            elif mark.args:
                raise pytest.UsageError(f"{where} takes no positional arguments, only settings such as timeout")
            else:
                names = ["bisect"]
            plan = self.add(plan, names, mark.kwargs, where)
            says_off = plan.is_exempt or any("off" in words(name) for name in names)
            plan = plan._replace(is_exempt=says_off and not plan.diagnoses)
        for name in getattr(item, "fixturenames", ()):
            if (name in self._fixtures or name == EVIDENCE_FIXTURE) and not _is_overridden(item, name):
                plan = self.with_fixture(plan, name, item)
        params = item.callspec.params if hasattr(item, "callspec") else {}
        for key, name in self._varying.items():
            if name in params and (not _is_overridden(item, name) or params[name] in (plan.settings[key] or ())):
                plan = self.add(plan, (), {key: params[name]}, f"the parameter {name} of {item.nodeid}")
        return plan

    def parametrize(self, metafunc: pytest.Metafunc, plan: Plan) -> None:
        """One test for each value of a setting that has several."""
        if any(mark.name in MARKERS for mark in metafunc.definition.iter_markers()):
            # A bad marker is reported once all are read.
            with contextlib.suppress(pytest.UsageError):
                plan = self.for_item(metafunc.definition, plan)
        for key, name in self._varying.items():
            if len(values := plan.settings[key] or ()) > 1 and not runner.is_parametrized(metafunc, name):
                is_wanted = name in metafunc.fixturenames
                metafunc.fixturenames += [name] * (not is_wanted)
                metafunc.parametrize(name, values, indirect=is_wanted)

    def with_fixture(self, plan: Plan, name: str, item: pytest.Item) -> Plan:
        if name == EVIDENCE_FIXTURE:
            return plan._replace(has_fixture=True)
        return self.add(plan, [self._fixtures[name]], {}, f"the fixture {name} of {item.nodeid}")


def missing_package(mode: Mode) -> str | None:
    return next((name for name in mode.needs if not is_installed(name)), None)


def parsed(parse: Callable[[Any], Any], value: object, where: str) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        shown = "" if isinstance(value, Mapping) or "{" in str(value) else f", not {value!r}"
        raise pytest.UsageError(f"{where} {error}{shown}") from None


def _is_overridden(item: Any, name: str) -> bool:
    """A project may have had a fixture or parameter of this name before it had the plugin."""
    *_, last = runner.definitions_of(item, name) or [None]
    return not getattr(getattr(last, "func", None), "__module__", "").startswith(__package__)
