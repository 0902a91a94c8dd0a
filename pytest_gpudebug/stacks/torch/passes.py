"""Notes, and switches off, single decompositions, graph passes, pattern matches and lowerings."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from ...trials.spec import UNNAMED_PATTERN, Step
from .. import hooks
from .ops import op_name
from .recorder import Recorder, source_op

_OBSERVER = "torch.fx.passes.graph_transform_observer:GraphTransformObserver"
# Without these passes no graph can be lowered.
_REQUIRED = ("decompose_", "stable_sort", "respecialize_current_device")
_STAGES = ("pre_grad_passes", "joint_graph_passes", "post_grad_passes")


def switch_decompositions(recorder: Recorder) -> None:
    module = hooks.find("torch.fx.experimental.proxy_tensor")
    current_meta = hooks.find("torch.fx.traceback:get_current_meta")

    def maybe_decompose(original: Callable[..., Any], mode: Any, op: Any, *args: Any) -> Any:
        table = getattr(mode, "decomposition_table", None) or getattr(module, "CURRENT_DECOMPOSITION_TABLE", ())
        # torch 2.11 keeps the table in a global, 2.12 in a context variable, and later ones on the mode.
        table = table.get({}) if isinstance(table, contextvars.ContextVar) else table
        # Inductor also traces its own patterns, and those have no stack.
        if op in table and (meta := current_meta()).get("stack_trace"):
            backward = torch._C._current_graph_task_id() != -1
            depth = getattr(mode, "decomp_layers", 0)
            if not recorder.takes(recorder.step("decomposition", op, meta, backward=backward, depth=depth)):
                return NotImplemented
        try:
            return original(mode, op, *args)
        except Exception as error:
            # The innermost sees it first.
            if op in table and not vars(error).get("gpudebug_noted"):
                vars(error)["gpudebug_noted"] = True
                step = recorder.step("decomposition", op, current_meta())
                recorder.log.write("decomposition_error", step=vars(step), kind=type(error).__name__)
            raise

    hooks.around("torch.fx.experimental.proxy_tensor:maybe_handle_decomp", maybe_decompose)


def switch_lowerings(recorder: Recorder) -> None:
    """A decomposed op is one step. What it was decomposed into are its parts."""
    context = hooks.find("torch._inductor.virtualized:V")
    parts: set[tuple[str, str]] = set()

    def falls_back(original: Callable[..., bool], node: Any, *args: Any, **kwargs: Any) -> bool:
        step = recorder.step("lowering", source_op(node), node.meta, backward=context.graph.is_backward)
        part = Step("part", op_name(node.target))
        if part.name != step.name and (part.name, step.name) not in parts and not recorder.has_ended:
            parts.add((part.name, step.name))
            recorder.log.write("part", op=step.name, part=part.name)
        return original(node, *args, **kwargs) or not recorder.takes(step) or recorder.is_off(part)

    hooks.around("torch._inductor.graph:fallback_node_due_to_unsupported_type", falls_back)


def switch_passes(recorder: Recorder) -> None:
    def apply_pass(original: Callable[..., Any], observer: Any, function: Any) -> Any:
        if observer.passname.startswith(_REQUIRED):
            return original(observer, function)
        inner = getattr(function, "func", function)
        name = getattr(inner, "__name__", type(inner).__name__)
        label = f"{observer.passname} ({name})" if "custom" in observer.passname else observer.passname
        # torch runs its batch fusions under the name of a custom pass.
        label = name if name == "group_batch_fusion_passes" else label
        return _run_pass(recorder, observer.gm.graph, label, 0, lambda: original(observer, function))

    def apply_fusion(original: Callable[..., Any], graph: Any, rule: Any) -> Any:
        return _run_pass(recorder, graph, type(rule).__name__, 1, lambda: original(graph, rule))

    for stage in _STAGES:
        hooks.around(f"torch._inductor.compile_fx:{stage}", functools.partial(_in_stage, recorder, stage))
    for method in ("apply_gm_pass", "apply_graph_pass"):
        hooks.around(f"{_OBSERVER}.{method}", apply_pass)
    hooks.around("torch._inductor.fx_passes.group_batch_fusion:apply_group_batch_fusion", apply_fusion)


def switch_patterns(recorder: Recorder) -> None:
    def apply(original: Callable[..., Any], entry: Any, match: Any, *args: Any) -> Any:
        handler = getattr(entry, "handler", None)
        name = getattr(entry, "pattern_name", None) or getattr(handler, "__name__", None)
        label = f"pattern {name}" if name else UNNAMED_PATTERN
        # Named by place and not by pattern, or the next variant of the pattern would take over.
        step = recorder.rewrite(f"{recorder.stage} pattern", match.nodes, label=label, depth=1)
        return original(entry, match, *args) if step.line is None or recorder.takes(step) else None

    for kind in ("Lowering", "Graph", "Replacement"):
        hooks.around(f"torch._inductor.pattern_matcher:{kind}PatternEntry.apply", apply)


def _in_stage(recorder: Recorder, stage: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    outer, recorder.stage = recorder.stage, stage
    try:
        return original(*args, **kwargs)
    finally:
        recorder.stage = outer


def _run_pass(recorder: Recorder, graph: Any, label: str, depth: int, run: Callable[[], Any]) -> Any:
    """Only a pass that changes the graph, or raises, can be guilty, and most do neither."""
    name = f"{recorder.stage} {label}"
    if any(step.name == name for step in recorder.switches.off):
        return None
    before = _snapshot(graph)
    finished = False
    try:
        result = run()
        finished = True
        return result
    finally:
        after = _snapshot(graph)
        if not finished or list(before.items()) != list(after.items()):
            recorder.record(recorder.rewrite(name, _changed(before, after), label=f"pass {label}", depth=depth))


def _snapshot(graph: Any) -> dict[Any, tuple[Any, ...]]:
    # Arguments are immutable, so a change of any gives the node new ones. Their values may not compare.
    return {node: (node.target, _Same(node.args), _Same(node.kwargs)) for node in graph.nodes}


def _changed(before: dict[Any, tuple[Any, ...]], after: dict[Any, tuple[Any, ...]]) -> list[Any]:
    replaced = [node for node, was in before.items() if node not in after or after[node][0] != was[0]]
    # A new node may have no line, and then stands for the ops whose results it takes.
    added = [
        each for node in after if node not in before for each in ([node] if node.stack_trace else node.all_input_nodes)
    ]
    return replaced or added or [node for node, was in before.items() if after[node] != was]


@dataclasses.dataclass(eq=False)
class _Same:
    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value
