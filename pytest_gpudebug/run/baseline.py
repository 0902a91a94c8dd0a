"""`--gpudebug-baseline`: the earlier report that a run is compared with, and never writes to."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import pytest

from ..failures import relative
from ..report import comparison, folder
from ..report.folder import REPORT, FolderError, Record
from ..settings import SETTINGS

_ASIDE = "latest"
_WAS_MISSING = pytest.StashKey[bool]()


def protect(config: pytest.Config, scratch: Path) -> None:
    """Before anything is written. If the baseline is the report folder, the new report goes into a folder inside."""
    chosen, sign = config.stash[SETTINGS], scratch / "no-baseline"
    assert chosen.baseline
    report = folder.named(chosen.baseline) / REPORT
    # A process that takes over after a crash must not take this run's own report for the baseline.
    config.stash[_WAS_MISSING] = sign.exists() or not os.path.exists(report)
    if config.stash[_WAS_MISSING]:
        with contextlib.suppress(OSError):
            sign.touch()
    elif report.resolve() == (chosen.directory / REPORT).resolve():
        config.stash[SETTINGS] = chosen._replace(directory=chosen.directory / _ASIDE)


def compare(config: pytest.Config, given: Path, record: Record) -> None:
    """Adds the comparison to the record, or why there is none."""
    path = folder.named(given)
    name = relative(str(path), str(config.invocation_params.dir))
    about = record["run"]["baseline"] = {"folder": name, "commit": None, "problem": None}
    if config.stash[_WAS_MISSING]:
        about["problem"] = f"no baseline: {name} has no {REPORT}, so nothing was compared"
        return
    try:
        old = folder.read_redacted(path)
        with folder.checked(path):
            record["baseline"] = comparison.of(old, record)
        about["commit"] = old.get("run", {}).get("commit")
    except FolderError as error:
        about["problem"] = f"error in the baseline, so nothing was compared: {error}"
