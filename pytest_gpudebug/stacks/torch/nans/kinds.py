"""What each op does with the values that it is given."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ..onlooker import is_on_lists, may_copy
from ..ops import op_name


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


EMPTY = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
LITERAL = _names("lift_fresh")
CASTS = _names("_to_copy to type_as copy clone contiguous lift_fresh_copy")
# Run on labels in place of values, these give the labels of their result.
MOVES = _names(
    "where masked_fill masked_select masked_scatter cat stack index index_select gather embedding take flip roll "
    "repeat triu tril index_put _index_put_impl index_copy index_fill scatter select_scatter slice_scatter "
    "constant_pad_nd _unsafe_view reshape flatten"
)
FILLS = _names("full full_like new_full fill scalar_tensor")
SOFTMAXES = _names("_softmax softmax _log_softmax log_softmax _safe_softmax logsumexp logcumsumexp")
ALONG_DIM = SOFTMAXES | _names("sum mean prod amax amin max min var std linalg_vector_norm all any argmax argmin")
LOGARITHMS = _names("log log2 log10 log1p")
COMPARISONS = _names("eq ne isclose allclose equal")
EXAMINES = COMPARISONS | _names("isnan isinf isposinf isneginf isfinite _amp_foreach_non_finite_check_and_unscale")
READS = _names("_local_scalar_dense item is_nonzero equal allclose")
_IGNORES_SELF = _names(
    "copy fill zero normal uniform bernoulli random exponential zeros_like ones_like full_like rand_like randn_like "
    "new_zeros new_ones new_full"
)
_KEEPS_VALUES = _names("_unsafe_view set resize resize_as record_stream")


class Kind(NamedTuple):
    op: str
    name: str
    """Without its namespace or the underscore of an in-place op."""
    parameters: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()
    skipped: bool = False
    may_alias: bool = False
    pointwise: bool = False
    on_lists: bool = False

    def bind(self, args: Iterable[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.parameters, args, strict=False)), **kwargs} if self.parameters else {"": [args, kwargs]}


@functools.cache
def of(op: Any) -> Kind:
    full = op_name(op)
    if not isinstance(op, torch._ops.OpOverload):
        return Kind(full, full)
    name = op.overloadpacket.__name__.removesuffix("_") if op.namespace == "aten" else full
    arguments = op._schema.arguments
    written = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    if "batch_norm" in name and "backward" not in name:
        # Their schemas do not say so.
        written += [each.name for each in arguments if each.name.startswith("running_") and each.name not in written]
    unread = [each.name for each in arguments if each.is_out]
    unread += ["self"] * (name.removeprefix("_foreach_") in _IGNORES_SELF)
    may_alias = may_copy(op)
    is_view = (op.is_view and not may_alias) or torch.Tag.inplace_view in op.tags or name in _KEEPS_VALUES
    # A collective's result is not there until it is waited for.
    skipped = (is_view and name not in LITERAL) or "c10d" in op.namespace or op.namespace in ("prim", "profiler")
    on_lists = is_on_lists(name)
    overloads = [getattr(getattr(torch.ops.aten, name, None), each, None) for each in ("default", "Tensor")]
    tagged = any(torch.Tag.pointwise in each.tags for each in (op, *overloads) if each is not None)
    pointwise = (tagged and name not in ALONG_DIM) or on_lists or name in CASTS | EXAMINES
    parameters = tuple(each.name for each in arguments)
    return Kind(full, name, parameters, tuple(written), tuple(unread), skipped, may_alias, pointwise, on_lists)
