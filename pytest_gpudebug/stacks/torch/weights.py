"""A large model's parameters. Checks read them where they are, since each copy would cost as much as the model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from . import tensors

_LARGE = 2**24


def read_only(gm: Any, args: Sequence[Any]) -> frozenset[int]:
    """The places of the parameters that tracing saw no write to. None, if they are small enough to copy."""
    # Tracing does not count a write through `.data`.
    if gm.graph.find_nodes(op="call_function", target=torch._C._autograd._get_data_attr):
        return frozenset()
    examples = [node.meta.get("example_value") for node in gm.graph.find_nodes(op="placeholder")]
    places = [
        place
        for place, (arg, example) in enumerate(zip(args, examples, strict=False))
        if type(arg) is torch.nn.Parameter and tensors.is_plain(arg) and not tensors.version(example)
    ]
    return frozenset(places if sum(args[place].nbytes for place in places) >= _LARGE else ())


def beside(args: Sequence[Any], places: frozenset[int], copy: Any = tensors.copies) -> list[Any]:
    """Copies of the arguments, but for those at `places`: they are new leaves on the same memory."""
    copied = copy([None if place in places else arg for place, arg in enumerate(args)])
    leaves = {id(args[place]): args[place].detach().requires_grad_(args[place].requires_grad) for place in places}
    return [leaves.get(id(arg), each) for arg, each in zip(args, copied, strict=True)]


def checksums(args: Sequence[Any], places: frozenset[int]) -> list[str]:
    """A write in a custom op or by wrong code is one that tracing does not see."""
    return [repr(args[place].detach().sum().item()) for place in sorted(places)]
