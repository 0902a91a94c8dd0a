"""What the hooks in one trial share: its switches, its log, and the steps taken so far."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from ... import locations
from ...locations import Frame
from ...trials.events import Log
from ...trials.spec import Step, Switches
from .ops import op_name, rarity


class Recorder:
    def __init__(self, switches: Switches, log: Log, folder: Path) -> None:
        self.switches, self.log, self.folder = switches, log, folder
        self.caller: Frame | None = None
        """The user's line that called the code being compiled."""
        self.stage = "passes"
        """The group of Inductor's passes that is running."""
        self.after_test: list[Callable[[], None]] = []
        self.has_ended = False
        """The test has: what is compiled now is ours."""
        self._off = frozenset(switches.off)
        self._seen: set[Step] = set()

    def is_off(self, step: Step) -> bool:
        return not self._off.isdisjoint((step, Step.every(step.family), Step.every(step.family, step.name)))

    def record(self, step: Step) -> None:
        if step not in self._seen and not self.has_ended:
            self._seen.add(step)
            self.log.write("step", step=vars(step))

    def takes(self, step: Step) -> bool:
        """Note the step, and say whether the compiler may take it."""
        self.record(step)
        return not self.is_off(step)

    def site(self, meta: dict[str, Any]) -> Frame | None:
        # A model made only of torch's own layers has no line of the user's but the call.
        return (_user_line(trace) or self.caller) if (trace := meta.get("stack_trace")) else None

    def step(self, family: str, op: object, meta: dict[str, Any], **details: Any) -> Step:
        """The step that applies to `op` at the place that an FX node's `meta` gives."""
        file, line = self.site(meta) or (None, None)
        modules = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack") or {}
        module = next((as_written(str(path)) for path, _ in reversed(modules.values())), None)
        name = op_name(op)
        overload = str(op) if hasattr(op, "overloadpacket") else None
        return Step(
            family,
            details.pop("name", name),
            file,
            line,
            op=name,
            overload=overload,
            module=module,
            **details,
        )

    def rewrite(self, name: str, nodes: Iterable[Any], **details: Any) -> Step:
        """The step that rewrites `nodes`, placed at the rarest op among them."""
        details["subsystem"] = self.stage
        placed = [node for node in nodes if node.op.startswith("call") and self.site(node.meta)]
        if not placed:
            return Step("rewrite", name, **details)
        anchor = max(placed, key=lambda node: rarity(op_name(_written_op(node))))
        touches = tuple(sorted({site for node in placed if (site := self.site(node.meta))}))
        backward = "backward" in str(anchor.meta.get("partitioner_tag"))
        return self.step(
            "rewrite",
            _written_op(anchor),
            anchor.meta,
            name=name,
            touches=touches,
            backward=backward,
            **details,
        )


def as_written(source: str) -> str:
    """Dynamo's `L['self'].head` is the user's `self.head`."""
    return re.sub(r"^[LG]\['(\w+)'\]", r"\1", source)


def source_op(node: Any) -> object:
    """The op that a node was decomposed from."""
    return node.meta.get("original_aten") or node.target


def _written_op(node: Any) -> object:
    """As `source_op`, but the views inside a composite such as matmul go by its name."""
    op = source_op(node)
    _, function = (node.meta.get("source_fn_stack") or [(None, op)])[-1]
    composite = getattr(torch.ops.aten, op_name(function), None)
    return composite if composite and rarity(op_name(op)) == 0 < rarity(op_name(composite)) else op


@functools.lru_cache(4096)
def _user_line(stack_trace: str) -> Frame | None:
    return locations.user_line(locations.parse(stack_trace))
