"""One call of one op: which element of which input each NaN or Inf in its result came from."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from . import kinds, readings
from .ledger import Marks

_COUNTS = ("sum", "count_nonzero")
_DECIDED_BY = {"all": False, "_is_all_true": False, "any": True, "_is_any_true": True}


class Step:
    def __init__(self, op: Any, kind: kinds.Kind, arguments: dict[str, Any]) -> None:
        self.op, self.kind, self.arguments = op, kind, arguments
        self.marks: dict[int, Marks | None] = {}
        """By the operand's id. Those of an operand that the op overwrites are taken before it runs."""
        self.extents: dict[int, tuple[float, float]] = {}
        self.written = readings.tensors_in([arguments.get(name) for name in kind.written]) if kind.written else []

    @functools.cached_property
    def operands(self) -> list[Any]:
        return readings.tensors_in([each for name, each in self.arguments.items() if name not in self.kind.unread])

    @property
    def sources(self) -> list[Marks]:
        return [marks for marks in self.marks.values() if marks]

    def parts(self) -> list[Step]:
        """An op on lists of tensors is one op for each position in them."""
        lists = {name: each for name, each in self.arguments.items() if isinstance(each, (list, tuple)) and each}
        if not self.kind.on_lists or not lists:
            return [self]
        rows = zip(*lists.values(), strict=False)
        return [Step(self.op, self.kind, {**self.arguments, **dict(zip(lists, row, strict=True))}) for row in rows]

    def has_literal(self, test: Callable[[complex], bool]) -> bool:
        # A norm's order is no value.
        numbers = (each for name, each in self.arguments.items() if name not in ("ord", "p"))
        return any(isinstance(each, (float, complex)) and test(each) for each in numbers)

    def inherited(self, output: Any, nan: bool) -> Any:
        """For each element of a float result, the strongest label among the NaNs, or the Infs, that feed it."""

        def chosen(marks: Marks) -> Any:
            return marks.labels * (marks.nan if nan else ~marks.nan)

        sources = [marks for marks in self.sources if marks.nan is not None]
        moved = self._moved(output, chosen) if sources and self.moves else None
        return self._spread(output, [chosen(marks) for marks in sources]) if moved is None else moved

    @property
    def moves(self) -> bool:
        return self.kind.name in kinds.MOVES and not (self.arguments.get("accumulate") or "reduce" in self.arguments)

    def decided(self, output: Any, in_assertion: bool) -> Any:
        """For a boolean or whole result, the labels of the elements that a NaN or Inf had a say in."""
        name, sources = self.kind.name, self.sources
        if self.kind.pointwise or (name in _COUNTS and not in_assertion):
            return self._spread(output, [marks.labels for marks in sources])
        if name in ("argmax", "argmin"):
            return self._spread(output, [marks.labels * marks.nan for marks in sources if marks.nan is not None])
        if name in _DECIDED_BY:
            labels, deciding = sources[0].labels, self.operands[0].bool() == _DECIDED_BY[name]
            hopeless = _DECIDED_BY[name] and labels.all()
            return self._spread(output, [labels if hopeless else labels * deciding])
        return None

    def read(self) -> Any:
        """The labels that had a say in the Python value that the op returns."""
        if len(self.operands) == 1:
            return self.sources[0].labels
        left, right = map(readings.computable, self.operands)
        if self.kind.name == "equal" and left.shape != right.shape:
            return left.new_zeros((), dtype=torch.int32)
        limits = {name: self.arguments[name] for name in ("rtol", "atol", "equal_nan") if name in self.arguments}
        differ = left != right if self.kind.name == "equal" else ~torch.isclose(left, right, **limits)
        return self._spread(differ, [marks.labels for marks in self.sources]) * differ

    def describe(self, output: Any, made: Any) -> str:
        """How many values were made, and from what."""
        ranges = []
        for operand in self.operands[:4]:
            if id(operand) in self.extents:
                ranges.append(self.extents[id(operand)])
            elif operand.dtype != torch.bool:
                aligned = self.kind.pointwise and readings.fits(operand.shape, output.shape)
                values = readings.computable(operand)
                ranges.append(readings.extent(values.to(made.device).expand(made.shape)[made] if aligned else values))
        text = f"{int(made.sum())} of {made.numel()} {str(output.dtype).removeprefix('torch.')} values"
        inputs = " and ".join(f"[{readings.span(*each)}]" for each in ranges)
        return f"{text}, from {'inputs' if ranges[1:] else 'an input'} in {inputs}" if ranges else text

    def _spread(self, output: Any, sources: list[Any]) -> Any:
        result = torch.zeros(output.shape, dtype=torch.int32, device=output.device)
        for labels in sources:
            result = torch.maximum(result, self._aligned(labels, output).to(output.device))
        return result

    def _aligned(self, labels: Any, output: Any) -> Any:
        if self.kind.pointwise and readings.fits(labels.shape, output.shape):
            return labels
        if self.kind.name in kinds.ALONG_DIM and (dim := self.arguments.get("dim")) is not None:
            rows = labels.amax(dim, keepdim=True)
            if rows.numel() == output.numel():
                return rows.reshape(output.shape)
            if readings.fits(rows.shape, output.shape):
                return rows
        if self.kind.name in ("mm", "bmm", "addmm") and labels.dim() == output.dim():
            left, right = (self.marks.get(id(each)) for each in self.operands[-2:])
            # A row of the left factor reaches only that row of the product.
            if left and not right and len(self.sources) == 1:
                return labels.amax(-1, keepdim=True)
        # Any element may have reached any other.
        return labels.max()

    def _moved(self, output: Any, chosen: Callable[[Marks], Any]) -> Any:
        def relabel(name: str, value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return [relabel(name, each) for each in value]
            if isinstance(value, torch.Tensor) and (readings.is_float(value) or name == "tensors"):
                marks = self.marks.get(id(value))
                return chosen(marks) if marks and marks.nan is not None else torch.zeros_like(value, dtype=torch.int32)
            return 0 if name == "value" or isinstance(value, (float, complex)) else value

        try:
            labels = self.op(**{name: relabel(name, value) for name, value in self.arguments.items()})
        except (RuntimeError, TypeError):
            # Not every layout has the op for whole numbers.
            return None
        return labels if labels.shape == output.shape and labels.layout is torch.strided else None
