"""Withdraws a cause that the sandbox, and not the test, may have produced."""

from __future__ import annotations

import re

from .. import messages
from ..execution.sandboxes.spec import Denial, Operation
from .finding import Finding
from .inquiry import AS_WRITTEN, Inquiry, Verdict

_DENIAL_ERROR = re.compile(
    r"Permission denied|Read-only file system|Connection refused|Network is unreachable|failure in name resolution"
)
# A sandbox has its own inodes and file systems, so a held lock or a full disk is not there.
_ENVIRONMENT_ERROR = re.compile(r"\[Errno (11|16|18|26|28|122)]|\block(ed)?\b", re.IGNORECASE)
_MAX_NAMED_DENIALS = 3


def list_denials(inquiry: Inquiry) -> list[Denial]:
    """Return the denials of the baseline trial, or else of the others, which may have run other tests too."""
    if (baseline := inquiry.results.get(AS_WRITTEN)) and baseline.denials:
        return baseline.denials
    return list(dict.fromkeys(denial for result in inquiry.results.values() for denial in result.denials))


def may_have_changed_failure(inquiry: Inquiry) -> bool:
    """Return True if an access was denied, and the trials do not show that the failure is independent of it."""
    if not (denials := list_denials(inquiry)):
        return False
    verdicts = set(map(inquiry.verdict, list(inquiry.results)))
    if Verdict.SAME not in verdicts:
        return True
    failed = [result for switches, result in inquiry.results.items() if inquiry.fails(switches)]
    # Some trials pass under the same restrictions, so it is not those that fail the others.
    if Verdict.PASS in verdicts:
        # But a denial may be what lets the test pass alone.
        return (
            inquiry.passes(AS_WRITTEN)
            and bool(inquiry.result(AS_WRITTEN).denials)
            and not any(result.denials for result in failed)
        )
    # A denied child fails with the exit status that a real fault would give it.
    if any(denial.is_from_child for denial in denials):
        return True
    texts = (phase.get("text", "") for result in failed for phase in result.all("phase"))
    if any(denial.operation != Operation.BIND for denial in denials) and any(map(_DENIAL_ERROR.search, texts)):
        return True
    expected = messages.PATH_OR_ADDRESS.sub("", inquiry.failure.message)
    return all(
        result.failure and messages.PATH_OR_ADDRESS.sub("", result.failure.message) != expected for result in failed
    )


def qualify_finding(inquiry: Inquiry) -> None:
    """Make the finding of `inquiry` inconclusive if the sandbox may explain it, and name what was denied."""
    if (baseline := inquiry.results.get(AS_WRITTEN)) is None or not baseline.sandbox:
        return
    finding, denials = inquiry.finding, list_denials(inquiry)
    descriptions = list(dict.fromkeys(denial.format_description() for denial in denials))[:_MAX_NAMED_DENIALS]
    if any(denial.stops_trial for denial in baseline.denials):
        return
    is_environment_error = _ENVIRONMENT_ERROR.search(inquiry.failure.message)
    advice = f"trials ran in the {baseline.sandbox} sandbox; --gpudebug-sandbox=none runs them unconfined"
    if may_have_changed_failure(inquiry):
        outcome = f"failed with {baseline.failure}" if baseline.failure else baseline.reason or "passed"
        notes = [*descriptions[1:], f"in the {baseline.sandbox} sandbox the test {outcome}"]
        inquiry.finding = Finding("inconclusive", f"no cause could be tested: {descriptions[0]}", notes=notes)
        inquiry.ladder.clear()
    elif finding.cause in ("inconclusive", "not_compiler") and descriptions:
        finding.notes += descriptions
    elif finding.cause == "inconclusive" and inquiry.verdict(AS_WRITTEN) is Verdict.OTHER:
        finding.notes.append(advice)
    elif finding.cause == "flaky" and is_environment_error and not any(map(inquiry.fails, list(inquiry.results))):
        summary = "the test passes in the sandbox, which does not share the file locks and disks of its first run"
        inquiry.finding = Finding("inconclusive", summary, notes=[advice])
