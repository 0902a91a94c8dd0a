"""The mode `gc`: when Python's garbage collector stopped a test, where, and for how long.

No kernel is launched during such a pause, so it shows as a gap on the GPU, a late rank or one slow step.
"""

import contextlib
import gc
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import pytest

from pytest_gpudebug import Evidence, Finding, Mode, Setting

LISTED = 20


class Pause(NamedTuple):
    ms: float
    generation: int
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.ms:.1f} ms at {self.file}:{self.line} (generation {self.generation})"


def milliseconds(value: object) -> float:
    """Gets a marker's number or the command line's text. The error becomes a usage error."""
    with contextlib.suppress(ValueError):
        if (number := float(str(value))) > 0:
            return number
    raise ValueError("must be a positive number of milliseconds")


@contextlib.contextmanager
def record_pauses(evidence: Evidence) -> Iterator[None]:
    """The aid: open from the test's set-up to its teardown, in whichever process runs the test."""
    pauses: list[Pause] = []
    test_file, began = str(evidence.item.path), 0.0
    shown_file = evidence.relative(test_file)

    def watch(phase: str, info: dict[str, int]) -> None:
        nonlocal began
        if phase == "start":
            began = time.perf_counter()
            return
        ms = (time.perf_counter() - began) * 1000
        # Only what interrupts the test's own code counts, and not pytest's work around it.
        frame = sys._getframe()
        while frame and frame.f_code.co_filename != test_file:
            frame = frame.f_back
        if frame:
            pauses.append(Pause(ms, info["generation"], shown_file, frame.f_lineno))

    def check_limit() -> Finding | None:
        limit, longest = evidence.settings["max_gc_pause"], max(pauses, default=None)
        if limit is None or longest is None or longest.ms <= limit:
            return None
        summary = f"the garbage collector stops the test for {longest}, over max_gc_pause={limit:g}"
        return Finding("gc_pause", summary, file=longest.file, line=longest.line)

    evidence.on_pass(check_limit)
    gc.callbacks.append(watch)
    try:
        yield
    finally:
        gc.callbacks.remove(watch)
    if pauses:
        total = sum(pause.ms for pause in pauses)
        evidence.facts["gc"] = {"pauses": len(pauses), "total_ms": total, "longest": max(pauses)._asdict()}
        evidence.attach("gc-pauses.txt", "".join(f"{pause}\n" for pause in sorted(pauses, reverse=True)[:LISTED]))
        evidence.note(f"garbage collections: {len(pauses)}, {total:.1f} ms in all")
        evidence.keep()


# Optional, so that pytest still starts under `-p no:gpudebug`.
@pytest.hookimpl(optionalhook=True)
def pytest_gpudebug_modes() -> list[Mode]:
    settings = {"max_gc_pause": Setting(milliseconds, None, "fail a test that is stopped for more milliseconds")}
    return [Mode("gc", "the pauses of Python's garbage collector", record_pauses, settings, needs=())]
