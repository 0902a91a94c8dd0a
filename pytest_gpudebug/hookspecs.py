"""The hooks through which other plugins, and conftests, add modes and evidence."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import Evidence, Mode


def pytest_gpudebug_modes() -> Iterable[Mode]:
    """Return the modes that this plugin adds."""
    return ()


def pytest_gpudebug_failure(evidence: Evidence, error: BaseException) -> None:
    """A watched test has raised `error`, and its fixtures are still up. Add to its evidence."""
