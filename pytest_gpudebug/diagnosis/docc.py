"""docc's rungs on the ladder: whether a target is at fault, docc itself, its fast math or its C++ toolchain."""

from __future__ import annotations

import math
import re
import textwrap
from pathlib import Path

from ..failures import colourless
from ..stacks import docc
from ..trials import events
from ..trials.spec import Switches
from . import nodes, observations, reproduction
from .finding import Finding
from .inquiry import AS_WRITTEN, Inquiry, Verdict
from .observations import TRIVIAL
from .suspect import Suspect

_OFF = Switches(docc.OFF)
_NO_TOOL = re.compile(r"\S+: (?:command )?not found|cannot find -l.*")
_SAID = re.compile(rf"\berror: .*|{_NO_TOOL.pattern}")
_LONGEST = 200


def rungs(inquiry: Inquiry, of_graphs: bool = True) -> dict[str, Switches]:
    """From the test's own target down. None if docc built nothing."""
    built = [each for each in inquiry.result(AS_WRITTEN).all(docc.NAME) if each["is_graph"] == of_graphs]
    if not built:
        return {}
    used = list(dict.fromkeys(each["target"] for each in built))
    lower = max(map(docc.below, used), key=len)
    names = [*map(docc.rung, lower), *[docc.EXACT] * any(each["approximates"] for each in built)]
    top = docc.rung(",".join(each for each in used if each not in lower))
    return {top: AS_WRITTEN, **{name: Switches(name) for name in names}}


def cannot_build(inquiry: Inquiry) -> Finding | None:
    """With a broken toolchain any op would seem to be the guilty one."""
    written, failure = inquiry.result(AS_WRITTEN), inquiry.failure
    is_doccs = written.all(docc.NAME) or any(graph["backend"] == docc.NAME for graph in written.all("graph"))
    if not is_doccs or failure.symptom == "assertion" or not inquiry.fails(TRIVIAL):
        return None
    if inquiry.result(TRIVIAL).all("docc_built"):
        return _not_the_graph(inquiry)
    target = "".join(f" for the target {each['target']}" for each in inquiry.result(TRIVIAL).all(docc.NAME)[-1:])
    finding = Finding("backend", f"docc cannot compile even x + 1{target} here", "toolchain")
    finding.confirmed = "the test fails the same way when docc is given that in place of the test's graph"
    finding.notes = _complaint(inquiry, TRIVIAL) or [textwrap.shorten(str(failure), _LONGEST)]
    return finding


def _not_the_graph(inquiry: Inquiry) -> Finding:
    finding = Finding("inconclusive", "the test fails the same way when docc builds x + 1 in place of its graph")
    finding.notes.append("look at what the test itself does with docc's options, on_compile or files")
    if origin := inquiry.failure.origin:
        finding.file, finding.line = inquiry.path(origin[0]), origin[1]
    return finding


def _complaint(inquiry: Inquiry, trial: Switches) -> list[str]:
    """docc's own error says little more than that a stage failed."""
    output = colourless(events.text_of(Path(inquiry.result(trial).folder, "output.txt")))
    return [f"it printed: {textwrap.shorten(line, _LONGEST)}" for line in _SAID.findall(output)[:1]]


def investigate(suspect: Suspect) -> bool:
    inquiry = suspect.inquiry
    if _fast_math(inquiry, suspect.rung):
        return True
    if not observations.caught_in_the_act(inquiry) and inquiry.fails(TRIVIAL):
        vars(suspect.finding).update(vars(_not_the_graph(inquiry)))
        return True
    suspect.name, subsystem, workaround = _part_at_fault(inquiry, suspect.rung)
    suspect.blame(subsystem=subsystem)
    suspect.finding.workaround = workaround
    suspect.finding.notes += _complaint(inquiry, suspect.base) if inquiry.failure.symptom != "assertion" else []
    return nodes.blame_node(suspect)


def without_torch(inquiry: Inquiry) -> Finding | None:
    """For `@native` and `compile_torch`. None unless the test passes when those run as plain Python."""
    if not (ladder := rungs(inquiry, of_graphs=False)):
        return None
    ladder[docc.OFF] = _OFF
    inquiry.expect(*ladder.values())
    if inquiry.fails(_OFF) and not inquiry.result(_OFF).all(docc.NAME):
        if not inquiry.result(AS_WRITTEN).all("graph"):
            inquiry.ladder = dict.fromkeys((next(iter(ladder)), docc.OFF), Verdict.SAME)
        return None
    inquiry.ladder = {name: inquiry.verdict(switches) for name, switches in ladder.items()}
    names = list(ladder)
    lowest = [name for name in names if inquiry.ladder[name] is Verdict.SAME][-1]
    if lowest == docc.OFF or not inquiry.passes(passing := ladder[names[names.index(lowest) + 1]]):
        return Finding("inconclusive", "the test calls docc directly, and no rung below its target passes")
    if chance := reproduction.unsteady(inquiry, ladder[lowest], passing):
        return chance
    if _fast_math(inquiry, lowest):
        return inquiry.finding
    name, subsystem, workaround = _part_at_fault(inquiry, lowest)
    programs = {each["name"]: each["place"] for each in inquiry.result(AS_WRITTEN).all(docc.NAME)}
    differs = _first_to_differ(inquiry, ladder[lowest], passing)
    if inquiry.failure.symptom == "assertion" and not differs:
        summary = f"the test fails on {lowest} and passes on {passing.rung}, but only rounding was seen to differ"
        return Finding("inconclusive", summary)
    unbuilt = [each["name"] for each in observations.failed_builds(inquiry)]
    program = differs or next(iter(unbuilt), None) or (next(iter(programs)) if len(programs) == 1 else None)
    file, line = programs.get(program) or (None, None)
    verb = "miscompiles" if differs else "fails to compile" if unbuilt else "fails on"
    finding = Finding("backend", f"{name} {verb} {program or 'this test'}{inquiry.at(file, line)}", subsystem)
    finding.file, finding.line, finding.workaround = inquiry.path(file), line, workaround
    finding.confirmed = f"the test passes on {passing.rung}, in every repeat"
    finding.notes = _complaint(inquiry, ladder[lowest]) if not differs else []
    if any(_NO_TOOL.search(note) for note in finding.notes):
        return Finding("backend", "docc's C++ toolchain is incomplete here", "toolchain", notes=finding.notes)
    return finding


def _part_at_fault(inquiry: Inquiry, rung: str) -> tuple[str, str, str | None]:
    """Its name, its subsystem and a workaround, given the lowest rung that fails."""
    names = list(inquiry.ladder)
    below, target = names[names.index(rung) + 1], docc.target_of(rung)
    if (lower := docc.target_of(below)) in (None, target):
        return docc.NAME, docc.NAME, None
    passes = inquiry.ladder[below] is Verdict.PASS
    return f"docc's target {target}", f"target:{target}", f"compile for the target {lower}" if passes else None


def _fast_math(inquiry: Inquiry, rung: str) -> bool:
    """Only some targets approximate, so a lower one that passes does not rule this out."""
    exact = Switches(docc.rung(docc.target_of(rung) or "", exact=True))
    if docc.EXACT not in inquiry.ladder or rung == docc.EXACT or inquiry.failure.symptom != "assertion":
        return False
    if not inquiry.passes(exact):
        return False
    finding = inquiry.finding
    finding.cause, finding.subsystem = "precision", "approximate_math"
    finding.summary = "docc's fast math functions are too coarse for this test"
    finding.confirmed = f"the test passes on {exact.rung}"
    finding.workaround = 'torch.compile(..., options={"approximate_math": False})'
    return True


def _first_to_differ(inquiry: Inquiry, failing: Switches, passing: Switches) -> str | None:
    """The program whose results differ by more than rounding."""
    for ours, theirs in zip(*(inquiry.result(each).all("docc_call") for each in (failing, passing)), strict=False):
        for (size, share), (other, _) in zip(ours["sizes"], theirs["sizes"], strict=False):
            if not (math.isclose(size, other, rel_tol=share) or (math.isnan(size) and math.isnan(other))):
                return str(ours["name"])
    return None
