"""Deterministic algorithms and seeds, and the ops that have no deterministic form."""

from __future__ import annotations

import contextlib
import random
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from ... import locations
from ...failures import Failure
from ...locations import Frame
from . import state

_REFUSAL = re.compile(r"([^\n:]+?) does not have a deterministic implementation")
Refusal = tuple[str, Frame | None]


def refusal(error: BaseException) -> Refusal | None:
    found = _REFUSAL.search(str(error)) if isinstance(error, RuntimeError) else None
    return (found[1].strip(), Failure.from_exception(error, "call").origin) if found else None


@contextlib.contextmanager
def algorithms(warn_only: bool) -> Iterator[dict[Refusal, None]]:
    """Yields the ops that ran without determinism under `warn_only`, as they come."""
    # torch's own setter also overwrites Inductor's flag, which the user may have set apart from it.
    import torch._inductor.config as inductor

    cudnn = torch.backends.cudnn
    tolerated: dict[Refusal, None] = {}
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, inductor, "deterministic", inductor.deterministic)
        stack.callback(torch.use_deterministic_algorithms, before[0], warn_only=before[1])
        # Not through the attributes, which torch's own test suite freezes.
        stack.callback(torch._C._set_cudnn_benchmark, cudnn.benchmark)
        stack.callback(torch._C._set_cudnn_deterministic, cudnn.deterministic)
        if warn_only:
            stack.enter_context(_noting_warnings(tolerated))
        torch.use_deterministic_algorithms(True, warn_only=warn_only)
        torch._C._set_cudnn_benchmark(False)
        torch._C._set_cudnn_deterministic(True)
        yield tolerated


@contextlib.contextmanager
def _noting_warnings(tolerated: dict[Refusal, None]) -> Iterator[None]:
    show = warnings.showwarning

    def note(message: Any, *args: Any, **kwargs: Any) -> None:
        if found := _REFUSAL.search(str(message)):
            tolerated[found[1].strip(), locations.user_line(locations.live_stack())] = None
        show(message, *args, **kwargs)

    warnings.showwarning = note
    # The mode asked for this warning, so `-W error` must not trip on it.
    warnings.filterwarnings("always", f".*{_REFUSAL.pattern}")
    try:
        yield
    finally:
        warnings.showwarning = show


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Later tests draw the numbers that they would have, had this one drawn none."""
    before, python = state.conditions(), random.getstate()
    seed_before = torch.initial_seed()
    state.seed(seed)
    try:
        yield
    finally:
        # A device that this test started gets the seed that it would have started with.
        torch.manual_seed(seed_before)
        state.set_random_state(before)
        random.setstate(python)
