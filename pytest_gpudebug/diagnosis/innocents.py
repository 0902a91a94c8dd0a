"""Failures that only show when compiled, and still are not a compiler bug: custom ops, counts, random numbers."""

from __future__ import annotations

import re

from ..stacks.torch import workarounds
from ..trials.spec import UNCOMPILED, Step, Switches
from .finding import Finding
from .inquiry import AS_WRITTEN, CONTROL, VALUES, Inquiry
from .observations import NAMES, named_nodes, seen

_OPCHECK = Switches(UNCOMPILED, probe="custom_ops")
_SAME_RANDOM_NUMBERS = AS_WRITTEN.with_option(workarounds.SAME_RANDOM_NUMBERS)
_OF_COUNTS = re.compile(r"(assert )?\d+ (not (less|greater)[a-z ]*|[<>!=]=?) \d+\b(?!\.)")
_CUSTOM_OP_FAULTS = {
    "schema": "changes or returns an input without declaring it",
    "fake": "has no fake implementation that matches the real one",
    "backward": "has a backward that cannot be traced",
}


def custom_op(inquiry: Inquiry) -> Finding | None:
    if not inquiry.result(AS_WRITTEN).steps("custom_op"):
        return None
    for check in inquiry.result(_OPCHECK).all("opcheck"):
        # An op that only the backward pass calls leaves the graph with the op whose backward that is.
        steps = (Step("custom_op", check["op"]), Step.every("custom_op"))
        if proof := next(filter(inquiry.passes, (Switches(off=(step,), breaks=True) for step in steps)), None):
            file, line = check["site"] or (None, None)
            return Finding(
                "custom_op",
                f"the custom op {check['op']}{inquiry.at(file, line)} {_CUSTOM_OP_FAULTS[check['fault']]}",
                subsystem=check["fault"],
                op=check["op"],
                file=inquiry.path(file),
                line=line,
                confirmed="torch.library.opcheck fails, and the test passes when the op runs outside the graph",
                workaround="until the op is mended, call it from a function with @torch.compiler.disable",
                notes=[check["message"]],
                proof=proof,
            )
    return None


def counting_backend(inquiry: Inquiry, name: str) -> Finding | None:
    """The lower rungs replace the test's backend, so a limit on how often it is called holds there for no reason."""
    if not _OF_COUNTS.match(inquiry.failure.message) or inquiry.failure.symptom != "assertion":
        return None
    if seen(inquiry, "wrong") or seen(inquiry, "random"):
        return None
    summary = f"the test compares counts and no graph gave a wrong result, so it may count the calls of {name!r}"
    return Finding("inconclusive", summary, notes=["--gpudebug=compile names each recompile and graph break"])


def random_numbers(inquiry: Inquiry) -> Finding | None:
    if not _draws_differ(inquiry):
        return None
    inquiry.expect(NAMES)
    if not inquiry.passes(_SAME_RANDOM_NUMBERS):
        return None
    finding = _random(inquiry, next(iter(named_nodes(inquiry, only_random=True)), Step("node", "")))
    finding.confirmed = "the test passes when compiled code draws its random numbers as eager does"
    finding.workaround, finding.proof = workarounds.describe(workarounds.SAME_RANDOM_NUMBERS), _SAME_RANDOM_NUMBERS
    return finding


def draws_hide_the_fault(inquiry: Inquiry) -> bool:
    """Other random numbers would fail the test on the lower rungs too, and after the real fault is mended."""
    compiled = inquiry.result(AS_WRITTEN).all("graph") and inquiry.passes(CONTROL)
    return bool(compiled and seen(inquiry, "draws")) and inquiry.fails(_SAME_RANDOM_NUMBERS)


def random_culprit(inquiry: Inquiry, finding: Finding) -> Finding | None:
    """Below Inductor no option restores eager's random numbers, but the search ends at the op that draws."""
    if inquiry.failure.symptom != "assertion" or seen(inquiry, "wrong") or finding.subsystem == "guards":
        return None
    if finding.cause == "inductor" or not (finding.cause == "dynamo" or seen(inquiry, "random")):
        return None
    for node in named_nodes(inquiry, only_random=True):
        if (inquiry.path(node.file), node.line) == (finding.file, finding.line):
            random = _random(inquiry, node)
            random.confirmed, random.workaround, random.proof = finding.confirmed, finding.workaround, finding.proof
            return random
    return None


def _draws_differ(inquiry: Inquiry) -> bool:
    return bool(seen(inquiry, "random")) and not seen(inquiry, "wrong") and inquiry.fails(VALUES)


def _random(inquiry: Inquiry, step: Step) -> Finding:
    return Finding(
        "rng",
        f"not a compiler bug: compiled {step.op or 'code'}{inquiry.at(step.file, step.line)} "
        "draws other random numbers than eager from the same seed",
        op=step.op,
        file=inquiry.path(step.file),
        line=step.line,
    )
