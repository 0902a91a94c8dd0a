"""Replays a device's events: how much each allocation site held over time, and at the peak."""

from __future__ import annotations

import collections
import itertools
from dataclasses import dataclass

from . import sites
from .sites import Site
from .snapshots import FREES, Device

COLUMNS = 500
MOST_BANDS = 9
EARLIER = Site(None, None, "allocated before these events")


@dataclass
class Timeline:
    """A step is an allocation or a free. Step 0 is the state before the first."""

    steps: int
    peak: int
    peak_step: int
    at_peak: list[tuple[Site, int]]
    """Largest first."""
    bands: list[Site]
    columns: list[tuple[int, list[int]]]
    """A step, and the bytes of each band and then of all other sites. A column shows its stretch's highest step."""
    failures: list[tuple[int, int]]
    """The step and the size of each request that failed."""
    seconds: float | None


def of(device: Device) -> Timeline:
    held, changes, failures = _replay(device)
    totals = list(itertools.accumulate((delta for _, delta in changes), initial=sum(held.values())))
    peak = max(totals)
    peak_step = totals.index(peak)
    width = -(-len(totals) // COLUMNS)
    stretches = (totals[start : start + width] for start in range(0, len(totals), width))
    shown = sorted({0, len(changes), *(n * width + each.index(max(each)) for n, each in enumerate(stretches))})
    # Sites are ranked by area, which one pass gives: each change counts for the steps that follow it.
    area = collections.Counter({site: count * len(totals) for site, count in held.items()})
    at_peak = collections.Counter(held)
    for step, (site, delta) in enumerate(changes, 1):
        area[site] += delta * (len(totals) - step)
        if step <= peak_step:
            at_peak[site] += delta
    ranked = (site for pair in itertools.zip_longest(_largest(at_peak), _largest(area)) for site in pair if site)
    bands = sorted(list(dict.fromkeys(ranked))[:MOST_BANDS], key=lambda site: (site != EARLIER, -area[site]))
    columns = []
    for before, step in itertools.pairwise([0, *shown]):
        for site, delta in changes[before:step]:
            held[site] += delta
        heights = [held[site] for site in bands]
        columns.append((step, [*heights, totals[step] - sum(heights)]))
    first, last = (device.events[end].get("time_us") if device.events else None for end in (0, -1))
    seconds = (last - first) / 1e6 if first and last else None
    return Timeline(len(changes), peak, peak_step, (+at_peak).most_common(), bands, columns, failures, seconds)


def _largest(counts: collections.Counter[Site]) -> list[Site]:
    return [site for site, count in counts.most_common(MOST_BANDS) if count > 0]


def _replay(device: Device) -> tuple[dict[Site, int], list[tuple[Site, int]], list[tuple[int, int]]]:
    """The bytes of each site before the first event, each later change, and the failed requests."""
    held: dict[Site, int] = collections.defaultdict(int)
    changes: list[tuple[Site, int]] = []
    failures = []
    live: dict[int, Site] = {}
    awaited: set[int] = set()
    site_of = sites.reader()
    for event in device.events:
        if (action := event["action"]) == "alloc":
            site = live[event["addr"]] = site_of(event.get("frames", ()))
            awaited.discard(event["addr"])
            changes.append((site, int(event["size"])))
        # A free comes as two events, unless the recorder was told to skip one kind.
        elif action in FREES and event["addr"] not in awaited:
            awaited.add(event["addr"])
            if (site := live.pop(event["addr"], EARLIER)) is EARLIER:
                held[EARLIER] += int(event["size"])
            changes.append((site, -int(event["size"])))
        elif action == "oom":
            failures.append((len(changes), int(event["size"])))
    for block in device.blocks():
        if block.address not in live:
            site = site_of(block.frames)
            held[site if site.is_known else EARLIER] += block.size
    return held, changes, failures
