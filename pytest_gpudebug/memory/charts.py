"""The timeline and the map of segments, as SVG whose size does not grow with the snapshot's."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape

from ..quantities import plural, size
from .holders import Holding
from .sites import Site
from .snapshots import Device, Segment
from .timeline import EARLIER, MOST_BANDS, Timeline

OTHER = f"c{MOST_BANDS}"

_WIDTH, _HEIGHT = 1000, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 990, 40, 294
_ROWS, _ROW, _GAP, _NARROWEST = 16, 18, 3, 2.0


def colours(line: Timeline) -> Callable[[Site], str]:
    """A block with no stack is older than the events."""
    numbers = {site: f"c{number}" for number, site in enumerate(line.bands)}
    return lambda site: numbers.get(site) or numbers.get(site if site.is_known else EARLIER, OTHER)


def timeline(line: Timeline, failed: bool) -> str:
    """`failed`: the events end at a failure."""
    step = _round_step(line.peak)
    top = step * max(1, -(-line.peak // step))

    def x(at: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * at / (line.steps + 1), 1)

    def y(count: int) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * count / top, 1)

    parts = []
    for level in range(0, top + 1, step):
        parts.append(f'<line class="grid" x1="{_LEFT}" x2="{_RIGHT}" y1="{y(level)}" y2="{y(level)}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(level) + 4}" text-anchor="end">{size(level)}</text>')
    edges = [x(at) for at, _ in line.columns] + [_RIGHT]
    stacked = [list(itertools.accumulate(heights)) for _, heights in line.columns]
    names = [*(site.short for site in line.bands), "all other sites"]
    # Each band is drawn down to the axis, under the band below it, which halves the points.
    for band in reversed(range(len(names))):
        path = "".join(f"V{y(each[band])}H{right}" for each, right in zip(stacked, edges[1:], strict=True))
        colour = f"c{band}" if band < len(line.bands) else OTHER
        outline = f"M{_LEFT},{_BOTTOM}{path}V{_BOTTOM}Z"
        parts.append(f'<path class="part {colour}" d="{outline}"><title>{escape(names[band])}</title></path>')
    parts.append(_mark("", x(line.peak_step), 12, f"peak: {size(line.peak)}"))
    for at, request in line.failures[-1:]:
        parts.append(_mark("failure", x(at + 1), 29, f"no room for {size(request)}"))
    if failed and not line.failures:
        parts.append(_mark("failure", _RIGHT, 29, "failure"))
    over = f" over {line.seconds:.3g} s" if line.seconds else ""
    parts.append(f'<text x="{_LEFT}" y="{_HEIGHT - 8}">{line.steps:,} allocations and frees{over}, in order</text>')
    return _svg(parts, _HEIGHT, "Memory over time, by allocation site")


def segment_map(device: Device, holdings: Sequence[Holding], colour: Callable[[Site], str]) -> str:
    """Segments to scale, largest first, wrapped like words."""
    segments = sorted(device.segments, key=lambda each: -each.size)
    scale = _WIDTH / max(1, segments[0].size, sum(each.size for each in segments) / _ROWS)
    by_address = {each.block.address: each for each in holdings}
    drawn = [each for each in segments if each.size * scale >= _NARROWEST]
    boxes = [(each.size, _about(each), list(_stretches(each, by_address, colour, scale))) for each in drawn]
    boxes += _pooled(segments[len(drawn) :], by_address, colour, int(_WIDTH / scale))
    parts, left, top = [], 0.0, 1
    for length, about, stretches in boxes:
        width = max(1.0, length * scale)
        if left + width > _WIDTH + 0.5:
            left, top = 0.0, top + _ROW + _GAP
        parts.append(_box("segment", left, top, width, about))
        parts += [
            _box(f"part {c}", left + start * scale, top, count * scale, text) for start, count, c, text in stretches
        ]
        left += width + _GAP
    return _svg(parts, top + _ROW + 1, "The allocator's segments")


_Stretch = tuple[int, int, str, str]
"""An offset, a length, a colour and a description."""


def _stretches(
    segment: Segment, holdings: Mapping[int, Holding], colour: Callable[[Site], str], scale: float
) -> Iterator[_Stretch]:
    """Each block in use, but as one those that begin in the same pixel."""
    used = (holdings[each.address] for each in segment.blocks if each.address in holdings)
    for _, together in itertools.groupby(used, lambda each: int((each.block.address - segment.address) * scale)):
        members = list(together)
        largest = max(members, key=lambda each: each.block.size)
        name = f"{largest.holder.name}, " if largest.holder else ""
        more = f", and {plural(len(members) - 1, 'smaller block')}" * (len(members) > 1)
        text = f"{size(largest.block.size)}: {name}{largest.site.short}{more}"
        start = members[0].block.address - segment.address
        yield start, sum(each.block.rounded for each in members), colour(largest.site), text


def _pooled(
    segments: Sequence[Segment], holdings: Mapping[int, Holding], colour: Callable[[Site], str], longest: int
) -> Iterator[tuple[int, str, list[_Stretch]]]:
    """The segments that are too small to see, summed by colour."""
    counts: collections.Counter[str] = collections.Counter()
    for block in (block for each in segments for block in each.blocks):
        counts[colour(holdings[block.address].site) if block.address in holdings else ""] += block.rounded
    for shade, count in counts.most_common():
        text = f"{size(count)} {'in use' if shade else 'free'} in the {plural(len(segments), 'smallest segment')}"
        for start in range(0, count, longest):
            length = min(longest, count - start)
            yield length, text, [(0, length, shade, text)] * bool(shade)


def _about(segment: Segment) -> str:
    free = [each.rounded for each in segment.blocks if each.state == "inactive"]
    stream = f", stream {segment.stream}" * bool(segment.stream)
    return f"segment of {size(segment.size)} at {segment.address:#x}{stream}: {size(sum(free))} free"


def _box(classes: str, left: float, top: int, width: float, text: str) -> str:
    place = f'x="{left:.1f}" y="{top}" width="{max(width, 0.3):.1f}" height="{_ROW}"'
    return f'<rect class="{classes}" {place}><title>{escape(text)}</title></rect>'


def _mark(classes: str, x: float, y: int, text: str) -> str:
    side, anchor = (-5, "end") if x > _WIDTH / 2 else (5, "start")
    rule = f'<line x1="{x}" x2="{x}" y1="{y - 10}" y2="{_BOTTOM}"/>'
    return f'<g class="mark {classes}">{rule}<text x="{x + side}" y="{y}" text-anchor="{anchor}">{text}</text></g>'


def _round_step(peak: int) -> int:
    """A power of two that divides the axis into four to eight parts."""
    return 1 << max(0, (max(peak, 1) - 1).bit_length() - 3)


def _svg(parts: Sequence[str], height: int, label: str) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(label)}">{"".join(parts)}</svg>'
