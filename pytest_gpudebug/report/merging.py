"""One report from those of a run's shards."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import bisecting, comparison, folder, outcomes, renderings
from .folder import Entry, Folder, FolderError, Record
from .record import whole as whole_record


def merge(paths: Sequence[Path], out: Path) -> tuple[Record, Path]:
    """Returns the record, and where it is: inside `out` if a run is writing there."""
    inputs = {path.resolve(): path for path in paths}
    if inside := next((given for path, given in inputs.items() if out.resolve().is_relative_to(path)), None):
        raise FolderError(f"writing to {out} would change the input {inside}. Choose another folder with -o")
    records = [folder.read_redacted(path) for path in inputs.values()]
    shards: dict[str, dict[str, Any]] = {}
    for record, name in zip(records, _names(list(inputs)), strict=True):
        _add_shards(record, name, shards)
    with contextlib.closing(Folder(out)) as target, folder.checked(*inputs.values()):
        for path, record in zip(inputs, records, strict=True):
            for entry in record["tests"]:
                _copy_evidence(entry, path, target)
        whole = _joined(records, list(shards.values()))
        good = whole["run"].get("baseline", {}).get("commit")
        bisecting.add_commands(whole, target.path, bisecting.top_of(Path.cwd()), good)
        target.write(whole, is_final=True)
        renderings.write(whole, target.path)
    return whole, target.path


def _names(paths: list[Path]) -> list[str]:
    """Shards often have one name for their folder, under parents that differ."""
    if len({path.name for path in paths}) == len(paths):
        return [path.name for path in paths]
    common = os.path.commonpath(paths)
    return [(path.parent if path.parent != Path(common) else path).relative_to(common).as_posix() for path in paths]


def _add_shards(record: Record, name: str, shards: dict[str, dict[str, Any]]) -> None:
    """A report that was merged before keeps its shards."""
    run = record.get("run", {}) | ({"unfinished": record["unfinished"]} if "unfinished" in record else {})
    renamed = {}
    for shard in record.get("shards") or [{"name": name, "run": run, "environment": record.get("environment", {})}]:
        own = renamed[shard["name"]] = folder.unused(shard["name"], shards.__contains__)
        shards[own] = {**shard, "name": own}
    for entry in record["tests"]:
        entry["shard"] = renamed.get(entry.get("shard"), own)


def _copy_evidence(entry: Entry, source: Path, target: Folder) -> None:
    home, artifacts, missing = f"{entry['evidence']}/", entry["artifacts"], []
    entry |= {"evidence": None, "artifacts": []}
    for artifact in artifacts:
        if artifact.startswith(home) and (file := folder.file_of(source, artifact)):
            target.copy(entry, artifact.removeprefix(home).lstrip("/"), file)
        else:
            missing.append(artifact.removeprefix(home))
    if missing:
        entry["notes"].append(f"evidence that the shard's folder did not have: {', '.join(missing[:5])}")


def _joined(records: list[Record], shards: list[dict[str, Any]]) -> Record:
    entries = sorted((each for record in records for each in record["tests"]), key=lambda each: not each["symptom"])
    results = outcomes.worst(each for record in records for each in outcomes.of(record).items())
    run = _run([shard["run"] for shard in shards])
    whole = whole_record(entries, results, shards[0]["environment"], run) | {"shards": shards}
    if compared := [record["baseline"] for record in records if record.get("baseline")]:
        whole["baseline"] = comparison.joined(compared, set(outcomes.failures(whole)))
    return whole


def _run(runs: list[dict[str, Any]]) -> dict[str, Any]:
    def known(key: str) -> list[Any]:
        return [run[key] for run in runs if run.get(key) is not None]

    shared = {key: set(known(key)) for key in ("commit", "prefix", "directory", "sandbox")}
    return {
        "began": min(known("began"), default=None),
        "seconds": max(known("seconds"), default=0),
        "diagnosis_seconds": round(sum(known("diagnosis_seconds")), 2),
        **{key: values.pop() if len(values) == 1 else None for key, values in shared.items()},
        **({"baseline": known("baseline")[0]} if known("baseline") else {}),
    }
