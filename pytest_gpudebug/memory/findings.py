"""The verdict's words for the blocks that a peak, a leak or a shortage is about."""

from __future__ import annotations

from collections.abc import Sequence

from ..diagnosis.finding import Finding
from ..failures import relative
from ..quantities import size
from . import analysis, holders, sites
from .holders import Group, Holding, Owner
from .sites import Site

_SUBSYSTEM = "memory"


def of(cause: str, summary: str, shown: Sequence[Holding], root: str, test: Owner, site: Site | None = None) -> Finding:
    """Without a site, the line is the one that allocated the most of `shown`."""
    groups = holders.notable(shown)
    site = site or (groups[0].first.site if groups else sites.UNKNOWN)
    file = site.file and relative(site.file, root)
    return Finding(cause, summary, _SUBSYSTEM, file=file, line=site.line, notes=notes(groups, root, test))


def notes(groups: Sequence[Group], root: str, test: Owner) -> list[str]:
    return [f"{size(each.size)}: {analysis.describe(each, root, test)}" for each in groups]
