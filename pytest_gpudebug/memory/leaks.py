"""Which of the blocks that outlive a test are its leaks. Each step runs only if the cheaper one left a doubt."""

from __future__ import annotations

import gc
import threading
import time
from collections.abc import Sequence

import pytest

from ..stacks.torch.memory import heap, recording, roots
from ..stacks.torch.memory.roots import Rank
from . import holders
from .fixtures import Fixtures
from .holders import Holding, Index, Owner, Root
from .snapshots import Block

# A shared model gets these once, however many tests use it.
_STATE = ("parameter", "buffer", "gradient", "optimizer state")
_IMPORTING = "<frozen importlib._bootstrap>"
_SECONDS_FOR_THREADS = 0.02


class Search:
    """`exact`: count a block also if the test freed as much as it left, which CUDA's counters do not show."""

    def __init__(self, test: Owner, item: pytest.Item, fixtures: Fixtures, exact: bool) -> None:
        self._test, self._item, self._fixtures, self._exact = test, item, fixtures, exact

    def leaks(self, passed: bool) -> list[Holding]:
        if recording.may_have_left(self._test) or self._exact:
            self._fixtures.drop_own(self._item)
        if recording.may_have_left(self._test):
            gc.collect(1)
        index = self._index(blocks := self._blocks(), Rank.INDIRECT)
        if not passed:
            # All else is the traceback's, which pytest and other plugins keep.
            blocks = [each for each in blocks if each.key in index]
        elif len(index) < len(blocks):
            # A pool's thread lets go of a result only after it has handed it over.
            time.sleep(_SECONDS_FOR_THREADS * (threading.active_count() > 1))
            gc.collect()
            index = self._index(blocks := self._blocks())
        factories = list(self._fixtures.wider_source()) if blocks else []
        return [each for each in holders.join(blocks, index, {}, recording.workspaces()) if _is_leak(each, factories)]

    def workspaces(self) -> list[Block]:
        """Those that cuBLAS made during the test. A tensor of the same size has a holder."""
        if not (sizes := recording.workspaces()):
            return []
        blocks = [each for each in self._blocks() if each.device != "cpu" and each.size in sizes]
        index = self._index(blocks)
        return [each for each in blocks if each.key not in index]

    def _blocks(self) -> list[Block]:
        recording.settle(self._exact)
        return recording.blocks_of(self._test)

    def _index(self, blocks: Sequence[Block], last: Rank = Rank.REST) -> Index:
        if not blocks:
            return {}
        return heap.index([*self._fixtures.starts(self._item), *roots.running()], {each.key for each in blocks}, last)


def _is_leak(holding: Holding, factories: list[tuple[str, range]]) -> bool:
    frames = holding.block.frames
    if holding.use or any(each["filename"] == _IMPORTING for each in frames):
        return False
    if holding.holder is None:
        return True
    link = holding.holder.link
    if link.root is Root.FIXTURE:
        on_demand = any(
            each["filename"] == file and each["line"] in lines for each in frames for file, lines in factories
        )
        return not (on_demand or link.role in _STATE)
    return Root.PYTEST not in (link.root, link.first.root)
