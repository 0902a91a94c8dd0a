"""A trial's log, limited to what the run's --tb and --show-capture let pytest show."""

from __future__ import annotations

from pathlib import Path

import pytest

from ..trials import events
from ..trials.spec import Result


def get_hiding_option(config: pytest.Config) -> str | None:
    """Return the option by which pytest does not show all the output of a failed test, if any."""
    if config.getoption("capture", "no") in ("no", "tee-sys"):
        return None
    # Before pytest 9, `line` shows no captured output.
    hiding_styles = ("no",) if pytest.version_tuple >= (9,) else ("no", "line")
    if (style := config.getoption("tbstyle", "auto")) in hiding_styles:
        return f"--tb={style}"
    # A trial writes both streams to one file, so it cannot show only one of them.
    streams = config.getoption("showcapture", "all")
    return None if streams == "all" else f"--show-capture={streams}"


def format_trial_log(result: Result, hiding_option: str | None) -> str:
    output_path, stacks = Path(result.folder, "output.txt"), events.text_of(Path(result.folder, "stacks.txt"))
    if hiding_option:
        tracebacks = "".join(f"{phase['traceback']}\n" for phase in result.all("phase") if phase["traceback"])
        return f"[output omitted: pytest ran with {hiding_option}]\n{tracebacks}{stacks}"
    # pytest does not show the output of the tests that passed before this one.
    offset = max((event["offset"] for event in result.all("output_start")), default=0)
    output = output_path.read_bytes()[offset:] if output_path.exists() else b""
    return output.decode(errors="replace") + stacks
