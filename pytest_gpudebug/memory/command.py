"""`gpudebug memory`: the analysis of anyone's snapshot."""

from __future__ import annotations

import json
from pathlib import Path

from ..report.text import printable
from . import host, page, snapshots
from .analysis import Analysis

# A snapshot takes some 10 times its file's size once it is loaded, and one of tiny events up to 40 times.
_MOST_GROWTH, _ALLOWANCE = 100, 2**29


def examine(path: Path, as_json: bool, html: Path | None) -> str:
    """Raises SnapshotError or OSError."""
    if html and html.exists() and not _is_our_page(html):
        raise FileExistsError(0, "it exists, and is not a page of gpudebug's", str(html))
    # One wrong byte can make the unpickler fill a table of 64 GiB.
    with host.growing_at_most(_ALLOWANCE + _MOST_GROWTH * path.stat().st_size):
        loaded = snapshots.load(path)
    with snapshots.checked():
        state = Analysis([loaded])
        text = json.dumps(state.facts(), indent=1) if as_json else printable(str(state))
    if html:
        html.write_text(page.render(state, path.name), encoding="utf-8")
    return text + f"\n\npage: {html}" * bool(html and not as_json)


def _is_our_page(path: Path) -> bool:
    with path.open(errors="replace") as file:
        return file.read(len(page.START)) in ("", page.START)
