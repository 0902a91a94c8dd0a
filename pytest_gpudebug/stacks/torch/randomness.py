"""Gives the eager, float64 and compiled runs of a function the same random numbers."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from .. import hooks
from . import backends, onlooker, tensors
from .unobserved import untraced

_MAX_STANDARD_ERRORS = 6


class RngState(NamedTuple):
    """The state of every generator that a function may use."""

    devices: list[Any]
    """The CPU's, and each GPU's once CUDA has started."""
    generators: dict[Any, Any]
    python: object
    numpy: Any

    @classmethod
    def capture(cls, generators: Sequence[Any] = ()) -> RngState:
        cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        numpy = sys.modules["numpy.random"].get_state() if "numpy.random" in sys.modules else None
        return cls(
            [torch.get_rng_state(), *cuda], {each: each.get_state() for each in generators}, random.getstate(), numpy
        )

    def restore(self) -> None:
        torch.set_rng_state(self.devices[0])
        if self.devices[1:]:
            torch.cuda.set_rng_state_all(self.devices[1:])
        for generator, state in self.generators.items():
            generator.set_state(state)
        random.setstate(self.python)  # type: ignore[arg-type]
        if self.numpy is not None:
            sys.modules["numpy.random"].set_state(self.numpy)

    def has_same_torch_state(self, other: RngState) -> bool:
        first, second = ([*each.devices, *each.generators.values()] for each in (self, other))
        return all(map(torch.equal, first, second))

    def has_same_numpy_state(self, other: RngState) -> bool:
        if self.numpy is None or other.numpy is None:
            return True
        return bool((self.numpy[1] == other.numpy[1]).all() and self.numpy[2:] == other.numpy[2:])


class _Sample(NamedTuple):
    """One call of a random op: the dtype of each tensor argument, and its `dtype` argument."""

    argument_dtypes: list[Any]
    dtype: Any


class SampleRecorder(onlooker.Onlooker):
    """Records the precision in which an eager run samples, and the generators that it names."""

    def __init__(self) -> None:
        super().__init__()
        self.samples: dict[Any, list[_Sample | None]] = collections.defaultdict(list)
        """By op, in order. None for a call that used no random numbers, such as attention without dropout."""
        self.generator_states: dict[Any, Any] = {}
        """The state of each named generator before its first use."""
        self.has_sampled = False

    @untraced
    def __torch_dispatch__(self, op: Any, types: tuple[Any, ...], args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if onlooker.is_for_subclass(types):
            return NotImplemented
        if not _is_random(op):
            return onlooker.run(op, args, kwargs)
        generators = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)]
        # Each call gets a new Python object for the same generator.
        known = {each._cdata for each in self.generator_states}
        self.generator_states |= {each: each.get_state() for each in generators if each._cdata not in known}
        before = RngState.capture(generators)
        result = onlooker.run(op, args, kwargs)
        has_sampled = not before.has_same_torch_state(RngState.capture(generators))
        sample = _Sample([each.dtype for each in tensors.among((args, kwargs))], kwargs.get("dtype"))
        self.samples[op].append(sample if has_sampled else None)
        self.has_sampled |= has_sampled
        return result


class NarrowSampler(onlooker.Onlooker):
    """In a float64 run, samples in the recorded precision: another dtype gets other numbers from the same state."""

    def __init__(self, recorder: SampleRecorder) -> None:
        super().__init__()
        self._samples = {op: iter(samples) for op, samples in recorder.samples.items()}

    @untraced
    def __torch_dispatch__(self, op: Any, types: tuple[Any, ...], args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if onlooker.is_for_subclass(types):
            return NotImplemented
        sample = next(self._samples[op], None) if op in self._samples else None
        wide = tensors.among((args, kwargs))
        if sample is None or len(wide) != len(sample.argument_dtypes):
            return onlooker.run(op, args, kwargs)
        with torch._C.DisableTorchFunction():
            pairs = zip(wide, sample.argument_dtypes, strict=True)
            narrow = {id(each): tensors.copies(each.detach(), {each.dtype: dtype}) for each, dtype in pairs}
            narrow_args, narrow_kwargs = tensors.each(lambda each: narrow[id(each)], (args, kwargs))
            if kwargs.get("dtype") is not None:
                narrow_kwargs["dtype"] = sample.dtype
            result = onlooker.run(op, narrow_args, narrow_kwargs)
            values = {**dict(zip((each.name for each in op._schema.arguments), args, strict=False)), **kwargs}
            names = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
            written = {id(narrow[id(each)]): each for each in tensors.among([values.get(name) for name in names])}
            for tensor in written.values():
                tensor.resize_as_(narrow[id(tensor)]).copy_(narrow[id(tensor)])

            def widen(tensor: Any) -> Any:
                return written.get(id(tensor), tensor.double() if tensor.is_floating_point() else tensor)

            return pytree.tree_map_only(torch.Tensor, widen, result)


@contextlib.contextmanager
def use_eager_rng(uses_numpy: bool) -> Iterator[None]:
    """Make code that is compiled within the block call eager's generators.

    Dynamo's cache ignores these settings. So the block neither uses code from outside it nor gives any to later calls.
    """

    @untraced
    def separate_cache(original: Callable[[Any], Any], callback: Any) -> Any:
        if not (callback := original(callback)):
            return callback
        separate = functools.partial(callback)
        # Dynamo finds a frame's cache entries by this attribute.
        vars(separate).update(_torchdynamo_orig_backend=(backends.innermost(callback), "eager RNG"))
        return separate

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._inductor.config.patch(fallback_random=True))
        stack.enter_context(torch._dynamo.config.patch({"use_numpy_random_stream": True} if uses_numpy else {}))
        stack.callback(hooks.around("torch._dynamo.eval_frame:_callback_from_stance", separate_cache))
        yield


def find_distribution_gap(first: Sequence[Any], second: Sequence[Any], eps: float) -> float:
    """Return the gap between two sets of samples in mean or root mean square, or 0 if chance explains it."""
    for statistic in (torch.mean, lambda values: values.square().mean().sqrt()):
        one, other = (torch.stack([statistic(_flatten(each)) for each in samples]) for samples in (first, second))
        gap = float((one.mean() - other.mean()).abs())
        standard_error = math.sqrt(float(one.var()) / len(one) + float(other.var()) / len(other))
        if gap > _MAX_STANDARD_ERRORS * standard_error + math.sqrt(eps) * float(_flatten(second[0]).abs().max()):
            return gap
    is_finite = [all(bool(each.isfinite().all()) for each in samples) for samples in (first, second)]
    return math.inf if is_finite == [False, True] else 0.0


def _flatten(tensor: Any) -> Any:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double().nan_to_num(0, 0, 0)


def _is_random(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload) and torch.Tag.nondeterministic_seeded in op.tags
