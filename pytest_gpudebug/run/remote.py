"""xdist workers that share no files with the controller. They diagnose for themselves, and send all that they have."""

from __future__ import annotations

import base64
import json
import tempfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import pytest

from ..evidence import Gathered
from ..settings import EVIDENCE_ATTRIBUTE, REMOTE_ATTRIBUTE, REPORT_ATTRIBUTE
from . import secret_sources
from .casebook import Casebook
from .results import Results

VERDICTS = "gpudebug_verdicts"
# An absolute path, which no evidence file has.
_SECRET_LOG_KEY = f"/{secret_sources.LOG_NAME}"
_MOST_BYTES_OF_A_TEST = 32 * 2**20


class Courier:
    """In the worker. A test's own evidence goes with its report, so that a later crash cannot take it away."""

    def __init__(self, config: pytest.Config, scratch: Path) -> None:
        self._config, self._results, self.scratch = config, Results(), scratch
        self._secret_log = secret_sources.SecretLogReader(scratch)
        self._casebook = Casebook(config, scratch, True, self._results, scratch / "report-folder")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._results.add(report)
        self._casebook.add(report)
        if sent := getattr(report, EVIDENCE_ATTRIBUTE, None):
            gathered, files, room = Gathered.load(sent), {}, _MOST_BYTES_OF_A_TEST
            for name, path in sorted(gathered.files().items(), key=lambda each: each[1].stat().st_size):
                if (room := room - path.stat().st_size) >= 0:
                    files[name] = path.read_bytes()
                else:
                    gathered.notes.append(
                        f"{name} was dropped: a worker sends {_MOST_BYTES_OF_A_TEST >> 20} MiB for a test"
                    )
            setattr(report, EVIDENCE_ATTRIBUTE, gathered.dump())
            setattr(report, REMOTE_ATTRIBUTE, _pack(files))
        elif hasattr(report, REPORT_ATTRIBUTE):
            setattr(report, REMOTE_ATTRIBUTE, {})
        if lines := self._secret_log.read_new_lines():
            vars(report).setdefault(REMOTE_ATTRIBUTE, {}).update(_pack({_SECRET_LOG_KEY: lines}))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, exitstatus: int) -> None:
        try:
            self._casebook.solve(interrupted=exitstatus == pytest.ExitCode.INTERRUPTED)
            verdicts = [(entry, _pack(files)) for entry, files in self._casebook.export()]
            vars(self._config)["workeroutput"][VERDICTS] = json.dumps(verdicts)
        finally:
            self._casebook.close()


def unpack(report: pytest.TestReport, scratch: Path) -> None:
    """In the controller: register the worker's secrets, and give the report's evidence a folder here."""
    if packed_lines := getattr(report, REMOTE_ATTRIBUTE).get(_SECRET_LOG_KEY):
        secret_sources.register_lines(_decompress(packed_lines))
    if sent := getattr(report, EVIDENCE_ATTRIBUTE, None):
        gathered = Gathered.load(sent)
        gathered.folder = tempfile.mkdtemp(prefix="remote-", dir=scratch)
        for name, data in _unpacked(getattr(report, REMOTE_ATTRIBUTE)).items():
            (path := Path(gathered.folder, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        setattr(report, EVIDENCE_ATTRIBUTE, gathered.dump())
    # The terminal keeps every report until the end.
    setattr(report, REMOTE_ATTRIBUTE, {})


def adopt_verdicts(output: dict[str, Any], casebook: Casebook) -> None:
    for entry, files in json.loads(output[VERDICTS]):
        casebook.adopt(entry, _unpacked(files))


def _pack(files: dict[str, bytes]) -> dict[str, str]:
    return {name: base64.b64encode(zlib.compress(data, 1)).decode() for name, data in files.items()}


def _unpacked(files: dict[str, str]) -> dict[str, bytes]:
    """Only names that stay inside the folder."""
    inside = (name for name in files if not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts)
    return {name: _decompress(files[name]) for name in inside}


def _decompress(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))
