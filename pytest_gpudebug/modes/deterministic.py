"""Mode `deterministic`: the same numbers in every run, or the name of the op that cannot give them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pytest

from .declaration import Mode, Read, Setting, Variable, count, flag

if TYPE_CHECKING:
    from ..evidence import Evidence

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_DETERMINISTIC_WORKSPACES = (":4096:8", ":16:8")


@contextlib.contextmanager
def _aid(evidence: Evidence) -> Iterator[None]:
    from ..diagnosis.finding import Finding
    from ..stacks.torch import determinism

    seed, warn_only = evidence.settings["seed"], evidence.settings["warn_only"]
    facts = evidence.facts["deterministic"] = {"seed": seed, "warn_only": warn_only}

    def explain(error: BaseException) -> None:
        evidence.note(f"the test ran with deterministic algorithms and seed {seed}")
        if refused := determinism.refusal(error):
            op, place = refused
            finding = Finding("nondeterministic", f"{op}{evidence.at(place)} has no deterministic form", op=op)
            finding.notes.append("use another op, or warn_only=True to go on without determinism in this one")
            evidence.blame(finding, place)

    evidence.on_failure(explain)
    with (
        determinism.seeded(seed),
        determinism.algorithms(warn_only) as tolerated,
        pytest.MonkeyPatch.context() as patch,
    ):
        # pytest-randomly would seed the test again, differently in each run.
        patch.setattr(evidence.item.config.option, "randomly_reset_seed", False, raising=False)
        yield
    facts["ops"] = sorted({op for op, _ in tolerated})
    for op, place in tolerated:
        evidence.note(f"{op}{evidence.at(place)} has no deterministic form")
        evidence.keep()


def _variables(settings: Mapping[str, Any]) -> Iterator[Variable]:
    if settings["cublas"]:
        own = os.environ.get(_WORKSPACE, "")
        yield Variable(_WORKSPACE, own if own in _DETERMINISTIC_WORKSPACES else ":4096:8", Read.CUDA_LIBRARY)


def _seed(value: object) -> int:
    # The range that NumPy takes.
    if (seed := count(value)) >= 2**32:
        raise ValueError("must be below 2**32")
    return seed


MODE = Mode(
    "deterministic",
    "deterministic algorithms, cuDNN and cuBLAS, and a fixed seed",
    _aid,
    {
        "seed": Setting(_seed, 0, "the seed of Python, NumPy and torch"),
        "warn_only": Setting(flag, False, "name an op that has no deterministic form, and go on"),
        "cublas": Setting(flag, True, "fix cuBLAS's workspace, which on a GPU takes a clean process"),
    },
    _variables,
    alters=True,
    fixture="deterministic_algorithms",
)
