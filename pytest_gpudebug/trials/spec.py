"""What a trial is asked to do, and what it found."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from ..execution.sandboxes.spec import Denial
from ..failures import Failure

UNCOMPILED = "uncompiled"
UNNAMED_PATTERN = "pattern a replacement"
_LARGE = 64 * 2**20
_PROBES: dict[str | None, str] = {"trivial": "compiling only x + 1", "cute": "in CuTe's debug mode"}


class OutOfTime(Exception):
    """The run's budget for diagnosis is spent."""


@dataclass(frozen=True)
class Step:
    """One thing that the compiler did, which a trial can switch off.

    Steps with the same family, name, place and direction are one step, in every trial.
    """

    family: str
    """line (Dynamo traced it), node (an op in Dynamo's graph), custom_op, decomposition, rewrite, lowering, part."""
    name: str
    file: str | None = None
    line: int | None = None
    backward: bool = False
    op: str | None = field(default=None, compare=False)
    subsystem: str | None = field(default=None, compare=False)
    label: str | None = field(default=None, compare=False)
    """The pass or pattern, as torch's source calls it."""
    overload: str | None = field(default=None, compare=False)
    module: str | None = field(default=None, compare=False)
    depth: int = field(default=0, compare=False)
    """How far this step is nested in another: a pattern in a pass, a decomposition in a decomposition."""
    touches: tuple[tuple[str, int], ...] = field(default=(), compare=False)

    @classmethod
    def load(cls, data: dict[str, Any]) -> Step:
        return cls(**{**data, "touches": tuple(tuple(frame) for frame in data["touches"])})

    @property
    def site(self) -> tuple[str | None, int | None]:
        return self.file, self.line

    @classmethod
    def every(cls, family: str, name: str = "*") -> Step:
        """Stands for all steps of a family, or all of one name, also those that no trial has shown yet."""
        return cls(family, name, "*")

    def __str__(self) -> str:
        if self.file == "*":
            return f"any {self.family}" if self.name == "*" else f"any {self.family} {self.name}"
        if self.family == "line":
            return f"tracing line {self.line}"
        where = f" at line {self.line}" if self.line else ""
        return f"{self.family} {self.label or self.name}{' (backward)' * self.backward}{where}"


@dataclass(frozen=True)
class Switches:
    """How one trial differs from the test as written."""

    rung: str | None = None
    """Graphs that ask for a higher backend, or a higher target of docc's, get this one."""
    off: tuple[Step, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()
    """Inductor's options, over those that the test gives."""
    code: str = ""
    """Python to run first: a workaround, just as the user is told to write it."""
    probe: str | None = None
    """values, tolerance, names, custom_ops or capture: look inside while the test runs. script: run one instead.
    launches: find the line after which the CUDA context is dead. lines: note each line as it runs.
    trivial: the backend gets `x + 1` for each graph. cute: CuTe DSL's debug mode. survey: run many tests."""
    subject: str = ""
    """For capture, the `file:line` whose graphs are wanted. For script, its recipe. For survey, the cases."""
    noise: float = 0.0
    """Disturb each graph's results by this share of their size."""
    breaks: bool = False
    """Allow graph breaks, whatever `fullgraph` says."""
    retrace: bool = False
    """Forget all compiled code before each call."""
    rebuild: bool = False
    """Build every C++ kernel, also those that the user's cache holds for the very same source."""
    old_cache: bool = False
    """Use a copy of the cache that the failing run used."""
    seed: int | None = None
    """Other random numbers than the failing run drew."""
    variables: tuple[tuple[str, str], ...] = ()
    """For the environment of a new interpreter."""
    sanitizer: str | None = None
    """The tool of compute-sanitizer to run that interpreter under."""
    python: str | None = None
    """The interpreter of another environment."""
    modes: tuple[str, ...] = ()
    """Modes to switch on, besides those of the test's own that alter it."""
    after: tuple[int, ...] = ()
    """The earlier tests to run first, by their place in the run."""
    imports: tuple[str, ...] = ()
    """Other test files to collect first."""
    undo: tuple[str, ...] = ()
    """The parts of the state to put back once the earlier tests have run."""
    repeat: int = 0
    """Tells apart trials that are otherwise the same."""

    def __hash__(self) -> int:
        # An option's value may be a dict.
        return hash((self.rung, self.off, self.code, self.probe, self.subject, self.seed, self.repeat, self.after))

    def but(self, **changes: Any) -> Switches:
        return dataclasses.replace(self, **changes)

    @property
    def may_stand_for_test(self) -> bool:
        """It at most checks values, has options that a whole diagnosis shares, or runs in another environment."""
        return self.but(options=(), python=None) in (Switches(), Switches(probe="values"))

    def with_option(self, option: tuple[str, Any]) -> Switches:
        return self.but(options=(*self.options, option))

    def dump(self) -> dict[str, Any]:
        return {**vars(self), "off": [vars(step) for step in self.off]}

    @classmethod
    def load(cls, data: dict[str, Any]) -> Switches:
        pairs: dict[str, Any] = {name: tuple(map(tuple, data[name])) for name in ("options", "variables")}
        lists = {name: tuple(data[name]) for name in ("modes", "after", "imports", "undo")}
        return cls(**{**data, **lists, **pairs, "off": tuple(map(Step.load, data["off"]))})

    def __str__(self) -> str:
        parts = [self.rung or "as written"]
        if len(self.off) > 2:
            parts.append(f"without {len(self.off)} {self.off[-1].family} steps")
        else:
            parts += [f"without {step}" for step in self.off]
        parts += [f"{name}={value!r}" for name, value in self.options]
        flags = {
            "with the workaround": self.code,
            _PROBES.get(self.probe, f"checking {self.probe}".replace("_", " ")): self.probe,
            "graph breaks allowed": self.breaks and not self.off,
            f"with noise of {self.noise:.0e}": self.noise,
            "traced anew at each call": self.retrace,
            "kernels rebuilt": self.rebuild,
            "with the old cache": self.old_cache,
            f"seed {self.seed}": self.seed is not None,
            " ".join(map("=".join, self.variables)): self.variables,
            f"under {self.sanitizer}": self.sanitizer,
            "in the other environment": self.python,
            f"in mode {', '.join(self.modes)}": self.modes,
            f"after {len(self.after)} earlier test{'s' * (len(self.after) > 1)}": self.after,
            f"with {len(self.imports)} more file{'s' * (len(self.imports) > 1)} collected": self.imports,
            f"with {', '.join(self.undo)} put back": self.undo,
            "again": self.repeat,
        }
        return ", ".join(parts + [text for text, on in flags.items() if on])


@dataclass
class Result:
    status: str
    """passed, failed, timeout, or unusable when the test did not run as asked."""
    failure: Failure | None = None
    reason: str = ""
    seconds: float = 0.0
    events: list[dict[str, Any]] = field(default_factory=list)
    folder: str = ""
    has_timed_out: bool = False
    """Also if a test had failed by then, which is then the status."""
    sandbox: str | None = None
    """The kind that the trial ran in, if any."""
    denials: list[Denial] = field(default_factory=list)

    def all(self, event: str) -> list[dict[str, Any]]:
        return [each for each in self.events if each["event"] == event]

    @property
    def is_large(self) -> bool:
        """The test took as much memory as a real model does."""
        return any(each["memory"] > _LARGE for each in self.all("ended"))

    def steps(self, family: str) -> list[Step]:
        """In the order in which the compiler first took them."""
        return list(dict.fromkeys(Step.load(e["step"]) for e in self.all("step") if e["step"]["family"] == family))
