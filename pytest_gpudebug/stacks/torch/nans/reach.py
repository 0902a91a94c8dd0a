"""Which NaNs and Infs a failure is about. One that merely exists when a test fails is not its cause."""

from __future__ import annotations

import itertools
import math
import re
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from .... import locations
from ....failures import Failure
from ....locations import Frame
from .ledger import Origin
from .statements import Statement
from .tracker import Read, Tracker

_SPOKEN_OF = re.compile(
    r"(?<![\w.])(?:nans?|infs?|infinity|non-?finite|not finite)\b|input should be between 0 and 1|positive-definite",
    re.IGNORECASE,
)
# Tensors are judged by the checks that read them, and quoted text is no value.
_NO_EVIDENCE = re.compile(r"tensor\([^)]*\)?|'[^']*'|\"[^\"]*\"")
_NUMPY_MISMATCH = re.compile(r"(?:nan|inf) location mismatch")
_CHECKS = re.compile(r"\b(?:math|np|numpy)\.(?:isfinite|isnan|isinf|allclose|isclose|array_equal)\b")
_LOOKS_FOR_ONE = re.compile(r"\bis(?:nan|inf|finite)\b")
_EXPECTS_SOME = re.compile(r"\bis(?:nan|inf)\(.*\) (?:==|>=?) [1-9]")
_READ = re.compile(r"tensor\(|\b(?:True|False|nan|inf)\b")
_ABOUT_VALUES = (ValueError, RuntimeError, ArithmeticError)
_ITEMS_READ = 200


def origins(tracker: Tracker, error: BaseException) -> list[Origin]:
    if not (statements := [Statement(*each) for each in user_frames(error)]):
        return []
    statement, asserts = statements[-1], Failure.from_exception(error, "call").symptom == "assertion"
    if reads := _deciding(tracker, error, statement, asserts):
        return [origin for read in reads for origin in read.origins]
    is_spoken_of = _speaks_of_one(error)
    if not is_spoken_of and not (asserts and _CHECKS.search(statement.text) and "equal_nan" not in statement.text):
        return []
    # Values that left torch by way of numpy or a list are known only by where they came from.
    named = [each for value in statement.values() for each in _held(value, 3)]
    if found := tracker.ledger.origins([each for each in named if isinstance(each, torch.Tensor)]):
        return found
    if not is_spoken_of and not any(isinstance(each, float) and not math.isfinite(each) for each in named):
        return []
    lines = {line for each in statements for line in each.feeding_lines()}
    # A read in a backward pass has no stack of the user's.
    fed = [
        each
        for each in tracker.reads
        if not (each.site.stack and (each.is_verdict or lines.isdisjoint(each.site.stack)))
    ]
    if fed:
        return list(fed[-1].origins)
    results = [each for each in tracker.results if not lines.isdisjoint(each.site.stack)]
    return [origin for each in results[-1:] for origin in each.origins if not origin.dropped]


def _deciding(tracker: Tracker, error: BaseException, statement: Statement, asserts: bool) -> list[Read]:
    """The reads that the failed condition was made of."""
    lines = statement.deciding_lines()

    def decided(read: Read) -> bool:
        if not read.is_verdict and statement.message:
            return False
        is_last = read.time == tracker.time and not lines.isdisjoint(read.site.stack)
        if asserts or statement.gives_up:
            return is_last or not lines.isdisjoint(read.site.stack[-1:])
        return is_last and read.is_verdict and isinstance(error, _ABOUT_VALUES)

    # pytest shows the parts of an `and` as far as the one that was false.
    _, joined, false_part = _verdict_line(error).rpartition(" and ")
    if _EXPECTS_SOME.search(statement.text) or (joined and " and " in statement.text and not _READ.search(false_part)):
        return []
    reads = list(filter(decided, tracker.reads))
    return reads[:-1] if _LOOKS_FOR_ONE.search(statement.message) else reads


def user_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    frames = [each for each in traceback.walk_tb(error.__traceback__) if locations.is_user_file(_place(*each)[0])]
    own = locations.user_line(_place(*each) for each in frames)
    return frames[: max((index + 1 for index, each in enumerate(frames) if _place(*each) == own), default=0)]


def local_tensors(error: BaseException) -> list[Any]:
    values = (value for frame, _ in user_frames(error) for value in frame.f_locals.values())
    return [each for value in values for each in _held(value, 1) if isinstance(each, torch.Tensor)]


def _place(frame: FrameType, line: int) -> Frame:
    return frame.f_code.co_filename, line


def _verdict_line(error: BaseException) -> str:
    """The line of the message that says what was wrong. pytest's other lines show whatever was at hand."""
    lines = str(error).strip().splitlines() or [""]
    return next((each for each in lines if each.startswith("assert ")), lines[0])


def _speaks_of_one(error: BaseException) -> bool:
    if isinstance(error, (TypeError, LookupError, AttributeError, NameError, ImportError)):
        return False
    sides = [_SPOKEN_OF.findall(side) for side in _NO_EVIDENCE.sub("", _verdict_line(error)).split(" == ")]
    # What stands on both sides of an equality is expected.
    is_expected = len(sides) == 2 and sides[0] == sides[1]
    return bool((any(sides) and not is_expected) or _NUMPY_MISMATCH.search(str(error)))


def _held(value: Any, depth: int) -> Iterator[Any]:
    if type(value).__module__ == "numpy" and isinstance(getattr(value, "base", None), torch.Tensor):
        yield value.base
    elif isinstance(value, (list, tuple, dict)) and depth:
        for each in itertools.islice(value.values() if isinstance(value, dict) else reversed(value), _ITEMS_READ):
            yield from _held(each, depth - 1)
    else:
        yield value
