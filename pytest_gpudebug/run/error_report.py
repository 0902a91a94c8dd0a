"""Adds a run-level error to report.json and its renderings when no pytest session is left to publish it."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path

import pytest

from ..evidence import Gathered
from ..failures import relative
from ..report import comparison, environment, folder, github, progress, record, renderings, rerun
from ..report.folder import Entry, Folder, FolderError, Record
from ..report.record_redaction import redact_record
from ..settings import EVIDENCE_ATTRIBUTE, START
from . import placeholder, secret_sources, watcher
from .filing import encoded
from .results import Results


def create_entry(config: pytest.Config, report: pytest.CollectReport) -> Entry:
    """`report` comes from `faults.lifecycle_errors`."""
    secret_sources.register_config_secrets(config)
    case, gathered = watcher.case_of(report), Gathered.load(getattr(report, EVIDENCE_ATTRIBUTE))  # type: ignore[arg-type]
    assert case
    finding = gathered.finding
    assert finding
    finding.notes += gathered.notes
    finding.facts |= gathered.facts
    invocation, paths = config.invocation_params, config.known_args_namespace.file_or_dir
    arguments, environ = list(map(str, invocation.args)), config.stash[START].environ
    command = rerun.command(case, arguments, paths, invocation.dir, finding.before, environ=environ)
    return record.entry(case, finding, None, str(config.rootpath), command)


def write_error(
    config: pytest.Config, report: pytest.CollectReport, entry: Entry, current_directory: Path | None
) -> Path | None:
    """Return the report's directory. `current_directory` has this run's report, if the run has written one."""
    if not (directory := current_directory or placeholder.get_output_directory(config)):
        return None
    if current_directory:
        run_record = redact_record(_add_entry(folder.read(directory), entry))
        _compare_with_baseline(config, run_record)
        folder.replace(directory / folder.REPORT, json.dumps(run_record, indent=1).encode() + b"\n")
        (directory / progress.NAME).unlink(missing_ok=True)
    else:
        placeholder.discard_previous_report(directory)
        with contextlib.closing(Folder(directory)) as output:
            directory = output.path
            output.attach(entry, "failure.txt", encoded(report.longreprtext))
            output.take(entry, Gathered.load(getattr(report, EVIDENCE_ATTRIBUTE)).files())
            run = {"began": Results().began, **environment.checkout(str(config.rootpath))}
            run_record = record.whole([entry], {entry["nodeid"]: "error"}, environment.of_tests([]), run)
            output.write(run_record, is_final=True)
    run_record = redact_record(run_record)
    renderings.write(run_record, directory)
    github.add_summary(run_record, relative(str(directory), str(config.invocation_params.dir)))
    return directory


def _add_entry(run_record: Record, entry: Entry) -> Record:
    run_record.pop("unfinished", None)
    # An xdist worker may have had the same error.
    entries = run_record["tests"] + [entry] * (entry["nodeid"] not in run_record["results"])
    results = {**run_record["results"], entry["nodeid"]: "error"}
    return run_record | record.whole(entries, results, run_record["environment"], run_record["run"])


def _compare_with_baseline(config: pytest.Config, run_record: Record) -> None:
    if run_record.get("baseline"):
        with contextlib.suppress(FolderError):
            baseline = folder.read_redacted(config.invocation_params.dir / run_record["run"]["baseline"]["folder"])
            run_record["baseline"] = comparison.of(baseline, run_record)
