"""Walks the heap from named variables outwards, and indexes each storage by the first tensor that uses it."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from ....memory.holders import Holder, Index, Key, Root
from ....memory.snapshots import gc_paused
from .. import engine
from ..subclasses import handles_ops
from . import names, roots, storages
from .roots import Rank, Start

_ATOMS = (str, bytes, int, float, bool, complex, type(None), types.CodeType, types.GetSetDescriptorType)
_MEMBERS = (("_parameters", "parameter"), ("_buffers", "buffer"), ("_modules", ""))
_FAILURES = (BaseException, types.TracebackType)
_DESCRIPTION = [operator.attrgetter(name) for name in ("shape", "dtype", "nbytes")]
_grad_fn = operator.attrgetter("grad_fn")
_NAMELESS = "no variable leads to it"

Visit = Callable[[Any], None]


def index(
    starts: Iterable[Start], wanted: Collection[Key] | None = None, last: Rank = Rank.REST, whole_project: bool = False
) -> Index:
    """With `wanted`, the walk ends when it has found those. It follows no chain of a rank past `last`.

    `whole_project`: it first indexes all that the project's variables hold, wanted or not.
    """
    with gc_paused(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        walk = _Walk(wanted, whole_project)
        try:
            walk.run(list(starts), last)
            return walk.holders()
        finally:
            walk.close()


class _Walk:
    """Reads objects only through the collector and through torch, so that none of the user's code runs."""

    def __init__(self, wanted: Collection[Key] | None, whole_project: bool) -> None:
        self._missing = None if wanted is None else set(wanted)
        self._takes_all = whole_project or wanted is None
        self._is_in_project = whole_project
        self._trail = names.Trail()
        self._parents = self._trail.parents
        self._found: dict[Key, Any] = {}
        self._sizes: list[int] = []
        self._unmet = _census() if wanted is None else set()
        self._tensors: list[Any] = []
        self._next: list[Any] = []
        self._later: dict[Rank, list[tuple[Visit, Any]]] = {rank: [] for rank in Rank}
        self._visits: dict[int, Visit | None] = {id(kind): None for kind in _ATOMS}
        self._saved_by: Callable[[Any], list[str]] = functools.cache(engine.saved_by)

    def run(self, starts: list[Start], last: Rank) -> None:
        modules = collections.defaultdict(list)
        for namespace in roots.namespaces():
            self._parents[id(namespace)] = None
            modules[roots.rank_of(namespace)].append(namespace)
        for namespace in modules[Rank.PROJECT]:
            for name, value in list(namespace.items()):
                if names.is_dynamos(name) and id(value) not in self._parents:
                    self._parents[id(value)] = namespace
                    self._later[Rank.COMPILER].append((self._next.append, value))
        for rank in (rank for rank in Rank if rank <= last and not (rank and self._is_done())):
            for _, together in itertools.groupby((each for each in starts if each.rank is rank), lambda s: s.scope):
                self._start(together)
            self._next += modules[rank]
            self._drain(rank)
            self._is_in_project &= rank < Rank.INDIRECT
        if last is Rank.REST and not self._is_done():
            self._start_at_the_rest()

    def holders(self) -> Index:
        values = list(self._found.values())
        try:
            described = [list(map(getter, values)) for getter in _DESCRIPTION]
        except (AttributeError, RuntimeError):
            described = [*map(list, zip(*map(_describe, values, self._sizes), strict=True))]
        shapes, dtypes, shown = described
        dtype_names = {each: str(each).removeprefix("torch.") for each in set(dtypes)}
        links = self._trail.links(values)
        rows = zip(links, self._sizes, map(tuple, shapes), map(dtype_names.get, dtypes), shown, strict=True)
        # Several times faster than the class's own constructor.
        return dict(zip(self._found, map(functools.partial(tuple.__new__, Holder), rows), strict=True))

    def close(self) -> None:
        """It refers to itself and to every tensor, so it must not wait for a collection."""
        self._parents.clear()
        vars(self._trail).clear()
        vars(self).clear()

    def _is_done(self) -> bool:
        if self._missing is not None:
            return not (self._missing or self._is_in_project)
        # An autograd graph may yet hold tensors that have no Python object.
        return not (self._unmet or self._next or self._tensors or self._later[Rank.INDIRECT])

    def _start(self, starts: Iterable[Start]) -> None:
        for start in starts:
            if id(start.value) not in self._parents and (visit := self._visit_for(type(start.value))):
                self._trail.start(start)
                visit(start.value)
        self._flood()

    def _start_at_the_rest(self) -> None:
        """Garbage, values in the middle of an expression, and what only C code refers to."""
        for fields in (vars(self), vars(self._trail)):
            self._parents.update(dict.fromkeys(map(id, (fields, *fields.values()))))
        # A storage has a Python object only because it was asked for, so that is no holder.
        seen, storage = self._parents, torch.UntypedStorage
        rest = [each for each in gc.get_objects() if id(each) not in seen and type(each) is not storage]
        referred = set(map(id, gc.get_referents(*rest)))
        failures = [each for each in rest if issubclass(type(each), _FAILURES)]
        # Those that nothing refers to come before those in cycles, and a tensor by itself needs no walk.
        tops = [each for each in rest if id(each) not in referred]
        for values in (failures, [each for each in tops if id(each) in self._unmet], tops, rest):
            unseen = (each for each in values if id(each) not in self._parents)
            self._start(Start(f"<{names.type_of(each)}>", each, Root.NONE, _NAMELESS) for each in unseen)
            self._drain(Rank.REST)
            if self._is_done():
                return

    def _drain(self, last: Rank) -> None:
        self._flood()
        while rank := next((each for each in Rank if each <= last and self._later[each]), None):
            if self._is_done():
                return
            waiting, self._later[rank] = self._later[rank], []
            for visit, value in waiting:
                visit(value)
            self._flood()

    def _flood(self) -> None:
        """The hot loop: once for each reference on the heap."""
        parents, visits, referents = self._parents, self._visits, gc.get_referents
        while (self._next or self._tensors) and not self._is_done():
            level = self._next.copy()
            self._next.clear()
            for parent in level:
                # The collector goes through a list backwards.
                for child in parent if type(parent) is list else referents(parent):
                    try:
                        visit = visits[id(type(child))]
                    except KeyError:
                        visit = self._visit_for(type(child))
                    if visit and (key := id(child)) not in parents:
                        parents[key] = parent
                        visit(child)
            while self._tensors:
                self._note_tensors()

    def _visit_for(self, kind: type) -> Visit | None:
        if id(kind) not in self._visits:
            self._visits[id(kind)] = self._choose_visit(kind)
        return self._visits[id(kind)]

    def _choose_visit(self, kind: type) -> Visit | None:
        rank, plain = roots.rank_of_class(kind), self._next.append

        def later(rank: Rank, visit: Visit = plain) -> Visit:
            return lambda value: self._later[rank].append((visit, value))

        # Not `issubclass`, which asks a metaclass.
        bases = set(map(id, kind.__mro__))
        if id(torch._C.TensorBase) in bases:
            return plain if handles_ops(kind) else self._tensors.append
        for base, visit in (
            (torch.UntypedStorage, self._visit_storage),
            (torch.nn.Module, self._visit_module),
            (torch.optim.Optimizer, later(Rank.INDIRECT)),
            (torch._C._FunctionBase, later(Rank.INDIRECT, self._visit_node)),
            (getattr(sys.modules.get("numpy"), "ndarray", None), self._visit_array),
            (types.FunctionType, self._visit_function),
            (type, self._visit_class),
            (types.FrameType, self._visit_frame),
            *((each, later(Rank.TRACEBACK)) for each in _FAILURES),
        ):
            if id(base) in bases:
                return visit
        if type(vars(kind).get("next_functions")) is types.GetSetDescriptorType:
            return later(Rank.INDIRECT, self._visit_node)
        # What `pytest.raises` gives is the test's own to keep.
        return later(rank) if rank > Rank.LIBRARY and kind.__name__ != "ExceptionInfo" else plain

    def _reach(self, parent: Any, label: str, child: Any, role: str = "") -> None:
        """By a reference that the collector cannot see, or one that has a better name than the collector's path."""
        if id(child) not in self._parents and (visit := self._visit_for(type(child))):
            self._trail.add(parent, label, child, role)
            visit(child)

    def _note_tensors(self) -> None:
        """All those of one level of the walk together, which lets most of the work be done in C."""
        tensors = self._tensors.copy()
        self._tensors.clear()
        self._unmet.difference_update(map(id, tensors))
        self._note(storages.keyed(tensors))
        # Most refer to nothing but their class.
        self._next += tensors if len(gc.get_referents(*tensors)) > len(tensors) else ()
        try:
            nodes = list(map(_grad_fn, tensors))
        except RuntimeError:
            nodes = list(map(_grad_fn_if_any, tensors))
        for tensor, node in zip(tensors, nodes, strict=True):
            if node is not None:
                self._reach(tensor, ".grad_fn", node)
            # torch warns of any other tensor's.
            if (tensor.retains_grad or (node is None and tensor.is_leaf)) and (gradient := tensor.grad) is not None:
                self._reach(tensor, ".grad", gradient, "gradient")

    def _note(self, keyed: Iterable[tuple[Key, Any, Any]]) -> None:
        found, sizes, missing, takes_all = self._found, self._sizes, self._missing or set(), self._takes_all
        for key, value, storage in keyed:
            if key not in found and key[1] and (takes_all or key in missing):
                missing.discard(key)
                found[key] = value
                sizes.append(storage.nbytes())

    def _visit_storage(self, storage: Any) -> None:
        with contextlib.suppress(RuntimeError):
            self._note([((storages.device_of(storage), storage.data_ptr()), storage, storage)])

    def _visit_array(self, array: Any) -> None:
        self._reach(array, ".base", sys.modules["numpy"].ndarray.base.__get__(array))

    def _visit_module(self, module: Any) -> None:
        """All its members at once, so that a parameter is named by its module rather than by some list."""
        for members, role in _MEMBERS:
            if isinstance(table := names.attributes(module).get(members), dict):
                for name, member in list(table.items()):
                    self._reach(module, f".{name}", member, role)
        self._next.append(module)

    def _visit_function(self, function: Any) -> None:
        if (rank := roots.rank_of(function.__globals__)) <= Rank.LIBRARY:
            self._next.append(function)
        else:
            self._reach(function, "", getattr(function, "__wrapped__", None))
            self._later[rank].append((self._next.append, function))

    def _visit_frame(self, frame: types.FrameType) -> None:
        # Every traceback leads on to pytest's own frames, and from there to all that pytest has.
        is_runners = roots.rank_of(frame.f_globals) is Rank.RUNNER
        self._later[Rank.REST if is_runners else Rank.TRACEBACK].append((self._next.append, frame))

    def _visit_class(self, kind: type) -> None:
        if rank := roots.rank_of_class(kind):
            self._later[rank].append((self._next.append, kind))
        else:
            self._next.append(kind)

    def _visit_node(self, first: Any) -> None:
        """A whole autograd graph. The raw saved tensors are read, since unpacking one may run a checkpoint again."""
        nodes = [first]
        for node in nodes:
            self._next.append(node)
            with contextlib.suppress(RuntimeError):
                for following, _ in node.next_functions:
                    if following is not None and id(following) not in self._parents:
                        self._trail.add(first, f".<{type(following).__name__}>", following, "")
                        nodes.append(following)
            for attribute in self._saved_by(type(node)):
                with contextlib.suppress(RuntimeError, AttributeError):
                    saved, label = getattr(node, attribute), "." + attribute.removeprefix("_raw")
                    for number, each in enumerate(saved if isinstance(saved, tuple) else [saved]):
                        where = label + f"[{number}]" * isinstance(saved, tuple)
                        self._reach(node, where, each.data, "saved for backward")
            if type(node).__name__ == "AccumulateGrad":
                self._reach(node, ".variable", node.variable, "input of a graph")


def _census() -> set[int]:
    """The id of every tensor that has a Python object. Once it has met them all, a walk can leave out the rest."""
    kinds, waiting = set(), [torch._C.TensorBase]
    for kind in waiting:
        kinds |= {id(kind)} if issubclass(kind, torch.Tensor) and not handles_ops(kind) else set()
        waiting += type.__subclasses__(kind)
    everything = gc.get_objects()
    return set(map(id, itertools.compress(everything, map(kinds.__contains__, map(id, map(type, everything))))))


def _grad_fn_if_any(tensor: Any) -> Any:
    """A view may have been changed in a way that autograd cannot follow."""
    with contextlib.suppress(RuntimeError):
        return tensor.grad_fn


def _describe(value: Any, size: int) -> tuple[Any, Any, int]:
    """Also of a storage by itself, a sparse tensor or a nested one."""
    if getattr(value, "is_nested", True):
        return (), getattr(value, "dtype", "storage"), size
    return value.shape, value.dtype, value.nbytes if value.layout is torch.strided else size
