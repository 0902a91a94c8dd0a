"""Checks what each compiled graph returns, and runs the graph eagerly on copies when that is not finite."""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import backends, configs, tensors, wrappers
from ..unobserved import undispatched
from . import autograd, kinds, readings, sites
from .flow import Step
from .ledger import Nature, Origin
from .replay import Graph
from .watch import COMPILED_NODE, Watch

ALONE = "the same graph run eagerly does not"
_RANDOM = "the graph run eagerly does not, but it draws other random numbers"
_NO_REPLAY = "the graph could not be run eagerly to find the op"
_NAME = "a compiled graph"
_TWINS = kinds.Kind(_NAME, _NAME, pointwise=True)
_WHOLE = kinds.Kind(_NAME, _NAME)


@contextlib.contextmanager
def watched(watch: Watch) -> Iterator[None]:
    calls: weakref.WeakSet[_Call] = weakref.WeakSet()

    def call(graph: Graph, backend: str, compiled: Callable[..., Any], *args: Any) -> Any:
        __tracebackhide__ = True
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        in_transform = torch._C._functorch.peek_interpreter_stack() is not None
        checked = None
        if watch.sees_real_ops and not capturing and not in_transform:
            checked = watch.safely(_NAME, _Call, watch, graph, backend, [*args, *graph.attributes])
        with watch.in_compiled_code(True):
            outputs = compiled(*args)
        if checked:
            calls.add(checked)
            watch.safely(_NAME, checked.finish, outputs)
        return outputs

    def choose(backend: backends.Backend) -> backends.Backend:
        def compile_graph(gm: Any, inputs: list[Any], **options: Any) -> Any:
            graph = watch.safely(_NAME, Graph, gm)
            compiled = backend(gm, inputs, **options)
            # The watch sees each op of a graph that is run as it is.
            as_it_is = compiled is gm or getattr(compiled, "__self__", None) is gm
            if as_it_is or not graph or not callable(compiled):
                return compiled
            return functools.partial(call, graph, backends.name_of(backend), compiled)

        return wrappers.standing_for(backend, getattr(backend, "__name__", backends.name_of(backend)), compile_graph)

    with contextlib.ExitStack() as stack:
        # Code compiled earlier has no wrapper, and later tests must not get ours.
        configs.forget_compiled_code()
        stack.callback(configs.forget_compiled_code)
        stack.callback(backends.intercept(choose))
        try:
            yield
        finally:
            for each in list(calls):
                each.release()


class _Call:
    """What it takes to run one call of a graph again. It is held until that call's backward pass."""

    def __init__(self, watch: Watch, graph: Graph, backend: str, args: list[Any]) -> None:
        self._watch, self._graph, self._ledger = watch, graph, watch.tracker.ledger
        self._backend = backend
        self._site, self._first_node = sites.here(None), sites.next_number()
        self._grad_enabled = torch.is_grad_enabled()
        self._autocast = tensors.autocasts(readings.DEVICES)
        self._gradients: dict[int, Any] = {}
        self._written = [
            (each, tensors.version(each), site)
            for index, site in graph.written.items()
            for each in tensors.among(args[index])
        ]
        with undispatched():
            self._random = tensors.random_state()
            saved = dict(zip(graph.written, self._copies([args[index] for index in graph.written]), strict=True))
        # Compiled autograd empties the lists that it is given.
        self._args: list[Any] | None = [
            saved.get(index, tensors.each(lambda t: t, each)) for index, each in enumerate(args)
        ]
        self._versions = [tensors.version(each) for each in tensors.among(self._args)]

    def finish(self, outputs: Any) -> None:
        written, self._written = self._written, []
        self._watch.tracker.time += 1
        self._watch.tracker.forward.note(_NAME)
        with undispatched():
            for tensor, before, site in written:
                if tensors.version(tensor) != before and readings.tensors_in(tensor):
                    self._watch.writes.note(tensor, site or self._site, before)
        made = autograd.nodes(tensors.among(outputs), lambda node: node._sequence_nr() >= self._first_node)
        nodes = [node for node in made if type(node).__name__ == COMPILED_NODE]
        self._check(
            [*tensors.among(outputs), *(tensor for tensor, _, _ in written)], nodes[0] if nodes else None, False
        )
        if not nodes:
            self.release()
            return
        for index, output in enumerate(tensors.among(outputs)):
            if output.grad_fn is not None and output.grad_fn._sequence_nr() >= self._first_node:
                output.grad_fn.register_prehook(functools.partial(self._keep, index, output.output_nr))
        nodes[0].register_hook(self._after_backward)

    def release(self) -> None:
        self._args, self._gradients = None, {}

    def _keep(self, index: int, position: int, gradients: tuple[Any, ...]) -> None:
        if self._args is not None and gradients[position] is not None:
            self._gradients[index] = gradients[position]

    def _after_backward(self, gradients: tuple[Any, ...], incoming: tuple[Any, ...]) -> None:
        if self._watch.sees_real_ops:
            self._watch.safely(_NAME, self._check, tensors.among(gradients), sites.running_node(), True)
        self._gradients = {}
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self.release()

    def _check(self, results: list[Any], node: Any, backward: bool) -> None:
        tracker, given = self._watch.tracker, list(self._gradients.values()) if backward else self._args
        with undispatched():
            bad = any(map(readings.is_bad, readings.tensors_in(results)))
            # A graph may only say whether a value that it was given is finite.
            verdicts = not backward and any(each.dtype is torch.bool for each in results)
            if not bad and not (verdicts and self._ledger.known(readings.tensors_in(given))):
                for origin in self._ledger.known(readings.tensors_in(given)):
                    origin.dropped = True
                for tensor in readings.tensors_in(results):
                    self._ledger.clear(tensor)
                return
            earlier = self._ledger.origins([given, self._args])
        twins, reason = self._watch.safely(_NAME, self._replay, backward) or (None, _NO_REPLAY)

        def make(step: Step, output: Any, made: Any, value: str, source: Origin | None) -> Origin:
            detail = f"the backend is {self._backend}"
            return self._ledger.new(
                Nature.MADE, self._site, value=value, backward=backward, compiled=reason, detail=detail
            )

        with undispatched():
            for index, result in enumerate(results):
                if twins is None:
                    step = Step(None, _WHOLE, {"": given})
                else:
                    # A backend orders its gradients in its own way.
                    own = [each for each in twins if each.shape == result.shape] if backward else twins[index]
                    step = Step(None, _TWINS, {"": own})
                tracker.after(step, result, make)
            origins = self._ledger.origins(results)
            for origin in origins:
                origin.dropped = False
                if node is not None and origin not in earlier:
                    origin.node, origin.graph = node._sequence_nr(), []
            if backward:
                tracker.passes.draw(origins)

    def _replay(self, backward: bool) -> tuple[list[Any], str] | None:
        """The eager counterparts of the results, and what it means if those are finite."""
        if self._args is None or not self._graph.may_repeat:
            return None
        if self._versions != [tensors.version(each) for each in tensors.among(self._args)]:
            return None
        with undispatched():
            args, incoming = self._copies(self._args), self._copies(self._gradients)
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            stack.enter_context(self._watch.alone())
            stack.enter_context(self._ledger.on_trial())
            stack.enter_context(self._watch.in_compiled_code(True))
            stack.enter_context(tensors.drawing_from(self._random))
            stack.enter_context(self._watch.tracker.forward.apart())
            stack.enter_context(torch.set_grad_enabled(self._grad_enabled))
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
            # A checkpoint around the call counts what is saved.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda each: each))
            with self._watch.in_compiled_code(False):
                results = self._graph.run(args, self._autocast, incoming if backward else None)
            return results, _RANDOM if tensors.drew_since(self._random) else ALONE

    def _copies(self, tree: Any) -> Any:
        copies = tensors.copies(tree)
        for original, copy in zip(readings.tensors_in(tree), readings.tensors_in(copies), strict=True):
            if marks := self._ledger.marks(original):
                self._ledger.write(copy, marks.labels)
        return copies
