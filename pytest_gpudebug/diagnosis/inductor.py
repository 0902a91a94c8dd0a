"""Inside Inductor: CUDA graphs, a pass or pattern, a lowering or fusion, or a setting."""

from __future__ import annotations

import dataclasses

from ..stacks.torch import BACKENDS, workarounds
from ..stacks.torch.ops import rarity
from ..trials.spec import Step, Switches
from . import nodes, observations, search, stages
from .inquiry import AS_WRITTEN, Inquiry
from .search import without
from .suspect import NO_KERNELS, Suspect, only

_NO_KERNELS = without(AS_WRITTEN, [NO_KERNELS])
_SECONDS_WORTH_A_GUESS = 2


def look_ahead(inquiry: Inquiry) -> None:
    """Start the trials that the search is likely to want, while the values are being checked."""
    written = inquiry.result(AS_WRITTEN)
    if not (steps := written.steps("lowering")) or inquiry.is_costly or not inquiry.passes(Switches(BACKENDS[1])):
        return
    inquiry.expect(_NO_KERNELS)
    if written.seconds < _SECONDS_WORTH_A_GUESS and inquiry.passes(_NO_KERNELS):
        inquiry.expect(without(AS_WRITTEN, search.by_suspicion(steps)[:1]))


def rests_on_borrowed_kernels(inquiry: Inquiry) -> bool:
    """Whether the failure has so far been seen only in kernels that may have come from the user's cache."""
    if inquiry.failure.in_compiler or observations.wrong_ops(inquiry):
        return False
    written = inquiry.result(AS_WRITTEN)
    return bool(written.all("may_borrow") and written.steps("lowering")) and not inquiry.fails(_NO_KERNELS)


def investigate(suspect: Suspect) -> bool:
    ways = (stages.raising_decomposition, _cuda_graphs, _seen_wrong, _step, _any_setting, nodes.blame_node)
    return any(way(suspect) for way in ways)


def _seen_wrong(suspect: Suspect) -> bool:
    """Where each compile is long, one trial both confirms the op that was seen to be wrong and tests the workaround."""
    inquiry, written = suspect.inquiry, suspect.inquiry.result(suspect.base)
    wrong = observations.wrong_ops(inquiry) if inquiry.is_costly else []
    steps = written.steps("lowering")
    if len({step.name for step in wrong}) != 1 or (step := wrong[0]) not in steps or step.line is None:
        return False
    # The workaround also keeps the op whole, which could hide it from a wrong pass.
    is_whole = all(each.name != step.name for each in written.steps("decomposition"))
    fallback = suspect.eager_kernel(step)
    trial = fallback[0] if fallback and is_whole else without(suspect.base, [Step.every("lowering", step.name)])
    if not inquiry.passes(trial):
        return False
    is_only_use = [each for each in steps if each.name == step.name] == [step]
    suspect.convict(step, "lowerings")
    suspect.confirm(trial, f"{'only this op' if is_only_use else 'this op, wherever it is used,'} falls back to eager")
    suspect.offer(fallback, suspect.line_break(step))
    return True


def _cuda_graphs(suspect: Suspect) -> bool:
    used = any(graph["cudagraphs"] for graph in suspect.inquiry.result(suspect.base).all("graph"))
    return used and _setting(suspect, "cudagraphs", workarounds.NO_CUDA_GRAPHS)


def _any_setting(suspect: Suspect) -> bool:
    if not any(_setting(suspect, *setting) for setting in workarounds.SETTINGS.items()):
        return False
    if found := nodes.locate(suspect, suspect.base):
        suspect.blame(found[0])
    return True


def _setting(suspect: Suspect, subsystem: str, option: workarounds.Option) -> bool:
    workaround, trial = suspect.option(option), suspect.base.with_option(option)
    if workaround is None or not suspect.inquiry.passes(trial):
        return False
    suspect.convict(subsystem=subsystem)
    suspect.confirm(trial, f"Inductor runs with {option[0]}={option[1]}")
    suspect.offer(workaround)
    return True


def _step(suspect: Suspect) -> bool:
    if not suspect.inquiry.result(suspect.base).steps("lowering"):
        return _rewrite(suspect, suspect.base)
    # What still fails with no generated code is a rewrite of the graph, and such trials build nothing.
    if suspect.inquiry.fails(no_kernels := without(suspect.base, [NO_KERNELS])):
        return _rewrite(suspect, no_kernels) or _lowering(suspect)
    return _lowering(suspect) or _rewrite(suspect, suspect.base)


def _rewrite(suspect: Suspect, base: Switches) -> bool:
    inquiry = suspect.inquiry
    rewrites = inquiry.result(base).steps("rewrite")
    # Inductor's own clean-ups run on every graph. Patterns and the project's passes are likelier to be wrong.
    ranked = search.by_suspicion(rewrites, [step for step in rewrites if step.depth or "custom" in step.name])
    inquiry.expect(without(suspect.base, ranked[:1]))
    if not (found := search.most_suspect(inquiry, base, ranked)):
        return False
    step, trial = found[0], without(suspect.base, found[1].off[len(base.off) :])
    options = list(filter(None, map(suspect.option, workarounds.without_rewrite(step, rewrites))))
    inquiry.expect(*(switches for switches, _ in options[:1]))
    if not inquiry.passes(trial):
        return False
    kind = str(step.label).partition(" ")[0]
    suspect.confirm(trial, f"{only(trial, f'this {kind}')} is switched off")
    if kind == "pass" and len(step.touches) != 1:
        # Of the many lines that a pass changes, most take no harm.
        suspect.convict(Step("rewrite", step.name, label=step.label), step.subsystem)
        if node := nodes.locate(suspect, base, step.touches):
            step = dataclasses.replace(node[0], label=step.label)
            suspect.blame(step)
    else:
        suspect.convict(step, step.subsystem)
        lines = [str(line) for file, line in step.touches if file == step.file]
        suspect.finding.notes += [f"the pattern spans lines {', '.join(lines)}"] * (len(lines) > 1)
    suspect.offer(*options, suspect.line_break(step))
    return True


def _lowering(suspect: Suspect) -> bool:
    inquiry, base = suspect.inquiry, suspect.base
    # A compile that raises, or a test that fails early, has not shown all its steps.
    shown = inquiry.result(base).steps("lowering")
    steps = list(dict.fromkeys([*inquiry.result(without(base, [NO_KERNELS])).steps("lowering"), *shown]))
    wrong = shown[-1:] if inquiry.failure.kind == "LoweringException" else observations.wrong_ops(inquiry)
    ranked = sorted(search.by_suspicion(steps, wrong), key=observations.outside_the_wrong_graph(inquiry))

    def among(guesses: list[Step]) -> tuple[Step, Switches] | None:
        """An op that is wrong in one place is likely to be wrong in the others."""
        elsewhere = [step for step in steps if step.name in {guess.name for guess in guesses}]
        return search.most_suspect(inquiry, base, list(dict.fromkeys(guesses + elsewhere)))

    found = among(ranked[: max(len(wrong), 1)])
    # More guesses could end at an op that merely stands between two others. But the ops inside
    # torch.cond and its kin are one node of Dynamo's graph, with no ATen name, and must be guessed.
    if not found and (located := nodes.locate(suspect, base)) and "." in str((node := located[0]).op):
        here = [s for s in ranked if s.site == node.site and (s.backward or rarity(s.op) >= rarity(node.op))]
        if not (found := among(sorted(here, key=lambda step: step.op != node.op))):
            return nodes.blame_node(suspect)
    if found := found or search.most_suspect(inquiry, base, ranked):
        step, trial = found
        if trial.off[-1].file == "*":
            uses = [each for each in steps if each.name == step.name]
            step = next((each for each in uses if each in wrong), uses[0])
        _blame_lowering(suspect, step, trial, wrong_alone=step in wrong)
    return bool(found)


def _blame_lowering(suspect: Suspect, step: Step, trial: Switches, wrong_alone: bool) -> None:
    inquiry = suspect.inquiry
    # A line may serve many modules, and be wrong in only some.
    step = next((each for each in observations.wrong_ops(inquiry) if each == step), step)
    suspect.convict(step)
    suspect.confirm(trial, f"{only(trial, 'this op')} falls back to eager")
    unfused, fallback = suspect.base.with_option(workarounds.NO_FUSION), suspect.eager_kernel(step)
    inquiry.expect(*[unfused] * (not wrong_alone), *(fallback or ())[:1])
    fusion = not wrong_alone and inquiry.passes(unfused)
    # An op that a pass or functionalization made has no line of its own.
    if step.line is None and (node := nodes.locate(suspect, suspect.base)):
        step = dataclasses.replace(step, file=node[0].file, line=node[0].line)
    suspect.blame(step, "fusion" if fusion else "lowerings")
    suspect.offer(fallback, suspect.option(workarounds.NO_FUSION) if fusion else None, suspect.line_break(step))
