"""What a diagnosis has shown so far."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..trials.spec import Switches


@dataclass
class Finding:
    cause: str
    summary: str
    subsystem: str | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None
    module: str | None = None
    backward: bool = False
    part: str | None = None
    """What is at fault under other ops too: a pass, a pattern, or an op that this one is decomposed into."""
    confirmed: str | None = None
    """The counterfactual that a trial showed."""
    workaround: str | None = None
    notes: list[str] = field(default_factory=list)
    precision: dict[str, float | None] | None = None
    test: str | None = None
    """The earlier test that makes this one fail."""
    rank: int | None = None
    before: list[tuple[str, str]] = field(default_factory=list)
    """The path and name of each test that must run first for the failure to show."""
    proof: Switches | None = None
    """The trial that shows this cause in another test too: one that passes, or for `order` one that fails."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Plain data for report.json, by topic."""
    files: dict[str, bytes] = field(default_factory=dict)
    """Evidence that trials made, by name."""

    def joined(self, seen: Finding | None) -> Finding:
        """With what a mode saw in one run. That names the culprit only where trials have found none."""
        if seen is None or seen.summary in self.summary or seen.cause == self.cause == "cute":
            return self
        if self.cause not in ("not_compiler", "inconclusive"):
            return replace(self, notes=[*self.notes, seen.summary])
        cause = self.cause if self.cause == "not_compiler" else seen.cause
        notes, facts = [*seen.notes, self.summary, *self.notes], {**self.facts, **seen.facts}
        files, confirmed = {**self.files, **seen.files}, seen.confirmed or self.confirmed
        return replace(seen, cause=cause, notes=notes, facts=facts, files=files, confirmed=confirmed)
