"""One test's trials, each judged against the failure that the real run saw."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from ..cases import Case
from ..failures import relative
from ..stacks.torch.workarounds import Option
from ..trials.spec import UNCOMPILED, Result, Switches
from .finding import Finding

AS_WRITTEN = Switches()
CONTROL = Switches(rung=UNCOMPILED)
VALUES = Switches(probe="values")
# Repeats of a slow test stop at about this many seconds.
_SECONDS_FOR_REPEATS = 20
_SECONDS_OF_A_COSTLY_TRIAL = 8


class Verdict(enum.StrEnum):
    PASS = "pass"
    SAME = "fail"
    OTHER = "other failure"
    VOID = "void"


def count_failures(verdicts: Sequence[Verdict]) -> tuple[int, int]:
    """Return the number of failed trials and of valid trials. An invalid trial counts in neither."""
    valid_count = len(verdicts) - verdicts.count(Verdict.VOID)
    return valid_count - verdicts.count(Verdict.PASS), valid_count


class Trials(Protocol):
    overlapped: bool

    def expect(self, *trials: Switches) -> None:
        """A hint that these will probably be asked for."""

    def run(self, switches: Switches) -> Result: ...

    def script(self, source: str, files: dict[str, bytes]) -> tuple[int | None, str]:
        """Run a program by itself, beside `files`. Its exit status, None if it ran out of time, and its output."""

    def close(self) -> None: ...


class Inquiry:
    """`options` are Inductor options that all compiled trials get."""

    def __init__(
        self,
        case: Case,
        trials: Trials,
        root: str,
        on_trial: Callable[[], None],
        options: tuple[Option, ...] = (),
        *,
        is_cold: bool = False,
        facts: Mapping[str, Any] | None = None,
    ) -> None:
        self.case, self.failure, self.options = case, case.failure, options
        self.trials, self._root, self._on_trial = trials, root, on_trial
        self.is_cold = is_cold
        """Its trials start with nothing of torch loaded."""
        self.facts: Mapping[str, Any] = facts or {}
        """What was noted in the run that failed."""
        self.results: dict[Switches, Result] = {}
        self.ladder: dict[str, Verdict] = {}
        self.finding = Finding("inconclusive", "no trial has finished")
        """Kept true at every step, because time may run out at any."""

    def derive_inquiry(self, case: Case, extra_options: tuple[Option, ...] = ()) -> Inquiry:
        """Return an inquiry into `case` that has no results yet and runs its trials as this one does."""
        options = self.options + extra_options
        return Inquiry(case, self.trials, self._root, self._on_trial, options, is_cold=self.is_cold, facts=self.facts)

    def as_run(self, switches: Switches) -> Switches:
        return switches if switches.rung == UNCOMPILED else switches.but(options=self.options + switches.options)

    def expect(self, *trials: Switches) -> None:
        self.trials.expect(*map(self.as_run, trials))

    def result(self, switches: Switches) -> Result:
        if switches not in self.results:
            self.results[switches] = self.trials.run(self.as_run(switches))
            self._on_trial()
        return self.results[switches]

    def verdict(self, switches: Switches) -> Verdict:
        result = self.result(switches)
        if self.why_void(switches):
            return Verdict.VOID
        if result.failure is None:
            return Verdict.PASS
        if result.failure.signature == self.failure.signature:
            return Verdict.SAME
        # A write out of bounds shows as a crash in one run and as wrong values in the next.
        crashed = self.failure.corrupts_memory or result.failure.corrupts_memory
        varies = {self.failure.symptom, result.failure.symptom} == {"crash", "assertion"}
        return Verdict.SAME if crashed and varies and switches.rung is None else Verdict.OTHER

    def passes(self, switches: Switches) -> bool:
        return self.verdict(switches) is Verdict.PASS

    def fails(self, switches: Switches) -> bool:
        return self.verdict(switches) is Verdict.SAME

    def fails_there(self, switches: Switches) -> bool:
        """At the same line with the same exception. The message may show state that differs from trial to trial."""
        failure = None if self.why_void(switches) else self.result(switches).failure
        return self.fails(switches) or (failure is not None and failure.signature[:3] == self.failure.signature[:3])

    def always(self, failing: Switches, passing: Switches) -> bool:
        """Whatever the odds of a failure, luck gives this less than once in 250, and no short cycle does."""
        return all(
            self.fails_there(failing.but(repeat=100 + number))
            if fails
            else self.passes(passing.but(repeat=100 + number))
            for number, fails in enumerate((1, 1, 0, 1, 0, 0, 0, 1))
        )

    def why_void(self, switches: Switches) -> str:
        """Why a trial shows nothing. Above all: a pass means nothing if the compiler did not run."""
        result = self.result(switches)
        if result.status not in ("passed", "failed"):
            return result.reason
        if (
            result.failure
            or switches == AS_WRITTEN
            or switches.rung == UNCOMPILED
            or switches.probe == "cute"
            or switches.python
        ):
            return ""
        written = self.result(AS_WRITTEN)
        for event, reason in (
            ("recompile_limit", "it hit the recompile limit and ran uncompiled"),
            ("backend_error", "the backend raised an error that was swallowed"),
        ):
            swallowed_before = written.all(event) and not self.failure.in_compiler
            if result.all(event) and not swallowed_before:
                return reason
        if written.all("graph") and not result.all("graph") and not switches.breaks:
            return "it compiled nothing"
        return ""

    @property
    def is_costly(self) -> bool:
        """Then a trial that would only round off the picture is not worth its time."""
        written = self.result(AS_WRITTEN)
        return written.seconds > _SECONDS_OF_A_COSTLY_TRIAL or written is self.results.get(VALUES)

    def repeats(self, switches: Switches, most: int) -> range:
        """The numbers of as many repeats as the trial's length allows."""
        affordable = int(_SECONDS_FOR_REPEATS / max(self.result(switches).seconds, 0.01))
        return range(1, 1 + max(2, min(most, affordable)))

    def verdicts(self, trials: Iterable[Switches]) -> list[Verdict]:
        trials = list(trials)
        self.expect(*trials)
        return [self.verdict(switches) for switches in trials]

    def path(self, file: str | None) -> str | None:
        return file and relative(file, self._root)

    def at(self, file: str | None, line: int | None) -> str:
        return f" at {self.path(file)}:{line}" if file else ""
