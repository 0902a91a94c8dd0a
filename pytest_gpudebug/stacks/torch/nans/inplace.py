"""Finds the op that overwrote a tensor that the backward pass needed."""

from __future__ import annotations

import collections
import re
import traceback
import weakref
from typing import Any, NamedTuple

from .. import engine
from . import autograd, readings, sites
from .sites import Site

_ERROR = re.compile(r"modified by an inplace operation.*?is at version (\d+); expected version (\d+)", re.DOTALL)
_SITES_KEPT = 16


class _Run(NamedTuple):
    """Writes from one line, by the versions that the tensor had before them."""

    site: Site
    first: int
    last: int
    number: int
    """Of the next autograd node at the time of the last."""
    tracked: bool
    through_view: bool


class Overwrite(NamedTuple):
    writer: Site
    through_view: bool
    saver: Site
    node: int
    graph: list[autograd.Row]


class Writes:
    def __init__(self) -> None:
        self._runs: weakref.WeakKeyDictionary[Any, collections.deque[_Run]] = weakref.WeakKeyDictionary()

    def note(self, tensor: Any, site: Site, version: int) -> None:
        runs = self._runs.setdefault(tensor.untyped_storage(), collections.deque(maxlen=_SITES_KEPT))
        first = runs.pop().first if runs and runs[-1].site[:2] == site[:2] and runs[-1].last < version else version
        runs.append(_Run(site, first, version, sites.next_number(), tensor.requires_grad, tensor._is_view()))

    def behind(self, error: BaseException, forward: sites.Forward) -> Overwrite | None:
        if not (versions := _ERROR.search(str(error))):
            return None
        tensors = autograd.roots(frame for frame, _ in traceback.walk_tb(error.__traceback__))
        # In the order in which the engine runs them.
        for node in sorted(autograd.nodes(tensors), key=lambda node: -node._sequence_nr()):
            for saved in _stale(node, versions):
                runs = self._runs.get(saved.untyped_storage(), ())
                fitting = [each for each in runs if each.first <= int(versions[2]) <= each.last]
                # A write through `.data` counts its versions apart, and is not one that autograd minds.
                if run := max(fitting, key=lambda each: (each.tracked, each.number), default=None):
                    graph = autograd.rows(tensors, forward)
                    return Overwrite(run.site, run.through_view, forward.of(node), node._sequence_nr(), graph)
        return None

    def close(self) -> None:
        self._runs.clear()


def is_overwrite(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_ERROR.search(str(error)))


def _stale(node: Any, versions: re.Match[str]) -> list[Any]:
    """The node's saved tensors that raise the test's error."""
    found = []
    for name in engine.saved_by(type(node)):
        saved = []
        try:
            raw = getattr(node, name)
            # To unpack through a hook could run a checkpoint again.
            plain = [each.data for each in (raw if isinstance(raw, tuple) else [raw]) if each and not each.unpack_hook]
            if saved := [each for each in readings.tensors_in(plain) if each._version == int(versions[1])]:
                getattr(node, "saved_tensors" if name == "_raw_saved_tensors" else name.removeprefix("_raw"))
        except RuntimeError as error:
            if versions[0] in str(error):
                found += [each for each in saved if f"{list(each.shape)}]" in versions[0]]
    return found
