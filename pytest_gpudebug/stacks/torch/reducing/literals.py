"""Source for a plain value, and for the name of one of torch's functions."""

from __future__ import annotations

import builtins
import math
from typing import Any

import torch

from ... import hooks
from ..ops import is_custom, op_name

_MODULES = ("torch", "torch.nn.functional", "torch.linalg", "torch.special", "torch.fft", "operator", "math")


class Unwritable(Exception):
    """A script cannot say this with torch alone."""


def literal(value: Any, inner: Any = None) -> str:
    """Source for a plain value. `inner` writes what a container holds."""
    inner = inner or literal
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return str(value)
    if isinstance(value, (str, torch.device)):
        text = ascii(str(value))
        return text if '"' in text or "'" in text[1:-1] else f'"{text[1:-1]}"'
    if value is ...:
        return "..."
    if isinstance(value, slice):
        return f"slice{inner((value.start, value.stop, value.step))}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{inner(key)}: {inner(each)}" for key, each in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        items = ", ".join(map(inner, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    raise Unwritable(f"a {type(value).__name__} cannot be written in a script")


def path_of(target: Any) -> str:
    if hasattr(target, "overloadpacket") or hasattr(target, "overloads"):
        if is_custom(target):
            raise Unwritable
        return f"torch.ops.{target}"
    name = op_name(target)
    if isinstance(target, hooks.find("torch._ops:HigherOrderOperator")):
        if "triton" in name:
            raise Unwritable
        return f"torch.ops.higher_order.{name}"
    if getattr(builtins, name, None) is target:
        return name
    own = str(getattr(target, "__module__", None))
    for module in (*_MODULES, "torch.Tensor", "torch._C", *[own] * own.startswith("torch.")):
        for each in (name, name.removeprefix(module.rpartition(".")[2] + "_")):
            if getattr(hooks.find(module), each, None) is target:
                return f"{module}.{each}"
    raise Unwritable
