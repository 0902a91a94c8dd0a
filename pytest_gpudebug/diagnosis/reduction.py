"""Finds a script that fails, and makes it smaller one step at a time."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from ..stacks.torch.ops import rarity
from ..stacks.torch.reducing.programs import THREADS, Program, Recipe
from .attempts import Attempts, Script

_FEW_ELEMENTS = 4096
# Longer than a vector register and no multiple of one, so that a kernel keeps its main loop and its tail.
_SMALL_SIZE = 17


class Reduction:
    """`site` is the guilty line. Every script keeps an op of it, so that none drifts to another fault."""

    def __init__(self, attempts: Attempts, program: Program, site: str, op: str | None) -> None:
        self._attempts, self._program = attempts, program
        statements = [each for each in program.statements if not each.unpacks]
        guilty = [each for each in statements if site in each.sites]
        self._guilty = {each.name for each in guilty}
        stem = (op or "").removeprefix("aten.").partition(".")[0].removesuffix("_backward").strip("_")
        named = [each for each in guilty if stem and stem in each.op] or guilty or statements[-1:]
        likeliest = sorted(named, key=lambda each: rarity(each.op))[-1:]
        distances = self._distances([each.name for each in likeliest])
        self._nearest = sorted((each.name for each in statements), key=lambda name: distances.get(name, math.inf))

    def first(self, whole: Recipe, thorough: bool) -> Script | None:
        """Ever more of the ops around the guilty one. Small graphs compile fast, and most faults need few ops."""
        total = len(self._nearest)
        counts = [3**power for power in range(total) if 2 * 3**power <= total] if thorough else []
        recipes = [whole.but(keep=tuple(self._nearest[:count])) for count in (*counts, total) if count]
        return self._first_of(recipes, None)

    def smaller(self, script: Script) -> Iterator[Script]:
        """Each step that still fails, from the largest gain to the least."""
        self._best = script
        yield from self._one_of(*({"calls": calls} for calls in _fewer_calls(script.recipe.calls)))
        yield from self._fewer(
            "keep", lambda keep: bool(self._guilty.intersection(keep) or (keep and not self._guilty))
        )
        yield from self._bypass()
        yield from self._plainer()
        yield from self._shrink()
        yield from self._seed()

    def _distances(self, starts: list[str]) -> dict[str, int]:
        links = collections.defaultdict(list)
        for statement in self._program.statements:
            for use in statement.uses:
                links[use].append(statement.name)
                links[statement.name].append(use)
        distances, queue = dict.fromkeys(starts, 0), collections.deque(starts)
        while queue:
            name = queue.popleft()
            for other in links[name]:
                if other not in distances:
                    distances[other] = distances[name] + 1
                    queue.append(other)
        return distances

    def _first_of(self, recipes: Sequence[Recipe], like: Script | None) -> Script | None:
        for index, recipe in enumerate(recipes):
            self._attempts.expect(*recipes[index : index + 2])
            if script := self._attempts.run(recipe, like):
                return script
        return None

    def _one_of(self, *changes: Mapping[str, object]) -> Iterator[Script]:
        recipes = dict.fromkeys(self._best.recipe.but(**change) for change in changes)
        if script := self._first_of([each for each in recipes if each != self._best.recipe], self._best):
            self._best = script
            yield script

    def _fewer(self, part: str, allowed: Callable[[tuple[str, ...]], bool] = lambda rest: True) -> Iterator[Script]:
        """Drop stretches of one of the recipe's lists from its end, and halve them until they are single items."""
        width = len(getattr(self._best.recipe, part))
        while width:
            end = len(getattr(self._best.recipe, part))
            while end > 0:
                items = getattr(self._best.recipe, part)
                cuts = {items[: max(stop - width, 0)] + items[stop:]: stop - width for stop in range(end, 0, -width)}
                yield from self._one_of(*({part: rest} for rest in cuts if allowed(rest)))
                end = cuts.get(getattr(self._best.recipe, part), 0)
            width = min(math.ceil(width / 2), width - 1)

    def _bypass(self) -> Iterator[Script]:
        """An op between two that must meet cannot be cut out, but they may meet without it."""
        for statement in self._program.statements:
            recipe = self._best.recipe
            kept = [each for each in self._program.statements if each.name in recipe.keep]
            between = any(statement.name in each.uses for each in kept) and statement.like in recipe.keep
            if statement in kept and between and self._guilty & {*recipe.keep} - {*recipe.skip, statement.name}:
                yield from self._one_of({"skip": (*recipe.skip, statement.name)})

    def _plainer(self) -> Iterator[Script]:
        recipe = self._best.recipe
        plain: dict[str, object] = {"contexts": (), "dynamic": ""}
        if self._program.needs_grad and not recipe.backward:
            plain["needs_grad"] = False
        if any(each.contexts for each in self._program.statements if each.name in recipe.keep):
            plain["blocks"] = False
        # Which thread count a crash needs cannot be told from one run.
        threads = tuple(line for line in recipe.settings if line.startswith(THREADS) and recipe.repeats)
        yield from self._one_of({**plain, "settings": threads})
        for part, value in plain.items():
            yield from self._one_of({part: value})
        yield from self._fewer("settings", lambda rest: set(threads) <= set(rest))

    def _shrink(self) -> Iterator[Script]:
        def large() -> list[int]:
            shapes, done = self._best.shapes, dict(self._best.recipe.sizes)
            big = [shape for shape in shapes if math.prod(done.get(size, size) for size in shape) > _FEW_ELEMENTS]
            return sorted({size for shape in big for size in shape if size > 2 * _SMALL_SIZE} - done.keys())

        def without(sizes: Iterable[int]) -> dict[str, object]:
            done = self._best.recipe.sizes
            return {"sizes": (*done, *((size, _SMALL_SIZE + len(done) + n) for n, size in enumerate(sizes)))}

        # A smaller write out of bounds is less likely to be noticed.
        if not self._best.failure.corrupts_memory:
            yield from self._one_of(without(large()))
            for size in reversed(large()):
                yield from self._one_of(without({size} & set(large())))

    def _seed(self) -> Iterator[Script]:
        sizes = self._best.seedable
        yield from self._one_of({"seeded": tuple(sizes)})
        for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if name not in self._best.recipe.seeded:
                yield from self._one_of({"seeded": tuple(n for n in sizes if n in (*self._best.recipe.seeded, name))})


def _fewer_calls(calls: tuple[str, ...]) -> list[tuple[str, ...]]:
    return [calls[-1:], *[(calls[0], calls[-1])] * (len(calls) > 2)]
