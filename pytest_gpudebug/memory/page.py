"""An analysis as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from ..quantities import plural, size
from ..report.page_evidence import START as START
from ..report.text import printable
from . import analysis, charts, snapshots
from .analysis import Analysis
from .holders import Group
from .sites import Site
from .snapshots import Device

_MOST_ROWS = 30


def render(state: Analysis, title: str, verdict: str = "") -> str:
    """With a `verdict`, the snapshot is of a failure."""
    with snapshots.checked():
        sections = [part for device in state.devices for part in _section(state, device, bool(verdict))]
    parts = [
        START,
        '<meta name="viewport" content="width=device-width">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"<title>{escape(title)}</title><style>{Path(__file__).with_suffix('.css').read_text()}</style>",
        f"<h1>{escape(title)}</h1>" + f'<p class="verdict">{escape(verdict)}</p>' * bool(verdict),
        *(sections or [f"<p>{state}</p>"]),
    ]
    return printable("\n".join(parts)) + "\n"


def _section(state: Analysis, device: Device, failed: bool) -> Iterator[str]:
    totals, line, groups = state.totals[device.name], state.timelines[device.name], state.groups[device.name]
    colour, caches = charts.colours(line), device.name != "cpu"
    figures = {
        "allocated": totals["allocated"],
        "peak": totals["peak"] if line.steps else None,
        "reserved": totals["reserved"] if caches else None,
        "free within reserved": totals["reserved"] - totals["allocated"] if caches else None,
        "largest free block": totals["largest_cached"] if caches else None,
        "not attributed": totals.get("unattributed"),
    }
    tiles = (
        f"<div><dt>{name}</dt><dd>{size(count)}</dd></div>" for name, count in figures.items() if count is not None
    )
    yield f"<h2>{device.name}</h2><dl>{''.join(tiles)}</dl><h3>Over time</h3>"
    if line.steps:
        yield charts.timeline(line, failed) + _legend(state, device, colour)
    else:
        yield "<p>The snapshot has no history of allocations.</p>"
    yield "<h3>In use</h3>"
    rows = [_row(state, group, colour) for group in groups[:_MOST_ROWS]]
    if rest := groups[_MOST_ROWS:]:
        rows.append([size(sum(each.size for each in rest)), f"in {len(rest):,} more", ""])
    yield (
        _table(["size", "held by" if state.has_names else "blocks", "allocated at"], rows)
        if rows
        else "<p>Nothing.</p>"
    )
    if device.segments:
        what = "the pale parts are free" if caches else "on the CPU each storage is one"
        count = plural(len(device.segments), "segment")
        yield f"<h3>Segments</h3><p>{count} to scale; {what}. Point at one for more.</p>"
        yield charts.segment_map(device, state.holdings[device.name], colour)


def _legend(state: Analysis, device: Device, colour: Callable[[Site], str]) -> str:
    line = state.timelines[device.name]
    at_peak: collections.Counter[str] = collections.Counter()
    for site, count in line.at_peak:
        at_peak[colour(site)] += count
    names = {colour(site): _site(state, site, colour) for site in line.bands}
    if any(heights[-1] for _, heights in line.columns):
        names[charts.OTHER] = f'<i class="{charts.OTHER}"></i>all other sites'
    rows = ([size(at_peak[shade]), names[shade]] for shade in sorted(names, key=lambda shade: -at_peak[shade]))
    return _table(["at the peak", "allocated at"], rows)


def _row(state: Analysis, group: Group, colour: Callable[[Site], str]) -> list[str]:
    first = group.first
    who = escape(group.name if state.has_names else plural(len(group.members), "block"))
    if first.holder:
        links = "".join(f"<li>{escape(link)}</li>" for link in analysis.chain(first.holder))
        details = f'<span class="soft">{escape(", ".join(group.details))}</span>'
        who = f"<details><summary><code>{who}</code> {details}</summary><ol>{links}</ol></details>"
    notes = [f"{size(count)} for {caller.short}" for caller, count in group.callers()]
    notes += [f"in {first.owner.name}"] if first.owner and first.owner.name else []
    more = "".join(f'<div class="soft">{escape(note)}</div>' for note in notes)
    return [size(group.size), who, _site(state, first.site, colour) + more]


def _site(state: Analysis, site: Site, colour: Callable[[Site], str]) -> str:
    whole = escape(analysis.place(site, state.root))
    return f'<span title="{whole}"><i class="{colour(site)}"></i>{escape(site.short)}</span>'


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return f'<tr><{tag} class="number">{cells[0]}' + "".join(f"<{tag}>{cell}" for cell in cells[1:])

    return f"<table>{row('th', heads)}{''.join(row('td', cells) for cells in rows)}</table>"
