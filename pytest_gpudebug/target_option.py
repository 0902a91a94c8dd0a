"""docc's spelling `--target`. It is never registered, since pytest then fails on any conftest that has its own."""

from __future__ import annotations

from typing import Any

import pytest

from .stacks import runner
from .stacks.docc import TARGETS

_THEIRS, _OURS = "--target", "--gpudebug-target"


def borrow(config: pytest.Config, args: list[str]) -> bool:
    """Once the first conftests are loaded: if none of them has the option, turn it into ours."""
    end = args.index("--") if "--" in args else len(args)
    places = [index for index, word in enumerate(args[:end]) if word.partition("=")[0] == _THEIRS]
    if not places or _owner(config):
        return False
    for index in places:
        args[index] = _OURS + args[index].removeprefix(_THEIRS)
    config.pluginmanager.register(_Handover(config), "gpudebug-target")
    return True


def of_project(config: pytest.Config) -> str | None:
    """The value of the project's own `--target`, if that is plainly docc's. `cuda` alone could mean anything."""
    if (option := _owner(config)) is None or (value := getattr(config.option, option.dest, None)) not in TARGETS:
        return None
    return (
        str(value)
        if any(name in ("sequential", "openmp") for name in (value, *(option.attrs().get("choices") or ())))
        else None
    )


class _Handover:
    """A conftest in a folder below may add the option while tests are collected, and then gets the value too."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def pytest_plugin_registered(self) -> None:
        if (given := getattr(self._config.option, "gpudebug_target", None)) and (option := _owner(self._config)):
            if len(given.replace(",", " ").split()) > 1:
                raise pytest.UsageError(
                    f"a conftest adds its own {_THEIRS}, which takes one value. For several, use {_OURS}"
                )
            setattr(self._config.option, option.dest, given.strip().lower())


def _owner(config: pytest.Config) -> Any:
    return runner.option_named(config, _THEIRS)
