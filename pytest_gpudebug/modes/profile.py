"""Mode `profile`: where a test spends its time, whether it passes or not."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .declaration import Mode, Setting, count, flag

if TYPE_CHECKING:
    from ..evidence import Evidence
    from ..stacks.torch.profiling import Profile

_OPS_IN_THE_VERDICT = 3


@contextlib.contextmanager
def _aid(evidence: Evidence) -> Iterator[None]:
    from ..stacks.torch import profiling

    settings, save_results = evidence.settings, functools.partial(_save_results, evidence)
    with profiling.Profile(settings["shapes"], settings["stacks"], settings["allocations"], save_results) as profile:
        # Printing a failure takes pytest millions of calls.
        evidence.on_end(profile.stop)
        yield


def _save_results(evidence: Evidence, profile: Profile) -> None:
    from ..stacks.torch import profiling

    if profile.early_end:
        evidence.note(f"the profile ends where the test {profile.early_end}")
    if not (ops := profile.ops()[: max(evidence.settings["top"], 1)]):
        return
    evidence.keep()
    profile.export(evidence.path("trace.json"))
    evidence.attach("top-ops.txt", profiling.table(ops))
    evidence.facts["profile"] = {"ops": [op._asdict() for op in ops]}
    evidence.note("top ops: " + ", ".join(map(str, ops[:_OPS_IN_THE_VERDICT])))


MODE = Mode(
    "profile",
    "a Chrome trace with stacks, and the ops that take longest",
    _aid,
    {
        "top": Setting(count, 20, "how many ops to list"),
        "stacks": Setting(flag, True, "record Python stacks"),
        "shapes": Setting(flag, True, "record each op's input shapes"),
        "allocations": Setting(flag, False, "record allocations too"),
    },
)
