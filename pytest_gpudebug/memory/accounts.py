"""One test's account of memory: opened at its set-up, checked against its budgets, and closed after its teardown."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from .. import cases, failures
from ..diagnosis.finding import Finding
from ..evidence import Evidence
from ..quantities import over, size
from ..stacks import runner
from ..stacks.torch.memory import recording, roots
from ..stacks.torch.memory.roots import Rank, Start
from . import analysis, files, findings, holders, host, leaks, shortage
from .analysis import Analysis
from .fixtures import Fixtures
from .holders import Holding, Owner, Root, Test
from .shortage import Refusal

_IN_THE_FACTS = 10
# A library may run out of memory on purpose many times, to find a batch size or an algorithm.
_MOST_REFUSALS_EXAMINED = 8
_GROWTH_FOR_ANOTHER_LOOK = 1.25


class Account:
    def __init__(self, evidence: Evidence, fixtures: Fixtures) -> None:
        item, settings = evidence.item, evidence.settings
        self._evidence, self._fixtures, self._root = evidence, fixtures, str(item.config.rootpath)
        self._test = self._current = Owner(item.nodeid, Test(item.nodeid, str(item.path), cases.name_of(item)))
        self._limit, self._max_leak = settings["limit"], settings["max_leak"]
        self._refusals = 0
        self._refused: tuple[Refusal, Analysis | None] | None = None
        self._over_limit: Analysis | None = None
        self._is_filed = False
        self._stack = contextlib.ExitStack()
        kinds = recording.usual_kinds()
        has_budget = self._limit is not None or self._max_leak is not None
        # The last failure's tensors are freed during this test.
        self._search = leaks.Search(self._test, item, fixtures, exact=has_budget or hasattr(sys, "last_value"))
        if has_budget:
            kinds = ("cpu", "cuda")
            if settings["device"] != "cpu" and (reason := recording.why_blind()):
                raise RuntimeError(f"{reason}, so torch counts no CUDA memory for a budget to be checked against")
        kinds = kinds if settings["device"] == "auto" else (settings["device"],)
        self._stack.enter_context(recording.on(kinds, settings["max_events"]))
        self._stack.enter_context(recording.listening(self._note_refusal, self._note_limit, self._limit))
        recording.switch(self._test)

    def stop(self) -> None:
        self._stack.close()

    @contextlib.contextmanager
    def lent_to(self, fixture: str) -> Iterator[None]:
        before, self._current = self._current, Owner(f"the fixture {fixture}", self._test.test, fixture)
        self._quietly(recording.switch, self._current)
        try:
            yield
        finally:
            self._current = before
            self._quietly(recording.switch, before)

    def explain(self, error: BaseException) -> None:
        if self._is_filed:
            return
        cause = failures.out_of_memory(error)
        self._test.uses = runner.fixtures_used_by(self._evidence.item)
        refusal, state = self._refused if cause and self._refused and _names(cause, self._refused[0]) else (None, None)
        state = state or self._analyse(*roots.in_traceback(error), of_all=cause is not None)
        if refusal:
            finding = shortage.explain(refusal, state, self._test, str(cause))
            self._evidence.blame(finding)
            self._file(state, finding.summary)
        else:
            everything = self._judged([each for device in state.holdings.values() for each in device])
            # What earlier tests left is of interest only if memory has run out.
            shown = [each for each in everything if cause or self._is_concerned_with(each)]
            for line in findings.notes(holders.notable(shown), self._root, self._test):
                self._evidence.note(line)
            self._file(state, str(failures.Failure.from_exception(error, "call")))

    def check_peak(self) -> Finding | None:
        if self._limit is None:
            return None
        device, peak = self._highest(self._peaks())
        if peak <= self._limit:
            return None
        summary = f"the test had {over(peak, self._limit, f'at once on {device}, over limit=')}"
        state = self._over_limit or self._analyse()
        self._file(state, summary)
        own = [each for each in state.holdings.get(device, ()) if each.owner is self._test]
        if self._over_limit and own:
            return self._finding("peak", summary, [each for each in own if each.use != holders.WORKSPACE])
        # Its tensors are gone, and only the history can tell where they came from.
        return self._finding("peak", summary, holders.join(self._test.at_peak.get(device, ()), {}, {}, ()))

    def close(self) -> Finding | None:
        evidence = self._evidence
        passed = not evidence.failed and evidence.gathered.outcome not in ("skipped", "xfailed")
        left, peaks = self._search.leaks(passed), self._peaks()
        devices = {name: {"peak": peaks[name], "retained": holders.total(_on(name, left))} for name in sorted(peaks)}
        (device, peak), left = self._highest(peaks), self._judged(left)
        retained, groups = holders.total(left), holders.notable(left, _IN_THE_FACTS)
        listed = [
            {**analysis.group_facts(each, self._root), "text": analysis.describe(each, self._root, self._test)}
            for each in groups
        ]
        facts = {"device": device, "peak": peak, "retained": retained, "devices": devices, "holders": listed}
        limitation = recording.get_limitation(self._test, device)
        evidence.facts["memory"] = {**facts, "is_lower_bound": bool(limitation), **evidence.facts.get("memory", {})}
        evidence.gathered.notes.insert(0, f"peak {size(peak)} on {device}, retained {size(retained)}")
        if limitation:
            evidence.note(f"these figures are a lower bound: {limitation}")
        if problem := recording.problem():
            evidence.note(f"CUDA memory was not counted: {problem}")
        evidence.keep()
        if not passed or self._max_leak is None or retained <= self._max_leak:
            return None
        words = over(retained, self._max_leak, f"behind on {groups[0].first.block.device}, over max_leak=")
        finding = self._finding("leak", f"the test leaves {words}", left)
        finding.notes += [f"held through {' -> '.join(listed[0]['chain'])}"] * (len(listed[0]["chain"]) > 1)
        self._file(self._analyse(), finding.summary)
        return finding

    def _is_concerned_with(self, holding: Holding) -> bool:
        is_named = holding.holder is not None or holding.owner is self._test
        return is_named and not holding.is_left_by_other_than(self._test)

    def _is_judged(self, device: str) -> bool:
        """A test that uses a GPU is judged by that, and not by the CPU tensors that it compares with."""
        return (device != "cpu") == any(name != "cpu" for name in self._test.peaks)

    def _judged(self, holdings: list[Holding]) -> list[Holding]:
        return [each for each in holdings if self._is_judged(each.block.device)]

    def _peaks(self) -> dict[str, int]:
        """Less the workspaces, which only the first test to use cuBLAS pays for."""
        workspaces, test = self._search.workspaces(), self._test
        net = {name: peak - sum(b.size for b in workspaces if b.device == name) for name, peak in test.peaks.items()}
        return {name: max(peak, sum(b.size for b in test.at_peak.get(name, ()))) for name, peak in net.items()}

    def _highest(self, peaks: dict[str, int]) -> tuple[str, int]:
        unused = "cpu" if "cpu" in recording.kinds() else "cuda:0"
        judged = [each for each in peaks.items() if self._is_judged(each[0])]
        return max(judged, key=lambda each: each[1], default=(unused, 0))

    def _finding(self, cause: str, summary: str, holdings: list[Holding]) -> Finding:
        return findings.of(cause, summary, holdings, self._root, self._test)

    def _analyse(self, *first: Start, of_all: bool = False) -> Analysis:
        """`of_all`: also of what pytest and libraries keep of earlier tests, which takes ten times as long."""
        starts = [*first, *roots.running(), *self._fixtures.starts(self._evidence.item)]
        return recording.analyse(starts, self._root, only_for=None if of_all else self._test)

    def _file(self, state: Analysis, verdict: str) -> None:
        self._is_filed = True
        if state.devices:
            with host.limits_lifted():
                self._evidence.facts.setdefault("memory", {})["at_failure"] = state.facts(_IN_THE_FACTS)
                files.write(state, self._evidence.folder(), self._test.name, verdict)

    def _note_refusal(self, refusal: Refusal) -> None:
        """Before the stack unwinds. Past the most, the failure's traceback has to do."""
        self._refusals += 1
        self._test.peaks.setdefault(refusal.device, 0)
        is_examined = self._refusals <= _MOST_REFUSALS_EXAMINED
        self._refused = refusal, self._quietly(lambda: self._analyse(of_all=True)) if is_examined else None

    def _note_limit(self, kind: str, op: Any, tensor: Any) -> None:
        """The holders are gone when the test ends, so they are noted now, and again if the memory keeps growing."""
        if self._current is not self._test or (kind == "cpu" and not self._is_judged(kind)):
            return
        recording.raise_limit(kind, _GROWTH_FOR_ANOTHER_LOOK)
        newest = Start(f"the result of {op}", tensor, Root.LOCAL, "", Rank.INDIRECT)
        self._over_limit = self._quietly(self._analyse, newest) or self._over_limit

    def _quietly(self, action: Any, *args: Any) -> Any:
        """Inside the test's own code, where no fault of ours may show."""
        try:
            return action(*args)
        except Exception as error:
            self._evidence.note(f"gpudebug could not examine the memory: {error!r}")
            return None


def _on(device: str, holdings: list[Holding]) -> list[Holding]:
    return [each for each in holdings if each.block.device == device]


def _names(error: BaseException, refusal: Refusal) -> bool:
    """Whether the error is the allocator's on that device. NumPy or cuBLAS may fail after a refusal that was caught."""
    return ("DefaultCPUAllocator" if refusal.device == "cpu" else "Tried to allocate") in str(error)
