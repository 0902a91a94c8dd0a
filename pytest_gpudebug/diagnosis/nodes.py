"""Finds the op by compiling less and less of Dynamo's graph. This works on any backend."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection

from ..locations import Frame
from ..stacks.torch.ops import mutates, rarity
from ..trials.spec import Step, Switches
from . import observations, search
from .finding import Finding
from .suspect import Suspect, only

_GUESSES = 2


def blame_node(suspect: Suspect) -> bool:
    if not (found := locate(suspect, suspect.base)):
        return False
    step, trial = found
    suspect.blame(dataclasses.replace(step, backward=observations.in_backward(suspect.inquiry) is True))
    suspect.confirm(trial, f"{only(trial, 'this op')} runs outside the compiled graph")
    suspect.offer(suspect.graph_break(trial.off))
    return True


def locate(suspect: Suspect, base: Switches, likely: Collection[Frame] = ()) -> tuple[Step, Switches] | None:
    """The op, and the narrowest trial that passes without it.

    A graph break anywhere between two ops that interact mends the test, so that alone proves little.
    The first and last op of the shortest stretch that still fails do take part.
    """
    inquiry = suspect.inquiry
    inquiry.expect(observations.NAMES)
    nodes = inquiry.result(base).steps("node")
    if suspect.cause == "backend" and (guessed := _guess(suspect, base, nodes)):
        return guessed
    if (last := search.turning_point(inquiry, base, nodes)) is None:
        return None
    # Most faults need only one op.
    inquiry.expect(search.without(base, [nodes[last]]))
    span = search.turning_point(inquiry, search.without(base, nodes[last + 1 :]), nodes[last::-1], likely_first=True)
    named = {node: node for node in observations.named_nodes(inquiry)}
    ends = [named.get(node, node) for node in dict.fromkeys([nodes[last - (span or 0)], nodes[last]])]

    def suspicion(node: Step) -> tuple[bool, bool, int]:
        # Functionalizing writes is most of what AOTAutograd does to an op.
        return node.site in likely, suspect.cause == "aot_autograd" and mutates(node.op), rarity(node.op)

    for node in sorted(ends, key=suspicion, reverse=True):
        if trial := search.narrowest(inquiry, base, node):
            return node, trial
    return ends[-1], search.without(base, nodes[last:])


def _guess(suspect: Suspect, base: Switches, nodes: list[Step]) -> tuple[Step, Switches] | None:
    """A backend may take long to build each stretch. An op that fails when it is compiled alone needs no search."""
    inquiry = suspect.inquiry
    named = {node: node for node in observations.named_nodes(inquiry)}
    wrong = {step.site for step in observations.wrong_ops(inquiry)}
    words = set(re.findall(r"\w+", inquiry.failure.message)) if inquiry.failure.in_compiler else set()

    def suspicion(node: Step) -> tuple[bool, bool, int]:
        return node.site in wrong, node.name in words, rarity(node.op)

    for node in sorted((named.get(node, node) for node in nodes), key=suspicion, reverse=True)[:_GUESSES]:
        alone = search.without(base, [other for other in nodes if other != node])
        if inquiry.fails(alone):
            return (node, trial) if (trial := search.narrowest(inquiry, base, node)) else None
    return None


def blame_backend(suspect: Suspect) -> bool:
    """A backend that fails on every graph would have the rarest op of each test blamed."""
    inquiry = suspect.inquiry
    inquiry.expect(observations.TRIVIAL)
    found = blame_node(suspect)
    raises = inquiry.failure.symptom != "assertion" and inquiry.fails(observations.TRIVIAL)
    if (suspect.finding.op or "").endswith("add") or not (
        raises or inquiry.result(observations.TRIVIAL).all("wrong_sum")
    ):
        return found
    if suspect.finding.cause == "backend":
        general = Finding("backend", f"{suspect.name} {'fails' if raises else 'is wrong'} even for x + 1", "any_op")
        general.confirmed = "it was given that in place of the test's graph"
        vars(suspect.finding).update(vars(general))
    return True
