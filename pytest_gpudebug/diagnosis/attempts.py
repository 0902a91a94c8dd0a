"""Runs scripts, and judges whether each fails as the test did."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..failures import Failure
from ..faults.death import failure_of
from ..faults.journal import Ending
from ..messages import PREFIX_LENGTH
from ..stacks.torch.reducing.programs import DATA, SAME_DRAWS, SCRIPT, Recipe
from ..trials.spec import Result, Switches
from . import observations
from .inquiry import Inquiry

MOST_DATA_BYTES = 8 * 2**20
# How a script's own check words each difference from eager.
_MISMATCHES = {
    "values": r"(Tensor-likes|Scalars|Booleans) are not (close|equal)|Booleans mismatch",
    "dtype": r"The values for attribute 'dtype'",
    "shape": r"The values for attribute 'shape'",
    "device": r"The values for attribute 'device'",
    "error": r"the compiled function does not raise",
}


@dataclass(frozen=True)
class Script:
    """One that failed as the test did, in a forked trial."""

    recipe: Recipe
    failure: Failure
    folder: Path
    ops: int
    seedable: dict[str, int]
    shapes: list[list[int]]
    data_bytes: int

    @property
    def source(self) -> str:
        return (self.folder / SCRIPT).read_text("utf-8")

    @property
    def files(self) -> dict[str, bytes]:
        return {DATA: (self.folder / DATA).read_bytes()} if self.data_bytes else {}


class Attempts:
    """These trials stay out of `inquiry.results`: they run no test, and must not bear on the verdict."""

    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry = inquiry
        self._wrong = next(iter(observations.seen(inquiry, "wrong")), None)
        self.ran = False
        """Whether any script got as far as compiling."""
        self.obstacle = ""
        self._sizes: dict[Path, int] = {}

    def expect(self, *recipes: Recipe) -> None:
        self._inquiry.trials.expect(*map(_switches, recipes))

    def run(self, recipe: Recipe, like: Script | None = None) -> Script | None:
        """The script, if it fails in the way of `like`, or else in a way that explains the test's failure."""
        result = self._inquiry.trials.run(_switches(recipe))
        self.ran |= result.status in ("passed", "failed")
        self.obstacle = result.reason or self.obstacle
        failure, data = result.failure, Path(result.folder, DATA)
        size = self._sizes.setdefault(data, data.stat().st_size if data.exists() else 0)
        # It cannot be shipped, and a large model's would fill the disk.
        if size > MOST_DATA_BYTES:
            data.unlink(missing_ok=True)
        if failure is None or not result.all("began") or not _is_real(recipe, result, failure):
            return None
        if not (manner(failure) == manner(like.failure) if like else self._explains(failure)):
            return None
        about = result.all("script")[0]
        return Script(recipe, failure, Path(result.folder), about["ops"], about["seedable"], about["shapes"], size)

    def alone(self, script: Script) -> tuple[bool | None, str]:
        """Whether it fails the same way in a new interpreter, or None if it passes there. And its output."""
        # Corrupted memory shows by chance, and a script is of use only if that chance is high.
        for _ in range(1 + script.failure.corrupts_memory):
            status, output = self._inquiry.trials.script(script.source, script.files)
            if not status or manner(script.failure) not in map(manner, _failures(script.failure, status, output)):
                return None if status == 0 else False, output
        return True, output

    def _explains(self, failure: Failure) -> bool:
        test, differs = self._inquiry.failure, mismatch(failure)
        if not differs:
            return manner(failure) == manner(test) or (failure.corrupts_memory and self._wrong is not None)
        if self._wrong:
            kind = re.match(r"the (dtype|shape|device) ", self._wrong["what"])
            return differs == (kind[1] if kind else "values")
        # A wrong result can also make later code raise, and a write out of bounds can spoil values alone.
        return test.corrupts_memory if test.symptom == "crash" else not test.in_compiler


def mismatch(failure: Failure) -> str | None:
    if failure.symptom != "assertion":
        return None
    return next((name for name, words in _MISMATCHES.items() if re.match(words, failure.message)), None)


def manner(failure: Failure) -> object:
    """As its signature, but the same in a test and in a script."""
    # A script renames variables and drops operands, and the rest of a message shows both.
    return mismatch(failure) or dataclasses.replace(failure, phase="call", place=()).truncate_signature(PREFIX_LENGTH)


def _switches(recipe: Recipe) -> Switches:
    return Switches(probe="script", subject=recipe.dump())


def _is_real(recipe: Recipe, result: Result, failure: Failure) -> bool:
    """Other values than eager's count only if rounding and other random numbers are ruled out."""
    if mismatch(failure) != "values" or recipe.aspect:
        return True
    seen: list[dict[str, Any]] = result.all("values")
    verdicts = {each["verdict"] for each in seen if each["backward"] == recipe.backward}
    if "draws" in verdicts:
        return SAME_DRAWS in recipe.settings and bool(verdicts & {"wrong", "random"})
    return "wrong" in verdicts


def _failures(expected: Failure, status: int, output: str) -> list[Failure]:
    """The ways to read how a script ended. torch.compile prints an error inside the words of its own."""
    if status != 1:
        return [failure_of(Ending(status), "", "call")]
    messages = re.findall(rf"\b{re.escape(expected.kind)}(?:: ?(.*)|$)", output, re.MULTILINE)
    failures = [dataclasses.replace(expected, message=text.strip(), message_tail="") for text in messages]
    return [] if expected.symptom == "crash" else failures
