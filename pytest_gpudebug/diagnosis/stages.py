"""Below Inductor: a decomposition, AOTAutograd or Dynamo."""

from __future__ import annotations

from ..stacks.torch import HANDLER_STEP
from ..stacks.torch.ops import mutates
from ..stacks.torch.workarounds import MORE_RECOMPILES
from ..trials.spec import Step, Switches
from . import nodes, search
from .inquiry import AS_WRITTEN
from .search import without
from .suspect import Suspect, only


def decomposition(suspect: Suspect) -> bool:
    inquiry, base = suspect.inquiry, suspect.base
    if found := search.most_suspect(inquiry, base, search.by_suspicion(inquiry.result(base).steps("decomposition"))):
        step, trial = found
        suspect.convict(step, "decomposition")
        suspect.confirm(trial, f"{only(trial, 'this op')} is not decomposed")
        suspect.offer(suspect.eager_kernel(step), suspect.line_break(step))
        return True
    # This rung also partitions the graph as Inductor does, and that is AOTAutograd's work.
    if inquiry.fails(without(base, [Step.every("decomposition")])):
        suspect.cause = "aot_autograd"
        suspect.blame()
    return nodes.blame_node(suspect)


def raising_decomposition(suspect: Suspect) -> bool:
    """Inductor also decomposes the ops of its own patterns, so one that raises may not be in the user's graph."""
    inquiry = suspect.inquiry
    written = inquiry.result(suspect.base)
    raised = [each for each in written.all("decomposition_error") if each["kind"] == inquiry.failure.kind]
    if not (inquiry.failure.in_compiler and raised):
        return False
    step = Step.load(raised[-1]["step"])
    if not (whole := suspect.eager_kernel(step)) or not inquiry.passes(whole[0]):
        return False
    suspect.cause = "decomposition"
    suspect.convict(step, "decomposition")
    suspect.confirm(whole[0], "this op is not decomposed")
    suspect.finding.notes += ["it raises while Inductor traces its own patterns"] * (step.line is None)
    suspect.offer(whole)
    return True


def aot_autograd(suspect: Suspect) -> bool:
    suspect.inquiry.expect(_retraced(suspect))
    found = nodes.blame_node(suspect)
    if _stale_graph(suspect):
        return True
    if mutates(suspect.finding.op):
        suspect.blame(subsystem="functionalization")
    return found


def dynamo(suspect: Suspect) -> bool:
    inquiry, failure = suspect.inquiry, suspect.inquiry.failure
    base, top = suspect.base.but(rung="eager", breaks=True), AS_WRITTEN.but(breaks=True)
    inquiry.expect(base, _retraced(suspect))
    if failure.in_compiler and failure.origin:
        suspect.blame(Step("line", "", *failure.origin))
    if "Recompile" in failure.kind:
        suspect.blame(subsystem="recompile_limit")
        if inquiry.passes(_retraced(suspect)):
            suspect.confirm(base, "no earlier compiled code counts against the limit")
        suspect.offer((AS_WRITTEN.but(code=MORE_RECOMPILES), f"run this before compiling:\n{MORE_RECOMPILES}"))
        return True
    if inquiry.passes(base):
        suspect.blame(subsystem="graph_break")
        suspect.confirm(base, "graph breaks are allowed")
        suspect.offer((top, "torch.compile(..., fullgraph=False)"))
        return True
    lines = inquiry.result(base).steps("line")
    if (index := search.turning_point(inquiry, base, lines)) is None:
        return _stale_graph(suspect) or suspect.finding.line is not None
    step = lines[index]
    is_handler = step.name.startswith(HANDLER_STEP)
    suspect.blame(None if suspect.finding.line or is_handler else step, "tracing")
    if is_handler:
        location = inquiry.at(step.file, step.line)
        suspect.finding.notes.append(f"the fault is in the statement that raises{location}, or in its except clause")
    suspect.confirm(base, f"Python takes over at line {step.line}, and fails if that line is traced")
    _stale_graph(suspect)
    advice = f"move line {step.line} and the rest of its function into one with @torch.compiler.disable"
    suspect.offer((without(top, [step]), advice))
    return True


def _retraced(suspect: Suspect) -> Switches:
    return suspect.base.but(retrace=True)


def _stale_graph(suspect: Suspect) -> bool:
    inquiry, retraced = suspect.inquiry, _retraced(suspect)
    if inquiry.failure.in_compiler or not inquiry.passes(retraced):
        return False

    def inputs(trial: Switches) -> list[str]:
        return [name for graph in inquiry.result(trial).all("graph") for name in graph["inputs"]]

    suspect.blame(subsystem="guards")
    suspect.confirm(retraced, "each call is traced anew")
    if unguarded := [name for name in inputs(retraced) if name not in inputs(suspect.base)]:
        suspect.finding.notes.append(f"a new trace reads {unguarded[0]}, and no guard notices the change")
    suspect.offer((AS_WRITTEN.but(retrace=True), "call torch.compiler.reset() before each compiled call"))
    return True
