"""docc, Daisytuner's compiler, seen from inside. Only `programs`, `backend` and `trial` load it."""

import sys

NAME = "docc"
"""Of the mode, the backend and the folder in a test's evidence."""
FRONTENDS = ("docc.pytorch", "docc.torch")
"""Importing either registers the backend."""
TARGETS = ("none", "sequential", "openmp", "cuda", "rocm")

EXACT = "docc:none+exact"
"""The rung with exact math functions."""
OFF = "docc:off"
"""The rung on which a program that is not torch.compile's runs as the Python that it was made from."""


def is_loaded() -> bool:
    return "docc.compiler" in sys.modules


def rung(target: str, exact: bool = False) -> str:
    return f"{NAME}:{target}{'+exact' * exact}"


def target_of(rung: str | None) -> str | None:
    """None if the rung is not one of docc's targets."""
    stack, _, target = (rung or "").partition(":")
    return target.removesuffix("+exact") if stack == NAME and target and rung != OFF else None


def below(target: str) -> tuple[str, ...]:
    """The targets that do less, the nearest first."""
    return {"none": (), "sequential": ("none",)}.get(target, ("sequential", "none"))
