"""Gives each new NaN or Inf an origin, and notes where the test reads one."""

from __future__ import annotations

import cmath
import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import kinds, readings, sites
from .autograd import Passes
from .flow import Step
from .ledger import Ledger, Marks, Nature, Origin
from .sites import Site

Maker = Callable[[Step, Any, Any, str, "Origin | None"], Origin]


class Read(NamedTuple):
    """A value that went from a tensor to Python, and that a NaN or Inf had a say in."""

    site: Site
    origins: list[Origin]
    time: int
    is_verdict: bool
    """A boolean or a count, and not the NaN or Inf itself."""


class Tracker:
    def __init__(self) -> None:
        self.ledger, self.forward = Ledger(), sites.Forward()
        self.passes = Passes(self.ledger, self.forward)
        self.reads: collections.deque[Read] = collections.deque(maxlen=32)
        self.results: collections.deque[Read] = collections.deque(maxlen=32)
        """The latest results that were not finite. `tolist` may have read them, which no mode sees."""
        self.time = 0

    def before(self, step: Step) -> None:
        """Look at the operands that the op is about to overwrite."""
        for tensor in step.written:
            if any(tensor is each for each in step.operands):
                finite = False
                if readings.is_float(tensor):
                    step.extents[id(tensor)] = extent = readings.extent(tensor)
                    finite = all(map(cmath.isfinite, extent))
                step.marks[id(tensor)] = None if finite else self.ledger.marks(tensor)

    def after(self, step: Step, result: Any, make: Maker | None = None) -> None:
        kind, ledger = step.kind, self.ledger
        outputs = readings.tensors_in(result)
        if step.written:
            outputs += [each for each in step.written if not any(each is other for other in outputs)]
        if kind.name in kinds.EMPTY or kind.name in kinds.LITERAL:
            self._enter(kind, outputs)
            return
        bad = [each for each in outputs if readings.is_bad(each)]
        known = ledger.known(step.operands) if ledger else []
        if bad or known or kind.name in kinds.EXAMINES:
            self._mark_operands(step)
        site = sites.here(kind.op) if bad or step.sources else Site()
        if step.sources:
            self._consider(step, site)
        passed: list[Origin] = []
        for output in outputs:
            if any(output is each for each in bad):
                passed += self._label(step, output, site, make or self._make)
            elif step.sources and not readings.is_float(output):
                if (labels := step.decided(output, site.in_assertion)) is not None:
                    ledger.write(output, labels)
            elif step.written:
                ledger.clear(output)
        if kind.name in kinds.READS:
            self._note_read(step, site)
        elif known and any(map(readings.is_float, outputs)):
            _, in_backward = self._locate(site)
            for origin in ledger.known(filter(readings.is_float, step.operands)) + known * bool(step.written):
                # A gradient can be finite though the value was not.
                if origin.backward or not in_backward:
                    origin.dropped = True
        if passed:
            self.results.append(Read(site, passed, self.time, False))
            # The further results of a fused op are for its own backward pass, and may be padded with anything.
            is_aside = not step.written and bad[0] is not outputs[0]
            for origin in passed:
                origin.dropped = is_aside and not origin.backward

    def refused(self, step: Step) -> None:
        """The op raised, and its message may say that it was given a NaN."""
        if origins := self.ledger.origins(step.operands):
            self.reads.append(Read(sites.here(step.kind.op), origins, -1, False))

    def _enter(self, kind: kinds.Kind, outputs: list[Any]) -> None:
        for tensor in filter(readings.is_float, outputs):
            if kind.name in kinds.EMPTY:
                site = sites.here(kind.op)
                self.ledger.claim(tensor, self.ledger.new(Nature.OUTSIDE, site, unfilled=True, used=True))
            else:
                for origin in self.ledger.origins(tensor):
                    origin.entered = origin.entered or sites.here(None)

    def _mark_operands(self, step: Step) -> None:
        for operand in step.operands:
            if id(operand) not in step.marks:
                step.marks[id(operand)] = self.ledger.marks(operand)
            marks = step.marks[id(operand)]
            if marks and (step.kind.name in kinds.SOFTMAXES or "attention" in step.kind.name):
                step.marks[id(operand)] = self._as_mask(operand, marks)

    def _as_mask(self, scores: Any, marks: Marks) -> Marks:
        """To a softmax, the logarithm of 0 is a mask, and so is a -Inf from outside. An overflow is not."""
        for origin in marks.origins:
            name = (origin.site.op or "").removeprefix("aten.").removesuffix("_")
            if origin.value == "Inf" and (origin.nature is Nature.OUTSIDE or name in kinds.LOGARITHMS):
                mask = self.ledger.new(Nature.INTENDED, origin.site, value="Inf")
                labels = marks.labels.masked_fill((marks.labels == origin.label) & (scores == -torch.inf), mask.label)
                marks = Marks(labels, marks.nan, self.ledger.named(labels))
        return marks

    def _consider(self, step: Step, site: Site) -> None:
        """What this op shows about the values that it was given."""
        name = step.kind.name
        carries = name in kinds.CASTS or name in kinds.MOVES or name in kinds.READS
        with_another = name in kinds.COMPARISONS and len({id(each) for each in step.operands}) > 1
        for origin in (origin for marks in step.sources if marks.nan is not None for origin in marks.origins):
            if name in kinds.EXAMINES:
                origin.examined, origin.compared = site, origin.compared or with_another
                if origin.nature is Nature.OUTSIDE and origin.site[:2] == ("aten.abs", site.stack):
                    # isfinite begins with this op, so it was no use of the value.
                    origin.site, origin.used = site._replace(op=None), False
            elif origin.nature is Nature.OUTSIDE and not origin.used and not site.in_assertion:
                # isclose begins with a comparison, and goes on to arithmetic.
                is_check = origin.examined is not None and origin.examined.stack == site.stack
                if site.stack and not is_check and not (carries and origin.site.op):
                    origin.site, origin.module, origin.used = site, site.module, not carries

    def _label(self, step: Step, output: Any, site: Site, make: Maker) -> list[Origin]:
        values = readings.computable(output)
        nan = values.isnan()
        inf = values.isinf() & ~nan
        from_inf = step.inherited(output, nan=False)
        labels = from_inf * inf
        mask = None
        if nan.any():
            labels = torch.where(nan, step.inherited(output, nan=True), labels)
            for origin in self.ledger.named(from_inf * (turned := nan & (labels == 0))):
                if origin.nature is Nature.INTENDED:
                    mask = origin
                else:
                    origin.became_nan = origin.became_nan or self._locate(site)[0]
                    labels = labels.masked_fill(turned & (from_inf == origin.label), origin.label)
        held = []
        for value, where in (("NaN", nan), ("Inf", inf)):
            if (made := where & (labels == 0)).any():
                held.append(make(step, output, made, value, mask))
                labels = labels.masked_fill(made, held[-1].label)
        if self._locate(site)[1] and make == self._make:
            for saved in self.passes.harmless_in_forward(self.ledger.named(labels)):
                made = labels == saved.label
                held.append(make(step, output, made, "NaN" if (nan & made).any() else "Inf", saved))
                labels = labels.masked_fill(made, held[-1].label)
            self.passes.draw(self.ledger.named(labels))
        return self.ledger.write(output, labels)

    def _make(self, step: Step, output: Any, made: Any, value: str, source: Origin | None) -> Origin:
        site, backward = self._locate(sites.here(step.kind.op))
        if not backward and value == "Inf" and (site.in_assertion or step.has_literal(cmath.isinf)):
            return self.ledger.new(Nature.INTENDED, site, value=value)
        if not backward and value == "NaN" and step.has_literal(cmath.isnan):
            used = step.kind.name not in kinds.FILLS and not step.moves
            return self.ledger.new(Nature.OUTSIDE, site, used=used, entered=site)
        detail = step.describe(output, made)
        if backward and site.op != step.kind.op:
            detail = f"{step.kind.op} gave {detail}"
        node = sites.running_node()._sequence_nr() if backward else self.forward.number_of(site)
        nature = Nature.INTENDED if site.in_assertion else Nature.MADE
        origin = self.ledger.new(nature, site, value=value, backward=backward, node=node, detail=detail, source=source)
        if backward and (forward := self.forward.of(sites.running_node())).stack != site.stack:
            origin.in_own_backward = forward
        return origin

    def _locate(self, site: Site) -> tuple[Site, bool]:
        """The site to name, and whether the op is part of a backward pass."""
        if (node := sites.running_node()) is None:
            return site, False
        if site.stack:
            # A backward function of the user's, unless a checkpoint is running its forward code again.
            return site, not torch.is_grad_enabled()
        return self.forward.of(node), True

    def _note_read(self, step: Step, site: Site) -> None:
        origins = self.ledger.named(step.read()) if step.sources else []
        is_verdict = len(step.operands) > 1 or not any(map(readings.is_float, step.operands))
        if origins:
            self.reads.append(Read(site, origins, self.time, is_verdict))
        elif is_verdict and self.reads and self.reads[-1].is_verdict:
            # The line runs again, so its last verdict did not fail the test.
            site = sites.here(None)
            if site.stack == self.reads[-1].site.stack and not site.in_assertion:
                self.reads.pop()
