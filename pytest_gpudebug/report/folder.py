"""The report folder: report.json, its renderings and each failure's evidence. Only what we wrote is ever replaced."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..redaction import PLACEHOLDER, get_redactor, redact_nodeid, redact_text
from ..trials import events
from . import progress, shape
from .record_redaction import redact_entry, redact_record

VERSION = 1
TOOL = "pytest-gpudebug"
REPORT = "report.json"
MOST_BYTES_PER_LOG = 256 * 2**10
MOST_BYTES = 100 * 2**20
MAX_REPORT_BYTES = 512 * 2**20
MAX_CONTAINER_COUNT = 8_000_000
"""Of JSON objects and arrays. Each takes some 100 bytes of memory, and as few as 3 in the file."""
# Text on both sides of a cut is redacted with it, so that the cut does not hide a secret.
_REDACTION_MARGIN = 16 * 2**10
LOCK_NAME = ".gpudebug.lock"
RENDERING_NAMES = ("index.html", "summary.md")
# Goes before a name that the user has taken.
FALLBACK_PREFIX = "gpudebug-"
_SIGNATURE = re.compile(
    rb'(\xef\xbb\xbf)?(<!-- %b -->|<!doctype html>\s*<html.{,60}content="%b">)' % ((TOOL.encode(),) * 2)
)
_OWN_NAME = re.compile(r"(verdict|failure|(trial|graph|generated)-\d+)\.txt|repro\.py|bug-report\.md", re.IGNORECASE)
_EVIDENCE = re.compile(rf"({FALLBACK_PREFIX})?tests/[\w-]*-[0-9a-f]{{10}}(-\d+)?/")
_LEAVES = re.compile(r"^[/\\]|^\w:|(^|[/\\])\.\.($|[/\\])|\0")

Entry = dict[str, Any]
Record = dict[str, Any]


class FolderError(Exception):
    pass


def named(path: Path) -> Path:
    """The folder that a user means, who may have named its report."""
    return path.parent if path.name == REPORT else path


def read(folder: Path, needed: object = shape.RECORD) -> Record:
    """Paths that would leave the folder are left out."""
    path = folder / REPORT
    try:
        record: Record = json.loads(_read_within_limits(path))
    except OSError as error:
        raise FolderError(f"cannot read {path}: {error.strerror}") from None
    except MemoryError:
        raise FolderError(f"{path} is too large for the available memory") from None
    except (ValueError, RecursionError) as error:
        raise FolderError(f"{path} is not a gpudebug report, or is damaged: {error}") from None
    if not isinstance(record, dict) or record.get("tool") != TOOL:
        raise FolderError(f"{path} is not a gpudebug report")
    if (version := record.get("version")) != VERSION:
        advice = ", so upgrade pytest-gpudebug" * (isinstance(version, int) and version > VERSION)
        raise FolderError(f"{path} has format version {version!r}; this release reads {VERSION}{advice}")
    with checked(folder):
        if record.pop("unfinished", None) and not shape.flaw(record, needed):
            _check_size(folder / progress.NAME, events.size_of(folder / progress.NAME))
            record = progress.merged(record, folder)
        if flaw := shape.flaw(record, needed):
            raise FolderError(f"{path} is damaged: {flaw.lstrip('.')}")
        for entry in record["tests"]:
            entry["artifacts"] = [each for each in entry["artifacts"] if not leaves(each)]
            entry["evidence"] = None if leaves(entry.get("evidence") or "") else entry.get("evidence")
    return record


def read_redacted(folder: Path) -> Record:
    """For a record that is shown or compared: the report of an earlier release may contain secrets."""
    record = read(folder)
    with checked(folder):
        return redact_record(record)


def _read_within_limits(path: Path) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise FolderError(f"cannot read {path}: it is not a regular file")
    _check_size(path, status.st_size)
    data = path.read_bytes()
    if data.count(b"{") + data.count(b"[") > MAX_CONTAINER_COUNT:
        raise FolderError(f"{path} is too large: the limit is {MAX_CONTAINER_COUNT:,} JSON objects and arrays")
    return data


def _check_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_REPORT_BYTES:
        raise FolderError(f"{path} is too large: {byte_count:,} bytes, and the limit is {MAX_REPORT_BYTES >> 20} MiB")


@contextlib.contextmanager
def checked(*folders: Path) -> Iterator[None]:
    """For damage in the parts of a record that `shape` leaves open."""
    paths = " or ".join(str(each / REPORT) for each in folders)
    try:
        yield
    except MemoryError:
        raise FolderError(f"{paths} is too large for the available memory") from None
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RecursionError) as error:
        raise FolderError(f"{paths} is damaged: {error!r}") from None


def check(folder: Path) -> None:
    """Refuse a folder in which writing a report would destroy something, or cannot work."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir():
        raise FolderError(f"{existing} is a file, not a folder")
    if (folder / REPORT).is_symlink():
        raise FolderError(f"{folder / REPORT} is a link, which a new report would replace")
    if (folder / REPORT).exists():
        read(folder, shape.EVIDENCE)


def leaves(artifact: str) -> bool:
    """Whether a listed path would lead out of the folder, on any system."""
    return bool(_LEAVES.search(artifact))


def file_of(folder: Path, artifact: str) -> Path | None:
    """A listed file, if it is there and no link leads to it."""
    with contextlib.suppress(OSError, ValueError):
        # Resolving each whole path would take as long as copying the file.
        steps = itertools.accumulate(artifact.split("/"), os.path.join, initial=os.fspath(folder))
        *parents, own = (os.lstat(step).st_mode for step in itertools.islice(steps, 1, None))
        if not leaves(artifact) and all(map(stat.S_ISDIR, parents)) and stat.S_ISREG(own):
            return folder / artifact
    return None


def put(folder: Path, name: str, text: str) -> str:
    """Write a rendering, and return its name: another one if a file that is not ours has that."""
    for each in (name, FALLBACK_PREFIX + name):
        if not os.path.lexists(folder / each) or is_rendering(folder / each):
            replace(folder / each, text.encode(errors="backslashreplace"))
            return each
    raise FolderError(f"{folder / name} and {FALLBACK_PREFIX}{name} are not ours to replace")


def replace(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one, also if the disk is full."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_rendering(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with contextlib.suppress(OSError), path.open("rb") as file:
        return bool(_SIGNATURE.match(file.read(256)))
    return False


def _numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))


def unused(name: str, is_taken: Callable[[str], bool]) -> str:
    return next(itertools.filterfalse(is_taken, _numbered(name)))


class Folder:
    """Holds the folder's lock from the first write to the end of the run. It redacts all that it writes."""

    def __init__(self, path: Path) -> None:
        import filelock

        # If another run is writing here. Runs in containers can have one process id.
        for self.path in itertools.chain([path], (path / name for name in _numbered(f"run-{os.getpid()}"))):
            check(self.path)
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = filelock.FileLock(self.path / LOCK_NAME)
            with contextlib.suppress(filelock.Timeout):
                self._lock.acquire(blocking=False)
                break
        self._bytes = [0, 0]
        self._homes: dict[str, str] = {}
        self._generations: dict[str, int] = {}
        """By evidence directory, the redactor's generation at its first file."""
        self._remove_last_run()
        self._progress = events.Log(self.path / progress.NAME)

    def log_test(self, event: str, nodeid: str, **data: str) -> None:
        """Cheap enough for every test, which writing the record is not."""
        self._progress.write(event, nodeid=redact_nodeid(nodeid), **data)

    def log_entry(self, entry: Entry) -> None:
        self._progress.write("entry", entry=redact_entry(entry))

    def write(self, record: Record, is_final: bool) -> None:
        # A record is redacted when it is built, but a final one has later additions.
        record = redact_record(record) if is_final else {**record, "unfinished": True}
        self.path.mkdir(parents=True, exist_ok=True)
        replace(self.path / REPORT, json.dumps(record, indent=1).encode() + b"\n")
        if is_final:
            (self.path / progress.NAME).unlink(missing_ok=True)

    def attach(self, entry: Entry, name: str, data: bytes) -> None:
        """A log can lose its middle. Any other file is of use only whole."""
        redact_file, half = get_redactor().redact_file, MOST_BYTES_PER_LOG // 2
        if name.endswith(".txt") and len(data) > MOST_BYTES_PER_LOG:
            head = redact_file(name, data[: half + _REDACTION_MARGIN])[:half]
            tail = redact_file(name, data[-half - _REDACTION_MARGIN :])[-half:]
            data = head + b"\n[%d bytes left out]\n" % (len(data) - 2 * half) + tail
        else:
            data = redact_file(name, data)
        if self._has_room(entry, name, len(data)):
            self._bytes[entry["symptom"] is None] += len(data)
            self._list(entry, name).write_bytes(data)

    def copy(self, entry: Entry, name: str, file: Path) -> None:
        """From another report, whose own limits it has met."""
        self._list(entry, name).write_bytes(get_redactor().redact_file(name, file.read_bytes()))

    def redact_again(self, entry: Entry) -> None:
        """Remove from the evidence of `entry` the secrets that became known after it was written."""
        redactor, old_directory = get_redactor(), entry["evidence"]
        if self._generations.get(old_directory, redactor.generation) == redactor.generation:
            return
        if _evidence_name(redact_nodeid(entry["nodeid"])) not in old_directory:
            del self._homes[_get_entry_key(entry)]
        old_artifacts, entry["artifacts"] = entry["artifacts"], []
        for artifact in old_artifacts:
            if old_path := file_of(self.path, artifact):
                name = artifact.removeprefix(f"{old_directory}/")
                old_data, path = old_path.read_bytes(), self._list(entry, name)
                if (data := redactor.redact_file(name, old_data)) != old_data or path != old_path:
                    replace(path, data)
                if path != old_path:
                    self._remove_artifact(artifact)

    def _list(self, entry: Entry, name: str) -> Path:
        entry["evidence"] = self._home(entry)
        self._generations.setdefault(entry["evidence"], get_redactor().generation)
        artifact = f"{entry['evidence']}/{_redact_file_name(name)}"
        file = self.path / artifact
        if not os.path.isdir(parent := os.path.dirname(file)):
            os.makedirs(parent, exist_ok=True)
        entry["artifacts"] += [artifact] * (artifact not in entry["artifacts"])
        return file

    def _home(self, entry: Entry) -> str:
        """A new folder, since what an existing one holds is stale or the user's."""
        if (key := _get_entry_key(entry)) not in self._homes:
            tests = self.path / "tests"
            top = FALLBACK_PREFIX * (tests.is_symlink() or tests.is_file()) + tests.name
            name = f"{top}/{_evidence_name(redact_nodeid(entry['nodeid']))}"
            self._homes[key] = unused(name, lambda each: os.path.lexists(self.path / each))
        return self._homes[key]

    def take(self, entry: Entry, files: Mapping[str, Path]) -> None:
        """Copy in the files that a test's modes have written. A process that takes over the run needs them again."""
        for name, file in files.items():
            name = f"attached-{name}" if _OWN_NAME.fullmatch(name) else name
            if name.endswith(".txt") or self._has_room(entry, name, file.stat().st_size):
                self.attach(entry, name, file.read_bytes())
            if name in entry["dropped"]:
                file.unlink()

    def _has_room(self, entry: Entry, name: str, size: int) -> bool:
        # Tests that did not fail have a share of their own, so that they cannot crowd out a failure.
        if self._bytes[entry["symptom"] is None] + size <= MOST_BYTES:
            return True
        entry["dropped"] += [name] * (name not in entry["dropped"])
        return False

    def close(self) -> None:
        self._progress.close()
        self._lock.release(force=True)

    def _remove_last_run(self) -> None:
        entries = read(self.path, shape.EVIDENCE)["tests"] if (self.path / REPORT).exists() else []
        for artifact in (artifact for entry in entries for artifact in entry["artifacts"]):
            self._remove_artifact(artifact)
        for path in (self.path / f"{start}{name}" for name in RENDERING_NAMES for start in ("", FALLBACK_PREFIX)):
            if is_rendering(path):
                path.unlink()
        (self.path / progress.NAME).unlink(missing_ok=True)

    def _remove_artifact(self, artifact: str) -> None:
        if _EVIDENCE.match(artifact) and (file := file_of(self.path, artifact)):
            file.unlink()
            with contextlib.suppress(OSError):
                for folder in file.parents[: len(Path(artifact).parts) - 1]:
                    folder.rmdir()


def _get_entry_key(entry: Entry) -> str:
    return str(entry["nodeid"]) + (f"\0{entry['shard']}" if entry.get("shard") else "")


def _redact_file_name(name: str) -> str:
    return redact_text(name).replace(PLACEHOLDER, PLACEHOLDER.strip("[]"))


def _evidence_name(nodeid: str) -> str:
    """Short, safe on any file system, and different for ids that differ only in case."""
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", nodeid.partition("::")[2] or nodeid).strip("-")[:60]
    return f"{readable}-{hashlib.sha256(nodeid.encode(errors='surrogatepass')).hexdigest()[:10]}"
