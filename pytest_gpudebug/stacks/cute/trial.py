"""A trial in CuTe DSL's debug mode, from before the test's file is imported."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from ...trials.events import Log
from .. import hooks
from . import ARTIFACTS, PREFIXES, builds, variables


def install(log: Log, folder: Path, environ: Mapping[str, str]) -> Callable[[], None]:
    """`environ` has what the project sets, which must win over ours. Returns what is to be done after the test."""
    os.environ.update({name: value for name, value in environ.items() if name.startswith(PREFIXES)})
    for name in variables("DUMP_DIR", ""):
        os.environ.pop(name, None)
    # As they end, since a kernel may then hang.
    watch = builds.CuteDebug(
        folder,
        folder / "work",
        {"DEBUG": "1"},
        ARTIFACTS,
        on_build=lambda build: log.write("cute", build=dataclasses.asdict(build)),
    )
    stack = contextlib.ExitStack()
    try:
        stack.enter_context(watch.open())
    except (hooks.Missing, ImportError) as error:
        log.write("missing", reason=f"CuTe's debug mode is off: {error}")

    def finish() -> None:
        builds.flush_printf()
        stack.close()
        log.write("cute_notes", notes=watch.notes)

    return finish
