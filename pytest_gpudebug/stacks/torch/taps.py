"""Finds the ops whose own result is wrong, in one compile and with no search.

The graph is compiled with every intermediate value as an output. Each op is then run eagerly on the
inputs that the compiled code gave it, so an error shows at its source and not downstream.
The extra outputs change fusion, so this only suggests suspects, for a trial to confirm.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import hooks
from . import caches, graphs, numerics, tensors
from .backends import Backend
from .ops import op_name, rarity
from .recorder import Recorder, source_op

_MOST_NODES = 150
"""Of a larger graph, each op is compiled once for each line that uses it."""
_MOST_LIBRARY_CALLS = 4
"""The code between two of them is a kernel of its own, which takes a second to build."""
# Inductor generates no code for these, and their inputs are a model's weights.
_LIBRARY_CALLS = re.compile(r"aten\.((add)?mm|bmm|convolution|_scaled_dot_product|embedding)")


class _Reached(Exception):
    """The graph that is wanted, and its inputs."""


def find_wrong_ops(
    recorder: Recorder, call: Callable[[Any], object], gm: Any, backend: Backend, backward: bool
) -> None:
    """`call(function)` repeats the call that went wrong, with its backward pass if that is what did."""
    aten_gm, inputs = _aten_graph(call, gm, backward)
    # A suspect must come from a kernel built now, and not one borrowed from the user's cache.
    caches.use_empty(recorder.folder / "cache")
    with torch.no_grad():
        for nodes in _selections(recorder, aten_gm):
            values = _compiled_values(aten_gm, nodes, _eager_values(aten_gm, inputs, nodes), backend)
            ops = [node for node in nodes if isinstance(node.target, torch._ops.OpOverload)]
            wrong = [(node, error) for node in ops if (error := _own_error(node, values))]
            for node, error in wrong:
                step = recorder.step("lowering", source_op(node), node.meta, backward=backward)
                recorder.log.write("suspect", step=vars(step), error=error)
            if wrong:
                return


def _aten_graph(call: Callable[[Any], object], gm: Any, backward: bool) -> tuple[Any, list[Any]]:
    def stop(aten_gm: Any, example_inputs: list[Any]) -> Callable[..., Any]:
        def run(args: list[Any]) -> Any:
            raise _Reached(aten_gm, tensors.each(torch.Tensor.detach, args))

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    forward = hooks.find("torch._dynamo.backends.debugging:boxed_nop") if backward else stop
    trace = hooks.find("torch._dynamo.backends.common:aot_autograd")(fw_compiler=forward, bw_compiler=stop)
    try:
        call(lambda *args: trace(graphs.duplicate(gm), list(args))(*args))
    except _Reached as reached:
        return reached.args[0], reached.args[1]
    raise LookupError("the call did not reach its graph")


def _selections(recorder: Recorder, gm: Any) -> Iterator[list[Any]]:
    """The nodes to compile, the quickest guess first."""
    nodes = [node for node in gm.graph.nodes if node.op not in ("placeholder", "output")]
    calls = sum(bool(_LIBRARY_CALLS.match(op_name(node.target))) for node in nodes)
    if len(nodes) > _MOST_NODES or calls > _MOST_LIBRARY_CALLS:
        yield from _samples(recorder, nodes)
    if len(nodes) <= _MOST_NODES:
        yield nodes


def _samples(recorder: Recorder, nodes: list[Any]) -> Iterator[list[Any]]:
    """If the first use at each line is right, the first with each shape is next."""
    ops = [node for node in nodes if isinstance(node.target, torch._ops.OpOverload)]
    ops = [node for node in ops if rarity(name := op_name(node.target)) and not _LIBRARY_CALLS.match(name)]
    # An op may go wrong only on a constant.
    constants = {node for node in nodes if not node.all_input_nodes}
    done: set[Any] = set()
    # These take a fraction of the time that norms and pools take to compile.
    pointwise = [node for node in ops if torch.Tag.pointwise in node.target.tags]
    for candidates, by_shape in ((pointwise, False), (ops, False), (ops, True)):
        firsts: dict[object, Any] = {}
        for node in candidates:
            shapes = by_shape and str([each.meta.get("val") for each in node.all_input_nodes])
            firsts.setdefault((node.target, recorder.site(node.meta), shapes), node)
        if chosen := set(firsts.values()) - done:
            done |= chosen
            chosen |= {each for node in chosen for each in node.all_input_nodes if each in constants}
            yield [
                node for node in nodes if node in chosen or (node.target is operator.getitem and node.args[0] in chosen)
            ]


def _eager_values(gm: Any, inputs: list[Any], nodes: list[Any]) -> dict[Any, Any]:
    """Of the nodes that `nodes` read and that are not among them."""
    wanted = {each for node in nodes for each in node.all_input_nodes}.difference(nodes)
    values = dict(zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=True))
    found = {node: values[node] for node in values if node in wanted}
    interpreter = torch.fx.Interpreter(gm)
    interpreter.env = values
    for node in gm.graph.nodes:
        if len(found) < len(wanted) and node not in values and node.users:
            values[node] = interpreter.run_node(node)
            if node in wanted:
                found[node] = values[node]
            for done in interpreter.user_to_last_uses.get(node, ()):
                values[done] = None
    return found


def _compiled_values(gm: Any, nodes: list[Any], given: dict[Any, Any], backend: Backend) -> dict[Any, Any]:
    tapped = [node for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)]
    graph = torch.fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in given}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {}
    graph.output(tuple(copies[node] for node in tapped))
    inputs = list(given.values())
    outputs = backend(torch.fx.GraphModule(gm, graph), inputs)(*inputs)
    return {**given, **dict(zip(tapped, outputs, strict=True))}


def _own_error(node: Any, values: dict[Any, Any]) -> float:
    """The op's error as a share of its largest value, or 0 if rounding could explain it."""
    if torch.Tag.nondeterministic_seeded in node.target.tags and "attention" not in op_name(node.target):
        return 0
    if "empty" in op_name(node.target) or not all(arg in values for arg in node.all_input_nodes):
        return 0
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    try:
        result = node.target(*args, **kwargs)
    except Exception:
        # Its input has the wrong shape or type, which an op before it is already suspected for.
        return 0
    pairs = [(values[node], result)] if node in values else []
    parts = [user for user in node.users if user.target is operator.getitem and user in values]
    pairs += [(values[user], result[user.args[1]]) for user in parts]
    return max((numerics.beyond_rounding(mine, theirs) for mine, theirs in pairs), default=0)
