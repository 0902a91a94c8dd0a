"""Checks what each custom op declares against what it does, on the arguments that the test gives it."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ... import locations
from . import tensors
from .ops import is_custom, op_name
from .recorder import Recorder

_CALLS_PER_LINE = 4
_FAULTS = {"test_schema": "schema", "test_faketensor": "fake", "test_aot_dispatch_static": "backward"}


def install(recorder: Recorder) -> None:
    calls = _Calls()

    def check() -> None:
        calls.__exit__(None, None, None)
        for (op, site), arguments in calls.seen.items():
            if fault := next(filter(None, (_fault(op, *each) for each in arguments)), None):
                recorder.log.write("opcheck", op=op_name(op), site=site, fault=fault[0], message=fault[1])

    calls.__enter__()
    recorder.after_test.append(check)


class _Calls(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[tuple[Any, Any], list[Any]] = collections.defaultdict(list)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_custom(op):
            kept = self.seen[op, locations.user_line(locations.live_stack())]
            if len(kept) < _CALLS_PER_LINE:
                kept.append(tensors.each(_copy, (args, kwargs or {})))
        return op(*args, **(kwargs or {}))


def _copy(tensor: Any) -> Any:
    return tensors.copies(tensor.detach()).requires_grad_(tensor.requires_grad)


def _fault(op: Any, args: Any, kwargs: Any) -> tuple[str, str] | None:
    for test, fault in _FAULTS.items():
        if fault == "backward" and not any(each.requires_grad for each in tensors.among((args, kwargs))):
            continue
        result = torch.library.opcheck(op, args, kwargs, test_utils=test, raise_exception=False)[test]
        if isinstance(result, Exception):
            return fault, " ".join(str(result).split())[:400]
    return None
