"""The autograd graph of a backward pass: its roots, and a drawing of it."""

from __future__ import annotations

import collections
import itertools
import json
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from ....locations import Frame
from . import sites
from .ledger import Ledger, Nature, Origin

_NODES_READ = 3000
_NODES_SHOWN = 120


class Row(NamedTuple):
    number: int
    """Negative for a leaf."""
    name: str
    place: Frame | None
    inputs: list[int]


def roots(frames: Iterable[FrameType]) -> list[Any]:
    """The tensors that the first backward pass among these frames started from."""
    passes = (frame.f_locals.get("t_outputs", ()) for frame in frames if frame.f_code.co_name == sites.ENGINE)
    return [each for each in next(passes, ()) if isinstance(each, torch.Tensor)]


def nodes(tensors: Iterable[Any], within: Callable[[Any], bool] = lambda node: True) -> Iterator[Any]:
    queue = collections.deque(each.grad_fn for each in tensors)
    seen = set()
    while queue:
        if (node := queue.popleft()) is not None and node not in seen and within(node):
            seen.add(node)
            yield node
            queue.extend(each for each, _ in node.next_functions)


def rows(tensors: Iterable[Any], forward: sites.Forward) -> list[Row]:
    found = list(itertools.islice(nodes(tensors), _NODES_READ))
    leaves = {node: -index for index, node in enumerate(found, 1) if node.name().endswith("AccumulateGrad")}
    numbers = {node: leaves.get(node) or node._sequence_nr() for node in found}
    return [
        Row(
            numbers[node],
            f"leaf {list(node.variable.shape)}" if node in leaves else node.name(),
            forward.of(node).place,
            [numbers[each] for each, _ in node.next_functions if each in numbers],
        )
        for node in found
    ]


def drawings(graph: list[Row], guilty: int | None, at: Callable[[Frame | None], str]) -> tuple[str, str]:
    """As text and as DOT. A large graph is cut down to the part around the guilty node."""
    middle = next((index for index, row in enumerate(graph) if row.number == guilty), 0)
    start = max(0, middle - _NODES_SHOWN // 2)
    shown = graph[start : start + _NODES_SHOWN]
    names = {row.number: f"n{index}" for index, row in enumerate(graph)}
    text, dot = ["Each node, its forward line, and the nodes that it sends gradients to."], ["digraph autograd {"]
    for row in shown:
        name, label, inputs = names[row.number], row.name + at(row.place), [names[each] for each in row.inputs]
        is_guilty = row.number == guilty
        text.append(f"{name:<5} {label}{' -> ' * bool(inputs)}{', '.join(inputs[:20])}{'   <== here' * is_guilty}")
        dot.append(f"  {name} [shape=box, label={json.dumps(label, ensure_ascii=False)}{', color=red' * is_guilty}];")
        dot += [f"  {name} -> {each};" for each in inputs[:20]]
    if len(shown) < len(graph):
        text.append(f"{len(graph) - len(shown)}{' or more' * (len(graph) == _NODES_READ)} other nodes are left out.")
    return "\n".join([*text, ""]), "\n".join([*dot, "}", ""])


class Passes:
    """What is known of the running backward pass. It is looked up only once a NaN or Inf shows in it."""

    def __init__(self, ledger: Ledger, forward: sites.Forward) -> None:
        self._ledger, self._forward, self._thread = ledger, forward, threading.get_ident()
        self._task: int | None = None
        self._in_roots: set[object] = set()
        self._rows: list[Row] = []

    def harmless_in_forward(self, origins: list[Origin]) -> list[Origin]:
        """Those of the forward pass that did not reach its result: only the backward pass makes them matter."""
        self._look()
        saved = (each for each in origins if not each.backward and each.nature is not Nature.INTENDED)
        return [each for each in saved if each.key not in self._in_roots and not each.unfilled]

    def draw(self, origins: list[Origin]) -> None:
        self._look()
        for origin in origins:
            origin.graph = origin.graph or self._rows

    def _look(self) -> None:
        if (task := torch._C._current_graph_task_id()) == self._task:
            return
        # On a device's thread, the test's own is waiting in its call of backward.
        frames, frame = [], sys._current_frames().get(self._thread)
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
        tensors = roots(reversed(frames))
        # This frame is among them, and the cycle would keep their tensors alive.
        frames.clear()
        self._task, self._rows = task, rows(tensors, self._forward)
        self._in_roots = {origin.key for origin in self._ledger.origins(tensors)}
