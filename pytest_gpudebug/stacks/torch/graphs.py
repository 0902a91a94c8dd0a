"""Dynamo's graphs: their ops as steps, and running some of those ops outside the backend."""

from __future__ import annotations

import copy
import itertools
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...locations import Frame
from ...trials.spec import Step
from . import tensors
from .backends import Backend
from .ops import op_name
from .recorder import Recorder, as_written

PIECE = "gpudebug_piece"
# Nodes that change a mode for the nodes after them cannot be compiled apart from those.
_CHANGES_MODE = re.compile(r"grad_enabled|autocast|inference_mode|_nesting|dual_level|saved_tensors_hooks")


def steps(recorder: Recorder, gm: Any) -> dict[Any, Step]:
    return {
        node: recorder.step("node", node.target, node.meta)
        for node in gm.graph.nodes
        if node.op.startswith("call") and works_on_tensors(node) and not unpacks(node)
    }


def all_nodes(gm: Any) -> list[Any]:
    """With those of the graphs inside torch.cond and its kin."""
    return [node for each in gm.modules() if isinstance(each, torch.fx.GraphModule) for node in each.graph.nodes]


def input_sources(gm: Any) -> list[str]:
    """Where Dynamo found each input, as Python: `self._modules['head']._parameters['bias']`."""
    sources = (getattr(node.meta.get("grapharg"), "source", None) for node in gm.graph.find_nodes(op="placeholder"))
    names = (getattr(source, "name", "") for source in sources)
    return [as_written(name) for name in names if isinstance(name, str)]


def place_at(gm: Any, caller: Frame | None) -> None:
    """Dynamo gives no stack to ops in torch's own layers that the user compiles directly."""
    for node in gm.graph.nodes:
        if caller and node.op.startswith("call") and not node.stack_trace:
            node.stack_trace = 'File "{}", line {}, in forward\n'.format(*caller)


def duplicate(gm: Any) -> Any:
    """A backend may change the graph that it is given."""
    return torch.fx.GraphModule(gm, copy.deepcopy(gm.graph))


def split(recorder: Recorder, gm: Any, inputs: list[Any], backend: Backend) -> Callable[..., Any]:
    """Compile the stretches between the ops that are off, as graph breaks around those would."""
    off = {node for node, step in steps(recorder, gm).items() if recorder.is_off(step)}
    if not off:
        return backend(gm, inputs)
    nodes = list(gm.graph.nodes)
    for node in nodes:
        if _CHANGES_MODE.search(op_name(node.target)) or (unpacks(node) and node.args[0] in off):
            off.add(node)
    dynamic = any(isinstance(node.meta.get("example_value"), torch.SymInt) for node in nodes)
    main = torch.fx.Graph()
    # An attribute may be a subgraph, which cannot be passed as an input. Each piece fetches its own.
    copies = {node: main.node_copy(node) for node in nodes if node.op in ("placeholder", "get_attr")}
    body = [node for node in nodes if node not in copies]
    for eager, group in itertools.groupby(body, lambda node: node in off or node.op == "output"):
        stretch = list(group)
        if eager or not any(map(works_on_tensors, stretch)):
            for node in stretch:
                copies[node] = main.node_copy(node, copies.__getitem__)
            continue
        piece, takes, gives = _extract(gm, stretch)
        call = main.call_function(_compiled(piece, backend, dynamic), tuple(copies[node] for node in takes))
        copies.update({node: torch.fx.Proxy(call)[index].node for index, node in enumerate(gives)})
    interpreter = torch.fx.Interpreter(gm, graph=main)
    interpreter.extra_traceback = False
    return lambda *args: copy.copy(interpreter).run(*args)


def after_trivial(recorder: Recorder, gm: Any, backend: Backend) -> Callable[..., Any]:
    """Have the backend compile and run `x + 1` in place of the graph, which then runs eagerly."""
    graph = torch.fx.Graph()
    graph.output((graph.call_function(torch.add, (graph.placeholder("x"), 1)),))
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        x = torch.ones(4, device="cpu")
    with torch._guards.tracing(None):
        trivial = backend(torch.fx.GraphModule({}, graph), [x])

    def run(*args: Any) -> Any:
        if not torch.equal(trivial(x)[0].cpu(), x + 1):
            recorder.log.write("wrong_sum")
        return gm(*args)

    return run


def naming(recorder: Recorder, gm: Any) -> Callable[..., Any]:
    """Run the graph eagerly, and note the ATen ops behind each node and whether it draws random numbers."""
    pending = steps(recorder, gm)
    interpreter = torch.fx.Interpreter(gm)
    run_node = interpreter.run_node

    def run_and_name(node: Any) -> Any:
        step = pending.pop(node, None)
        if step is None or isinstance(node.target, torch._ops.HigherOrderOperator):
            return run_node(node)
        before = tensors.random_state()
        with _OpNames() as seen:
            result = run_node(node)
        recorder.log.write("names", step=vars(step), ops=seen.names, random=tensors.drew_since(before))
        return result

    interpreter.run_node = run_and_name
    return lambda *args: interpreter.run(*args) if pending else gm.forward(*args)


class _OpNames(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(op_name(op))
        return op(*args, **(kwargs or {}))


def _extract(gm: Any, stretch: list[Any]) -> tuple[Any, list[Any], list[Any]]:
    inside = set(stretch)
    outer = list(dict.fromkeys(arg for node in stretch for arg in node.all_input_nodes if arg not in inside))
    takes = [node for node in outer if node.op != "get_attr"]
    gives = [node for node in stretch if not inside.issuperset(node.users)]
    graph = torch.fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in takes}
    for node in takes:
        if "example_value" in node.meta:
            copies[node].meta["example_value"] = node.meta["example_value"]
    for node in (*(node for node in outer if node.op == "get_attr"), *stretch):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in gives))
    return torch.fx.GraphModule(gm, graph), takes, gives


def _compiled(piece: Any, backend: Backend, dynamic: bool) -> Callable[..., Any]:
    """Compiled at the first call, since the inputs of a later piece exist only then."""
    compiled: list[Callable[..., Any]] = []

    def gpudebug_piece(gm: Any, inputs: list[Any]) -> Callable[..., Any]:
        return backend(gm, inputs)

    def call(*args: Any) -> Any:
        return piece(*args)

    def run(*args: Any) -> Any:
        if not compiled and dynamic:
            # Only Dynamo can make the sizes symbolic again. It keeps compiled code by code object.
            own = types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
            compiled.append(torch.compile(own, backend=gpudebug_piece, dynamic=True, fullgraph=True))
        elif not compiled:
            compiled.append(backend(piece, list(args)))
        return compiled[0](*args)

    return run


def works_on_tensors(node: Any) -> bool:
    value = node.meta.get("example_value")
    if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return False
    return bool(tensors.among([each.meta.get("example_value") for each in (node, *node.all_input_nodes)]))


def unpacks(node: Any) -> bool:
    if op_name(node.target) != "getitem" or not node.args or not isinstance(node.args[0], torch.fx.Node):
        return False
    return isinstance(node.args[0].meta.get("example_value"), (tuple, list))
