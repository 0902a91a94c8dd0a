"""A graph of Dynamo's in a form that can be run eagerly, with no effect on the test."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Mapping
from typing import Any

import torch

from .... import locations
from .. import graphs, tensors
from ..ops import mutates, op_name
from . import sites
from .sites import Site


class Graph:
    def __init__(self, gm: Any) -> None:
        self._gm = graphs.duplicate(gm)
        graphs.place_at(self._gm, locations.user_line(locations.live_stack()))
        self.attributes = self._lift_attributes()
        """Tensors that the graph holds itself, such as an optimizer's state. They follow its arguments."""
        inputs = self._gm.graph.find_nodes(op="placeholder")
        self.written = {index: _writer(node) for index, node in enumerate(inputs) if _is_written(node)}
        # One rank that repeats a collective would wait for ever, and a module would change its own buffers.
        nodes = graphs.all_nodes(gm)
        self.may_repeat = not any("c10d" in op_name(node.target) or node.op == "call_module" for node in nodes)

    def run(self, args: list[Any], autocast: Mapping[str, Any], incoming: dict[int, Any] | None) -> list[Any]:
        """Its outputs and the inputs that it writes to. Given gradients for its outputs, those of its inputs."""
        inputs = [each for each in tensors.among(args) if each.requires_grad and incoming]
        edges = [torch.autograd.graph.get_gradient_edge(each) for each in inputs]
        written = tensors.among([args[index] for index in self.written])
        with contextlib.ExitStack() as stack:
            for device, dtype in autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            outputs = tensors.among(self._gm.forward(*args))
        if incoming is None:
            return [*outputs, *written]
        roots = [outputs[index] for index in incoming]
        return tensors.among(torch.autograd.grad(roots, edges, list(incoming.values()), allow_unused=True))

    def _lift_attributes(self) -> list[Any]:
        graph, lifted = self._gm.graph, []
        last = next(reversed(graph.find_nodes(op="placeholder")), None)
        for node in graph.find_nodes(op="get_attr"):
            if isinstance(value := operator.attrgetter(node.target)(self._gm), torch.Tensor):
                with graph.inserting_after(last) if last else graph.inserting_before(None):
                    last = graph.placeholder(f"held_{node.name}")
                node.replace_all_uses_with(last, propagate_meta=True)
                graph.erase_node(node)
                lifted.append(value)
        self._gm.recompile()
        return lifted


def _examples(node: Any) -> list[Any]:
    return tensors.among(node.meta.get("example_value")) if isinstance(node, torch.fx.Node) else []


def _is_written(node: Any) -> bool:
    """Tracing has counted a version for each write, except to running statistics."""
    normalises = any(op_name(user.target).endswith(("batch_norm", "instance_norm")) for user in node.users)
    return any(tensors.version(each) or (normalises and each.dim() == 1) for each in _examples(node))


def _writer(placeholder: Any) -> Site | None:
    for node in placeholder.graph.nodes:
        pairs = (
            (mine, theirs) for mine in _examples(placeholder) for arg in node.args[:1] for theirs in _examples(arg)
        )
        if mutates(name := op_name(node.target)) and any(torch._C._is_alias_of(*pair) for pair in pairs):
            return sites.traced(op_name(getattr(torch.ops.aten, name, name)), node.meta)
    return None
