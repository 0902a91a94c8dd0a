"""Whether a failure has the cause that was found for another: by its footprint, and by two or three trials."""

from __future__ import annotations

import dataclasses
import itertools
import linecache
import math
import os
import re
from typing import Any

from .. import history
from ..cases import Case
from ..evidence import Gathered
from ..failures import relative
from ..locations import Frame
from ..report.groups import is_of_the_op
from ..stacks.torch.ops import rarity
from ..trials.spec import Step, Switches
from . import precision, sandbox_effects
from .finding import Finding
from .footprints import Footprint
from .inquiry import AS_WRITTEN, CONTROL, Inquiry, Verdict

_SMALL = 0.05
_PLAIN_NUMBER = re.compile(r"-?\d[\d.]*(e[-+]?\d+)?")


def path_of(case: Case, footprint: Footprint | None, root: str) -> list[Any] | None:
    """What failures with no culprit must share to be one group. It is the same on any machine."""
    if footprint is None:
        return None
    compiled = sorted({op.name for op in footprint.ops if op.is_compiled and rarity(op.name) > 0})
    if footprint.failure is None and compiled:
        return [case.failure.kind, compiled]
    lines = sorted((relative(file, root), line) for file, line in footprint.lines if file.startswith(root))
    ops = sorted({op.name for op in footprint.ops if rarity(op.name) > 0})
    return [case.failure.kind, case.nodeid.partition("[")[0], footprint.failure is None, lines, ops]


def kind_of(case: Case, footprint: Footprint | None, gathered: Gathered, root: str) -> str:
    """One failure of each kind is tested. Sizes and numbers make no difference; dtypes and the size of an error do."""
    failure, facts = case.failure, gathered.facts
    if footprint is None:
        return repr((case.nodeid.partition("[")[0], failure.signature, failure.origin))
    kinds = sorted({op.kind for op in footprint.ops if op.is_compiled and rarity(op.name) > 0})
    errors = [
        (bool(each["non_finite"]), float(each["largest"] or 0) < _SMALL) for each in facts.get("mismatches", ())[:1]
    ]
    kinds += sorted({_text_of(op.site) for op in footprint.ops if op.is_compiled and op.site})
    is_grouped_by_message = failure.symptom != "assertion" or failure.phase == "setup"
    message = failure.compute_group_text(gathered.parameter_texts) if is_grouped_by_message else ""
    again = footprint.failure and footprint.failure.signature[:3] == failure.signature[:3]
    return repr(
        (path_of(case, footprint, root), failure.phase, failure.symptom, message, again, kinds, errors, case.modes)
    )


def features(case: Case, footprint: Footprint | None) -> set[object]:
    """In which failures of one kind may still differ, and so hide another cause."""
    words = (word for word in re.split(r"[(),]", case.params) if not _PLAIN_NUMBER.fullmatch(word))
    # By their text, since each test file may have its own copy of a helper.
    return {*words, *map(_text_of, footprint.lines if footprint else ())}


def _text_of(line: Frame) -> str:
    return _PLAIN_NUMBER.sub("#", linecache.getline(*line).strip())


def fits(known: Inquiry, case: Case, footprint: Footprint | None, root: str) -> bool:
    """Whether the culprit of `known` takes part in this failure, which without it does not happen."""
    finding = known.finding
    if finding.proof is None or footprint is None or footprint.failure or case.failure.symptom != known.failure.symptom:
        return False
    if finding.cause == "order":
        return _ran_after(known, case)
    has_line = (os.path.join(root, finding.file or ""), finding.line) in footprint.lines
    has_op = any(op.name == finding.op for op in footprint.ops)
    return has_line or (has_op and _follows_the_op(finding))


def _follows_the_op(finding: Finding) -> bool:
    return finding.part is not None or is_of_the_op(finding.cause, finding.subsystem, finding.op)


def can_confirm(finding: Finding) -> bool:
    return finding.proof is not None or finding.cause in ("not_compiler", "precision")


def confirmed(inquiry: Inquiry, known: Inquiry, footprint: Footprint | None, root: str) -> Finding | None:
    """The finding of `known` for this test too, if its own trials bear that out."""
    theirs, proof = known.finding, known.finding.proof
    inquiry.options = known.options
    if theirs.cause == "order":
        trigger = trigger_for(known, inquiry.case)
        inquiry.expect(AS_WRITTEN, trigger)
        holds = inquiry.passes(AS_WRITTEN) and inquiry.fails_there(trigger)
        return victim(theirs) if holds else None
    if theirs.cause == "not_compiler":
        inquiry.expect(AS_WRITTEN, CONTROL)
        holds = inquiry.fails(AS_WRITTEN) and inquiry.fails_there(CONTROL)
        holds = holds and not sandbox_effects.may_have_changed_failure(inquiry)
        return dataclasses.replace(matched(theirs), confirmed="it fails alone, also uncompiled") if holds else None
    if proof is None:
        found = inquiry.fails(AS_WRITTEN) and inquiry.passes(CONTROL) and precision.rounding(inquiry)
        return found if found and found.cause == theirs.cause else None
    anywhere = is_of_the_op(theirs.cause, theirs.subsystem, theirs.op) and len(proof.off) == 1
    proof = proof.but(off=(Step.every(proof.off[0].family, proof.off[0].name),)) if anywhere else proof
    failing = [AS_WRITTEN, *[Switches(proof.rung)] * bool(proof.rung)]
    # An op that leaves the graph escapes the faults of every backend and stage, and not only those of this one.
    is_vague = any(step.family in ("node", "line") for step in proof.off)
    passing = [proof, *(_below_the_fault(known) if is_vague else ())]
    inquiry.expect(*failing, *passing)
    if not (all(map(inquiry.fails, failing)) and all(map(inquiry.passes, passing))):
        return None
    if is_vague and _backends(inquiry) != _backends(known):
        return None
    steps = inquiry.result(failing[-1]).steps(proof.off[0].family) if anywhere else []
    sites = {(step.file, step.line) for step in steps if step.name == proof.off[0].name and step.file and step.line}
    finding = matched(theirs, sites or sites_of(theirs, footprint), root)
    finding.confirmed = f"the test passes with the diagnosed one's switch ({proof}), and fails without it"
    return finding


def _below_the_fault(known: Inquiry) -> list[Switches]:
    pairs = itertools.pairwise(known.ladder.items())
    return [Switches(below) for (_, above), (below, end) in pairs if above is Verdict.SAME and end is Verdict.PASS][-1:]


def _backends(inquiry: Inquiry) -> set[str]:
    return {graph["backend"] for graph in inquiry.result(AS_WRITTEN).all("graph")}


def sites_of(finding: Finding, footprint: Footprint | None) -> set[Frame]:
    ops = footprint.ops if footprint and _follows_the_op(finding) else ()
    return {op.site for op in ops if op.name == finding.op and op.site}


def matched(known: Finding, sites: set[Any] | None = None, root: str = "") -> Finding:
    """The cause without what was measured in the other test. `sites` are where this one has the guilty op."""
    finding = Finding(known.cause, known.summary, known.subsystem, known.op, known.file, known.line, test=known.test)
    finding.before, finding.backward, finding.part = known.before, known.backward, known.part
    if known.cause == "precision":
        finding.summary = known.summary.partition(" (largest error")[0]
    places = {(relative(file, root), line) for file, line in sites or ()}
    if places and (known.file, known.line) not in places:
        finding.file, finding.line = min(places) if len(places) == 1 else (None, None)
        at = f" at {finding.file}:{finding.line}" * bool(finding.file)
        finding.summary = known.summary.replace(f" at {known.file}:{known.line}", at)
    return finding


def parts_of(inquiry: Inquiry) -> set[str]:
    """The op of a wrong lowering, and the less common of those that it is decomposed into."""
    finding = inquiry.finding
    if (finding.cause, finding.subsystem) != ("inductor", "lowerings") or not finding.op:
        return set()
    parts = {each["part"] for each in inquiry.result(AS_WRITTEN).all("part") if each["op"] == finding.op}
    return {finding.op, *(part for part in parts if rarity(part) > 1)}


def is_mended_without(inquiry: Inquiry, part: str) -> bool:
    return inquiry.finding.op == part or inquiry.passes(Switches(off=(Step.every("part", part),)))


def victim(known: Finding) -> Finding:
    return dataclasses.replace(matched(known), confirmed="it passes without that test, and fails after it")


def trigger_for(known: Inquiry, case: Case) -> Switches:
    """The trial in which `known` failed, for a later test of the same process."""
    proof, tests = known.finding.proof or Switches(), history.read(known.case).tests
    files = {*proof.imports, *(tests[index].path for index in proof.after)} - {case.path}
    return proof.but(imports=tuple(sorted(files)))


def _ran_after(known: Inquiry, case: Case) -> bool:
    if not (proof := known.finding.proof) or not proof.after:
        return proof is not None
    ours, theirs = case.history or ("", math.inf), known.case.history or ("", 0)
    return ours[0] == theirs[0] and ours[1] > max(proof.after)
