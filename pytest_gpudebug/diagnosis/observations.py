"""What the trials that look inside the test have seen."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from ..evidence import Gathered
from ..stacks.torch.ops import rarity
from ..trials.spec import Step, Switches
from .finding import Finding
from .inquiry import AS_WRITTEN, CONTROL, VALUES, Inquiry

TRIVIAL = Switches(probe="trivial")
NAMES = Switches("eager", probe="names")


def seen(inquiry: Inquiry, verdict: str) -> list[dict[str, Any]]:
    """From the check of each graph against eager: wrong, rounding, draws (any), random (others) or unchecked."""
    if inquiry.failure.symptom != "assertion":
        return []
    return [event for event in inquiry.result(VALUES).all("values") if event["verdict"] == verdict]


def caught_in_the_act(inquiry: Inquiry) -> bool:
    """Whether the compiler was seen to raise or to give a wrong result, so that chance is no explanation."""
    raised = inquiry.failure.in_compiler or bool(failed_builds(inquiry))
    return raised or (bool(seen(inquiry, "wrong")) and inquiry.fails(VALUES))


def seen_by_modes(inquiry: Inquiry, trial: Switches) -> Finding | None:
    """What a trial's modes blame, with their evidence."""
    for event in inquiry.result(trial).all("evidence"):
        gathered = Gathered.load(event["gathered"])
        if finding := gathered.finding:
            finding.facts |= gathered.facts
            finding.files |= {name: path.read_bytes() for name, path in gathered.files().items()}
            return finding
    return None


def among_ranks(inquiry: Inquiry, trial: Switches) -> Finding | None:
    """What the ranks of a failed trial show. None if it had none."""
    for event in inquiry.result(trial).all("ranks"):
        seen = event["seen"]
        finding = seen.finding or Finding("inconclusive", "the ranks' calls match, and none waited for another")
        files = {name: text.encode(errors="backslashreplace") for name, text in seen.files.items()}
        confirmed = finding.confirmed and f"in a re-run that failed too, {finding.confirmed}"
        notes = [*finding.notes, *seen.notes]
        return dataclasses.replace(finding, notes=notes, facts=seen.facts, files=files, confirmed=confirmed)
    return None


def in_backward(inquiry: Inquiry) -> bool | None:
    """None if neither a wrong result nor a failed build was seen."""
    return next((bool(each["backward"]) for each in seen(inquiry, "wrong") or failed_builds(inquiry)), None)


def failed_builds(inquiry: Inquiry) -> list[dict[str, Any]]:
    """Those of docc, if the test failed with an exception."""
    return inquiry.result(AS_WRITTEN).all("build_error") if inquiry.failure.symptom == "exception" else []


def outside_the_wrong_graph(inquiry: Inquiry) -> Callable[[Step], bool]:
    """A step in another graph, or in the other direction, is unlikely to have made this result wrong."""
    for wrong in seen(inquiry, "wrong"):
        backward, sites = wrong["backward"], set(map(tuple, wrong["sites"]))
        return lambda step: step.backward != backward or (step.line is not None and step.site not in sites)
    return lambda step: False


def wrong_ops(inquiry: Inquiry) -> list[Step]:
    return (
        [Step.load(event["step"]) for event in inquiry.result(VALUES).all("suspect")] if seen(inquiry, "wrong") else []
    )


def what_differs(inquiry: Inquiry) -> list[str]:
    notes = []
    for wrong in seen(inquiry, "wrong"):
        subject = "a gradient" if wrong["backward"] else "a result"
        numbers = "is off by {error:.2g} from float64, where eager is off by {eager_error:.2g}"
        if wrong["what"]:
            notes.append(f"in {subject}, {wrong['what']}")
        elif wrong["error"] == math.inf > wrong["eager_error"]:
            notes.append(f"{subject} has NaN or Inf in other places than eager's")
        elif wrong["error"] > 2 * wrong["eager_error"]:
            notes.append(f"{subject} {numbers.format(**wrong)}")
    return notes


def named_nodes(inquiry: Inquiry, only_random: bool = False) -> list[Step]:
    """The nodes of Dynamo's graphs, each with the ATen op behind it: its namesake, or the rarest that it calls."""
    steps = []
    for event in inquiry.result(NAMES).all("names"):
        step, ops = Step.load(event["step"]), event["ops"]
        namesakes = [op for op in ops if op.partition(".")[2].strip("_").startswith(step.name.strip("_"))]
        if event["random"] or not only_random:
            steps.append(dataclasses.replace(step, op=max(namesakes or ops, key=rarity, default=step.op)))
    return steps


def add_last_line(inquiry: Inquiry) -> None:
    """For a death that left no stack. A line counts only if two runs end there, as a timer's kill would not."""
    places = []
    for trial in (CONTROL.but(probe="lines", repeat=number) for number in range(2)):
        if not inquiry.fails(trial) or not (seen := inquiry.result(trial).all("line")):
            return
        places.append(seen[0]["place"])
    if places[0] == places[1]:
        file, line = places[0]
        inquiry.finding.file, inquiry.finding.line = inquiry.path(file), line
        inquiry.finding.notes.append(f"followed line by line, it died{inquiry.at(file, line)} in two runs of two")
