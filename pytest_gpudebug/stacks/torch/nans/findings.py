"""Puts what the watch has seen into words."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ....diagnosis.finding import Finding
from ....evidence import Evidence, OverBudget
from ....locations import Frame
from ..unobserved import undispatched
from . import autograd, compiled, inplace, reach, readings
from .ledger import Nature, Origin, strongest
from .watch import Watch

_LISTED = 3


class Reporter:
    def __init__(self, evidence: Evidence, watch: Watch) -> None:
        self._evidence, self._watch, self._tracker = evidence, watch, watch.tracker
        self._at = evidence.at
        self._left: list[Origin] = []
        self._facts: dict[str, Any] = evidence.facts.setdefault("nan", {"origin": None, "survivors": []})

    def explain(self, error: BaseException) -> None:
        # A broken limit is its own cause, and after the teardown nothing is known any more.
        if isinstance(error, OverBudget) or not self._watch.is_open:
            return
        with undispatched():
            if inplace.is_overwrite(error):
                self._explain_overwrite(error)
            else:
                self._explain_values(error)
        for op, fault in list(self._watch.faults.items())[:_LISTED]:
            self._evidence.note(f"the nan mode could not follow {op}: {fault}")

    def check(self) -> Finding | None:
        """After a pass."""
        self._left = self._survivors()
        if not self._left or not self._evidence.settings["fail_on_nan"]:
            return None
        origin = self._left[0]
        self._draw(origin.graph, origin.node)
        finding = replace(self._finding(origin), **self._plain(_place(origin)))
        finding.notes.append("the test passed, but no op removed this value, and fail_on_nan is set")
        return finding

    def finish(self) -> None:
        # Not in `check`, since a unittest case is known to have failed only after that.
        for origin in () if self._evidence.failed else self._left:
            self._evidence.note(f"{self._summary(origin)}, and no op removed it")
            self._evidence.keep()

    def _explain_overwrite(self, error: BaseException) -> None:
        if not (found := self._watch.writes.behind(error, self._tracker.forward)):
            self._evidence.note("the op that modified the saved tensor was not seen")
            return
        writer, saver = found.writer, found.saver
        summary = f"{writer.op or 'compiled code called'}{self._at(writer.place)} modifies"
        summary += f"{', through a view,' * found.through_view} a tensor that the backward pass needs"
        finding = Finding("inplace", summary, op=writer.op, module=writer.module)
        finding.notes.append(f"it was saved by {saver.op}{self._at(saver.place)}")
        finding.notes.append("write to a clone, use the op's out-of-place form, or run the backward pass first")
        self._facts["inplace"] = {
            "modified": {"op": writer.op, **self._plain(writer.place)},
            "saved": {"op": saver.op, **self._plain(saver.place)},
        }
        self._evidence.blame(finding, writer.place)
        self._draw(found.graph, found.node)

    def _explain_values(self, error: BaseException) -> None:
        reached = [each for each in reach.origins(self._tracker, error) if not each.site.in_assertion]
        if not (origin := strongest(each for each in reached if each.is_to_blame)):
            for each in reached[:1]:
                kind = "was written on purpose" if each.nature is Nature.INTENDED else "came from outside"
                self._evidence.note(f"the failed check read {_a(each)} that {kind}{self._at(_place(each))}")
            for each in self._survivors():
                self._evidence.note(f"{self._summary(each)}, but it was not seen to reach the failure")
            return
        finding = self._finding(origin)
        others = {each.key: each for each in reached if each.nature is Nature.MADE and each.key != origin.key}
        finding.notes += [f"also in the failure: {self._summary(each)}" for each in list(others.values())[:_LISTED]]
        self._evidence.blame(finding, _place(origin))
        holders = [each for each in reach.local_tensors(error) if each.grad_fn and origin in self._known(each)]
        self._draw(origin.graph or autograd.rows(holders[::-1], self._tracker.forward), origin.node)

    def _known(self, tensor: Any) -> list[Origin]:
        return self._tracker.ledger.known(readings.tensors_in(tensor))

    def _survivors(self) -> list[Origin]:
        survivors = self._tracker.ledger.survivors()[:_LISTED]
        self._facts["survivors"] = [self._data(each) for each in survivors]
        return survivors

    def _finding(self, origin: Origin) -> Finding:
        self._facts["origin"] = self._data(origin)
        finding = Finding("nan", self._summary(origin), None, origin.site.op, module=origin.module)
        finding.backward = origin.backward
        notes = finding.notes = [origin.detail] * bool(origin.detail)
        if (source := origin.source) and source.nature is Nature.INTENDED:
            notes.append(
                f"it was given infinities that look intended{self._at(_place(source)).replace(' at', ', from', 1)}"
            )
            if "softmax" in (origin.site.op or "") and not origin.backward:
                notes.append("a softmax gives NaN for a row that is masked throughout, or that holds +Inf")
        elif source and _place(source):
            notes.append(f"it uses a value that the forward pass left out of its result: {self._summary(source)}")
            notes.append("mask the op's input as well as its result")
        if forward := origin.in_own_backward:
            notes.append(f"it belongs to the gradient of {forward.op}{self._at(forward.place)}")
        if later := origin.became_nan:
            notes.append(f"the Inf becomes NaN in {later.op}{self._at(later.place)}")
        if origin.entered and origin.entered.place not in (None, _place(origin)):
            notes.append(f"it was put in a tensor{self._at(origin.entered.place)}")
        return finding

    def _summary(self, origin: Origin) -> str:
        op, at = origin.site.op, self._at(_place(origin))
        if origin.compiled:
            alone = " alone" * (origin.compiled == compiled.ALONE)
            part = " in its backward pass" * origin.backward
            return f"the compiled code called{at}{alone} makes {origin.value}{part}: {origin.compiled}"
        if origin.unfilled:
            return f"memory from {op}{at} holds NaN or Inf: nothing filled it, or a kernel outside torch did"
        if origin.nature is not Nature.MADE:
            use = f"first used by {op}" if op else "first seen"
            return f"{_a(origin)} comes from outside torch's ops (data, a literal or a fixture), and is {use}{at}"
        inside = f", in the module {origin.module}," if origin.module else ""
        if origin.in_own_backward:
            return f"{op}{at} makes {origin.value} in the backward pass"
        return f"{'the backward pass of ' * origin.backward}{op}{at}{inside} makes {origin.value}"

    def _data(self, origin: Origin) -> dict[str, Any]:
        nature = "compiled" if origin.compiled else "unfilled" if origin.unfilled else origin.nature.name.lower()
        return {
            "value": origin.value,
            "nature": nature,
            "op": origin.site.op,
            **self._plain(_place(origin)),
            "module": origin.module,
            "backward": origin.backward,
            "detail": origin.detail,
        }

    def _plain(self, place: Frame | None) -> dict[str, Any]:
        return {"file": place and self._evidence.relative(place[0]), "line": place and place[1]}

    def _draw(self, graph: list[autograd.Row], guilty: int | None) -> None:
        if graph:
            text, dot = autograd.drawings(graph, guilty, self._at)
            self._evidence.attach("autograd-graph.txt", text)
            self._evidence.attach("autograd-graph.dot", dot)


def _place(origin: Origin) -> Frame | None:
    return next((site.place for site in (origin.site, origin.entered, origin.examined) if site and site.stack), None)


def _a(origin: Origin) -> str:
    return "a NaN" if origin.value == "NaN" else "an Inf"
