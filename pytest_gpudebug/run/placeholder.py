"""Replaces the previous report from the start of a run, so that a SIGKILL cannot leave it as this run's result.

Usage errors appear as late as the end of collection, so the previous files move to a backup until the run is known to
report. All state is on disk, because a later process of the run may be the one that decides.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

import pytest

from ..defaults import DEFAULT_DIRECTORY
from ..paths import ExpansionError, expand_path
from ..report import folder, progress, shape
from ..report.folder import FALLBACK_PREFIX, LOCK_NAME, RENDERING_NAMES, REPORT, FolderError, is_rendering
from ..settings import SETTINGS

NODEID = "<startup>"
_BACKUP_PREFIX = ".gpudebug-previous-"
_SUMMARY = "the run was killed during startup or collection, or has not finished them yet"
# The run reports an unusable directory when it opens it.
_DIRECTORY_ERRORS = (OSError, FolderError)
_RENDERING_NAMES = [prefix + name for name in RENDERING_NAMES for prefix in ("", FALLBACK_PREFIX)]


def get_output_directory(config: pytest.Config) -> Path | None:
    """Return the directory of this run's report, also before conftests are loaded. None if the run writes none."""
    options = config.known_args_namespace
    if any(getattr(options, name, False) for name in ("collectonly", "help", "version")):
        return None
    if SETTINGS in config.stash:
        directory, baseline = config.stash[SETTINGS].directory, config.stash[SETTINGS].baseline
    else:
        try:
            directory = _get_path_option(config, "dir") or config.invocation_params.dir / DEFAULT_DIRECTORY
            baseline = _get_path_option(config, "baseline")
        except (ExpansionError, TypeError, ValueError, pytest.UsageError):
            return None
    is_baseline = baseline and folder.named(baseline).resolve() == directory.resolve()
    return directory / "latest" if is_baseline and (directory / REPORT).exists() else directory


def _get_path_option(config: pytest.Config, name: str) -> Path | None:
    value, base = getattr(config.known_args_namespace, f"gpudebug_{name}"), config.invocation_params.dir
    if value is None or (name == "dir" and not value.strip()):
        value, base = config.getini(f"gpudebug_{name}"), config.rootpath
    return Path(os.path.normpath(base / expand_path(value.strip()))) if value.strip() else None


def install_placeholder(directory: Path) -> None:
    if not (directory / REPORT).exists():
        return
    with contextlib.suppress(*_DIRECTORY_ERRORS), _lock_directory(directory):
        folder.check(directory)
        backup = directory / f"{_BACKUP_PREFIX}{len(_list_backups(directory)):06}"
        backup.mkdir()
        try:
            os.link(directory / REPORT, backup / REPORT)
        except OSError:
            shutil.copy2(directory / REPORT, backup / REPORT)
        _write_placeholder(directory, [])
        for name in (*(name for name in _RENDERING_NAMES if is_rendering(directory / name)), progress.NAME):
            if (directory / name).exists():
                (directory / name).rename(backup / name)


def restore_previous_report(directory: Path) -> None:
    if _list_backups(directory):
        with contextlib.suppress(*_DIRECTORY_ERRORS), _lock_directory(directory):
            backup = _list_backups(directory)[-1]
            if _is_placeholder(directory):
                for path in backup.iterdir():
                    path.replace(directory / path.name)
            shutil.rmtree(backup)


def discard_previous_report(directory: Path) -> None:
    """The placeholder takes over the previous evidence files, which `Folder` deletes when it opens `directory`."""
    if not _list_backups(directory):
        return
    with contextlib.suppress(*_DIRECTORY_ERRORS), _lock_directory(directory):
        artifacts = []
        for backup in _list_backups(directory):
            with contextlib.suppress(FolderError):
                entries = folder.read(backup, shape.EVIDENCE)["tests"]
                artifacts += [artifact for entry in entries for artifact in entry["artifacts"]]
        if artifacts and _is_placeholder(directory):
            _write_placeholder(directory, artifacts)
        for backup in _list_backups(directory):
            shutil.rmtree(backup)


def _list_backups(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob(f"{_BACKUP_PREFIX}{'[0-9]' * 6}") if not path.is_symlink())


def _is_placeholder(directory: Path) -> bool:
    return [entry.get("summary") for entry in folder.read(directory, shape.EVIDENCE)["tests"]] == [_SUMMARY]


def _write_placeholder(directory: Path, artifacts: list[str]) -> None:
    # Built without `report.record`, whose imports would delay every start.
    culprit_keys = ("subsystem", "op", "part", "file", "line", "test", "rank", "source", "module")
    entry: dict[str, Any] = {
        **dict.fromkeys(("excerpt", "basis", "like", "group", "confirmed", "workaround", "precision", "evidence")),
        "nodeid": NODEID,
        "outcome": "error",
        "symptom": "crash",
        "failure": "unfinished run",
        "modes": [],
        "cause": "startup",
        "summary": _SUMMARY,
        "culprit": {**dict.fromkeys(culprit_keys), "backward": False},
        "ladder": {},
        "facts": {},
        "notes": [],
        "trials": [],
        "artifacts": artifacts,
        "dropped": [],
        "rerun": "",
    }
    record = {"version": folder.VERSION, "tool": folder.TOOL, "run": {"counts": {"error": 1}}, "environment": {}}
    record |= {"groups": [], "tests": [entry], "results": {NODEID: "error"}}
    folder.replace(directory / REPORT, json.dumps(record, indent=1).encode() + b"\n")


def _lock_directory(directory: Path) -> contextlib.AbstractContextManager[object]:
    """Raises `TimeoutError`, an `OSError`, if another run is writing its report to `directory`."""
    import filelock

    return filelock.FileLock(directory / LOCK_NAME).acquire(blocking=False)
