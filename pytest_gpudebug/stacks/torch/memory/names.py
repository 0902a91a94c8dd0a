"""Turns the path by which a walk reached an object into an expression that a person can find in the source."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import re
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .... import redaction
from ....memory.holders import Link, Root
from . import roots
from .roots import Rank, Start

_LONGEST = 160
_DYNAMOS = ("__compiled_fn", "__resume_at", "__builtins_dict__")
_ROOTS = {Rank.COMPILER: Root.COMPILER, Rank.RUNNER: Root.PYTEST}
_SCOPES = {
    Root.GLOBAL: "global",
    Root.COMPILER: "a cache of torch.compile's",
    Root.PYTEST: "kept by pytest or a plugin",
}
_NATIVE_FIELDS = {
    *("__defaults__", "__kwdefaults__", "__class__", "__self__"),
    *("__traceback__", "__cause__", "__context__", "args", "tb_next"),
}
_UNSAID = ("__closure__", "tb_next")
_NATIVE = (types.MemberDescriptorType, types.GetSetDescriptorType)
_CONTAINERS = (list, tuple, dict, collections.deque, collections.OrderedDict, collections.defaultdict)
_new: Callable[[tuple[Any, ...]], Link] = functools.partial(tuple.__new__, Link)
_type_name: Callable[[type], str] = vars(type)["__name__"].__get__
_OPTIMIZER = torch.optim.Optimizer
_CACHED = type(functools.cache(len))
_SHOWN_AS_KEYS = (str, int, float, bool, type(None), torch.dtype, torch.device, torch.Size)
_INDEX = re.compile(r"\[|\.\d|\.<(?!closure)")


def is_dynamos(name: object) -> bool:
    """Dynamo installs what it compiles among the user's globals."""
    return type(name) is str and name.startswith(_DYNAMOS)


def type_of(value: object) -> str:
    return _type_name(type(value))


def attributes(value: object) -> dict[str, Any]:
    """An instance's own dict, without asking its class."""
    for base in type(value).__mro__:
        if isinstance(field := vars(base).get("__dict__"), _NATIVE):
            with contextlib.suppress(AttributeError, TypeError):
                return found if type(found := field.__get__(value)) is dict else {}
    return {}


class Trail:
    """The walk notes only each object's parent. Names are worked out afterwards, for the few paths that matter."""

    def __init__(self) -> None:
        self.parents: dict[int, Any] = {}
        self._given: dict[int, tuple[str, str, Any]] = {}
        """With the object itself, which may be a wrapper that nothing else keeps."""
        self._links: dict[int, Link] = {}
        self._starts: dict[int, Start] = {}
        self._labels: dict[int, dict[int, Any]] = {}

    @functools.cached_property
    def _secrets(self) -> re.Pattern[str]:
        return redaction.compile_secret_pattern()

    def start(self, start: Start) -> None:
        self.parents[id(start.value)], self._starts[id(start.value)] = None, start

    def add(self, parent: Any, label: str, child: Any, role: str) -> None:
        self.parents[id(child)], self._given[id(child)] = parent, (label, role, child)

    def links(self, values: Iterable[Any]) -> Iterator[Link]:
        """As `link`. The tensors of one list or dict differ only in their label, so the first is a pattern."""
        parents, given, known = self.parents, self._given, self._links
        for _, together in itertools.groupby(values, lambda value: id(parents[id(value)])):
            first, *others = together
            yield (pattern := self.link(first))
            if not others:
                continue
            parent, kind = parents[id(first)], type(first)
            before, _, *rest = pattern
            is_plain = type(parent) in _CONTAINERS and before is known.get(id(parent)) and id(first) not in given
            if not (before and is_plain and pattern.family == before.family and len(before.name) < _LONGEST // 2):
                yield from map(self.link, others)
                continue
            name, label = before.name, self._label
            for each in others:
                yield _new((before, name + label(parent, each), *rest)) if type(each) is kind else self.link(each)

    def link(self, value: Any) -> Link:
        path, links = [], self._links
        while (link := links.get(id(value))) is None:
            if (parent := self.parents[id(value)]) is None or _is_globals(value):
                link = links[id(value)] = self._first(value)
                break
            path.append(value)
            value = parent
        for child in reversed(path):
            link = links[id(child)] = self._following(link, value, child)
            value = child
        return link

    def _first(self, value: Any) -> Link:
        if (start := self._starts.get(id(value))) and not _is_globals(value):
            return Link(None, start.name, type_of(value), _role(value, ""), start.root, start.scope, start.name)
        name, root = str(value.get("__name__")), _ROOTS.get(roots.rank_of(value), Root.GLOBAL)
        return Link(None, name, "module", "", root, _SCOPES[root], name)

    def _following(self, link: Link, parent: Any, child: Any) -> Link:
        _, name, _, role, root, scope, family = link
        if given := self._given.get(id(child)):
            label, role = given[0], given[1] or role
        else:
            label = self._label(parent, child)
            if type(parent) not in _CONTAINERS or label == ".state" or is_dynamos(label[1:]):
                if label == ".state" and any(_is(each, _OPTIMIZER) for each in (parent, self.parents[id(parent)])):
                    role = "optimizer state"
                if label.startswith(".<local ") and self._is_in_traceback(parent):
                    local = label.removeprefix(".<local ")[:-1]
                    scope = f"local of {parent.f_code.co_name}, in a traceback{_kept_by(link)}"
                    return Link(link, local, type_of(child), _role(child, ""), Root.TRACEBACK, scope, local)
                root, scope = _passing(parent, label, root, scope)
        if not label:
            kind = type_of(child) if type(parent) is types.CellType else link.type
            return _new((link.before, name, kind, _role(child, role), root, scope, family))
        whole = name + label
        if len(whole) > _LONGEST:
            whole = f"{whole[: _LONGEST // 2]}...{whole[-_LONGEST // 2 + 3 :]}"
        # A module's members are one family, whatever they are called.
        if family == name and not given and not _INDEX.match(label):
            family = whole
        return _new((link, whole, type_of(child), _role(child, role), root, scope, family))

    def _is_in_traceback(self, frame: Any) -> bool:
        is_suspended = type(self.parents[id(frame)]) in (types.GeneratorType, types.CoroutineType)
        return type(frame) is types.FrameType and not is_suspended and _rank(frame) < Rank.RUNNER

    def _label(self, parent: Any, child: Any) -> str:
        """Empty for a step that the source does not show, such as from an instance to its dict."""
        if (labels := self._labels.get(id(parent))) is None:
            labels = self._labels[id(parent)] = self._labels_in(parent)
        if type(label := labels.get(id(child))) is int:
            return f"[{label}]"
        if type(label) is tuple:
            return f"[{self._key(label[0], parent)}]"
        return f".<{'cache' if type(parent) is _CACHED else type_of(child)}>" if label is None else str(label)

    def _labels_in(self, value: Any) -> dict[int, Any]:
        """By id: a label, an index, or a key in a tuple. Most of the last two are never shown."""
        above = self.parents[id(value)]
        labels: dict[int, Any] = {}
        if _is(value, dict):
            items = list(dict.items(value))
            is_member = type(above) not in _CONTAINERS and (_is(above, type) or attributes(above) is value)
            if is_member or _is_globals(value):
                return {id(each): f".{name}" if type(name) is str else (name,) for name, each in items}
            labels = {id(key): ".<key>" for key, _ in items} | {id(each): (key,) for key, each in items}
        elif _is(value, tuple) and _is(above, types.FunctionType) and above.__closure__ is value:
            return {
                id(cell): f".<closure {name}>" for name, cell in zip(above.__code__.co_freevars, value, strict=True)
            }
        elif base := next((each for each in (list, tuple, collections.deque) if _is(value, each)), None):
            members = list(base.__iter__(value))
            fields = [f".{name}" for name in vars(type(value)).get("_fields", ())]
            labels = dict(zip(map(id, members), fields or range(len(members)), strict=False))
        elif frame := _frame_of(value):
            named = {id(each): f".<local {name}>" for name, each in _cells_and_locals(value, frame).items()}
            return {id(frame): "", id(frame.f_back): "", **named}
        return labels if type(value) in _CONTAINERS else labels | _fields(value)

    def _key(self, key: Any, table: Any) -> str:
        # An optimizer's state is by parameter.
        if type(key) is not str and _is(key, torch.Tensor) and self.parents.get(id(key), table) is not table:
            return self.link(key).name
        return _shown(key, self._secrets)


def _is(value: object, kind: type) -> bool:
    # `isinstance` would ask a proxy for its `__class__`.
    return issubclass(type(value), kind)


def _is_globals(value: Any) -> bool:
    return type(value) is dict and "__name__" in value and "__spec__" in value


def _role(value: object, role: str) -> str:
    return "parameter" if _is_parameter(type(value)) else role


_is_parameter = functools.partial(type.__subclasscheck__, torch.nn.Parameter)


def _passing(parent: Any, label: str, root: Root, scope: str) -> tuple[Root, str]:
    """Whose a chain is, once it has gone through `parent`."""
    if _is(parent, BaseException):
        return Root.TRACEBACK, scope
    if _is(parent, torch.nn.Module) or type_of(parent) == "ExceptionInfo":
        return root, scope
    new = Root.COMPILER if is_dynamos(label[1:]) else _ROOTS.get(_rank(parent))
    return (new, _SCOPES[new]) if new else (root, scope)


def _rank(value: Any) -> Rank:
    if type(value) is types.FunctionType:
        return roots.rank_of(value.__globals__)
    return roots.rank_of(value.f_globals) if type(value) is types.FrameType else roots.rank_of_class(type(value))


def _kept_by(link: Link) -> str:
    if link.scope == _SCOPES[Root.PYTEST]:
        return " that pytest or a plugin keeps"
    keeper = re.split(r"\.(?:__traceback__|__cause__|__context__|_excinfo|tb_|f_back|<local)", link.name)[0]
    if link.first.root is Root.NONE:
        return " that is being handled or not yet collected"
    if keeper.startswith("sys.last_"):
        return " that pytest keeps of the last failure"
    return f" that {keeper} keeps"


def _frame_of(value: Any) -> types.FrameType | None:
    if type(value) is types.GeneratorType:
        return value.gi_frame
    if type(value) is types.CoroutineType:
        return value.cr_frame
    return value if type(value) is types.FrameType else None


def _cells_and_locals(value: Any, frame: types.FrameType) -> dict[str, Any]:
    """A local that an inner function uses lies in a cell, which is what the frame refers to."""
    found = roots.locals_of(frame)
    cells: dict[int, Any] = {}
    for cell in (each for each in gc.get_referents(value) if type(each) is types.CellType):
        cells |= {id(content): cell for content in gc.get_referents(cell)}
    return {name: cells.get(id(each), each) for name, each in found.items()}


def _fields(value: Any) -> dict[int, str]:
    """Attributes, slots, and the fields of built-in types that can be read without running any code."""
    if type(value) is types.CellType:
        return dict.fromkeys(map(id, gc.get_referents(value)), "")
    if _is(value, type):
        return {id(each): "" for each in gc.get_referents(value) if type(each) is dict}
    labels = {}
    for base in type(value).__mro__:
        for name, field in vars(base).items():
            if type(field) is types.MemberDescriptorType or (name in _NATIVE_FIELDS and isinstance(field, _NATIVE)):
                with contextlib.suppress(AttributeError, TypeError):
                    labels[id(field.__get__(value))] = "" if name in _UNSAID else f".{name}"
    own = attributes(value)
    return labels | {id(each): f".{name}" for name, each in own.items() if type(name) is str} | {id(own): ""}


def _shown(key: Any, secrets: re.Pattern[str]) -> str:
    """A cache may be keyed by the token with which a model was fetched."""
    if type(key) in _SHOWN_AS_KEYS and not (type(key) is str and secrets.search(key)):
        return text if len(text := repr(key)) <= 60 else text[:57] + "..."
    if base := next((each for each in (tuple, list) if _is(key, each)), None):
        parts = [(each, _shown(each, secrets)) for each in itertools.islice(base.__iter__(key), 6)]
        return ", ".join(f"({text})" if type(each) is tuple else text for each, text in parts) or "()"
    return f"<{type_of(key)}>"
