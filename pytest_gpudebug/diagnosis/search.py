"""Finds which of the compiler's steps a failure needs, by switching steps off."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence

from ..stacks.torch.ops import rarity
from ..trials.spec import Step, Switches
from .inquiry import Inquiry


def without(base: Switches, steps: Iterable[Step]) -> Switches:
    return base.but(off=(*base.off, *steps))


def by_suspicion(steps: Sequence[Step], suspects: Sequence[Step] = ()) -> list[Step]:
    """Steps seen to go wrong come first, then inner ones, rare ops, and late ones."""
    order = {step: index for index, step in enumerate(steps)}
    return sorted(steps, key=lambda s: (s in suspects, s.depth, rarity(s.op), order[s]), reverse=True)


def most_suspect(inquiry: Inquiry, base: Switches, ranked: Sequence[Step]) -> tuple[Step, Switches] | None:
    """The best-ranked step that the failure needs, and the narrowest trial that passes without it.

    A good first guess costs one trial. The list is tried in stretches that double, so a bad one costs few.
    """

    def passes(count: int) -> bool:
        return inquiry.passes(without(base, ranked[:count]))

    failing, count = 0, 1
    while count <= len(ranked) and not passes(count):
        failing, count = count, max(min(2 * count, len(ranked)), count + 1)
    if count > len(ranked):
        return None
    count = bisect.bisect_left(range(count), True, failing + 1, key=passes)
    culprit = ranked[count - 1]
    if alone := narrowest(inquiry, base, culprit):
        return culprit, alone
    # It is needed along with others only if the trial without those others failed as the test did.
    if inquiry.fails(without(base, ranked[: count - 1])):
        return culprit, without(base, ranked[:count])
    return None


def narrowest(inquiry: Inquiry, base: Switches, step: Step) -> Switches | None:
    """A passing trial without this step, or else its op wherever that is used, or else its line."""
    line = [each for each in inquiry.result(base).steps(step.family) if each.site == step.site]
    trials = (without(base, steps) for steps in ([step], [Step.every(step.family, step.name)], line or [step]))
    return next(filter(inquiry.passes, trials), None)


def turning_point(inquiry: Inquiry, base: Switches, steps: Sequence[Step], likely_first: bool = False) -> int | None:
    """The index of the step that brings the failure in, when steps are switched on in this order."""

    def trial(kept: int) -> Switches:
        return without(base, steps[kept:])

    if not steps:
        return None
    passing, kept = 0, len(steps)
    while kept - passing > 1:
        # Two cuts at a time, since a trial seldom keeps more than one core busy.
        gap = kept - passing
        cuts = [1] if likely_first and not passing else sorted({passing + (gap + 1) // 3, kept - (gap + 1) // 3})
        inquiry.expect(*map(trial, cuts))
        for cut in cuts:
            if not inquiry.passes(trial(cut)):
                kept = cut
                break
            passing = cut
    if not inquiry.passes(trial(kept - 1)):
        return None
    # A trial that breaks for a reason of its own is no turning point, but the next cut in that line may be.
    for index in range(kept - 1, len(steps)):
        if steps[index].site != steps[kept - 1].site:
            break
        if inquiry.fails(trial(index + 1)):
            return index
    return None
