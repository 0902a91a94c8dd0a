"""Where and by how much two tensors differ, and the tensors behind a failed `assert_close`."""

from __future__ import annotations

import math
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from .. import hooks
from . import numerics
from .unobserved import unobserved

_CELLS = 256
_WORST = 10
# Compared a stretch at a time, so that the float64 copies of large tensors do not run out of memory.
_STRETCH = 2**22
_OPTIONS = ("allow_subclasses", "rtol", "atol", "equal_nan", "check_device", "check_dtype", "check_layout")


def behind(error: BaseException) -> Iterator[Difference]:
    """From the error's own frames, so that a passing comparison costs nothing and nothing is patched."""
    code = torch.testing.assert_close.__code__
    # A helper may have caught the error and raised its own.
    errors = filter(None, (error, error.__cause__ or error.__context__))
    for frame, _ in (each for one in errors for each in traceback.walk_tb(one.__traceback__)):
        if frame.f_code is not code:
            continue
        given = frame.f_locals
        with unobserved():
            comparison = hooks.find("torch.testing._comparison")
            kinds = comparison.NonePair, comparison.BooleanPair, comparison.NumberPair, comparison.TensorLikePair
            options = {name: given[name] for name in _OPTIONS}
            try:
                pairs = comparison.originate_pairs(given["actual"], given["expected"], pair_types=kinds, **options)
            except comparison.ErrorMeta:
                return
        for pair in (pair for pair in pairs if isinstance(pair, comparison.TensorLikePair)):
            name = "".join(f"[{each!r}]" for each in pair.id)
            if found := between(name, pair.actual, pair.expected, pair.rtol, pair.atol, pair.equal_nan):
                yield found


def between(name: str, actual: Any, expected: Any, rtol: float, atol: float, equal_nan: bool) -> Difference | None:
    """None if they are close, or have no values to compare one by one."""
    if actual.shape != expected.shape or not actual.numel() or not all(map(_has_values, (actual, expected))):
        return None
    with unobserved():
        found = Difference(name, _dense(actual), _dense(expected).to(actual.device), rtol, atol, equal_nan)
    return found if found.count else None


class Difference:
    def __init__(self, name: str, actual: Any, expected: Any, rtol: float, atol: float, equal_nan: bool) -> None:
        self.name, self.actual, self.expected, self._tolerance = name, actual, expected, (rtol, atol)
        stretches = zip(actual.reshape(-1).split(_STRETCH), expected.reshape(-1).split(_STRETCH), strict=True)
        errors = [_errors(mine, theirs, rtol, atol, equal_nan) for mine, theirs in stretches]
        self._errors = torch.cat(errors).view(actual.shape)
        """0 where they are close, and infinite where a NaN or Inf makes them differ."""
        self.count, self._non_finite = int(self._errors.count_nonzero()), int(self._errors.isinf().sum())
        places = self._errors.view(-1).topk(min(_WORST, self.count)).indices
        self._worst = [tuple(map(int, torch.unravel_index(place, actual.shape))) for place in places.cpu()]
        self._largest = float(self._errors.nan_to_num(posinf=0).max())

    @unobserved()
    def summary(self) -> str:
        where = self._where()
        parts = [f"{self.count} of {self.actual.numel()} values differ" + f", all in {where}" * bool(where)]
        parts += [f"{self._non_finite} by NaN or Inf"] * bool(self._non_finite)
        parts.append(f"worst {self._value_at(self._worst[0])}")
        return f"{self.name}: " * bool(self.name) + "; ".join(parts)

    @unobserved()
    def details(self) -> str:
        rtol, atol = self._tolerance
        shape = list(self.actual.shape)
        lines = [
            self.summary(),
            f"shape {shape}, {self.actual.dtype} on {self.actual.device}, {rtol=:g}, {atol=:g}",
            "",
        ]
        lines += map(self._value_at, self._worst)
        rows = "the last dimension runs across, and all others down" if len(shape) > 1 else "in rows of up to 256"
        return "\n".join([*lines, "", f"In the picture, {rows}."])

    @unobserved()
    def facts(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "shape": list(self.actual.shape),
            "count": self.count,
            "non_finite": self._non_finite,
            "largest": self._largest,
            "worst": list(self._worst[0]),
            "where": self._where(),
        }

    @unobserved()
    def cells(self) -> list[list[float]]:
        """Each cell shows the worst of the values that it covers, so that a single wrong one stays visible."""
        grid = self._errors.squeeze()
        if grid.dim() < 2:
            width = min(grid.numel(), _CELLS)
            grid = torch.nn.functional.pad(grid.reshape(-1), (0, -grid.numel() % width)).view(-1, width)
        grid = grid.reshape(1, -1, grid.shape[-1])
        kernel = [math.ceil(size / _CELLS) for size in grid.shape[1:]]
        pooled = torch.nn.functional.max_pool2d(grid, kernel, ceil_mode=True)[0].double()
        return list((pooled / (self._largest or 1)).tolist())

    @unobserved()
    def around_the_worst(self, most_bytes: int) -> dict[str, Any]:
        """A box of both tensors, and the index of its first corner."""
        sizes = list(self.actual.shape)
        while math.prod(sizes) * (self.actual.element_size() + self.expected.element_size()) > most_bytes:
            sizes[sizes.index(max(sizes))] = math.ceil(max(sizes) / 2)
        dims = zip(self._worst[0], sizes, self.actual.shape, strict=True)
        starts = [max(0, min(index - size // 2, whole - size)) for index, size, whole in dims]
        box = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
        return {"actual": self.actual[box], "expected": self.expected[box], "offset": starts}

    def _value_at(self, index: tuple[int, ...]) -> str:
        actual, expected = (each[index].item() for each in (self.actual, self.expected))
        return f"at {list(index)}: {_number(actual)}, expected {_number(expected)}"

    def _where(self) -> str:
        """The smallest slice that holds every difference. A tail, a stride or one channel points at the bug."""
        wrong, parts = self._errors != 0, []
        for dim, size in enumerate(wrong.shape):
            hit = wrong.movedim(dim, 0).reshape(size, -1).any(1).nonzero().view(-1)
            first, last = int(hit[0]), int(hit[-1])
            gaps = hit.diff().unique().tolist()
            # Two or three values are evenly spaced by chance.
            step = f":{gaps[0]}" if len(gaps) == 1 and gaps[0] > 1 and len(hit) > 3 else ""
            whole = (first, last) == (0, size - 1) and not step
            parts.append(":" if whole else str(first) if first == last else f"{first}:{last + 1}{step}")
        return f"[{', '.join(parts)}]" if self.count > 1 and set(parts) != {":"} else ""


def _errors(actual: Any, expected: Any, rtol: float, atol: float, equal_nan: bool) -> Any:
    if actual.dtype != expected.dtype or (actual.is_floating_point() and actual.element_size() == 1):
        wide = torch.complex128 if actual.is_complex() or expected.is_complex() else torch.float64
        actual, expected = actual.to(wide), expected.to(wide)
    close = torch.isclose(actual, expected, rtol, atol, equal_nan)
    errors = numerics.error_of(actual, expected)
    errors = errors.norm(dim=-1) if actual.is_complex() else errors
    limits = torch.finfo(torch.float32)
    broken = errors.isinf() | actual.isnan()
    return errors.clamp(limits.tiny, limits.max).float().masked_fill(broken, math.inf).masked_fill(close, 0)


def _has_values(tensor: Any) -> bool:
    # An op on a subclass such as DTensor may wait for other processes.
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return plain and not (tensor.is_meta or tensor.is_nested)


def _dense(tensor: Any) -> Any:
    tensor = tensor.detach()
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def _number(value: Any) -> str:
    return str(value) if isinstance(value, int) else f"{value:.9g}"
