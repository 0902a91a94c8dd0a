"""Describes a crash, timeout or exception outside tests as a failed collection report with a finding."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import traceback
from pathlib import Path
from typing import Any

import pytest

from .. import cases
from ..cases import Case
from ..diagnosis.finding import Finding
from ..evidence import Gathered
from ..failures import Failure, relative
from ..settings import EVIDENCE_ATTRIBUTE, REPORT_ATTRIBUTE
from . import dumps
from .death import Death, failure_of
from .journal import EXIT, TIMEOUT_KEY, Ending, Journal, get_collection_error_path

_REPORT_FIELDS = ("nodeid", "longrepr", "sections", REPORT_ATTRIBUTE, EVIDENCE_ATTRIBUTE)


def is_error(stage: dict[str, Any] | None, ending: Ending) -> bool:
    """Return True if `ending` is abnormal for a process in `stage`."""
    if not stage or ending.interrupted:
        return False
    if stage["name"] != EXIT or ending.limit is not None:
        return True
    status = ending.status or 0
    if status < 0:
        # Python ends itself with SIGINT after an unhandled KeyboardInterrupt.
        return status != -signal.SIGINT
    # `os._exit(session.exitstatus)` is a common way to skip a shutdown that hangs.
    return stage["statuses"] is not None and status not in (0, *(each % 256 for each in stage["statuses"]))


def create_crash_report(config: pytest.Config, journal: Journal) -> pytest.CollectReport:
    """Return the report of the stage in which the process of `journal` crashed or timed out."""
    stage, death = journal.stage.get(), Death(journal, str(config.rootpath))
    dump = journal.last_stacks(death.ending.status)
    failure = failure_of(death.ending, dump, stage["name"])
    if failure.symptom == "hang" and not failure.origin:
        # The main thread waits for another one, as it does for non-daemon threads at exit.
        failure = dataclasses.replace(failure, origin=dumps.find_only_user_line(dump))
    case = _create_case(config, stage, failure, death.ending.limit)
    sections = [(title.removesuffix(f" {stage['name']}"), text) for title, text in death.sections(stage["name"])]
    gathered = death.gathered(case, sections, is_second=False)
    if failure.symptom == "hang":
        gathered.finding = _create_finding(config, stage, failure, f"timed out after {death.ending.limit:g} s")
        gathered.finding.notes.append(f"the ini key {TIMEOUT_KEY} sets this timeout")
    else:
        gathered.finding = _create_finding(config, stage, failure, f"ended the process ({failure.kind})")
    return _create_report(case, gathered, dumps.without_noise(dump), sections)


def create_exception_report(config: pytest.Config, stage_name: str, error: BaseException) -> pytest.CollectReport:
    """Return the report of an exception that ends the run, such as one from the import of an initial conftest."""
    # pytest wraps a conftest's exception.
    error = cause if isinstance(cause := getattr(error, "cause", None), BaseException) else error
    stage, failure = {"name": stage_name}, Failure.from_exception(error, stage_name)
    finding = _create_finding(config, stage, failure, f"raised {failure.kind}")
    text = "".join(traceback.format_exception(error))
    return _create_report(_create_case(config, stage, failure, None), Gathered(finding=finding), text, [])


def save_collection_error(config: pytest.Config, journal: Journal, scratch_directory: Path) -> bool:
    """Save the error for the next process. Return False if it is not one collector's, or cannot be saved."""
    if "nodeid" not in (stage := journal.stage.get() or {}):
        return False
    path = get_collection_error_path(scratch_directory, stage["nodeid"], stage["path"])
    # xdist shows the reports of several workers once only if their texts are equal.
    if path.exists():
        return True
    with contextlib.suppress(OSError):
        report = create_crash_report(config, journal)
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps({name: getattr(report, name) for name in _REPORT_FIELDS}))
        draft.replace(path)
        return True
    return False


def load_report(path: Path) -> pytest.CollectReport:
    fields = json.loads(path.read_text())
    fields["sections"] = [tuple(section) for section in fields["sections"]]
    return pytest.CollectReport(outcome="failed", result=[], **fields)


def _create_case(config: pytest.Config, stage: dict[str, Any], failure: Failure, timeout_seconds: float | None) -> Case:
    return Case(
        nodeid=stage.get("nodeid") or f"<{stage['name']}>",
        path=stage.get("path") or _get_test_paths(config)[-1],
        name=stage.get("nodeid", "").partition("::")[2],
        params="",
        first=True,
        timeout=timeout_seconds,
        environ=cases.switches_in(os.environ),
        traces={"torch": ""},
        failure=failure,
    )


def _create_finding(config: pytest.Config, stage: dict[str, Any], failure: Failure, outcome: str) -> Finding:
    subject = f"collecting {stage['nodeid']}" if "nodeid" in stage else f"pytest's {stage['name']}"
    finding = Finding(stage["name"], f"{subject} {outcome}")
    if failure.origin:
        finding.file, finding.line = relative(failure.origin[0], str(config.rootpath)), failure.origin[1]
        finding.summary += f" at {finding.file}:{finding.line}"
    if "nodeid" not in stage:
        # The rerun command selects the same paths as this run.
        finding.before = [(path, "") for path in _get_test_paths(config)[:-1]]
    return finding


def _get_test_paths(config: pytest.Config) -> list[str]:
    directory = config.invocation_params.dir
    # Before the conftests are loaded, the values of their options look like paths too.
    arguments = config.getoption("file_or_dir", None) or config.known_args_namespace.file_or_dir
    paths = [str(directory / each) for each in arguments if os.path.exists(directory / each.partition("::")[0])]
    return paths or [str(directory)]


def _create_report(case: Case, gathered: Gathered, stacks: str, sections: list[Any]) -> pytest.CollectReport:
    assert gathered.finding
    attributes = {REPORT_ATTRIBUTE: json.dumps(case.dump()), EVIDENCE_ATTRIBUTE: gathered.dump()}
    text = f"{gathered.finding.summary}\n\n{stacks}".strip()
    return pytest.CollectReport(case.nodeid, "failed", text, [], sections, **attributes)
