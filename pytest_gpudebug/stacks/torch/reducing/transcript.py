"""Writes one of Dynamo's graphs as Python that needs only torch."""

from __future__ import annotations

import builtins
import keyword
import operator
import re
import string
from typing import Any

import torch

from .. import graphs
from ..ops import op_name
from ..recorder import Recorder
from . import scripts
from .literals import Unwritable, literal, path_of
from .programs import Program, Statement

_BINARY = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_BINARY |= {"matmul": "@", "and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}
_BINARY |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNARY = {"neg": "-", "pos": "+", "invert": "~", "not_": "not "}
_CHECKPOINT = "torch.utils.checkpoint.checkpoint"
_FUNCTION = "autograd_function_apply"
# The calls whose bodies can stand in for them: how many bodies come before the operands, and where those start.
_BODIES = {"cond": (2, 3), "tag_activation_checkpoint": (1, 1), _FUNCTION: (2, 2)}


class Transcript:
    """An op that needs the project, such as a custom op, is left out: its result becomes an input.

    With `flat`, the body of a torch.cond or its kin that holds that `file:line` takes the place of the call.
    """

    def __init__(self, recorder: Recorder, gm: Any, within: str = "", flat: str = "") -> None:
        self._recorder, self._gm, self._flat = recorder, gm, flat
        self.has_backward = False
        self.inlined: dict[Any, Any] = {}
        """The calls whose bodies took their place, and what those return."""
        self._taken = {*scripts.RESERVED, *dir(builtins), *keyword.kwlist}
        self._within = within
        self.names: dict[Any, str] = {}
        self.computed: list[Any] = []
        """The nodes, besides placeholders, whose values are inputs."""
        self.program = Program([], [], [], {})
        self._helpers: dict[Any, Transcript] = {}
        self._grad = ""
        self._autocasts: dict[Any, str] = {}
        for node in gm.graph.nodes:
            self._read(node)

    def _read(self, node: Any) -> None:
        program, name = self.program, op_name(node.target)
        if node.op == "output":
            program.outputs += [self.names[each] for each in node.all_input_nodes if each in self.names]
            self._result = node.args[0]
        elif name == "getitem" and node.args[0] in self.inlined:
            if (value := self.inlined[node.args[0]][node.args[1]]) in self.names:
                self.names[node] = self.names[value]
        elif name == "_set_grad_enabled":
            self._grad = "torch.enable_grad()" if node.args[0] else "torch.no_grad()"
        elif name == "_enter_autocast":
            self._autocasts[node] = f"torch.autocast({self._arguments(node.args[:3], {})})"
        elif name == "_exit_autocast":
            self._autocasts.pop(node.args[0], None)
        elif node.op == "get_attr" and isinstance(
            inner := attribute(node.graph.owning_module, node), torch.fx.GraphModule
        ):
            body = Transcript(self._recorder, inner, f"{self._within}{node.name}_")
            if not body.computed:
                self._helpers[node] = body
                self._name(node)
        elif node.op == "placeholder":
            self._placeholder(node)
        elif name == "item" and _is_wrapped_number(node.args[0]):
            self.names[node] = self.names[node.args[0]]
        elif name != "_log_api_usage_once" and not self._inline(node):
            try:
                program.statements.append(self._statement(node))
            except Unwritable:
                self.computed.append(node)
                program.inputs.append(self._name(node))

    def _inline(self, node: Any) -> bool:
        name = op_name(node.target)
        if not self._flat or name not in _BODIES:
            return False
        count, start = _BODIES[name]
        bodies = [attribute(node.graph.owning_module, each) for each in node.args[start - count : start]]
        guilty = [body for body in bodies if self._flat in sites_in(self._recorder, body)]
        operands = node.args[start] if name == "cond" else node.args[start:]
        if not guilty or not all(each in self.names for each in operands):
            return False
        if name != _FUNCTION:
            self.inlined[node] = self._read_body(guilty[0], operands)
            return True
        self.inlined[node], saved = self._read_body(bodies[0], operands)
        if guilty[0] is bodies[1] and all(each in self.names for each in saved):
            self._read_backward(bodies[1], self.inlined[node], saved)
        return True

    def _read_body(self, body: Any, operands: Any) -> Any:
        *nodes, output = body.graph.nodes
        places = body.graph.find_nodes(op="placeholder")
        self.names |= {place: self.names[each] for place, each in zip(places, operands, strict=False) if place.users}
        grad = self._grad
        for node in nodes:
            if node.op != "placeholder":
                self._read(node)
        self._grad = grad
        return output.args[0]

    def _read_backward(self, body: Any, outputs: Any, saved: Any) -> None:
        """A backward written by hand is a function like any other, of made-up gradients."""
        gradients = body.graph.find_nodes(op="placeholder")[: len(outputs)]
        for gradient, output in zip(gradients, outputs, strict=True):
            if gradient.users:
                code, uses = f"torch.randn_like({self._text(output)})", [self.names[output]]
                self.program.statements.append(Statement(self._name(gradient), code, uses, 0, [], [], []))
        results = self._read_body(body, [*gradients, *saved])
        self.program.outputs += [self.names[each] for each in results if each in self.names]
        self.has_backward = True

    def as_function(self, name: str) -> str:
        result = string.Template(self._text(self._result)).substitute({each: each for each in self.names.values()})
        return scripts.function(name, self.program.inputs, self.program.statements, self.program.outputs, result=result)

    def _placeholder(self, node: Any) -> None:
        self.program.inputs.append(self._name(node))
        if _is_wrapped_number(node):
            self.program.dynamic[self.names[node]] = []
        elif isinstance(symbol := node.meta.get("example_value"), torch.SymInt):
            # As an argument of its own, a size would lose its tie to the tensor.
            for other in self._gm.graph.find_nodes(op="placeholder"):
                sizes = list(map(str, getattr(other.meta.get("example_value"), "shape", ())))
                if str(symbol) in sizes:
                    tensor, name = self._name(other), self.names[node]
                    code = f"${{{tensor}}}.size({sizes.index(str(symbol))})"
                    self.program.statements.append(Statement(name, code, [tensor], 0, [], [], []))
                    return
            self.program.dynamic[self.names[node]] = []

    def _name(self, node: Any) -> str:
        if node not in self.names:
            stem = re.sub(r"^[lg]_(self_)?|(?<![a-z0-9])(modules|parameters|buffers)_", "", node.name.lower()).strip(
                "_"
            )
            # Dynamo fails on a global that has the name which it would give to a subgraph.
            stem = f"{self._within}{stem}_fn" if node in self._helpers else stem
            name = stem = stem if stem.isidentifier() else f"x{stem}"
            number = 1
            while name in self._taken:
                name, number = f"{stem}_{number}", number + 1
            self._taken.add(name)
            self.names[node] = name
            shape = getattr(node.meta.get("example_value"), "shape", ())
            if symbolic := [dim for dim, size in enumerate(shape) if isinstance(size, torch.SymInt)]:
                self.program.dynamic[name] = symbolic
        return self.names[node]

    def _statement(self, node: Any) -> Statement:
        code = self._code(node)
        inner = {self.names[each]: self._helpers[each] for each in node.all_input_nodes if each in self._helpers}
        helpers = [body.as_function(name) for name, body in inner.items()]
        if op_name(node.target) == _FUNCTION:
            helpers.append(scripts.AUTOGRAD_FUNCTION.format(self._class(node), *inner))
        uses = [each for each in node.all_input_nodes if each not in self._helpers]
        site, unpacks = self._recorder.site(node.meta), graphs.unpacks(node)
        within = [statement for body in inner.values() for statement in body.program.statements]
        return Statement(
            self._name(node),
            code,
            uses=[self.names[each] for each in uses],
            ops=(graphs.works_on_tensors(node) and not unpacks) + sum(each.ops for each in within),
            sites=(["{}:{}".format(*site)] if site else []) + [each for inside in within for each in inside.sites],
            contexts=[*filter(None, [self._grad]), *self._autocasts.values()],
            helpers=helpers,
            op=op_name(node.target),
            assigns=node.target is operator.setitem,
            unpacks=unpacks,
            like=next((self.names[each] for each in uses if _form(each) and _form(each) == _form(node)), None),
        )

    def _code(self, node: Any) -> str:
        target, args = node.target, node.args
        if node.op == "call_method":
            return f"{self._text(args[0])}.{target}({self._arguments(args[1:], node.kwargs)})"
        if node.op != "call_function":
            raise Unwritable
        if target is getattr:
            return f"{self._text(args[0])}.{args[1]}"
        if target in (operator.getitem, operator.setitem):
            return f"{self._text(args[0])}[{self._index(args[1])}]" + "".join(f" = {self._text(v)}" for v in args[2:])
        name = op_name(target)
        if getattr(operator, name, None) is target and name in _BINARY | _UNARY:
            texts = [f"({text})" if text.startswith("-") else text for text in map(self._text, args)]
            return f" {_BINARY[name]} ".join(texts) if name in _BINARY else _UNARY[name] + texts[0]
        if name == _FUNCTION and all(each in self._helpers for each in args[:2]):
            return f"{self._class(node)}.apply({self._arguments(args[2:], {})})"
        if name == "tag_activation_checkpoint":
            return f"{_CHECKPOINT}({self._arguments(args, {'use_reentrant': False})})"
        return f"{path_of(target)}({self._arguments(args, node.kwargs)})"

    def _class(self, node: Any) -> str:
        return (self._within + self._name(node)).title().replace("_", "").removesuffix("Apply")

    def _arguments(self, args: Any, kwargs: Any) -> str:
        return ", ".join([*map(self._text, args), *(f"{key}={self._text(value)}" for key, value in kwargs.items())])

    def _index(self, index: Any) -> str:
        if isinstance(index, tuple) and len(index) > 1:
            return ", ".join(self._text(each) if isinstance(each, tuple) else self._index(each) for each in index)
        if not isinstance(index, slice):
            return self._text(index)
        parts = ("" if each is None else self._text(each) for each in (index.start, index.stop, index.step))
        return ":".join(parts).removesuffix(":")

    def _text(self, value: Any) -> str:
        if not isinstance(value, torch.fx.Node):
            text = literal(value, self._text)
            return text.replace("$", "\\x24") if isinstance(value, str) else text
        if value in self._helpers:
            return self.names[value]
        if value not in self.names:
            raise Unwritable
        return f"${{{self.names[value]}}}"


def sites_in(recorder: Recorder, gm: Any) -> set[str]:
    return {"{}:{}".format(*site) for node in graphs.all_nodes(gm) if (site := recorder.site(node.meta))}


def attribute(gm: Any, node: Any) -> Any:
    return operator.attrgetter(node.target)(gm)


def _is_wrapped_number(node: Any) -> bool:
    """Dynamo passes a float that may change as a tensor."""
    source = getattr(node, "meta", {}).get("grapharg")
    return bool(getattr(source, "pass_arg_as_tensor", False)) and not getattr(source, "is_tensor", True)


def _form(node: Any) -> str:
    value = node.meta.get("example_value")
    return f"{value.shape} {value.dtype} {value.device}" if isinstance(value, torch.Tensor) else ""
