"""Names of ops, and which of several is the likeliest to be miscompiled."""

from __future__ import annotations

# Overloads that are another operation, not another way to pass the arguments.
_TELLING_OVERLOADS = ("view.dtype", "div.Tensor_mode", "div.Scalar_mode")

# The more programs use an op, the sooner its bugs were found. An op that is not listed ranks above all.
_COMMON = (
    "view _unsafe_view reshape permute t transpose expand unsqueeze squeeze slice select alias detach clone "
    "getitem getattr flatten contiguous size full ones zeros empty scalar_tensor lift_fresh_copy full_like "
    "ones_like zeros_like empty_like new_empty new_zeros new_ones sym_size",
    "add sub mul div truediv neg rsub _to_copy to convert_element_type float half",
    "relu sigmoid tanh silu gelu exp log sin cos sqrt rsqrt abs square pow reciprocal clamp clamp_min "
    "clamp_max where eq ne lt le gt ge mm bmm addmm matmul linear convolution conv1d conv2d arange "
    "relu_backward threshold_backward sigmoid_backward tanh_backward silu_backward convolution_backward",
    "sum mean amax amin max min cat stack copy copy_ fill fill_ add_ sub_ mul_ div_ iadd isub imul setitem",
)
_RANKS = {name: rank for rank, names in enumerate(_COMMON) for name in names.split()}


def op_name(target: object) -> str:
    """`aten.sum` for aten.sum.dim_IntList; the plain name for a Python function or method."""
    if hasattr(target, "overloadpacket"):
        name = str(target)
        return name if name.endswith(_TELLING_OVERLOADS) else str(target.overloadpacket)
    if hasattr(target, "overloads"):
        return str(target)
    return target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)


def rarity(op: str | None) -> int:
    if op is None:
        return -1
    return _RANKS.get(op.removeprefix("aten.").removeprefix("prims."), len(_COMMON))


def mutates(op: str | None) -> bool:
    return op is not None and (op.endswith("_") or op in ("setitem", "iadd", "isub", "imul", "itruediv"))


def is_custom(target: object) -> bool:
    namespace, dot, _ = op_name(target).partition(".")
    own = ("aten", "prim", "prims", "profiler", "inductor", "quantized", "mkldnn", "mkl", "onednn", "streams")
    return bool(dot) and not isinstance(target, str) and namespace not in own and "c10d" not in namespace
