"""A stage of the compiler under investigation, and the finding about it in words."""

from __future__ import annotations

from collections.abc import Iterable

from ..stacks.torch import workarounds
from ..trials.spec import UNNAMED_PATTERN, Step, Switches
from . import observations
from .finding import Finding
from .inquiry import AS_WRITTEN, Inquiry
from .search import without

NO_KERNELS = Step.every("lowering")
"""Every op runs on ATen's own kernel, so that Inductor generates no code."""

_STAGES = {
    "inductor": "Inductor",
    "decomposition": "Inductor's decomposition",
    "aot_autograd": "AOTAutograd",
    "dynamo": "Dynamo",
}

Workaround = tuple[Switches, str]


class Suspect:
    """`sharp`: the rung below passed. If it failed in some other way, the ladder alone convicts nobody."""

    def __init__(self, inquiry: Inquiry, cause: str, rung: str, base: Switches, sharp: bool) -> None:
        self.inquiry, self.cause, self.rung, self._convicted = inquiry, cause, rung, sharp
        self.name = f"The backend {rung!r}"
        """Of a stage that is not torch's."""
        self.base = base
        """The lowest rung that fails, where trials are cheapest. A workaround must hold on the test's own."""
        self.finding = inquiry.finding = Finding("inconclusive", "")
        self._label: str | None = None
        self.blame()

    def convict(self, step: Step | None = None, subsystem: str | None = None) -> None:
        """A switch inside this very stage mended the test."""
        self._convicted = True
        self.blame(step, subsystem)

    def blame(self, step: Step | None = None, subsystem: str | None = None) -> None:
        finding = self.finding
        if step:
            finding.op, finding.file, finding.line = step.op, self.inquiry.path(step.file), step.line
            finding.module, finding.backward, self._label = step.module, step.backward, step.label
            finding.part = step.label if step.label != UNNAMED_PATTERN else None
        finding.subsystem = subsystem or finding.subsystem
        where = f" at {finding.file}:{finding.line}" if finding.file else ""
        subject = (finding.op or ("the code" if where else "this test")) + where
        if not self._convicted:
            finding.summary = f"the test fails on {self.rung}, and the rung below neither passes nor fails that way"
            finding.summary += f"; the failure needs {subject}" * bool(where)
            return
        finding.cause = self.cause
        subsystem = finding.subsystem if self.cause not in (finding.subsystem, "backend") else None
        details = ", ".join(filter(None, (subsystem, self._label, "backward" * finding.backward)))
        who = "A custom pass in Inductor" if "custom" in (self._label or "") else _STAGES.get(self.cause, self.name)
        finding.summary = f"{who} {self._verb()} {subject}" + f" ({details})" * bool(details)

    def confirm(self, trial: Switches, condition: str) -> None:
        on = f" on the {trial.rung} backend" if trial.rung else ""
        self.finding.confirmed = f"the test passes{on} when {condition}"
        self.finding.proof = trial if self.inquiry.passes(trial) else None

    def offer(self, *candidates: Workaround | None) -> None:
        """The first workaround with which the test passes, unless it already has one."""
        for switches, text in filter(None, candidates):
            if self.finding.workaround is None and self.inquiry.passes(switches):
                self.finding.workaround, self.finding.proof = text, self.finding.proof or switches

    def option(self, option: workarounds.Option) -> Workaround | None:
        if not is_option_applicable(self.inquiry, option):
            return None
        return AS_WRITTEN.with_option(option), workarounds.describe(option)

    def eager_kernel(self, step: Step) -> Workaround | None:
        code = workarounds.eager_kernel(step)
        return (AS_WRITTEN.but(code=code), f"run this before compiling:\n{code}") if code else None

    def graph_break(self, nodes: Iterable[Step]) -> Workaround | None:
        if not (nodes := list(nodes)) or self.finding.line is None:
            return None
        lines = sorted({node.line or 0 for node in nodes})
        what = f"line {lines[0]}" if len(lines) == 1 else f"lines {', '.join(map(str, lines))}"
        what = f"each {self.finding.op}" if nodes[0].file == "*" else what
        return without(AS_WRITTEN, nodes), f"move {what} into a function with @torch.compiler.disable"

    def line_break(self, step: Step) -> Workaround | None:
        return self.graph_break(node for node in self.inquiry.result(self.base).steps("node") if node.site == step.site)

    def _verb(self) -> str:
        failure = self.inquiry.failure
        if self.finding.subsystem == "guards":
            return "reuses a stale graph for"
        if self.finding.subsystem == "recompile_limit":
            return "recompiles more often than allowed for"
        if failure.in_compiler or observations.failed_builds(self.inquiry):
            return "cannot trace" if self.cause == "dynamo" else "fails to compile"
        if failure.symptom == "crash":
            return f"kills the process ({failure.kind}) in"
        wrong = self.cause != "dynamo" and observations.seen(self.inquiry, "wrong")
        return "miscompiles" if wrong else "changes the behaviour of"


def is_option_applicable(inquiry: Inquiry, option: workarounds.Option) -> bool:
    """Return False if the baseline trial showed that the installed torch lacks `option` or would ignore it."""
    graphs = inquiry.result(AS_WRITTEN).all("graph")
    return not graphs or any(option[0] not in graph.get("inapplicable_options", ()) for graph in graphs)


def only(trial: Switches, what: str) -> str:
    """How much a trial switched off, given that `what` is its culprit."""
    steps = [step for step in trial.off if step != NO_KERNELS]
    if len(steps) == 1:
        return f"{what}, wherever it is used," if steps[0].file == "*" else f"only {what}"
    return "only this line" if len({step.site for step in steps}) == 1 else f"{what}, with {len(steps) - 1} more,"
