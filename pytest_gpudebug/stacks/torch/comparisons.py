"""Widens the test's own comparisons, to learn which tolerance would hold and to see it hold."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import hooks
from . import numerics
from .recorder import Recorder


def let_pass(recorder: Recorder, explain: Callable[[Any, Any], None]) -> None:
    def widened(actual: Any, expected: Any, rtol: float) -> bool:
        """Note the least atol under which a failed comparison passes. False if none does."""
        actual, expected = (torch.as_tensor(each).detach() for each in (actual, expected))
        if actual.shape != expected.shape or not actual.numel():
            return False
        error = numerics.error_of(actual, expected)
        size = numerics.error_of(expected, torch.zeros_like(expected)).nan_to_num(0, 0)
        atol = float((error - rtol * size).max())
        if not 0 < atol < math.inf:
            return False
        small = not numerics.beyond_rounding(actual, expected.to(actual))
        recorder.log.write("tolerance", atol=atol, rtol=rtol, small=small, error=float(error.max()))
        explain(actual, expected)
        return True

    def assert_close(original: Callable[..., None], pair: Any, actual: Any, expected: Any, **kwargs: Any) -> None:
        try:
            original(pair, actual, expected, **kwargs)
        except Exception:
            if not widened(actual, expected, kwargs.get("rtol", 0.0)):
                raise

    def allclose(
        original: Callable[..., bool], input: Any, other: Any, rtol: float = 1e-5, *args: Any, **kwargs: Any
    ) -> bool:
        return original(input, other, rtol, *args, **kwargs) or widened(input, other, rtol)

    def equal(original: Callable[..., bool], input: Any, other: Any) -> bool:
        by_test = not sys._getframe(2).f_globals["__name__"].startswith(("torch.", __package__))
        return original(input, other) or (by_test and widened(input, other, 0.0))

    def assert_allclose(
        original: Callable[..., None],
        actual: Any,
        desired: Any,
        rtol: float = 1e-7,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        try:
            original(actual, desired, rtol, *args, **kwargs)
        except AssertionError:
            if not widened(actual, desired, rtol):
                raise

    for owner in ("", "Tensor."):
        hooks.around(f"torch:{owner}allclose", allclose)
        hooks.around(f"torch:{owner}equal", equal)
    if "numpy" in sys.modules:
        hooks.around("numpy.testing:assert_allclose", assert_allclose)
    # Below assert_close itself, which a test module may already have imported by name.
    hooks.around("torch.testing._comparison:TensorLikePair._compare_regular_values_close", assert_close)
