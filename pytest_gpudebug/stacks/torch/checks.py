"""The checks of the `gpudebug` fixture: compiled against eager and float64, and gradients against differences."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from . import differences, numerics, randomness, tensors
from .differences import Difference
from .randomness import RngState
from .unobserved import unobserved

_MOST_JACOBIAN_ENTRIES = 10**7
_DISTRIBUTION_SAMPLE_COUNT = 32
_NO_LIMIT = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), 10**6)
_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)

Named = dict[str, Any]


class Compared(NamedTuple):
    """One output, gradient or changed input. The errors are the largest absolute differences from float64."""

    name: str
    compiled_error: float
    eager_error: float
    problem: str = ""


class Worst(NamedTuple):
    input: str
    place: tuple[int, ...]
    output: str
    analytical: float
    numerical: float


def compare(function: Any, args: tuple[Any, ...], kwargs: Named) -> list[tuple[Compared, Difference | None]]:
    """Each run has its own copies of the inputs and buffers and the same random state, so the test's are untouched."""
    comparison = _Comparison(function, args, kwargs)
    try:
        return list(comparison.compare_results())
    finally:
        comparison.restore_rng_state()


class _Comparison:
    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: Named) -> None:
        self._function, self._keywords = function, list(kwargs)
        self._compiled = function if _is_compiled(function) else torch.compile(function)
        self._inputs = _by_name(function, args, kwargs)
        self._initial_state, self._recorder = RngState.capture(), randomness.SampleRecorder()
        self._uses_numpy = False

    def restore_rng_state(self) -> None:
        self._initial_state._replace(generators=self._recorder.generator_states).restore()

    def compare_results(self) -> Iterator[tuple[Compared, Difference | None]]:
        with self._recorder.looking():
            eager = self._run_eager(self._inputs)
        eager_state = RngState.capture()
        self._uses_numpy = not eager_state.has_same_numpy_state(self._initial_state)
        exact = self._run_eager(self._inputs, wide=True)
        # Some ops sample differently in float64, such as fused attention. Then eager is the only reference.
        has_exact = eager_state.has_same_torch_state(RngState.capture())
        exact = exact if has_exact else eager
        got = self._run_compiled()
        has_own_rng = self._recorder.has_sampled and not eager_state.has_same_torch_state(RngState.capture())
        eps = max((torch.finfo(each.dtype).eps for each in eager.values() if each.is_floating_point()), default=0.0)

        def sample_errors(name: str) -> list[Any]:
            nudged = (numerics.nudge(self._inputs, eps, seed) for seed in range(4))
            pairs = ((self._run_eager(each), self._run_eager(each, True) if has_exact else eager) for each in nudged)
            return [numerics.error_of(one[name], other[name]) for one, other in pairs if name in one and name in other]

        for name in dict.fromkeys([*eager, *got]):
            if what := numerics.other_kind(got.get(name), eager.get(name)):
                yield Compared(name, math.inf, 0.0, what), None
            elif name in got and name in eager and got[name].numel():
                mine, theirs = got[name], eager[name]
                reference = exact[name] if name in exact and exact[name].shape == theirs.shape else theirs
                judged = numerics.judge(mine, theirs, reference, eps, functools.partial(sample_errors, name))
                wrong = not judged.rounding and not numerics.identical(mine, theirs)
                if wrong and has_own_rng and (compared := self._compare_distributions(name, eps)):
                    yield compared, None
                    continue
                problem = f"compiled is off by {judged.error:.2g} from float64, and eager by {judged.eager_error:.2g}"
                slack = 4 * judged.eager_error if judged.eager_error < judged.error / 4 else 0.0
                found = differences.between(name, mine, theirs, 0.0, slack, True) if wrong else None
                yield Compared(name, judged.error, judged.eager_error, problem * wrong), found

    def _compare_distributions(self, name: str, eps: float) -> Compared | None:
        """Return None if the result does not depend on the random numbers."""
        compiled, eager = ([run[name] for run in runs if name in run] for runs in self._independent_runs)
        if min(len(compiled), len(eager)) < 2 or all(numerics.identical(each, eager[0]) for each in eager):
            return None
        if all(numerics.identical(each, compiled[0]) for each in compiled):
            return Compared(name, math.inf, 0.0, "it is random in eager, and constant in the compiled code")
        gap = randomness.find_distribution_gap(compiled, eager, eps)
        problem = f"over {len(eager)} runs, its mean or root mean square differs from eager's by {gap:.2g}"
        return Compared(name, gap or math.nan, math.nan, problem * bool(gap))

    @functools.cached_property
    def _independent_runs(self) -> tuple[list[Named], list[Named]]:
        """Compiled and eager results, each from the next random numbers."""
        counts = range(_DISTRIBUTION_SAMPLE_COUNT)
        compiled = [self._run_compiled(is_repeat=False) for _ in counts]
        return compiled, [self._run_eager(self._inputs, is_repeat=False) for _ in counts]

    def _run_eager(self, inputs: Named, wide: bool = False, is_repeat: bool = True) -> Named:
        with torch.compiler.set_stance("force_eager"):
            return self._run(self._function, inputs, wide, is_repeat)

    def _run_compiled(self, is_repeat: bool = True) -> Named:
        with contextlib.ExitStack() as stack:
            # At the limit it would run uncompiled, and eager would be compared with itself.
            stack.enter_context(torch._dynamo.config.patch(_NO_LIMIT))
            if self._recorder.has_sampled or self._uses_numpy:
                stack.enter_context(randomness.use_eager_rng(self._uses_numpy))
            return self._run(self._compiled, self._inputs, False, is_repeat)

    def _run(self, callee: Any, inputs: Named, wide: bool, is_repeat: bool) -> Named:
        copy = numerics.widen if wide else tensors.copies
        parameters, buffers = _state(callee)
        parameters, own, own_buffers = copy(parameters) if wide else parameters, copy(inputs), copy(buffers)
        values, positional_count = list(own.values()), len(own) - len(self._keywords)
        by_keyword = dict(zip(self._keywords, values[positional_count:], strict=True))
        if is_repeat:
            self.restore_rng_state()
        with contextlib.ExitStack() as stack:
            if wide and self._recorder.has_sampled:
                stack.enter_context(randomness.NarrowSampler(self._recorder).looking())
            stack.enter_context(_InFloat64() if wide else contextlib.nullcontext())
            found = _named({"output": _call(callee, parameters | own_buffers, values[:positional_count], by_keyword)})
            found |= _gradients(found, _named(own | parameters))
        before, after = _named(inputs | buffers), _named(own | own_buffers)
        written = (name for name in after if not numerics.identical(after[name].to(before[name]), before[name]))
        found |= {f"{name} afterwards": after[name] for name in written}
        return {name: each.detach().to_dense().clone() for name, each in found.items()}


def gradcheck(function: Any, args: tuple[Any, ...], eps: float, atol: float, rtol: float) -> Worst | None:
    """In float64. torch's own check stops at the first bad input, and prints two whole Jacobians."""

    def own(tensor: Any) -> Any:
        # Each element must move alone, which those of an expanded or shared tensor cannot.
        return numerics.widen(tensor.detach().contiguous()).requires_grad_(tensor.requires_grad)

    inputs, parameters, buffers = tensors.each(own, (_by_name(function, args, {}), *_state(function)))
    sources = {name: each for name, each in _named(inputs | parameters).items() if each.requires_grad}
    if not sources:
        raise ValueError("gradcheck needs an input or parameter with requires_grad=True")
    if any(each.is_complex() for each in sources.values()):
        raise ValueError("gradcheck takes real inputs: pass torch.view_as_real(x), and undo that in the function")
    random, widened = tensors.random_state(), contextlib.nullcontext if _is_compiled(function) else _InFloat64

    def outputs() -> Named:
        with tensors.drawing_from(random), torch.enable_grad(), widened():
            # The function may write to what it is given.
            given, state = tensors.each(torch.clone, (list(inputs.values()), buffers))
            found = _named({"output": _call(function, parameters | state, given, {})})
        real = {name: torch.view_as_real(each) if each.is_complex() else each for name, each in found.items()}
        return {name: each for name, each in real.items() if each.is_floating_point()}

    ends = outputs()
    size = sum(each.numel() for each in ends.values())
    if not size:
        raise ValueError("gradcheck needs a floating-point output")
    if (entries := size * sum(each.numel() for each in sources.values())) > _MOST_JACOBIAN_ENTRIES:
        raise ValueError(f"gradcheck takes a Jacobian of up to {_MOST_JACOBIAN_ENTRIES:,} entries, not {entries:,}")
    places = [(name, index) for name, end in ends.items() for index in _indexes(end)]
    with widened():
        rows = [_row(ends[name][index], list(sources.values())) for name, index in places]
    worst: tuple[float, Worst | None] = (0.0, None)
    for (name, source), columns in zip(sources.items(), zip(*rows, strict=True), strict=True):
        jacobian = torch.stack(columns)
        for index in _indexes(source):
            analytical, numerical = jacobian[(slice(None), *index)], _slope(outputs, source, index, eps)
            excess = ((analytical - numerical).abs() - atol - rtol * numerical.abs()).nan_to_num(math.inf)
            # A masked output has no slope to compare with.
            largest, row = excess.masked_fill(~numerical.isfinite(), 0).max(0)
            if float(largest) > worst[0]:
                output = f"{places[row][0]}{list(places[row][1]) or ''}"
                worst = float(largest), Worst(name, index, output, float(analytical[row]), float(numerical[row]))
    return worst[1]


def _indexes(tensor: Any) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, tensor.shape))


def _slope(outputs: Callable[[], Named], source: Any, index: tuple[int, ...], eps: float) -> Any:
    value, ends = float(source.data[index]), []
    for step in (eps, -eps):
        source.data[index] = value + step
        ends.append(torch.cat([end.detach().reshape(-1).double() for end in outputs().values()]))
    source.data[index] = value
    return (ends[0] - ends[1]) / (2 * eps)


def _row(value: Any, sources: list[Any]) -> list[Any]:
    if not value.requires_grad:
        return list(map(torch.zeros_like, sources))
    return [each.to_dense() for each in torch.autograd.grad(value, sources, retain_graph=True, materialize_grads=True)]


def _gradients(outputs: Named, inputs: Named) -> Named:
    ends = [each for each in outputs.values() if each.requires_grad]
    sources = {name: each for name, each in inputs.items() if each.requires_grad}
    if not ends or not sources:
        return {}
    # The gradient of a plain sum is blind to a softmax, a normalisation or a wrong order.
    generator = torch.Generator().manual_seed(0)
    with unobserved():
        weights = [(torch.randint(1, 17, end.shape, generator=generator, device="cpu") / 8).to(end) for end in ends]
    found = zip(sources, torch.autograd.grad(ends, list(sources.values()), weights, allow_unused=True), strict=True)
    return {f"the gradient of {name}": each for name, each in found if each is not None}


def _call(function: Any, state: Named, args: list[Any], kwargs: Named) -> Any:
    if not state:
        return function(*args, **kwargs)
    prefix = "_orig_mod." * (_inner(function) is not function)
    return torch.func.functional_call(function, {prefix + k: v for k, v in state.items()}, tuple(args), kwargs)


def _state(function: Any) -> tuple[Named, Named]:
    if not isinstance(module := _inner(function), torch.nn.Module):
        return {}, {}
    return dict(module.named_parameters()), dict(module.named_buffers())


def _named(trees: Named) -> Named:
    found = {}
    for name, tree in trees.items():
        for place, leaf in pytree.tree_leaves_with_path(tree):
            path = name + pytree.keystr(place)
            if isinstance(leaf, torch.Tensor):
                found[path] = leaf
            elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
                found |= _named({f"{path}.{each.name}": getattr(leaf, each.name) for each in dataclasses.fields(leaf)})
    return found


def _by_name(function: Any, args: tuple[Any, ...], kwargs: Named) -> Named:
    names = []
    # A built-in has no signature.
    with contextlib.suppress(ValueError, TypeError):
        parameters = inspect.signature(getattr(_inner(function), "forward", function)).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names += [f"args[{number}]" for number in range(len(names), len(args))]
    # An argument may share its name with a parameter of the module.
    taken = {name for part in _state(function) for name in part}
    pairs = (*zip(names, args, strict=False), *kwargs.items())
    return {f"the argument {name}" if name in taken else name: value for name, value in pairs}


def _inner(function: Any) -> Any:
    return getattr(function, "_orig_mod", function)


def _is_compiled(function: Any) -> bool:
    marks = ("_orig_mod", "_compiled_call_impl", "_torchdynamo_orig_callable")
    return any(getattr(function, name, None) is not None for name in marks)


class _InFloat64(TorchFunctionMode):  # type: ignore[misc]
    """Widens casts, factories and the tensors that a function holds for itself."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wider(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return value.double() if value.dtype in numerics.NARROW else value
            return torch.float64 if isinstance(value, torch.dtype) and value in numerics.NARROW else value

        args, kwargs = pytree.tree_map(wider, (args, kwargs or {}))
        result = (torch.Tensor.double if function in _CASTS else function)(*args, **kwargs)
        return wider(result) if isinstance(result, torch.Tensor) else result
