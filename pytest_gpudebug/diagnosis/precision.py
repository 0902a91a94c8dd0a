"""Whether rounding explains a failure: it must be all that differs, and enough to make this test fail."""

from __future__ import annotations

import math
from typing import Any

from ..stacks.torch import workarounds
from ..trials.spec import Switches
from .finding import Finding
from .inquiry import AS_WRITTEN, VALUES, Inquiry, Verdict
from .observations import seen
from .reproduction import stale_cache
from .suspect import is_option_applicable

_WIDENED = Switches(probe="tolerance")
_ROUNDING_OPTIONS = (workarounds.SAME_ROUNDING, workarounds.STRICT_NUMERICS)
# A gap in the test's comparison that is this many times the rounding seen needs an explanation of its own.
_AMPLIFIED = 100

Event = dict[str, Any]


def rounding(inquiry: Inquiry) -> Finding | None:
    if inquiry.failure.symptom != "assertion" or seen(inquiry, "wrong"):
        return None
    held = inquiry.verdict(_WIDENED) in (Verdict.PASS, Verdict.OTHER)
    gaps = inquiry.result(_WIDENED).all("tolerance") if held else []
    if gaps and (other := _missed_by_more(inquiry, gaps)):
        return other
    errors = _in_a_graph(inquiry) if inquiry.ladder.get("eager") is not Verdict.SAME else _in_dynamo(inquiry, gaps)
    if errors and (finding := _explained(inquiry, errors, gaps)):
        return finding
    if gaps and all(gap["small"] for gap in gaps):
        summary = "compiled and expected values differ by very little, but float64 could not show why"
        return Finding("inconclusive", summary, notes=[f"the comparison holds with {_tolerance(gaps)[1]}"])
    return None


def _missed_by_more(inquiry: Inquiry, gaps: list[Event]) -> Finding | None:
    """A tight tolerance fails by rounding in every trial, and so hides that the run's own fault did not come back."""
    real = max((float(each["largest"] or 0) for each in inquiry.facts.get("mismatches", ())), default=0)
    if real <= _AMPLIFIED * (here := max(gap["error"] for gap in gaps)):
        return None
    sizes = f"the comparison missed by {real:.1e} in the run, and by only {here:.1e} in a clean process"
    cached = inquiry.result(_WIDENED.but(old_cache=True)).all("tolerance")
    if not any(gap["error"] >= real / 2 for gap in cached):
        return Finding("inconclusive", sizes)
    finding = stale_cache("graph")
    finding.confirmed, finding.workaround = f"{sizes}; with a copy of your cache it misses as in the run", None
    finding.notes.append("with an empty TORCHINDUCTOR_CACHE_DIR the test still fails, by that little")
    return finding


def _in_a_graph(inquiry: Inquiry) -> Event | None:
    """The worst rounding, if every graph was checked and showed nothing else."""
    complete = inquiry.result(VALUES).all("checked") and inquiry.fails(VALUES)
    if not complete or seen(inquiry, "unchecked") or seen(inquiry, "random"):
        return None
    return max(seen(inquiry, "rounding"), key=lambda event: event["gap"], default=None)


def _in_dynamo(inquiry: Inquiry, gaps: list[Event]) -> Event | None:
    """Dynamo's graph itself rounds differently, so the other side is the test's own expected value."""
    compared = inquiry.result(_WIDENED).all("compared")
    if not gaps or len(compared) != len(gaps) or not all(each["rounding"] for each in compared):
        return None
    return {**max(compared, key=lambda each: each["eager_error"]), "gap": _widest(gaps), "backward": False}


def _explained(inquiry: Inquiry, errors: Event, gaps: list[Event]) -> Finding | None:
    atol, tolerance = _tolerance(gaps or [{"atol": errors["gap"], "rtol": 0.0}])
    figures = {"compiled_error": errors["error"], "eager_error": errors["eager_error"], "atol": atol}
    finding = Finding(
        "precision",
        "rounding, not a compiler bug: compiled code is about as close to float64 as eager "
        f"(largest error {errors['error']:.1e} compiled, {errors['eager_error']:.1e} eager)",
        backward=errors["backward"],
        precision={name: value if math.isfinite(value) else None for name, value in figures.items()},
    )
    if gaps and (_widest(gaps) <= _AMPLIFIED * errors["gap"] or _noise_does_as_much(inquiry, gaps)):
        whole = inquiry.passes(_WIDENED)
        finding.confirmed = f"the test passes with {tolerance}" if whole else f"this comparison holds with {tolerance}"
        finding.workaround = f"compare with {tolerance}" if whole else None
        return finding
    # The comparison is of the test's own making, or no tolerance can hold.
    overflow = "eager overflows where compiled code does not, so no tolerance holds"
    finding.notes.append(f"compiled and eager results agree within {tolerance}" if atol < math.inf else overflow)
    options = (option for option in _ROUNDING_OPTIONS if is_option_applicable(inquiry, option))
    if option := next((option for option in options if inquiry.passes(AS_WRITTEN.with_option(option))), None):
        finding.confirmed = "the test passes when compiled code rounds where eager does"
        finding.workaround = workarounds.describe(option)
    elif atol == math.inf and not gaps:
        finding.confirmed = "the compiled results agree with float64, and the test passes with eager's"
    elif not gaps and (noisy := _noisy(inquiry)) and inquiry.fails(noisy):
        finding.confirmed = "the test fails the same way on eager's results, given noise as small as this rounding"
    return finding if finding.confirmed else None


def _noise_does_as_much(inquiry: Inquiry, gaps: list[Event]) -> bool:
    """A training loop or an argmax blows rounding up. So does memory that is wrongly shared, but noise does not."""
    noisy = _noisy(inquiry)
    theirs = inquiry.result(noisy.but(probe="tolerance")).all("tolerance") if noisy else []
    return bool(theirs) and _widest(gaps) <= _AMPLIFIED * _widest(theirs)


def _noisy(inquiry: Inquiry) -> Switches | None:
    share = max((event["share"] for event in seen(inquiry, "rounding")), default=0)
    return Switches("eager", noise=share) if 0 < share < 1 else None


def _widest(gaps: list[Event]) -> float:
    return max(float(gap["atol"]) for gap in gaps)


def _tolerance(gaps: list[Event]) -> tuple[float, str]:
    """Twice the widest gap, rounded up to one digit."""
    widest = max(gaps, key=lambda gap: gap["atol"])
    if widest["atol"] == math.inf:
        return math.inf, "no tolerance"
    unit = 10.0 ** math.floor(math.log10(2 * widest["atol"]))
    atol = float(f"{math.ceil(2 * widest['atol'] / unit) * unit:.0e}")
    return atol, f"atol={atol:g}, rtol={widest['rtol']:g}"
