"""Tells rounding from a wrong result, by how far each side is from the same graph in float64."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from . import graphs, tensors

NARROW = (torch.float32, torch.float16, torch.bfloat16)
_HALF = 1e-4
"""A rounding unit above this is that of a 16-bit float."""
_CASTS = ("float", "half", "bfloat16")
_SAMPLE = 2**20


class Judgement(NamedTuple):
    rounding: bool
    error: float
    eager_error: float
    """Both are the largest absolute difference from float64."""


def in_float64(gm: Any) -> Callable[..., Any]:
    """The same graph with its casts and factories widened. An input that is not from `widen` is widened at each use."""
    interpreter = torch.fx.Interpreter(gm)
    call_function, call_method = interpreter.call_function, interpreter.call_method
    narrow: set[int] = set()

    def widened(arg: Any) -> Any:
        if id(arg) in narrow:
            return arg.double()
        return torch.float64 if isinstance(arg, torch.dtype) and arg in NARROW else arg

    def wider(arguments: Any) -> Any:
        return torch.fx.node.map_aggregate(arguments, widened)

    def run(*args: Any) -> Any:
        narrow.update(id(each) for each in tensors.among(args) if each.dtype in NARROW)
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            return interpreter.run(*args)
        finally:
            torch.set_default_dtype(default)

    get_attr = interpreter.get_attr
    interpreter.get_attr = lambda *args: widen(get_attr(*args))
    interpreter.call_function = lambda target, args, kwargs: call_function(target, *wider((args, kwargs)))
    interpreter.call_method = lambda target, args, kwargs: call_method(
        "double" if target in _CASTS else target, *wider((args, kwargs))
    )
    return run


def widen(tree: Any) -> Any:
    return tensors.copies(tree, {**dict.fromkeys(NARROW, torch.float64), torch.complex64: torch.complex128})


def coarsest_eps(gm: Any) -> float:
    """The rounding unit of the narrowest float anywhere in the graph."""
    values = tensors.among([node.meta.get("example_value") for node in graphs.all_nodes(gm)])
    return max((torch.finfo(each.dtype).eps for each in values if each.is_floating_point()), default=0.0)


def nudge(tree: Any, graph_eps: float, seed: int) -> Any:
    """Move each float by about one unit in the last place, so that it rounds differently downstream."""
    generator = torch.Generator().manual_seed(seed)
    moved = tensors.copies(tree)
    for tensor in tensors.among(moved):
        if tensor.is_floating_point() and tensor.element_size() > 1 and 0 not in tensor.stride():
            steps = torch.randint(-1, 2, tensor.shape, generator=generator, device="cpu").to(tensor)
            tensor.data.mul_(1 + steps * max(torch.finfo(tensor.dtype).eps, graph_eps))
    return moved


def identical(first: Any, second: Any) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype or first.device != second.device:
        return False
    return bool(torch.equal(first, second) or ((first == second) | (first.isnan() & second.isnan())).all())


def other_kind(mine: Any, theirs: Any) -> str:
    if mine is None or theirs is None:
        only = theirs if mine is None else mine
        return "only one side has it" if only is not None and only.count_nonzero() else ""
    for name, read in (("dtype", str), ("shape", list), ("device", str)):
        got, want = (read(getattr(tensor, name)) for tensor in (mine, theirs))
        if got != want:
            return f"the {name} is {got} where eager gives {want}"
    return ""


def error_of(value: Any, exact: Any) -> Any:
    """Absolute differences. Equal infinities and paired NaNs differ by 0, unpaired ones infinitely."""
    value, exact = _real(value), _real(exact)
    agree = (value == exact) | (value.isnan() & exact.isnan())
    return torch.where(agree, 0.0, (value - exact).abs().nan_to_num(math.inf, math.inf))


def scale_of(exact: Any) -> float:
    return float(_real(exact).abs().nan_to_num(0, 0, 0).max())


def beyond_rounding(value: Any, other: Any) -> float:
    """A rough test without float64: the gap as a share of the largest value, or 0 if it is tiny."""
    if value.shape != other.shape or value.dtype != other.dtype:
        return 1
    if identical(value, other):
        return 0
    share = min(float(error_of(value, other).max()) / (scale_of(other) or 1), 1)
    eps = torch.finfo(value.dtype).eps if value.is_floating_point() else 0
    return share if share > min(1000 * eps, eps**0.5) else 0


def sample_of(value: Any, other: Any) -> Any:
    """Where to compare two huge tensors, as flat indexes, or None for everywhere. The widest gap is among them."""
    if value.numel() <= 4 * _SAMPLE or not (value.is_floating_point() and tensors.is_plain(value)):
        return None
    value, other = value.detach(), other.detach()
    gaps = (value - other).abs_().nan_to_num_(math.inf, math.inf)
    gaps.masked_fill_((value == other) | (value.isnan() & other.isnan()), 0)
    extremes = torch.stack([gaps.argmax(), other.argmax(), other.argmin()])
    anywhere = torch.randint(value.numel(), (_SAMPLE,), generator=torch.Generator().manual_seed(0), device="cpu")
    return torch.cat([extremes, anywhere.sort().values.to(value.device)])


def judge(value: Any, eager: Any, exact: Any, graph_eps: float, sample: Callable[[], Sequence[Any]]) -> Judgement:
    """`sample` gives eager's errors on nudged inputs. It costs several runs, so it is asked only in doubt."""
    error, noise = error_of(value, exact), error_of(eager, exact)
    worst, eager_worst = float(error.max()), float(noise.max())
    if not (value.is_floating_point() or value.is_complex()):
        flips, eager_flips = int(error.count_nonzero()), int(noise.count_nonzero())
        rounding = bool(graph_eps) and max(flips, eager_flips) <= min(3 * eager_flips, value.numel() / 20)
        return Judgement(rounding, worst, eager_worst)
    eps, scale = torch.finfo(value.dtype).eps, scale_of(exact)
    floor = eps * (1 if eps > _HALF else 32)
    ordinary = math.sqrt(max(eps, graph_eps)) * scale
    size = _real(exact).abs().nan_to_num(0, 0, 0)

    def within(noise: Any) -> bool:
        # The largest values must not excuse wrong small ones, so each element is also held to its own noise.
        strays = int((error > 32 * noise + max(floor, graph_eps) * (size + size.median())).count_nonzero())
        # A small error in every element stands out against eager's on average, and not at its largest.
        on_average = error.numel() < 32 or error.norm() <= 3 * noise.norm() + floor / 2 * size.norm()
        at_worst = worst <= 4 * float(noise.max()) + floor * scale
        return bool(at_worst and on_average and strays <= error.numel() / 1000)

    if eager_worst <= ordinary:
        # Eager may be exact by luck. A nudge across a step, as in floor(), is no rounding error.
        rounding = within(noise) or (
            worst <= 4 * ordinary
            and within(_largest(noise, (each.masked_fill(each > ordinary, 0) for each in sample())))
        )
    elif max(eps, graph_eps) > _HALF and worst <= min(eager_worst, scale) / 4:
        # Eager overflowed or lost its digits in half precision, and the compiled code did not.
        rounding = True
    else:
        # An error this large is rounding only if a nudge changes it. If not, float64 is another computation.
        chaotic = any(float((each - noise).abs().max()) >= eager_worst / 5 for each in sample())
        rounding = eager_worst < math.inf and chaotic and within(_largest(noise, sample()))
    return Judgement(rounding, worst, eager_worst)


def _largest(first: Any, others: Iterable[Any]) -> Any:
    return functools.reduce(torch.maximum, others, first)


def same_distribution(value: Any, draws: Sequence[Any]) -> bool:
    """Whether `value` could be one more of eager's random `draws`, going by its mean and magnitude."""
    if value.numel() < 64:
        return True
    for statistic in (torch.mean, lambda tensor: tensor.square().mean().sqrt()):
        mine, theirs = statistic(_real(value)), torch.stack([statistic(_real(draw)) for draw in draws])
        slack = 10 * theirs.std() + 0.02 * max(map(scale_of, draws))
        if theirs.isfinite().all() and not (mine - theirs.mean()).abs() <= slack:
            return False
    return True


def _real(tensor: Any) -> Any:
    tensor = tensor.detach()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()
