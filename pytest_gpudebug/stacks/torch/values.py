"""Checks each call of a compiled graph against the same graph run eagerly, on the test's real inputs."""

from __future__ import annotations

import collections
import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from . import graphs, leftovers, numerics, state, taps, tensors, weights
from .backends import Backend
from .recorder import Recorder

_BACKWARD_CALLS_PER_GRAPH = 4
_SAMPLES, _DRAWS = 4, 8


@dataclass
class Call:
    """One call of a graph, kept so that it can be made again on copies of its inputs."""

    gm: Any
    compiled: Callable[..., Any]
    backend: Backend
    inputs: Any
    shared: frozenset[int]
    """The places of the inputs that each repeat reads without a copy."""
    random_state: list[Any] = field(default_factory=tensors.random_state)
    gradients: dict[int, Any] = field(default_factory=dict)
    """What the test's backward pass gave each output."""
    autocast: dict[str, Any] = field(default_factory=tensors.autocasts)
    needs_grad: bool = field(default_factory=torch.is_grad_enabled)

    def again(self, function: Callable[..., Any], backward: bool, inputs: Any = None, wide: bool = False) -> list[Any]:
        """The outputs and then the inputs as `function` leaves them, or with `backward` their gradients."""
        given = self.inputs if inputs is None else inputs
        inputs = weights.beside(given, self.shared, numerics.widen if wide else tensors.copies)
        sources = [torch.autograd.graph.get_gradient_edge(each) for each in tensors.among(inputs) if each.requires_grad]
        with contextlib.ExitStack() as stack:
            # Autograd would keep every widened weight.
            stack.enter_context(torch.set_grad_enabled(self.needs_grad and (backward or not (wide and self.shared))))
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            outputs = _results(function(*inputs))
        if not backward:
            return outputs + tensors.among(inputs)
        ends = [outputs[index] for index in self.gradients]
        seeds = [gradient.to(end.dtype) for gradient, end in zip(self.gradients.values(), ends, strict=True)]
        return list(torch.autograd.grad(ends, sources, seeds, allow_unused=True))


class _Reference:
    """What eager makes of a call: as it is, in float64, on nudged inputs and with other random numbers."""

    def __init__(self, call: Call, backward: bool) -> None:
        self.call, self.backward = call, backward
        tensors.set_random_state(call.random_state)
        self.eager = call.again(call.gm, backward)
        self._eps = numerics.coarsest_eps(call.gm)
        self.random = tensors.drew_since(call.random_state)
        self._samples: dict[int, Any] = {}
        self.in_doubt: set[int] = set()

    def narrow_down(self, got: list[Any]) -> list[Any]:
        """From here on, only a sample is kept of each huge result: judging takes many times a tensor's size."""
        for index, (mine, theirs) in enumerate(zip(got, self.eager, strict=True)):
            is_pair = mine is not None and theirs is not None and not numerics.other_kind(mine, theirs)
            if is_pair and not (self.call.shared and mine.is_set_to(theirs)):
                self.in_doubt.add(index)
                if (sample := numerics.sample_of(mine, theirs)) is not None:
                    self._samples[index] = sample
        self.eager = self._sampled(self.eager)
        return self._sampled(got)

    def sampled(self, value: Any, index: int) -> Any:
        return value.detach().take(self._samples[index]) if index in self._samples else value

    def _sampled(self, results: list[Any]) -> list[Any]:
        return [self.sampled(value, index) for index, value in enumerate(results)]

    def judge(self, value: Any, eager: Any, index: int) -> numerics.Judgement:
        return numerics.judge(value, eager, self._exact[index], self._eps, lambda: [e[index] for e in self._errors])

    @functools.cached_property
    def draws(self) -> list[list[Any]]:
        return [self._sampled(self.call.again(self.call.gm, self.backward)) for _ in range(_DRAWS)]

    @functools.cached_property
    def _exact(self) -> list[Any]:
        return self._wide(self.call.inputs)

    @functools.cached_property
    def _errors(self) -> list[dict[int, Any]]:
        """Eager's, of the results that are in doubt, for each nudge."""
        return [self._errors_on(numerics.nudge(self.call.inputs, self._eps, seed)) for seed in range(_SAMPLES)]

    def _errors_on(self, inputs: Any) -> dict[int, Any]:
        pairs = zip(
            self._sampled(self.call.again(self.call.gm, self.backward, inputs)), self._wide(inputs), strict=True
        )
        return {
            index: numerics.error_of(narrow, wide)
            for index, (narrow, wide) in enumerate(pairs)
            if index in self.in_doubt
        }

    def _wide(self, inputs: Any) -> list[Any]:
        return self._sampled(self.call.again(numerics.in_float64(self.call.gm), self.backward, inputs, wide=True))


class ValueProbe:
    def __init__(self, recorder: Recorder) -> None:
        self._log = recorder.log
        self._recorder = recorder
        self._explaining = recorder.switches.probe == "tolerance"
        self.wrong: tuple[Call, bool] | None = None
        self.gap = 0.0
        """How much further from float64 the wrong result is than eager's."""
        self._told: set[tuple[str, bool]] = set()
        self._worst = (0.0, 0.0)
        self._for_backward: list[Call] = []
        self._settings: dict[Backend, leftovers.Snapshot] = {}
        self._recent: collections.deque[tuple[Any, _Reference, int]] = collections.deque(maxlen=64)
        recorder.after_test.append(self._finish)

    def watch(self, gm: Any, example_inputs: list[Any], backend: Backend) -> Callable[..., Any]:
        eager = graphs.duplicate(gm)
        compiled = backend(gm, example_inputs)
        self._settings[backend] = leftovers.snapshot()
        kept: list[Call] = []

        def run(*args: Any) -> Any:
            call = None
            if not self.wrong:
                with self._apart():
                    shared = weights.read_only(eager, args)
                    sums = weights.checksums(args, shared)
                    call = Call(eager, compiled, backend, weights.beside(args, shared), shared)
            outputs = compiled(*args)
            if call:
                with self._apart():
                    if weights.checksums(args, call.shared) != sums:
                        raise RuntimeError("the graph has written to a parameter, of which no copy was kept")
                    self._check(_Reference(call, backward=False), _results(outputs) + tensors.among(args))
                    most = (1, 2) if call.shared else (_BACKWARD_CALLS_PER_GRAPH, 64)
                    if sum(bool(each.gradients) for each in kept) < most[0] and len(kept) < most[1]:
                        kept.extend(self._await_gradients(call, outputs))
            return outputs

        return run

    def explain(self, actual: Any, expected: Any) -> None:
        """If one side of a failed comparison is a graph's output, measure both sides against float64."""
        with self._apart():
            for output, reference, index in reversed(self._recent):
                for ours, other in ((actual, expected), (expected, actual)):
                    if numerics.identical(output, ours):
                        other, output = (reference.sampled(each, index) for each in (other, output))
                        rounding, other_error, error = reference.judge(other, output, index)
                        self._log.write("compared", rounding=rounding, error=error, eager_error=other_error)
                        return

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        """Our own work must neither fail the test nor use up its random numbers."""
        with tensors.drawing_from(tensors.random_state()):
            try:
                yield
            except Exception:
                traceback.print_exc()
                self._tell("unchecked", False)

    def _await_gradients(self, call: Call, outputs: Any) -> list[Call]:
        def keep(index: int, gradient: Any) -> None:
            if gradient is not None:
                call.gradients.setdefault(index, gradient.detach().clone())

        ends = {index: output for index, output in enumerate(_results(outputs)) if output.grad_fn}
        for index, output in ends.items():
            output.register_hook(functools.partial(keep, index))
        if ends and call.shared:
            # An optimizer may change the weights before the gradients are checked.
            call.inputs = tensors.copies(call.inputs)
        self._for_backward += [call] * bool(ends)
        return [call] * bool(ends)

    def _finish(self) -> None:
        self._recorder.has_ended = True
        if any(call.shared for call in self._for_backward):
            state.release_memory()
        for call in self._for_backward:
            if call.gradients and not self.wrong:
                with self._apart():
                    reference = _Reference(call, backward=True)
                    tensors.set_random_state(call.random_state)
                    self._check(reference, call.again(call.compiled, backward=True))
        self._log.write("checked")
        if self.wrong and self._recorder.switches.probe == "values":
            call, backward = self.wrong
            with self._apart():
                # The test may have compiled it inside `config.patch`.
                then = self._settings[call.backend]
                changed = leftovers.changes(then, leftovers.snapshot())
                leftovers.put_back(then, [name for name, (kind, _) in changed.items() if kind.endswith("_config")])
                repeat = functools.partial(call.again, backward=backward)
                taps.find_wrong_ops(self._recorder, repeat, call.gm, call.backend, backward)

    def _check(self, reference: _Reference, got: list[Any]) -> None:
        call, backward = reference.call, reference.backward
        if reference.random:
            self._tell("draws", backward)
        whole, got = got if self._explaining and not reference.random else [], reference.narrow_down(got)
        self._recent.extend(
            (each.detach().clone(), reference, index)
            for index, each in enumerate(whole)
            if index in reference.in_doubt and each.is_floating_point() and each.numel()
        )
        for index, (mine, theirs) in enumerate(zip(got, reference.eager, strict=True)):
            if what := numerics.other_kind(mine, theirs):
                self._blame(call, backward, what)
            elif index in reference.in_doubt and mine.numel():
                self._compare(mine, theirs, reference, index)
            if self.wrong:
                return

    def _compare(self, mine: Any, theirs: Any, reference: _Reference, index: int) -> None:
        backward = reference.backward
        if numerics.identical(mine, theirs):
            return
        if not reference.random:
            rounding, error, eager_error = reference.judge(mine, theirs, index)
            errors = {"error": error, "eager_error": eager_error}
            if not rounding:
                self._blame(reference.call, backward, "", **errors)
            else:
                gap = float(numerics.error_of(mine, theirs).max())
                share = gap / (numerics.scale_of(theirs) or 1) if mine.is_floating_point() else 0
                # Only new records are told: a training loop would otherwise fill the log.
                if gap > self._worst[0] or share > self._worst[1]:
                    self._worst = max(gap, self._worst[0]), max(share, self._worst[1])
                    self._log.write("values", verdict="rounding", backward=backward, gap=gap, share=share, **errors)
        elif not numerics.beyond_rounding(mine, theirs):
            # The draws are the same, but float64 would draw others and cannot judge what is left.
            self._tell("unchecked", backward)
        elif numerics.same_distribution(mine, [draw[index] for draw in reference.draws]):
            self._tell("random", backward)
        else:
            self._blame(reference.call, backward, "the random values have another distribution")

    def _blame(self, call: Call, backward: bool, what: str, **errors: float) -> None:
        self.wrong, self.gap = (call, backward), errors.get("error", 0) - errors.get("eager_error", 0)
        sites = {self._recorder.site(node.meta) for node in graphs.all_nodes(call.gm)} - {None}
        self._log.write("values", verdict="wrong", backward=backward, what=what, sites=list(sites), **errors)

    def _tell(self, verdict: str, backward: bool) -> None:
        if (verdict, backward) not in self._told:
            self._told.add((verdict, backward))
            self._log.write("values", verdict=verdict, backward=backward)


def _results(outputs: Any) -> list[Any]:
    """A graph also returns sizes and the values of `.item()`."""
    leaves = (torch.tensor(leaf) if isinstance(leaf, (int, float)) else leaf for leaf in outputs or ())
    return tensors.among(list(leaves))
