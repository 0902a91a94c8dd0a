"""Snapshots joined to the tensors that use their blocks. Every rendering is made from this."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from ..failures import relative
from ..quantities import plural, size
from . import holders, snapshots, timeline
from .holders import Group, Holder, Holding, Key, Owner
from .sites import Site
from .snapshots import Device
from .timeline import Timeline

MOST_GROUPS = 200
_IN_THE_TEXT = 15
_LINKS_AT_EACH_END = 5


class Analysis:
    """Without an index, as for another process's snapshot, blocks are known only by where they were allocated."""

    def __init__(
        self,
        given: Iterable[Any],
        index: Mapping[Key, Holder] | None = None,
        owners: Mapping[Key, Owner] | None = None,
        root: str = "",
        workspaces: Collection[int] = (),
        sought: Collection[Key] | None = None,
    ) -> None:
        self.has_names, self.root = index is not None, root
        self.snapshots: list[snapshots.Snapshot] = []
        self.devices: list[Device] = []
        for snapshot in given:
            found = snapshots.devices(snapshot)
            self.devices += found
            self.snapshots += [snapshots.as_dict(snapshot)] * bool(found)
        with snapshots.checked():
            self.holdings: dict[str, list[Holding]] = {
                each.name: holders.join(each.blocks(), index or {}, owners or {}, workspaces, sought)
                for each in self.devices
            }

    @functools.cached_property
    def groups(self) -> dict[str, list[Group]]:
        """By device, largest first."""
        with snapshots.checked():
            return {name: holders.grouped(each) for name, each in self.holdings.items()}

    @functools.cached_property
    def timelines(self) -> dict[str, Timeline]:
        with snapshots.checked():
            return {device.name: timeline.of(device) for device in self.devices}

    @functools.cached_property
    def totals(self) -> dict[str, dict[str, int]]:
        with snapshots.checked():
            return {device.name: self._totals(device) for device in self.devices}

    def _totals(self, device: Device) -> dict[str, int]:
        line = self.timelines[device.name]
        totals = {**device.totals(), "peak": line.peak, "steps": line.steps}
        nameless = holders.total(each for each in self.holdings[device.name] if not (each.holder or each.use))
        return {**totals, "unattributed": nameless} if self.has_names else totals

    def facts(self, most: int = MOST_GROUPS) -> dict[str, Any]:
        """Plain data, by device: its totals, and its largest holders."""
        return {
            device.name: {
                **self.totals[device.name],
                "holders": [group_facts(group, self.root) for group in self.groups[device.name][:most]],
            }
            for device in self.devices
        }

    def __str__(self) -> str:
        return "\n\n".join(map(self._describe, self.devices)) or "The snapshot holds no memory and no events."

    def _describe(self, device: Device) -> str:
        totals, groups, line = self.totals[device.name], self.groups[device.name], self.timelines[device.name]
        lines = [f"{device.name}: {summary(totals)}"]
        if unattributed := totals.get("unattributed"):
            lines.append(f"{size(unattributed)} could not be attributed: no tensor that Python can reach uses it")
        lines += [f"a request for {size(request)} failed" for _, request in line.failures[-3:]]
        lines += ["", "In use:"] * bool(groups)
        for group in groups[:_IN_THE_TEXT]:
            first, *more = self._about(group)
            lines += [f"{size(group.size):>11}  {first}", *(f"{'':>13}{each}" for each in more)]
        if rest := groups[_IN_THE_TEXT:]:
            lines.append(f"{size(sum(each.size for each in rest)):>11}  in {len(rest):,} more")
        if line.steps and line.peak > totals["allocated"]:
            lines += ["", f"At the peak of {size(line.peak)}:"]
            lines += [f"{size(count):>11}  {place(site, self.root)}" for site, count in line.at_peak[:5]]
        return "\n".join(lines)

    def _about(self, group: Group) -> Iterator[str]:
        site = group.first.site
        if self.has_names:
            yield describe(group, self.root)
        else:
            yield f"{plural(len(group.members), 'block')}: {site}{f' in {site.function}' * bool(site.file)}"
        if group.first.holder and len(links := chain(group.first.holder)) > 1:
            yield f"held through {' -> '.join(links)}"
        for caller, count in group.callers():
            yield f"{size(count)} for {place(caller, self.root)} in {caller.function}"


def summary(totals: Mapping[str, int]) -> str:
    words = f"{size(totals['allocated'])} allocated"
    if totals["reserved"] > totals["allocated"]:
        words += (
            f", {size(totals['reserved'] - totals['allocated'])} free, {size(totals['reserved'])} reserved in "
            f"{plural(totals['segments'], 'segment')}; the largest free block is {size(totals['largest_cached'])}"
        )
    return words + f"; peak {size(totals['peak'])} in {totals['steps']:,} allocations and frees" * bool(totals["steps"])


def place(site: Site, root: str) -> str:
    return f"{relative(site.file, root)}:{site.line}" if site.file and root else str(site)


def describe(group: Group, root: str, owner: Owner | None = None) -> str:
    """One line. Whose it is goes without saying for `owner`."""
    first = group.first
    details = f" ({', '.join(group.details)})" * bool(group.details)
    origin = f", allocated {'at' if first.site.file else 'by'} {place(first.site, root)}" * bool(first.block.frames)
    whose = f" in {first.owner.name}" if first.owner and first.owner.name and first.owner is not owner else ""
    return f"{group.name}{details}{origin}{whose}"


def chain(holder: Holder) -> list[str]:
    links, ends = holder.chain, _LINKS_AT_EACH_END
    return links if len(links) <= 2 * ends + 1 else [*links[:ends], f"{len(links) - 2 * ends} more", *links[-ends:]]


def group_facts(group: Group, root: str) -> dict[str, Any]:
    block, site, holder, owner, use = group.first
    named = holder and {
        "name": holder.name,
        "shape": list(holder.shape),
        "dtype": holder.dtype,
        "role": holder.link.role or None,
        "root": holder.link.root.value,
        "scope": holder.link.scope,
    }
    return {
        "device": block.device,
        "bytes": group.size,
        "count": len(group.members),
        "address": block.address,
        **(named or {"name": None}),
        "use": use or None,
        "file": relative(site.file, root) if site.file and root else site.file,
        "line": site.line,
        "function": site.function,
        "owner": (owner and owner.name) or None,
        "chain": chain(holder) if holder else [],
    }
