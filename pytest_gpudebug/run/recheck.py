"""`gpudebug recheck`: whether a test still fails as a report says, in the exit codes of `git bisect run`."""

from __future__ import annotations

import itertools
import math
import os
import re
import tempfile
from pathlib import Path

from .. import interpreter, redaction
from ..cases import is_switch
from ..failures import MAX_DISPLAYED_LENGTH, Failure
from ..messages import MAX_MESSAGE_LENGTH, compute_signature_text
from ..paths import escape_path
from ..report import bisecting, folder, github, outcomes, rerun, shell_words, text
from ..report.folder import Entry, FolderError, Record
from ..trials import events
from ..trials.templates import Interpreter

PASSES, SAME, UNKNOWN = 0, 1, 125

_MOST_BYTES_SHOWN = 2000


def recheck(path: Path, nodeid: str, shard: str | None) -> tuple[int, str]:
    """The exit status, and why."""
    record = folder.read(path)
    failed = [each for each in record["tests"] if each["symptom"] and shard in (None, each.get("shard"))]
    if not (entry := _find_entry(failed, nodeid)):
        raise FolderError(f"{path} has no verdict for {nodeid}" + f" in the shard {shard}" * bool(shard))
    try:
        variables, args = _parsed(entry["rerun"])
    except shell_words.UnresolvedSecretError as error:
        return UNKNOWN, f"{entry['nodeid']} was not run: {error}"
    with tempfile.TemporaryDirectory(prefix="gpudebug-") as scratch:
        report, log = Path(scratch, "report"), Path(scratch, "output.txt")
        _run(entry, variables, args, _directory(record, entry), report, log)
        again = folder.read(report) if (report / folder.REPORT).exists() else {"tests": []}
        status, why = _judge(entry, again)
        # pytest's own output of a failed test may have secrets that only the test's process knew.
        if status == UNKNOWN and not any(each["symptom"] for each in again["tests"]):
            output = redaction.redact_text(events.tail_of(log, 4 * _MOST_BYTES_SHOWN))
            why += f"\n{output[-_MOST_BYTES_SHOWN:]}"
        return status, f"{entry['nodeid']} {why}"


def _find_entry(entries: list[Entry], nodeid: str) -> Entry | None:
    """`nodeid` is as the report has it, as it was printed, or as pytest has it, with its secrets."""
    if entry := next((each for each in entries if nodeid in (each["nodeid"], text.printable(each["nodeid"]))), None):
        return entry
    matches = [each for each in entries if _normalize_nodeid(each["nodeid"]) == _normalize_nodeid(nodeid)]
    return matches[0] if len({each["nodeid"] for each in matches}) == 1 else None


def _normalize_nodeid(nodeid: str) -> str:
    return redaction.PLACEHOLDER_PATTERN.sub(redaction.PLACEHOLDER, redaction.redact_text(nodeid))


def _directory(record: Record, entry: Entry) -> Path:
    """Where pytest was, in this checkout."""
    inside = outcomes.runs(record).get(entry.get("shard"), {}).get("directory")
    top = bisecting.top_of(Path.cwd())
    return top / inside if top and inside is not None and (top / inside).is_dir() else Path.cwd()


def _run(entry: Entry, variables: dict[str, str], args: list[str], directory: Path, report: Path, log: Path) -> None:
    args = [*args, "--gpudebug=auto", f"--gpudebug-dir={escape_path(report)}", "--gpudebug-baseline=", "--maxfail=0"]
    if not (outcomes.has_tested_cause(entry) and entry.get("trials")):
        # No trial's finding will be compared.
        args.append("--gpudebug-budget=0.001")
    ours = (github.SUMMARY_VARIABLE, github.ACTIONS_VARIABLE)
    environ = {name: value for name, value in os.environ.items() if name not in ours}
    # Python takes cached bytecode for fresh if two commits are checked out in one second and a file keeps its size.
    environ |= {**variables, "PYTHONDONTWRITEBYTECODE": "1"}
    with log.open("wb") as output:
        process = Interpreter(args, environ, directory, output=output)
        try:
            process.wait(math.inf)
        finally:
            process.stop()


def _parsed(command: str) -> tuple[dict[str, str], list[str]]:
    """A report comes from another machine, so it may start only pytest, and set only what steers the compilers.

    Returns the variables, and the arguments of the interpreter.
    """
    try:
        words = shell_words.split_command(command, os.environ)
    except ValueError:
        words = []
    settings = list(itertools.takewhile(re.compile(r"\w+=").match, words))
    words = words[len(settings) :]
    options = interpreter.parse_options(words[1:]) if words[:1] == ["python"] else ()
    program = ["python", *options, "-m", "pytest"] if options else ["pytest"]
    if words[: len(program)] != program or "\0" in command:
        raise FolderError(f"the report is damaged: this is no pytest command: {command}")
    assignments = (word.split("=", 1) for word in settings)
    variables = {name: value for name, value in assignments if is_switch(name) or name == rerun.ADDOPTS_VARIABLE}
    # `bisect` would also reduce the failure to a reproducer, at every commit.
    args = [word.replace("bisect", "auto") if word.startswith("--gpudebug=") else word for word in words]
    return variables, [*options, "-m", "pytest", *args[len(program) :]]


def _judge(entry: Entry, again: Record) -> tuple[int, str]:
    results = outcomes.of(again)
    # xdist adds the name of a test's group to its id.
    candidates = entry["nodeid"], entry["nodeid"].rpartition("@")[0]
    # The index in a redacted id may differ between commits, and an earlier release did not redact.
    nodeids = {_normalize_nodeid(each): each for each in results}
    normalized_candidates = (nodeids.get(_normalize_nodeid(each), "") for each in candidates)
    nodeid = next((each for each in (*candidates, *normalized_candidates) if each in results), "")
    if (outcome := results.get(nodeid)) == "passed":
        return PASSES, "passes"
    if not (found := outcomes.failures(again).get(nodeid)):
        return UNKNOWN, f"shows nothing: it {f'ended as {outcome}' if outcome else 'did not run'}"
    if not _is_same_failure(found[0], entry):
        return UNKNOWN, f"fails in another way: {found[0]['failure']}"
    op = entry["culprit"]["op"]
    if outcomes.has_tested_cause(entry) and (
        found[0]["cause"] != entry["cause"] or op not in (None, found[0]["culprit"]["op"])
    ):
        return UNKNOWN, f"fails with another cause: {text.headline(found[0])}"
    return SAME, f"fails the same way: {found[0]['failure']}"


def _is_same_failure(*entries: Entry) -> bool:
    failures = [_parse_failure(entry) for entry in entries]
    # A report has only the start of a long message. Where that ends, and within which word, depends on its numbers.
    truncated = [failure.message for failure in failures if len(failure.message) >= MAX_DISPLAYED_LENGTH]
    lengths = (len(compute_signature_text(message.rsplit(" ", 1)[0])) for message in truncated)
    max_length = min(lengths, default=MAX_MESSAGE_LENGTH)
    return len({(failure.symptom, failure.truncate_signature(max_length)) for failure in failures}) == 1


def _parse_failure(entry: Entry) -> Failure:
    """Without the location, since lines move between commits."""
    kind, _, message = redaction.redact_text(entry.get("failure") or "").partition(": ")
    return Failure(entry["outcome"], entry["symptom"], kind, message)
