"""The private names of pytest and coverage.py, which any release may drop. This loads with the plugin."""

from __future__ import annotations

import contextlib
import copy
import io
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import IO, Any, NoReturn

import pytest


def option_named(config: pytest.Config, name: str) -> Any:
    """As it was declared, or None."""
    groups = [config._parser._anonymous, *config._parser._groups]
    return next((option for group in groups for option in group.options if name in option.names()), None)


def toml_list(config: pytest.Config, name: str) -> list[object] | None:
    """pytest 9 has no type of key that takes both, and refuses or deprecates a list where text is declared."""
    # The table has had two names. Before pytest 9 its entries have no `value`, and `getini` lets a list through.
    table = vars(config).get("_inicfg") or vars(config).get("inicfg") or {}
    value = getattr(table.get(name), "value", None)
    return value if isinstance(value, list) else None


def is_parametrized(metafunc: pytest.Metafunc, name: str) -> bool:
    """So far: by a marker, a fixture or another plugin."""
    return any(name in call.params for call in metafunc._calls)


def definitions_of(item: Any, fixture: str) -> list[Any]:
    """The last overrides the others."""
    return list(item._fixtureinfo.name2fixturedefs.get(fixture) or ())


def fixtures_used_by(item: pytest.Item) -> set[str]:
    """Also those that it asked for by name."""
    return set(getattr(getattr(item, "_request", None) or item, "fixturenames", ()))


def instance_of(item: pytest.Item) -> object:
    """Of its class, or None. `item.instance` would make one."""
    return vars(item).get("_instance")


def stdout_of(item: pytest.Item) -> str:
    """What was captured in the phases that have ended."""
    return "".join(text for _, stream, text in item._report_sections if stream == "stdout")


def skip(reason: str) -> NoReturn:
    """The summary names the test's line, and not one of ours."""
    raise pytest.skip.Exception(reason, _use_item_location=True)


def before_unittest_failure(item: Any, note: Callable[[Any], None]) -> None:
    """`note` gets the `sys.exc_info()` of each at once. pytest reports it only after `tearDown`."""

    def add(details: Any) -> None:
        note(details)
        type(item)._addexcinfo(item, details)

    if hasattr(item, "_addexcinfo"):
        item._addexcinfo = add


def capture_files(config: pytest.Config) -> Iterator[tuple[str, IO[str]]]:
    """The files with no name behind `stdout` and `stderr`, if pytest captures their descriptors."""
    capture = getattr(config.pluginmanager.getplugin("capturemanager"), "_global_capturing", None)
    for name in ("out", "err"):
        stream: Any = getattr(capture, name, None)
        if hasattr(stream, "targetfd"):
            yield f"std{name}", stream.tmpfile


def redirect_capture(config: pytest.Config, paths: dict[str, Path]) -> None:
    """Capture into `paths["stdout"]` and `paths["stderr"]`, which unlike pytest's unnamed files outlive a crash."""
    for name, captured in capture_files(config):
        with paths[name].open("w+b") as file:
            os.dup2(file.fileno(), captured.fileno(), inheritable=False)


def log_handlers(config: pytest.Config) -> dict[str, Any]:
    """By where they write: `report`, `log_cli` and `log_file`. There are none under `-p no:logging`."""
    plugin = config.pluginmanager.getplugin("logging-plugin")
    return {name: getattr(plugin, f"{name}_handler") for name in ("report", "log_cli", "log_file") if plugin}


def junit_address(nodeid: str, prefix: str | None) -> tuple[str, str]:
    """The `classname` and `name` of its testcase."""
    from _pytest.junitxml import bin_xml_escape, mangle_test_address

    *classes, name = mangle_test_address(nodeid)
    return ".".join([prefix, *classes] if prefix else classes), bin_xml_escape(name)


def tear_down(item: pytest.Item, following: pytest.Item | None) -> None:
    """The fixtures that are up and that `following` does not share."""
    item.session._setupstate.teardown_exact(following)


def temp_factory(config: pytest.Config) -> Any:
    """None under `-p no:tmpdir`."""
    return getattr(config, "_tmp_path_factory", None)


def use_basetemp(config: pytest.Config, folder: Path) -> None:
    temp_factory(config)._basetemp = folder


def keep_earlier_tmp_paths(config: pytest.Config, life: int) -> None:
    """pytest empties a base folder that it is given. Workers find each other through its parent."""
    factory = temp_factory(config)
    if (given := getattr(factory, "_given_basetemp", None)) and given.is_dir():
        beside = given.with_name(f"{given.name}-{life}")
        factory._given_basetemp = beside if hasattr(config, "workerinput") else given / f"process-{life}"


def starts(config: pytest.Config) -> list[Any]:
    """When the run began, as the summary and JUnit have it."""
    plugins = [vars(each) for each in config.pluginmanager.get_plugins() if hasattr(each, "__dict__")]
    found = (each.get(name) for name in ("_session_start", "suite_start") for each in plugins)
    return [start for start in found if hasattr(start, "perf_count")]


@contextlib.contextmanager
def muted(config: pytest.Config) -> Iterator[None]:
    """For a process whose results another has shown, or will."""
    with pytest.MonkeyPatch.context() as patch:
        if config.pluginmanager.has_plugin("terminalreporter"):
            patch.setattr(config.get_terminal_writer(), "_file", io.StringIO())
        yield


def get_early_worker_input() -> dict[str, Any] | None:
    """Return the `workerinput` of an xdist worker that is loading conftests. xdist sets it on `config` only later."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "__channelexec__":
        frame = frame.f_back
    # Once `config` exists, this is a nested `pytest.main()` in one of the worker's tests.
    return frame.f_globals.get("workerinput") if frame and "config" not in frame.f_globals else None


class CoverageCollector:
    """The in-memory data of a started `coverage.Coverage`. A point is a line or an arc, in the core's own encoding."""

    def __init__(self, coverage: Any) -> None:
        self._coverage, self._collector = coverage, coverage._collector
        # This copy decodes points with the collector's own code, and leaves the running tracers unchanged.
        self._exporter = copy.copy(self._collector)
        self._exporter.tracers, self._exporter._activity = [], lambda: True

    def get_points(self) -> dict[str, set[Any]]:
        return dict(self._collector.data)

    def get_context(self) -> str | None:
        context: str | None = self._collector.covdata._current_context
        return context

    def export_points(self, points_by_file: dict[str, set[Any]], destination: object) -> None:
        """Pass `points_by_file` to the `add_lines` or `add_arcs` of `destination`, with mapped file names."""
        exporter, file_tracers = self._exporter, self._collector.file_tracers
        exporter.data = {file: set(points) for file, points in points_by_file.items()}
        exporter.file_tracers = {file: file_tracers[file] for file in points_by_file if file in file_tracers}
        exporter.covdata = destination
        type(exporter).flush_data(exporter)

    def call_before_flush(self, callback: Callable[[], None]) -> None:
        flush_data = self._collector.flush_data

        def call_and_flush() -> object:
            callback()
            return flush_data()

        self._collector.flush_data = call_and_flush

    @contextlib.contextmanager
    def open_data(self) -> Iterator[Any]:
        """Yield the `CoverageData`, to add the data of other processes to it."""
        # Only those processes may have imported a measured module.
        self._coverage._warn_unimported_source = False
        context = self.get_context()
        try:
            yield self._collector.covdata
        finally:
            self._collector.covdata.set_context(context)
