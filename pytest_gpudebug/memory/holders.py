"""What keeps a block alive, as plain data: nothing here refers to a tensor."""

from __future__ import annotations

import collections
import enum
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..quantities import plural, size
from . import sites
from .sites import Site
from .snapshots import Block

Key = tuple[str, int]
"""A device and an address."""

WORKSPACE, COMPILE_CACHE = "cuBLAS workspace", "cache of torch.compile or of a CUDA graph"
_ELSEWHERE = "older than the test and in no variable of the project"
_COMPILING = re.compile(r"torch.(?:_dynamo.convert_frame|_inductor.(?:compile_fx|cudagraph_trees)|cuda.graphs)\.py$")


class Root(enum.StrEnum):
    """Where a chain of references starts."""

    LOCAL = "local"
    GLOBAL = "global"
    FIXTURE = "fixture"
    TRACEBACK = "traceback"
    COMPILER = "compiler"
    PYTEST = "pytest"
    NONE = "none"
    """No variable leads to it: a value in the middle of an expression, garbage, or something that C code holds."""


class Link(NamedTuple):
    """One reference in a chain. The chains of one walk share their beginnings."""

    before: Link | None
    name: str
    type: str
    role: str
    """What the tensors at or below it are: parameter, buffer, gradient, optimizer state, saved for backward."""
    root: Root
    scope: str
    """Whose variable the first link is."""
    family: str
    """The name up to its first index. Tensors of one family are listed together."""

    @property
    def first(self) -> Link:
        link = self
        while link.before:
            link = link.before
        return link


class Holder(NamedTuple):
    """A storage, by the first tensor that was found to use it."""

    link: Link
    size: int
    shape: tuple[int, ...]
    dtype: str
    shown: int
    """The bytes that this tensor shows of it."""

    @property
    def name(self) -> str:
        return self.link.name

    @property
    def chain(self) -> list[str]:
        links: list[Link] = []
        link: Link | None = self.link
        while link:
            links.append(link)
            link = link.before
        links.reverse()
        steps = (each.name.removeprefix(each.before.name) if each.before else each.name for each in links)
        return [f"{step} ({each.type})" for step, each in zip(steps, links, strict=True)]


Index = dict[Key, Holder]


class Test(NamedTuple):
    nodeid: str
    path: str
    name: str


@dataclass(eq=False)
class Owner:
    """The test or wider fixture during which a block was allocated."""

    name: str
    test: Test | None = None
    """For a fixture, the test that it was set up for."""
    fixture: str | None = None
    uses: Collection[str] = ()
    """A test's fixtures."""
    held: dict[str, int] = field(default_factory=dict)
    peaks: dict[str, int] = field(default_factory=dict)
    """By device: the bytes that it has, and the most that it had at once."""
    at_peak: dict[str, list[Block]] = field(default_factory=dict)
    """By CUDA's history, less any workspace. Some are missing if that has lost events."""
    incomplete_devices: set[str] = field(default_factory=set)
    """The devices whose peak is only a lower bound."""


class Holding(NamedTuple):
    """A block in use, with all that is known of it."""

    block: Block
    site: Site
    holder: Holder | None
    owner: Owner | None
    use: str = ""
    """What torch keeps it for, if that is none of the test's doing."""

    def is_left_by_other_than(self, test: Owner) -> bool:
        owner = self.owner
        return owner is not None and owner.test not in (None, test.test) and owner.fixture not in test.uses


@dataclass
class Group:
    """Blocks from one site that one variable holds in the same role. The first is the largest."""

    members: list[Holding]
    size: int

    @property
    def first(self) -> Holding:
        return self.members[0]

    @property
    def name(self) -> str:
        holder, more = self.first.holder, len(self.members) - 1
        if holder is None:
            return f"{plural(more + 1, 'block')}, {self.first.use or 'not attributed'}"
        return holder.name + f" and {more:,} more" * bool(more)

    @property
    def details(self) -> list[str]:
        if (holder := self.first.holder) is None:
            return []
        view = f"a view of {size(holder.size)}" * (holder.shown * 2 <= holder.size)
        parts = f"{holder.dtype}{list(holder.shape)}", view, holder.link.role, holder.link.scope
        return [part for part in parts if part]

    def callers(self) -> list[tuple[Site, int]]:
        """The three whose calls allocated most, with the bytes."""
        stacks = {id(each.block.frames): each.block.frames for each in self.members}
        found = {key: sites.caller(frames, self.first.site) for key, frames in stacks.items()}
        counts: collections.Counter[Site] = collections.Counter()
        for each in self.members:
            if site := found[id(each.block.frames)]:
                counts[site] += each.block.size
        return counts.most_common(3)


def join(
    blocks: Iterable[Block],
    index: Mapping[Key, Holder],
    owners: Mapping[Key, Owner],
    workspaces: Collection[int],
    sought: Collection[Key] | None = None,
) -> list[Holding]:
    """`sought` is given if the whole heap was searched only for those."""
    found, site_of = [], sites.reader()
    for block in blocks:
        holder = index.get(key := block[:2])
        use = _use(block, holder, workspaces) if holder or sought is None or key in sought else _ELSEWHERE
        found.append(Holding(block, site_of(block.frames), holder, owners.get(key), use))
    return found


def _use(block: Block, holder: Holder | None, workspaces: Collection[int]) -> str:
    if holder and holder.link.root is not Root.NONE:
        return COMPILE_CACHE * (holder.link.root is Root.COMPILER)
    if not holder and block.size in workspaces and block.device != "cpu":
        return WORKSPACE
    return COMPILE_CACHE * (block.in_graph_pool or any(_COMPILING.search(each["filename"]) for each in block.frames))


def grouped(holdings: Iterable[Holding]) -> list[Group]:
    """Largest first."""
    found = collections.defaultdict(list)
    for each in holdings:
        link = each.holder and each.holder.link
        found[
            each.block.device, each.site, each.owner, (link.family, link.role, link.scope) if link else each.use
        ].append(each)
    groups = (Group(sorted(each, key=_largest_first), total(each)) for each in found.values())
    return sorted(groups, key=lambda group: -group.size)


def _largest_first(holding: Holding) -> tuple[int, int, str]:
    name = holding.holder.name if holding.holder else ""
    return -holding.block.size, len(name), name


def notable(holdings: Iterable[Holding], most: int = 3) -> list[Group]:
    """The largest groups, less those that are too small beside the first to be worth a line."""
    groups = grouped(holdings)[:most]
    return [each for each in groups if each.size * 100 >= groups[0].size]


def total(holdings: Iterable[Holding]) -> int:
    return sum(each.block.size for each in holdings)
