"""Where in the user's code an op runs, and which op made each autograd node."""

from __future__ import annotations

import contextlib
import enum
import functools
import linecache
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.fx

from .... import locations
from ....locations import Frame
from ..ops import mutates
from ..recorder import as_written

ENGINE = "_engine_run_backward"
_NODES_KEPT = 50_000
_OPS_KEPT = _NODES_PER_OP = 4

next_number = torch._C._autograd._get_sequence_nr
running_node = torch._C._current_autograd_node


class Site(NamedTuple):
    op: str | None = None
    stack: tuple[Frame, ...] = ()
    """The user's frames, outermost first. In a backward pass, only those inside it."""
    modules: tuple[Any, ...] = ()
    """Innermost first: weak references, or the names that a graph gives."""
    in_assertion: bool = False

    @property
    def place(self) -> Frame | None:
        return locations.user_line(self.stack)

    @property
    def module(self) -> str | None:
        if not self.modules or isinstance(self.modules[0], str):
            return self.modules[0] if self.modules else None
        inner = self.modules[0]()
        for outer in (each() for each in reversed(self.modules) if not isinstance(each, str)):
            for name, module in outer.named_modules() if outer is not None else ():
                if module is inner:
                    return str(name or type(inner).__name__)
        return None


class _Role(enum.Enum):
    USER = enum.auto()
    GRAPH = enum.auto()
    MODULE = enum.auto()
    HANDLER = enum.auto()
    ASSERTION = enum.auto()
    END = enum.auto()


@functools.lru_cache(8192)
def _role(file: str, function: str) -> _Role | None:
    if function == ENGINE or file.endswith(os.path.join("pluggy", "_callers.py")):
        return _Role.END
    if file.startswith("<eval_with_key>") or (function == "run_node" and file == torch.fx.interpreter.__file__):
        return _Role.GRAPH
    if locations.is_user_file(file):
        return _Role.HANDLER if function in ("__torch_dispatch__", "__torch_function__") else _Role.USER
    if function == "_call_impl" and file == torch.nn.modules.module.__file__:
        return _Role.MODULE
    return _Role.ASSERTION if file.endswith(os.path.join("torch", "testing", "_comparison.py")) else None


def here(op: str | None) -> Site:
    stack: list[Frame] = []
    modules: list[Any] = []
    in_assertion = False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if (role := _role(code.co_filename, code.co_name)) is None:
            pass
        elif role is _Role.USER:
            stack.append((code.co_filename, frame.f_lineno))
        elif role is _Role.MODULE:
            if not isinstance(module := frame.f_locals["self"], torch.fx.GraphModule):
                modules.append(weakref.ref(module))
        elif role is _Role.GRAPH:
            inside = traced(op, _node_meta(frame))
            stack += reversed(inside.stack)
            modules += inside.modules
        elif role is _Role.HANDLER:
            # A subclass or a mode only passes on an op that was written further out.
            stack.clear()
        elif role is _Role.ASSERTION:
            in_assertion = in_assertion or not stack
        else:
            break
        frame = frame.f_back
    return Site(op, tuple(reversed(stack)), tuple(modules), in_assertion)


def traced(op: str | None, meta: dict[str, Any]) -> Site:
    """The site that an FX node's `meta` gives."""
    stack = (each for each in locations.parse(meta.get("stack_trace") or "") if locations.is_user_file(each[0]))
    modules = (as_written(str(path)) for path, _ in reversed(meta.get("nn_module_stack", {}).values()))
    return Site(op, tuple(stack), tuple(modules))


def _node_meta(frame: FrameType) -> dict[str, Any]:
    if frame.f_code.co_name == "run_node":
        return dict(frame.f_locals["n"].meta)
    # Each line of an FX graph's code assigns to the name of its node.
    name = linecache.getline(frame.f_code.co_filename, frame.f_lineno).split("=")[0].split(":")[0].strip()
    nodes = getattr(getattr(frame.f_locals.get("self"), "graph", None), "nodes", ())
    return next((node.meta for node in nodes if node.name == name), {})


class _Made(NamedTuple):
    site: Site
    ops: list[str]
    """The first few that ran under a node's number. Those that save its inputs come before its own."""


class Forward:
    """The site of each autograd node, by its number. Anomaly mode would format a whole stack for each."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._made: dict[int, _Made] = {}
        self._next, self._latest = next_number(), _Made(Site(), [])

    def note(self, op: str) -> None:
        """Autograd numbers an op's node just before a dispatch mode sees the op."""
        # Each thread counts for itself.
        if op == "aten.detach" or threading.get_ident() != self._thread:
            return
        if (number := next_number()) == self._next:
            if len(self._latest.ops) < _OPS_KEPT:
                self._latest.ops.append(op)
            return
        made = _Made(here(op), [op])
        if not made.site.stack and (node := running_node()) is not None:
            made = _Made(self.of(node), [""] * _OPS_KEPT)
        # An in-place op numbers its node, and then one for the clone that it saves.
        self._made.update(dict.fromkeys(range(max(self._next, number - _NODES_PER_OP), number), made))
        self._next, self._latest = number, made
        if len(self._made) > 2 * _NODES_KEPT:
            self._made = {key: each for key, each in self._made.items() if key >= number - _NODES_KEPT}

    def number_of(self, site: Site) -> int | None:
        """The node of the op that is running, if it has one."""
        if self._latest.site.stack != site.stack or site.op not in self._latest.ops:
            return None
        return int(self._next) - 1 - (mutates(site.op) and self._latest.site.op == "aten.clone")

    def of(self, node: Any) -> Site:
        number = node._sequence_nr()
        if node.name().endswith("CopySlices"):
            # A write through a view gets this node after the op has run.
            earlier = (self._made[each] for each in range(number - 1, number - _NODES_PER_OP, -1) if each in self._made)
            writes = (site._replace(op=op) for site, ops in earlier for op in ops if mutates(op))
            return next(writes, Site("CopySlices"))
        site, ops = self._made.get(number, (Site(), []))
        name = node.name().rpartition("Backward")[0]
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return site._replace(op=name)
        named = (op for op in ops if op and op.removeprefix("aten.").replace("_", "") == name.lower())
        return site._replace(op=next(named, site.op or node.name()))

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """For a replay, which may be on a device's own thread."""
        before = vars(self).copy()
        self._thread, self._made, self._next = threading.get_ident(), {}, next_number()
        try:
            yield
        finally:
            vars(self).update(before)
