"""Mode `distributed`: which rank left the others, and at which line."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .declaration import Mode, Setting, choice, flag

if TYPE_CHECKING:
    from ..evidence import Evidence

NAME = "distributed"


@contextlib.contextmanager
def _aid(evidence: Evidence) -> Iterator[None]:
    import pytest

    from ..evidence import RanksDisagree
    from ..failures import Failure
    from ..faults import family, post, ranks

    own: post.Post | None = evidence.item.config.pluginmanager.getplugin(post.NAME)
    if own is None:
        raise RuntimeError("the temporary folder cannot be written to")
    folder, began, root = own.journal.children, time.monotonic(), str(evidence.item.config.rootpath)

    def examine(error: BaseException | None = None) -> None:
        if isinstance(error, RanksDisagree):
            return
        failure = Failure.from_exception(error, "call") if error else None
        if (seen := ranks.examine(folder, began, root, failure)) and (failure or seen.finding):
            evidence.facts.update(seen.facts)
            for name, text in seen.files.items():
                evidence.attach(name, text)
            if failure and seen.finding:
                evidence.blame(seen.finding)
            elif seen.finding and seen.is_silent and evidence.settings["check"]:
                seen.finding.notes.append("if that is meant, set check=false for this test")
                raise RanksDisagree(seen.finding)
            elif seen.finding:
                evidence.note(f"the test passed, but {seen.finding.summary}")
                evidence.keep()
            for note in seen.notes:
                evidence.note(note)

    switches = {
        "NCCL_DEBUG": evidence.settings["nccl_debug"].upper(),
        "NCCL_DEBUG_FILE": str(folder / "%p.nccl"),
        "TORCH_NCCL_DESYNC_DEBUG": "1",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
        # Otherwise that dump goes to the user's cache folder.
        "TORCH_FR_DUMP_TEMP_FILE": str(folder / "timeout-dump-"),
    }
    if os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "").strip() == "0":
        # With it, torch would end a rank that means to handle its errors itself.
        del switches["TORCH_NCCL_DESYNC_DEBUG"]
    evidence.on_failure(examine)
    evidence.on_pass(examine)
    with pytest.MonkeyPatch.context() as patch, family.recorded(folder, evidence.settings["check"]):
        for name in switches.keys() - os.environ.keys():
            patch.setenv(name, switches[name])
        own.watch_for_ranks()
        yield


MODE = Mode(
    NAME,
    "each rank's stacks and collectives, and the call at which the ranks part ways",
    _aid,
    {
        "check": Setting(flag, True, "fail a test whose ranks make different calls, and end those stuck on one"),
        "nccl_debug": Setting(choice("version", "warn", "info", "trace"), "info", "the level of NCCL's log"),
    },
    survives=True,
)
