"""What a mode consists of. Its option, marker, settings and help all follow from this."""

from __future__ import annotations

import enum
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ..evidence import Evidence

_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


class Read(enum.Enum):
    """When a variable is read. A test that needs one that has been read already gets a clean process."""

    ANY_TIME = enum.auto()
    IMPORT = enum.auto()
    CUDA_START = enum.auto()
    CUDA_LIBRARY = enum.auto()
    """By a library that loads only where there is a CUDA device."""


class Variable(NamedTuple):
    name: str
    value: str
    read: Read


class Setting(NamedTuple):
    """`parse` takes a marker's value or the command line's text, and raises ValueError("must be ...")."""

    parse: Callable[[Any], Any]
    default: Any
    help: str


class Mode(NamedTuple):
    name: str
    help: str
    aid: Callable[[Evidence], AbstractContextManager[object]] | None = None
    """Entered before each test and left after it. What it gives is the value of the fixture."""
    settings: Mapping[str, Setting] = {}
    variables: Callable[[Mapping[str, Any]], Iterable[Variable]] = lambda settings: ()
    alters: bool = False
    """It changes what the test does, so re-runs get it too, and fixtures shared with other tests do not."""
    fixture: str | None = None
    """A fixture that switches it on."""
    needs: tuple[str, ...] = ("torch",)
    """Packages without which it is refused."""
    survives: bool = False
    """A test that crashes, or kills the CUDA context, is one failure, and the run goes on."""
    apart: bool = False
    """Each test gets a clean process."""
    install: str | None = None
    """What to give `pip install`, if that is not the name of the missing package."""
    varies: str | None = None
    """A setting that holds a tuple. With several values, the test is run for each, as a parameter of the fixture."""


def flag(value: object) -> bool:
    if (word := str(value).strip().lower()) not in _YES + _NO:
        raise ValueError("must be true or false")
    return word in _YES


def count(value: object) -> int:
    if not (digits := str(value).strip()).isdecimal():
        raise ValueError("must be a whole number, 0 or more")
    return int(digits)


def seconds(value: object) -> float:
    try:
        number = float(str(value).strip().removesuffix("s"))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError("must be a positive number of seconds")
    return number


def size(value: object) -> int:
    """Bytes. KB is 1000 of them, and KiB or a plain K is 1024."""
    text = "".join(str(value).lower().replace("_", "").split())
    if not (parts := re.fullmatch(r"(\d{1,20}(?:\.\d*)?|\.\d+)(?:e\+?(\d\d?))?(?:([kmgt])(i?b?)|b|bytes?)?", text)):
        raise ValueError("must be a size, such as 512MiB, 1.5GB or a number of bytes")
    number, exponent, prefix, ending = parts.groups()
    unit = (1000 if ending == "b" else 1024) ** ("kmgt".index(prefix) + 1) if prefix else 1
    return int(float(number) * 10 ** int(exponent or 0) * unit)


def choice(*words: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (word := str(value).strip().lower()) not in words:
            raise ValueError(f"must be one of {', '.join(words)}")
        return word

    return parse


def words(value: object) -> list[str]:
    """From a list, or from text with commas or spaces."""
    text = " ".join(map(str, value)) if isinstance(value, (list, tuple, set)) else str(value)
    return text.lower().replace(",", " ").split()


def some_of(*known: str, none: bool = False) -> Callable[[object], tuple[str, ...]]:
    def parse(value: object) -> tuple[str, ...]:
        given = set(words(value))
        if none and given <= {"none"}:
            return ()
        if not given or given - {*known, "all"}:
            raise ValueError(f"must be all, {'none, ' * none}or some of {', '.join(known)}")
        return tuple(each for each in known if each in given or "all" in given)

    return parse


def table(value: object) -> dict[str, Any]:
    try:
        found = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        found = None
    if not isinstance(found, Mapping) or not all(isinstance(name, str) for name in found):
        raise ValueError('must be a dict, or its JSON such as {"name": 1}')
    return dict(found)
