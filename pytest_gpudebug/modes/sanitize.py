"""Mode `sanitize`: the test runs under compute-sanitizer, or torch's stream sanitizer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .declaration import Mode, Read, Setting, Variable, some_of

if TYPE_CHECKING:
    from ..evidence import Evidence

NAME = "sanitize"
_STREAMS = "streams"


def tools_of(settings: Mapping[str, Any]) -> list[str]:
    """Those of compute-sanitizer."""
    return [tool for tool in settings["tools"] if tool != _STREAMS]


def lacks(settings: Mapping[str, Any]) -> str | None:
    from ..stacks.cuda import sanitizer

    missing = tools_of(settings) and not sanitizer.find()
    return "compute-sanitizer is not on PATH or in CUDA_HOME. It comes with the CUDA toolkit" if missing else None


@contextlib.contextmanager
def _aid(evidence: Evidence) -> Iterator[None]:
    if problem := lacks(evidence.settings):
        raise RuntimeError(problem)
    if _STREAMS not in evidence.settings["tools"]:
        yield
        return
    from ..diagnosis.finding import Finding
    from ..stacks.torch import streams

    def explain(error: BaseException) -> None:
        if race := streams.race_in(error):
            now, before = (
                f"{each.op}{evidence.at(each.place)} {'writes' if each.writes else 'reads'}" for each in race
            )
            finding = Finding("kernel", f"{now} a tensor that {before} on another stream", _STREAMS, race[0].op)
            finding.confirmed = "torch's stream sanitizer saw no event or synchronisation between the two"
            evidence.blame(finding, race[0].place)

    evidence.on_failure(explain)
    with streams.checked():
        yield


def _tools(value: object) -> tuple[str, ...]:
    from ..stacks.cuda.sanitizer import TOOLS

    return some_of(*TOOLS, _STREAMS)(value)


def _variables(settings: Mapping[str, Any]) -> list[Variable]:
    from ..stacks.cuda import sanitizer

    return [Variable(*each, Read.CUDA_START) for each in sanitizer.variables().items() if tools_of(settings)]


MODE = Mode(
    NAME,
    "run the test under compute-sanitizer, and fail it with the kernel, line and access that the tool finds",
    _aid,
    {"tools": Setting(_tools, ("memcheck",), "memcheck, racecheck, initcheck, synccheck, streams, or all")},
    _variables,
    alters=True,
    needs=(),
    apart=True,
)
