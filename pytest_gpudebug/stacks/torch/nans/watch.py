"""The dispatch mode that shows every op to the tracker, and leaves what the op does alone."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ....failures import Failure
from .. import onlooker, profile_filter, tensors
from ..unobserved import undispatched, untraced
from . import kinds, readings, sites
from .flow import Step
from .inplace import Writes
from .tracker import Tracker

COMPILED_NODE = "CompiledFunctionBackward"


class Watch(onlooker.Onlooker):
    def __init__(self) -> None:
        super().__init__()
        self.tracker, self.writes = Tracker(), Writes()
        self.faults: dict[str | None, str] = {}
        """Why an op could not be followed."""
        self.is_open = True
        self._inside: dict[int, bool] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        try:
            with self.looking(), profile_filter.hide_mode_events(), self._follow_max_pool1d():
                yield
        finally:
            self.is_open = False
            self.tracker.ledger.close()
            self.writes.close()

    @contextlib.contextmanager
    def _follow_max_pool1d(self) -> Iterator[None]:
        """Without gradients, this composite op fills an empty tensor by itself, and no mode sees the write."""
        op = torch.ops.aten.max_pool1d.default

        @untraced
        def run_and_follow(*args: Any) -> Any:
            __tracebackhide__ = True
            with torch._C.DisableTorchFunction():
                result = op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)
                is_filled_directly = tensors.is_plain(result) and not result.requires_grad
            if is_filled_directly and self.sees_real_ops and not self._is_in_compiled_code():
                kind = kinds.of(op)
                with undispatched():
                    self.safely(kind.op, self.tracker.after, Step(op, kind, kind.bind(args, {})), result)
            return result

        library = torch.library.Library("aten", "IMPL")
        try:
            library.impl(op, run_and_follow, "AutogradCPU")
            yield
        finally:
            library._destroy()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        others = onlooker.restack(lambda modes: [self])
        try:
            yield
        finally:
            onlooker.restack(lambda modes: others)

    @property
    def sees_real_ops(self) -> bool:
        """Whether it is on in this thread, with no tracing going on."""
        modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
        return self.is_open and self in modes and not any(each.is_infra_mode() for each in modes)

    @contextlib.contextmanager
    def in_compiled_code(self, inside: bool) -> Iterator[None]:
        """Generated code reuses its buffers behind the dispatcher's back, so its few ops would mislead."""
        thread = threading.get_ident()
        before = self._inside.get(thread)
        self._inside[thread] = inside
        try:
            yield
        finally:
            del self._inside[thread]
            self._inside.update({} if before is None else {thread: before})

    def safely(self, op: str | None, action: Callable[..., Any], *args: Any) -> Any:
        """No fault of ours may change the test's outcome."""
        try:
            with torch._C.DisableTorchFunction(), profile_filter.pause_profiler():
                return action(*args)
        except Exception as error:
            self.faults.setdefault(op, str(Failure.from_exception(error, "call")))
            return None

    @untraced
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        # Only tracing and fake modes lie beneath this one.
        if torch._C._len_torch_dispatch_stack() or not self.is_open:
            return onlooker.run(op, args, kwargs)
        kind = kinds.of(op)
        self.tracker.forward.note(kind.op)
        if onlooker.is_for_subclass(types):
            return NotImplemented
        if kind.skipped or self._is_in_compiled_code():
            return onlooker.run(op, args, kwargs)
        if op is torch.ops.higher_order.cond:
            args = (args[0], *(functools.partial(self._branch, each) for each in args[1:3]), *args[3:])
            return op(*args, **kwargs)
        self.tracker.time += 1
        steps = self.safely(kind.op, self._before, op, kind, kind.bind(args, kwargs)) or []
        try:
            result = onlooker.run(op, args, kwargs)
        except Exception:
            for step in steps:
                self.safely(kind.op, self.tracker.refused, step)
            raise
        self.safely(kind.op, self._after, steps, result)
        return result

    def _branch(self, branch: Callable[..., Any], *args: Any) -> Any:
        with self.alone():
            return branch(*args)

    def _is_in_compiled_code(self) -> bool:
        if self._inside and (inside := self._inside.get(threading.get_ident())) is not None:
            return inside
        return type(sites.running_node()).__name__ == COMPILED_NODE

    def _before(self, op: Any, kind: kinds.Kind, arguments: dict[str, Any]) -> list[Step]:
        whole = Step(op, kind, arguments)
        if versioned := [each for each in whole.written if not each.is_inference()]:
            site = sites.here(kind.op)
            for tensor in versioned:
                self.writes.note(tensor, site, tensor._version)
        steps = whole.parts() if kind.on_lists else [whole]
        for step in steps if whole.written else ():
            self.tracker.before(step)
        return steps

    def _after(self, steps: list[Step], result: Any) -> None:
        for index, step in enumerate(steps):
            if step.arguments.get("non_blocking") and any(each.is_cuda for each in step.operands):
                torch.cuda.synchronize(next(each.device for each in step.operands if each.is_cuda))
            if step.kind.may_alias and _shares_storage(result, step):
                continue
            self.tracker.after(step, result[index] if step.kind.on_lists and result else result)


def _shares_storage(result: Any, step: Step) -> bool:
    pairs = zip(readings.tensors_in(result), step.operands, strict=False)
    return any(mine.untyped_storage() is theirs.untyped_storage() for mine, theirs in pairs)
