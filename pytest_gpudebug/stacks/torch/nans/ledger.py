"""The origin of each non-finite element, kept by storage so that views share it and no tensor is held."""

from __future__ import annotations

import contextlib
import enum
import itertools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from . import readings
from .sites import Site

_SERIALS = 1 << 28
_SUSPECTS_KEPT = 1000


class Nature(enum.IntEnum):
    INTENDED = 1
    """An infinity that was written on purpose, as in a mask."""
    OUTSIDE = 2
    MADE = 3


@dataclass(eq=False)
class Origin:
    nature: Nature
    label: int
    """Greater for the origin that is more to blame: by nature, and then the earlier one."""
    site: Site
    value: str = "NaN"
    backward: bool = False
    in_own_backward: Site | None = None
    """The forward site, if `site` is in a backward function or hook that the user wrote."""
    module: str | None = None
    node: int | None = None
    """The number of its autograd node."""
    detail: str = ""
    source: Origin | None = None
    """The mask, or the value saved in the forward pass, that it was made from."""
    became_nan: Site | None = None
    entered: Site | None = None
    """Where a value from outside became a tensor. Its `site` is its first use."""
    graph: list[Any] = field(default_factory=list)
    compiled: str | None = None
    """Why a compiled graph is named in place of one of its ops."""
    unfilled: bool = False
    used: bool = False
    compared: bool = False
    examined: Site | None = None
    dropped: bool = False

    @property
    def key(self) -> tuple[object, ...]:
        return self.nature, self.site.op, self.site.place, self.backward

    @property
    def is_to_blame(self) -> bool:
        """A value from outside that is only compared is what the test expects."""
        return self.nature is Nature.MADE or (self.nature is Nature.OUTSIDE and (self.used or not self.compared))


class Marks(NamedTuple):
    """A tensor's labels at one moment: 0 where no NaN or Inf is, or in a boolean, where none had a say."""

    labels: Any
    nan: Any
    origins: list[Origin]


class _Entry(NamedTuple):
    origins: list[Origin]
    labels: Any = None
    """One for each element of the storage, unless a single origin accounts for all that are not finite."""


def strongest(origins: Iterable[Origin]) -> Origin | None:
    return max(origins, key=lambda origin: origin.label, default=None)


class Ledger:
    def __init__(self) -> None:
        self._entries: weakref.WeakKeyDictionary[Any, _Entry] = weakref.WeakKeyDictionary()
        self._origins: weakref.WeakValueDictionary[int, Origin] = weakref.WeakValueDictionary()
        self._suspects: dict[object, Origin] = {}
        self._serials = itertools.count(1)

    def __bool__(self) -> bool:
        return bool(self._entries)

    def new(self, nature: Nature, site: Site, **details: Any) -> Origin:
        origin = Origin(nature, nature * _SERIALS - next(self._serials) % _SERIALS, site, **details)
        self._origins[origin.label] = origin
        if nature is Nature.MADE and not site.in_assertion:
            origin.module = site.module
            earlier = self._suspects.get(origin.key)
            if (earlier.dropped or earlier.examined) if earlier else len(self._suspects) < _SUSPECTS_KEPT:
                self._suspects[origin.key] = origin
        return origin

    def survivors(self) -> list[Origin]:
        """What ops made and no later op removed, earliest first. A test that looks for a NaN expects it."""
        found = [each for each in self._suspects.values() if not each.dropped and not each.examined]
        return sorted(found, key=lambda origin: -origin.label)

    @contextlib.contextmanager
    def on_trial(self) -> Iterator[None]:
        """What is made inside has survived only if it is later found in one of the test's own tensors."""
        before = set(self._suspects.values())
        try:
            yield
        finally:
            for origin in set(self._suspects.values()) - before:
                origin.dropped = True

    def known(self, tensors: Iterable[Any]) -> list[Origin]:
        """Without reading values: the origins of anything in these tensors' storages."""
        entries = (self._entries.get(tensor.untyped_storage()) for tensor in tensors) if self._entries else ()
        return [origin for entry in entries if entry for origin in entry.origins]

    def named(self, labels: Any) -> list[Origin]:
        if not (greatest := int(labels.max())):
            return []
        alone = not ((labels != greatest) & (labels != 0)).any()
        found = [greatest] if alone else labels.unique().tolist()
        return [origin for label in found if (origin := self._origins.get(label))]

    def marks(self, tensor: Any) -> Marks | None:
        entry = self._entries.get(tensor.untyped_storage())
        stored = _view(entry.labels, tensor) if entry else None
        if not readings.is_float(tensor):
            origins = [] if stored is None else self.named(stored)
            return Marks(stored.clone(), None, origins) if stored is not None and origins else None
        if not readings.is_bad(tensor):
            return None
        values = readings.computable(tensor)
        bad, nan = ~values.isfinite(), values.isnan()
        if entry and stored is None and (only := strongest(entry.origins)):
            return Marks(bad.int() * only.label, nan, [only])
        labels = torch.zeros_like(bad, dtype=torch.int32) if stored is None else stored * bad
        if (unknown := bad & (labels == 0)).any():
            origin = self._from_outside(values, nan)
            labels.masked_fill_(unknown, origin.label)
            self.write(tensor, labels)
        return Marks(labels, nan, self.named(labels))

    def origins(self, value: Any) -> list[Origin]:
        found = (self.marks(tensor) for tensor in readings.tensors_in(value))
        return [origin for marks in found if marks for origin in marks.origins]

    def _from_outside(self, values: Any, nan: Any) -> Origin:
        if nan.any():
            return self.new(Nature.OUTSIDE, Site())
        is_mask = values.isinf().all() or ((values == 0) | (values == -torch.inf)).all()
        return self.new(Nature.INTENDED if is_mask else Nature.OUTSIDE, Site(), value="Inf")

    def write(self, tensor: Any, labels: Any) -> list[Origin]:
        storage, origins = tensor.untyped_storage(), self.named(labels)
        if _fills_storage(tensor) and len(origins) <= (1 if readings.is_float(tensor) else 0):
            self._entries[storage] = _Entry(origins)
            return origins
        old = self._entries.get(storage, _Entry([]))
        whole = old.labels
        # A tensor made under inference_mode cannot be written outside it.
        with torch.inference_mode():
            if _view(whole, tensor) is None:
                rest = strongest(old.origins) if readings.is_float(tensor) else None
                whole = labels.new_full([storage.nbytes() // tensor.element_size()], rest.label if rest else 0)
            # An expanded tensor cannot be written to, so write each of its elements once.
            once = tuple(slice(None if stride else 1) for stride in tensor.stride())
            _view(whole, tensor)[once].copy_(labels[once])
        self._entries[storage] = _Entry(self.named(whole), whole)
        return origins

    def claim(self, tensor: Any, origin: Origin) -> None:
        self._entries[tensor.untyped_storage()] = _Entry([origin])

    def clear(self, tensor: Any) -> None:
        """It has been overwritten with values that owe nothing to a NaN or Inf."""
        if self._entries and (entry := self._entries.get(tensor.untyped_storage())):
            if _fills_storage(tensor):
                del self._entries[tensor.untyped_storage()]
            elif entry.labels is not None:
                self.write(tensor, entry.labels.new_zeros(tensor.shape))

    def close(self) -> None:
        self._entries.clear()


def _fills_storage(tensor: Any) -> bool:
    return bool(tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes())


def _view(labels: Any, tensor: Any) -> Any:
    if labels is None or labels.numel() != tensor.untyped_storage().nbytes() // tensor.element_size():
        return None
    return labels.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
