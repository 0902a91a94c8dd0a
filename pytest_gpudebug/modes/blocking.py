"""Mode `blocking`: a CUDA error is raised at the line that launched the kernel."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .declaration import Mode, Read, Setting, Variable, choice

if TYPE_CHECKING:
    from ..evidence import Evidence


@contextlib.contextmanager
def _aid(evidence: Evidence) -> Iterator[None]:
    from ..diagnosis.finding import Finding
    from ..failures import Failure
    from ..stacks.torch import configs, state

    def explain(error: BaseException) -> None:
        failure = Failure.from_exception(error, "call")
        # Without a line, no call of the test's has raised it.
        if failure.symptom != "device_fault" or not failure.origin:
            return
        finding = Finding("kernel", f"a kernel launched{evidence.at(failure.origin)} faulted: {failure.message}")
        finding.confirmed = "launches were blocking, so the error comes from this line and no earlier one"
        # A context that an earlier test left dead raises the same error at any line.
        evidence.blame(finding if healthy else Finding("inconclusive", _DEAD), failure.origin if healthy else None)

    healthy = state.context_error() is None
    evidence.on_failure(explain)
    with configs.synchronised_kernels(), configs.sync_debug(evidence.settings["sync_debug"] if healthy else None):
        yield


_DEAD = "the CUDA context was dead before this test began: look at the first test that failed"

MODE = Mode(
    "blocking",
    "wait for each CUDA kernel, eager or compiled, so that its error is raised at its line",
    _aid,
    {"sync_debug": Setting(choice("warn", "error"), None, "warn or raise when an op makes the host wait for the GPU")},
    lambda settings: [Variable("CUDA_LAUNCH_BLOCKING", "1", Read.CUDA_START)],
    alters=True,
    fixture="cuda_launch_blocking",
)
