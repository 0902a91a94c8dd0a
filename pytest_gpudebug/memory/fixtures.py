"""The fixtures that are up, as starts for chains of references."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import pytest

from ..stacks import runner
from ..stacks.torch.memory.roots import Start
from .holders import Root


class Fixtures:
    """It learns of each at its set-up. Of one that is older than the mode, it knows only what the test was given."""

    def __init__(self) -> None:
        self._wider: dict[pytest.FixtureDef[Any], None] = {}
        self._own: dict[str, pytest.FixtureDef[Any]] = {}

    def add(self, definition: pytest.FixtureDef[Any]) -> None:
        if definition.scope == "function":
            self._own[definition.argname] = definition
        else:
            self._wider[definition] = None

    def begin_test(self) -> None:
        self._wider = {each: None for each in self._wider if each.cached_result}
        self._own.clear()

    def starts(self, item: pytest.Item) -> Iterator[Start]:
        """A wider fixture that has ended with the test is still among its arguments."""
        scopes = {each.argname: f"{each.scope} fixture" for each in self._wider if each.argname not in self._own}
        up = {each.argname: each.cached_result[0] for each in (*self._wider, *self._own.values()) if each.cached_result}
        for name, value in {**up, **(getattr(item, "funcargs", None) or {})}.items():
            yield Start(name, value, Root.FIXTURE, scopes.get(name, "fixture"))
        for name, value in getattr(getattr(item, "callspec", None), "params", {}).items():
            yield Start(name, value, Root.FIXTURE, "parameter of the test")
        # Where `setUpClass` puts what it makes.
        if kind := getattr(item, "cls", None):
            yield Start(kind.__name__, kind, Root.FIXTURE, "the test's class")
        yield Start("self", runner.instance_of(item), Root.LOCAL, "the test's instance, which pytest keeps")

    def drop_own(self, item: pytest.Item) -> None:
        """pytest does so next, but only after it has sent the report that must carry the figures."""
        given = getattr(item, "funcargs", None) or {}
        given.update(dict.fromkeys(given.keys() & self._own.keys()))

    def wider_source(self) -> Iterator[tuple[str, range]]:
        """The file and lines of each. One may give a function that builds and keeps things on demand."""
        for definition in self._wider:
            if code := getattr(inspect.unwrap(definition.func), "__code__", None):
                yield code.co_filename, range(code.co_firstlineno, max(line or 0 for *_, line in code.co_lines()) + 1)
