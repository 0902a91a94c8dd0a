"""Puts into the evidence where and by how much the tensors of a failed comparison differ."""

from __future__ import annotations

import itertools
import sys
from typing import TYPE_CHECKING

import pytest

from .evidence import Evidence
from .report import picture

if TYPE_CHECKING:
    from .stacks.torch.differences import Difference

_MOST_PAIRS = 3


def explain(evidence: Evidence, error: BaseException) -> None:
    """Called for each failure of a watched test, which may never have loaded torch."""
    if "torch.testing._comparison" in sys.modules and isinstance(error, (AssertionError, pytest.fail.Exception)):
        from .stacks.torch import differences

        for difference in itertools.islice(differences.behind(error), _MOST_PAIRS):
            record(evidence, difference)


def record(evidence: Evidence, difference: Difference) -> None:
    from .stacks.torch import saving

    cells = difference.cells()
    evidence.note(difference.summary())
    evidence.facts.setdefault("mismatches", []).append(difference.facts())
    evidence.attach("mismatch.txt", f"{difference.details()}\n\n{picture.text(cells)}\n")
    evidence.attach("mismatch.png", picture.png(cells))
    pair = {"actual": difference.actual, "expected": difference.expected}
    if saving.fits(pair):
        saving.save(pair, evidence.path("mismatch.pt"))
    else:
        saving.save(difference.around_the_worst(saving.MOST_BYTES), evidence.path("mismatch.pt"))
        evidence.note(f"mismatch.pt holds only the part around the worst value: the limit is {saving.LIMIT}")
