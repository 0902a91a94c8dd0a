"""A graph as lines of Python, and the part of it that one script keeps. Plain data, with no torch."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SCRIPT, DATA = "repro.py", "inputs.pt"
THREADS = "torch.set_num_threads"
SAME_DRAWS = "torch._inductor.config.fallback_random = True"


@dataclass
class Statement:
    name: str
    code: str
    """An expression, or a statement if it `assigns`. Each value that it uses is written `${name}`."""
    uses: list[str]
    ops: int
    """0 for arithmetic on sizes and for unpacking, and more than 1 with the graphs inside torch.cond and its kin."""
    sites: list[str]
    """The user's lines, as `file:line`."""
    contexts: list[str]
    helpers: list[str]
    """The source of the functions that it is passed."""
    op: str = ""
    assigns: bool = False
    unpacks: bool = False
    like: str | None = None
    """One of `uses` with the same shape and dtype, which could stand in for it."""


@dataclass
class Program:
    inputs: list[str]
    statements: list[Statement]
    outputs: list[str]
    dynamic: dict[str, list[int]]
    """The values that have symbolic sizes, and those dimensions. A symbolic number has none."""
    settings: list[str] = field(default_factory=list)
    """Lines that set torch up as it was."""
    contexts: list[str] = field(default_factory=list)
    """What the call ran under: no_grad, autocast."""
    calls: list[str] = field(default_factory=list)
    """The files that hold the inputs of the calls, oldest first."""
    needs_grad: bool = False

    @property
    def ops(self) -> int:
        return sum(statement.ops for statement in self.statements)

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(dataclasses.asdict(self)))
        draft.replace(path)

    @classmethod
    def load(cls, path: str) -> Program:
        data = json.loads(Path(path).read_text())
        return cls(**{**data, "statements": [Statement(**each) for each in data["statements"]]})


@dataclass(frozen=True)
class Recipe:
    """How to make one script from a saved program."""

    program: str
    backend: str
    control: str
    """A backend on which the script must pass."""
    keep: tuple[str, ...]
    calls: tuple[str, ...]
    settings: tuple[str, ...] = ()
    contexts: tuple[str, ...] = ()
    environ: tuple[str, ...] = ()
    """As `NAME=value`."""
    package: str | None = None
    """The module that registers the backend."""
    target: str | None = None
    """docc's."""
    skip: tuple[str, ...] = ()
    """Kept statements that only pass on the value that they are `like`."""
    backward: bool = False
    needs_grad: bool = True
    blocks: bool = True
    """Whether statements keep the no_grad and autocast blocks that they were in."""
    dynamic: str = ""
    """`marked` for the dimensions that were symbolic, `all`, or empty for none."""
    aspect: str = ""
    """What to compare besides values: `aliases`, `strides` or `signs of zero`."""
    repeats: int = 0
    """Calls to make before the one that is compared, which give corrupted memory time to show."""
    sizes: tuple[tuple[int, int], ...] = ()
    """Each size to replace, and the smaller one."""
    seeded: tuple[str, ...] = ()
    """The inputs that get random numbers in place of the test's values."""

    def but(self, **changes: Any) -> Recipe:
        return dataclasses.replace(self, **changes)

    def dump(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def load(cls, text: str) -> Recipe:
        return cls(**{name: _frozen(value) for name, value in json.loads(text).items()})


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
