"""Finds the secrets of a pytest run, and shares them between its processes.

They travel through a private file in the scratch directory. On a test report, other plugins would save them.
"""

from __future__ import annotations

import collections
import contextlib
import json
import os
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import pytest

from .. import redaction, secret_patterns
from ..settings import START, TRIAL_PLUGIN
from ..trials import events

LOG_NAME = "secrets.jsonl"

_INI_SETTING = re.compile(r"""^[ \t]*+([\w-]++)[ \t]*+=[ \t]*+["']?([^\s"'\[]++)""", re.MULTILINE)
_MAX_LOCAL_LENGTH, _MAX_DICT_LENGTH, _MAX_DICT_DEPTH = 4096, 100, 2
# A variable that has a new value in each passing test is generated, and would only fill the index.
_MAX_VALUES_PER_VARIABLE = 100


def register_config_secrets(config: pytest.Config) -> None:
    """Register the secrets of the initial environment, the options (with `addopts`) and the ini file."""
    redaction.get_redactor().add_secrets(_extract_from_config(config))


def _extract_from_config(config: pytest.Config) -> Iterator[str]:
    yield from redaction.extract_from_variables(config.stash[START].environ)
    yield from redaction.extract_from_variables(os.environ)
    for arguments in (config.invocation_params.args, config.getini("addopts")):
        yield from redaction.extract_from_arguments(list(map(str, arguments)))
    # By destination, which also covers short and abbreviated options.
    for name, option_value in vars(config.option).items():
        for value in option_value if isinstance(option_value, (list, tuple)) else [option_value]:
            if isinstance(value, str):
                yield from redaction.extract_from_setting(name, value)
    with contextlib.suppress(OSError):
        text = config.inipath.read_text("utf-8", "replace") if config.inipath else ""
        yield from _extract_from_locals(dict(_INI_SETTING.findall(text)))


def _extract_from_locals(variables: Mapping[str, object], depth: int = _MAX_DICT_DEPTH) -> Iterator[str]:
    for name, value in variables.items():
        if type(value) is dict and depth and len(value) <= _MAX_DICT_LENGTH:
            entries = {key: entry for key, entry in value.items() if type(key) is str}
            yield from _extract_from_locals(entries, depth - 1)
        elif type(value) is str and len(value) <= _MAX_LOCAL_LENGTH:
            secrets = [value[start:end] for start, end in secret_patterns.find_secret_spans(value)]
            secrets += [value] * secret_patterns.is_secret_literal(name, value)
            # Test data such as `password="incorrect"` must not remove that word from every output.
            yield from (secret for secret in secrets if len(secret) >= 12 or secret_patterns.is_random_text(secret))


class SecretScanner:
    """For a process that runs tests. `write_event` receives each test alias, and each secret not in `known_values`."""

    def __init__(self, write_event: Callable[..., None], known_values: Iterable[str] = ()) -> None:
        self._write_event, self._redactor = write_event, redaction.get_redactor()
        self._variables: dict[str, str] = {}
        self._secret_names: set[str] = set()
        self._variable_count = -1
        self._value_counts: collections.Counter[str] = collections.Counter()
        self._written_values = set(known_values)

    def scan_item(self, item: pytest.Item) -> None:
        """Before the test starts, give it an alias if its id contains a secret."""
        if not (callspec := getattr(item, "callspec", None)):
            return
        # A scan must never change a test's outcome, whatever its fixtures have replaced.
        with contextlib.suppress(Exception):
            self._scan_environment(is_exhaustive=False)
            parameters = {name: value for name, value in callspec.params.items() if secret_patterns.classify_name(name)}
            self._add_secrets(_extract_from_locals(parameters))
            if spans := self._redactor.find_spans(item.nodeid):
                # Unlike a counter, the indices are the same in every shard, selection and order of the tests.
                indices = [str(index) for _, index in sorted(callspec.indices.items())]
                suffix = ".".join(indices if len(set(indices)) > 1 else indices[:1])
                alias = redaction.replace_spans(item.nodeid, spans, f"[redacted#{suffix}]")
                self._write_event("alias", nodeid=item.nodeid, alias=alias)

    def scan_phase(self, error: BaseException | None) -> None:
        """At the end of a test phase, while the fixtures' variables are still set."""
        with contextlib.suppress(Exception):
            self._scan_environment(is_exhaustive=error is not None)
            visited_ids = set()
            while error is not None and id(error) not in visited_ids:
                visited_ids.add(id(error))
                # pytest prints these as arguments, and with --showlocals.
                for frame, _ in traceback.walk_tb(error.__traceback__):
                    self._add_secrets(_extract_from_locals(frame.f_locals))
                error = error.__cause__ or error.__context__

    def _scan_environment(self, is_exhaustive: bool) -> None:
        # Reading every variable would be a measurable part of a passing test.
        variable_count = len(os.environ) - ("PYTEST_CURRENT_TEST" in os.environ)
        is_resized, self._variable_count = variable_count != self._variable_count, variable_count
        for name in list(os.environ if is_exhaustive or is_resized else self._secret_names):
            if (value := os.environ.get(name)) is None or value == self._variables.get(name):
                continue
            if is_exhaustive or self._value_counts[name] < _MAX_VALUES_PER_VARIABLE:
                self._variables[name] = value
                if secrets := list(redaction.extract_from_variables({name: value})):
                    self._secret_names.add(name)
                    self._value_counts[name] += 1
                    self._add_secrets(secrets)

    def _add_secrets(self, values: Iterable[str]) -> None:
        if new_values := [value for value in values if value not in self._written_values]:
            self._written_values.update(new_values)
            self._redactor.add_secrets(new_values)
            self._write_event("secrets", values=new_values)


def create_scanner(config: pytest.Config) -> SecretScanner:
    """Return a scanner that writes to the run's secret log."""
    try:
        register_config_secrets(config)
        log = events.Log(_get_scratch_directory(config) / LOG_NAME)
    except Exception:
        # The disk may be full, or a fixture may have replaced `open`. Neither may change the test's outcome.
        return SecretScanner(lambda event, **data: register_events([{"event": event, **data}]))
    config.add_cleanup(log.close)
    return SecretScanner(log.write, list_inherited_secrets(config))


def list_inherited_secrets(config: pytest.Config) -> Iterable[str]:
    """The reporting process has these in its own environment, so they need not be written to disk."""
    get_plugin = config.pluginmanager.getplugin
    if get_plugin("gpudebug-courier"):
        return ()
    own_names = isolated_session.case.variables if (isolated_session := get_plugin(TRIAL_PLUGIN)) else ()
    environ = config.stash[START].environ
    return redaction.extract_from_variables({name: environ[name] for name in environ.keys() - own_names})


def _get_scratch_directory(config: pytest.Config) -> Path:
    get_plugin = config.pluginmanager.getplugin
    if isolated_session := get_plugin(TRIAL_PLUGIN):
        return Path(isolated_session.order["scratch"]).parent
    if owner := get_plugin("gpudebug-controller") or get_plugin("gpudebug-courier"):
        return Path(owner.scratch)
    return Path(vars(config)["workerinput"]["gpudebug_scratch"])


class SecretLogReader:
    def __init__(self, scratch_directory: Path) -> None:
        self._path, self._offset = scratch_directory / LOG_NAME, 0

    def read_new_lines(self) -> bytes:
        if events.size_of(self._path) <= self._offset:
            return b""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            data = file.read()
        # Another process may be in the middle of a line.
        data = data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        return data

    def register_new_events(self) -> None:
        register_lines(self.read_new_lines())


def register_lines(data: bytes) -> None:
    for line in data.splitlines():
        with contextlib.suppress(ValueError):
            register_events([json.loads(line)])


def register_events(logged_events: Iterable[Mapping[str, object]]) -> None:
    """Register what a `SecretScanner` has written. Other events are ignored."""
    redactor = redaction.get_redactor()
    for event in logged_events:
        match event:
            case {"event": "secrets", "values": list(values)}:
                redactor.add_secrets(values)
            case {"event": "alias", "nodeid": str(nodeid), "alias": str(alias)}:
                redactor.add_alias(nodeid, alias)
