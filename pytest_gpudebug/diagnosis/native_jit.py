"""Tests whether a failure without the compiler depends on torch's Triton or CuTe DSL override of an eager op."""

from __future__ import annotations

import dataclasses

from ..stacks.torch.native_jit import DISABLE_VARIABLE
from . import kernels
from .finding import Finding
from .inquiry import AS_WRITTEN, CONTROL, Inquiry

CAUSE = "native_jit"

_DISABLED = CONTROL.but(variables=((DISABLE_VARIABLE, "1"),))
# A variable takes a new interpreter where other trials fork, so the control sets it too.
_ENABLED = CONTROL.but(variables=((DISABLE_VARIABLE, "0"),))
_WORKAROUND = f"{DISABLE_VARIABLE}=1"


def is_applicable(inquiry: Inquiry) -> bool:
    traces = inquiry.case.traces
    fails_uncompiled = inquiry.finding.cause in ("not_compiler", kernels.CAUSE) and any(
        inquiry.fails(trial) for trial in (CONTROL, kernels.LAUNCHES) if trial in inquiry.results
    )
    return bool(traces.get("gpu") and traces.get("native_jit_ops")) and fails_uncompiled


def investigate_overrides(inquiry: Inquiry) -> Finding:
    """Return the finding, changed only if repeated trials show that `DISABLE_VARIABLE` decides the outcome."""
    finding, ops = inquiry.finding, inquiry.case.traces["native_jit_ops"]
    if not (inquiry.passes(_DISABLED) and inquiry.always(_ENABLED, _DISABLED)):
        return finding
    confirmed = f"uncompiled, it passes each time with {_WORKAROUND}, and fails each time with {DISABLE_VARIABLE}=0"
    if finding.cause == kernels.CAUSE:
        # The op and line of the launch were observed, and are more specific.
        finding = dataclasses.replace(finding, notes=[*finding.notes, confirmed])
    else:
        op = ops[0] if len(ops) == 1 else None
        summary = f"the test fails only with torch's JIT-compiled override of {op or 'an eager op'}"
        finding = dataclasses.replace(finding, cause=CAUSE, summary=summary, op=op, confirmed=confirmed)
        if op is None:
            finding.notes = [f"the overrides that may have run: {', '.join(ops)}", *finding.notes]
    # The budget may run out in the next trial.
    inquiry.finding = finding
    if inquiry.passes(AS_WRITTEN.but(variables=_DISABLED.variables)):
        finding.workaround = _WORKAROUND
    else:
        finding.notes.append(f"as written, the test does not pass with {_WORKAROUND}")
    return finding
