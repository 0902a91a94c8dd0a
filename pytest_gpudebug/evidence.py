"""What modes, hooks and the test itself gather about one run of one test."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import hashlib
import itertools
import json
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from .diagnosis.finding import Finding
from .failures import relative
from .locations import Frame
from .messages import format_parameter
from .redaction import redact_text
from .serialization import convert_to_json


class OverBudget(pytest.fail.Exception):  # type: ignore[misc, name-defined]
    """A test passed, and broke a limit that one of its settings gives."""

    # As for pytest's own, so that the summary's line has room for the message.
    __module__ = "builtins"

    def __init__(self, finding: Finding) -> None:
        super().__init__("\n".join([finding.summary, *finding.notes]), pytrace=False)
        self.finding = finding


class RanksDisagree(OverBudget):
    """A test passed, though its ranks made calls that do not match."""

    __module__ = "builtins"


@dataclass
class Gathered:
    """The part of the evidence that leaves the test's process."""

    folder: str | None = None
    notes: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    finding: Finding | None = None
    keep: bool = False
    outcome: str = "passed"
    """What became of the test, if it did not fail."""
    parameter_texts: list[str] = field(default_factory=list)
    """The test's parameter values that occur in its error message. Grouping ignores them."""

    def files(self) -> dict[str, Path]:
        paths = sorted(Path(self.folder).rglob("*")) if self.folder else []
        return {path.relative_to(str(self.folder)).as_posix(): path for path in paths if path.is_file()}

    def dump(self) -> str:
        data = convert_to_json(self)
        if self.finding:
            data["finding"]["files"] = {
                name: base64.b64encode(file).decode() for name, file in self.finding.files.items()
            }
        return json.dumps(data)

    @classmethod
    def load(cls, text: str) -> Gathered:
        data = json.loads(text)
        if fields := data["finding"]:
            files = {name: base64.b64decode(encoded) for name, encoded in fields["files"].items()}
            data["finding"] = Finding(**{**fields, "files": files})
        return cls(**data)


def folder_of(scratch: Path, nodeid: str) -> Path:
    """The evidence that a test had written when its process ended, or a new folder."""
    prefix = _prefix(nodeid)
    return next(scratch.glob(f"{prefix}*"), None) or Path(tempfile.mkdtemp(prefix=prefix, dir=scratch))


def _prefix(nodeid: str) -> str:
    return f"evidence-{hashlib.sha256(nodeid.encode(errors='surrogatepass')).hexdigest()[:16]}-"


class Evidence:
    """It reaches the report if the test fails, or after `keep()`."""

    def __init__(self, item: pytest.Item, settings: Mapping[str, Any], scratch: Path) -> None:
        self.item, self.settings, self._scratch = item, settings, scratch
        self.gathered = Gathered()
        self.facts = self.gathered.facts
        """Plain data for report.json, under the name of the mode that found it."""
        self.failed = self.is_explained = False
        self.explainers: list[Callable[[BaseException], None]] = [self._record_parameters]
        self.stoppers: list[Callable[[], object]] = []
        self.checks: list[Callable[[], Finding | None]] = []
        self.last_checks: list[Callable[[], Finding | None]] = []
        self.may_fail_last = False

    def folder(self) -> Path:
        if self.gathered.folder is None:
            self.gathered.folder = tempfile.mkdtemp(prefix=_prefix(self.item.nodeid), dir=self._scratch)
        return Path(self.gathered.folder)

    def path(self, name: str) -> Path:
        """A new path in the test's evidence, for a file or a folder. Its name is safe on any system."""
        safe = Path(re.sub(r"[^\w.-]+", "-", redact_text(name)).strip(".-") or "file")
        stem, suffix = safe.stem[:50], safe.suffix[:10]
        taken = {path.name.lower() for path in self.folder().iterdir()}
        names = (f"{stem}{f'-{number}' * (number > 1)}{suffix}" for number in itertools.count(1))
        return self.folder() / next(each for each in names if each.lower() not in taken)

    def attach(self, name: str, data: str | bytes) -> None:
        self.path(name).write_bytes(data.encode(errors="backslashreplace") if isinstance(data, str) else data)

    def note(self, text: str) -> None:
        """A line for the verdict."""
        self.gathered.notes += [text] * (text not in self.gathered.notes)

    def blame(self, finding: Finding, place: Frame | None = None) -> None:
        """Name what made the test fail. It must have been seen to, since a wrong cause is worse than none."""
        if place:
            finding.file, finding.line = self.relative(place[0]), place[1]
        if finding.files:
            # A full disk must not cost the finding.
            with contextlib.suppress(OSError):
                for name, data in finding.files.items():
                    self.attach(name, data)
            finding = dataclasses.replace(finding, files={})
        if self.gathered.finding is None:
            self.gathered.finding = finding
        else:
            self.note(finding.summary)

    def keep(self) -> None:
        self.gathered.keep = True

    def on_failure(self, explain: Callable[[BaseException], None]) -> None:
        """Called with the test's first error, before its fixtures are torn down."""
        self.explainers.append(explain)

    def on_end(self, stop: Callable[[], object]) -> None:
        """Called as soon as the test's body has ended or its set-up has failed, before pytest makes a report."""
        self.stoppers.append(stop)

    def on_pass(self, check: Callable[[], Finding | None]) -> None:
        """Called when the test's body has passed. A finding fails the test, with the symptom `budget`."""
        self.checks.append(check)

    def on_done(self, check: Callable[[], Finding | None], may_fail: bool) -> None:
        """Called after the teardown, whatever the outcome. With `may_fail`, a finding fails a test that has passed."""
        self.last_checks.append(check)
        self.may_fail_last |= may_fail

    def _record_parameters(self, error: BaseException) -> None:
        if callspec := getattr(self.item, "callspec", None):
            # The error or a parameter may have a `__str__` that raises.
            with contextlib.suppress(Exception):
                message, texts = str(error), set(format_parameter(list(callspec.params.values())))
                self.gathered.parameter_texts = sorted(text for text in texts if text in message)

    def relative(self, file: str) -> str:
        return relative(file, str(self.item.config.rootpath))

    def at(self, place: Frame | None) -> str:
        return f" at {self.relative(place[0])}:{place[1]}" if place else ""
