"""Writes the lines that make a script's tensors, with the strides and overlaps of the test's own."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator
from typing import Any

import torch

from .. import tensors
from . import scripts
from .literals import Unwritable, literal
from .programs import Recipe

_TINY, _MOST_IN_A_LITERAL = 12, 256
# Kernels are chosen by how an input is aligned.
_ALIGNMENT = 64


class Arguments:
    """The arguments of one call."""

    def __init__(self, recipe: Recipe, saved: dict[str, Any]) -> None:
        """`saved` collects what must go in a file beside the script."""
        self._recipe, self._saved, self._sizes = recipe, saved, dict(recipe.sizes)
        self.values: dict[str, Any] = {}
        self.seedable: dict[str, int] = {}
        """The inputs that could be random numbers, and how many."""
        self._storages: dict[int, tuple[Any, list[str]]] = {}

    def add(self, name: str, value: Any) -> None:
        """Keep the value as it is now: later ops may write to it."""
        if not isinstance(value, torch.Tensor):
            literal(value)
        elif type(value) not in (torch.Tensor, torch.nn.Parameter):
            raise Unwritable(f"an input is a {type(value).__name__}")
        elif tensors.is_plain(value) and value.numel():
            storage = value.untyped_storage()
            if storage.data_ptr() not in self._storages:
                self._storages[storage.data_ptr()] = storage.clone(), []
            self._storages[storage.data_ptr()][1].append(name)
        self.values[name] = value

    def lines(self, sources: list[str], dynamic: dict[str, list[int]]) -> list[str]:
        before = len(self._saved)
        lines = [line for storage, names in self._storages.values() for line in self._views(storage, names)]
        stored = {name for _, names in self._storages.values() for name in names}
        for name, value in self.values.items():
            if not isinstance(value, torch.Tensor):
                lines.append(f"{name} = {literal(self._sizes.get(value, value) if type(value) is int else value)}")
                continue
            if name not in stored:
                text = self._data(name, self._shrunk(value)) if tensors.is_plain(value) else self._file(name, value)
                lines.append(f"{name} = {text}")
            if isinstance(value, torch.nn.Parameter):
                lines.append(f"{name} = torch.nn.Parameter({name}{', requires_grad=False' * (name not in sources)})")
            elif name in sources:
                lines.append(f"{name}.requires_grad_()")
            if self._recipe.dynamic == "marked":
                lines += [f"torch._dynamo.maybe_mark_dynamic({name}, {dim})" for dim in dynamic.get(name, ())]
        seeded = any("torch.rand" in line for line in lines)
        return ["torch.manual_seed(0)"] * seeded + [scripts.load_line()] * (len(self._saved) > before) + lines

    def _views(self, storage: Any, names: list[str]) -> Iterator[str]:
        views = {name: self.values[name] for name in names}
        first = views[names[0]]
        shrinks = any(size in self._sizes for view in views.values() for size in view.shape)
        if shrinks or (len(views) == 1 and _is_dense(first)):
            for name, view in views.items():
                copy = view.new_empty(0).set_(storage, view.storage_offset(), view.shape, view.stride())
                yield f"{name} = {self._dense(name, self._shrunk(copy))}"
            return
        widest = max(view.element_size() for view in views.values())
        start = min(view.storage_offset() * view.element_size() for view in views.values()) // _ALIGNMENT * _ALIGNMENT
        end = min(math.ceil(max(map(_end, views.values())) / widest) * widest, storage.nbytes())
        whole = first.new_empty(0).set_(storage)[start // first.element_size() : end // first.element_size()]
        base = f"memory_of_{names[0]}"
        yield f"{base} = {self._data(names[0], whole)}"
        for name, view in views.items():
            offset = view.storage_offset() - start // view.element_size()
            cast = f".view({view.dtype})" * (view.dtype != first.dtype)
            yield f"{name} = {base}{cast}.as_strided({tuple(view.shape)}, {view.stride()}, {offset})"

    def _shrunk(self, tensor: Any) -> Any:
        tensor = tensor.detach()[tuple(slice(self._sizes.get(size, size)) for size in tensor.shape)]
        if tensor.dtype in (torch.int32, torch.int64) and tensor.numel():
            # These may be indices into a dimension that is now shorter.
            top = int(tensor.max())
            if bound := min((old for old in self._sizes if self._sizes[old] <= top < old), default=0):
                return tensor % self._sizes[bound]
        return tensor

    def _dense(self, name: str, tensor: Any) -> str:
        if tensor.is_contiguous():
            return self._data(name, tensor)
        order = _order(tensor)
        back = ", ".join(str(order.index(dim)) for dim in range(tensor.dim()))
        return self._data(name, tensor.permute(order)) + f".permute({back})" * (order != sorted(order))

    def _data(self, name: str, tensor: Any) -> str:
        """A contiguous tensor with these values, or with random ones like them."""
        moved: str = f".to({literal(tensor.device)})" * (tensor.device.type != "cpu")
        tensor, shape, dtype = tensor.cpu(), tuple(tensor.shape), f"dtype={tensor.dtype}"
        if not tensor.numel():
            return f"torch.empty({shape}, {dtype}){moved}"
        raw = tensor.contiguous().reshape(-1).clone().view(torch.uint8).view(tensor.numel(), -1)
        if tensor.numel() > 1 and bool((raw == raw[0]).all()):
            return f"torch.full({shape}, {literal(tensor.flatten()[0].item())}, {dtype}){moved}"
        if tensor.numel() > _TINY and (random := _random_like(tensor)):
            self.seedable[name] = tensor.numel()
            if name in self._recipe.seeded:
                return random + moved
        if tensor.numel() > _MOST_IN_A_LITERAL:
            return self._file(name, tensor.contiguous()) + moved
        text = literal(tensor.tolist(), lambda value: _short(value, tensor.dtype))
        if len(text) > 70:
            text = "\n" + textwrap.fill(
                text, 110, initial_indent=" " * 4, subsequent_indent=" " * 5, break_on_hyphens=False
            )
            return f"torch.tensor({text},\n    {dtype},\n){moved}"
        return f"torch.tensor({text}, {dtype}){moved}"

    def _file(self, name: str, tensor: Any) -> str:
        key = name if name not in self._saved else f"{name}_{len(self._saved)}"
        # A view would take all of its storage along.
        self._saved[key] = tensor.detach().clone()
        return f'saved["{key}"]'


def _short(value: Any, dtype: Any) -> str:
    """With the fewest digits that give the same number."""
    if isinstance(value, list):
        return literal(value, lambda each: _short(each, dtype))
    if isinstance(value, float) and math.isfinite(value):
        rounded = (float(f"{value:.{digits}g}") for digits in range(1, 18))
        value = next(each for each in rounded if torch.tensor(each, dtype=dtype).item() == value)
    return literal(value)


def _random_like(tensor: Any) -> str | None:
    shape, dtype = tuple(tensor.shape), tensor.dtype
    if dtype == torch.bool:
        return f"torch.randint(0, 2, {shape}).bool()"
    if tensor.is_complex():
        return f"torch.randn({shape}, dtype={dtype})"
    if not (finite := tensor.double()[tensor.double().isfinite()]).numel():
        return None
    low, high = float(finite.min()), float(finite.max())
    if bool((finite == finite.round()).all()) and max(-low, high) < 2**53:
        return f"torch.randint({int(low)}, {int(high) + 1}, {shape})" + f".to({dtype})" * (dtype is not torch.int64)
    if not tensor.is_floating_point():
        return None
    factory, scale = ("randn", float(finite.square().mean().sqrt())) if low < 0 else ("rand", high)
    scaled = f".mul({scale:.1g})" * (math.isfinite(scale) and not 0.5 <= scale <= 2)
    typed = ", dtype=torch.float32" * (torch.get_default_dtype() is not torch.float32)
    return f"torch.{factory}({shape}{typed}){scaled}" + f".to({dtype})" * (dtype is not torch.float32)


def _order(tensor: Any) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))


def _is_dense(tensor: Any) -> bool:
    return bool(
        tensor.storage_offset() * tensor.element_size() % _ALIGNMENT == 0
        and tensor.permute(_order(tensor)).is_contiguous()
    )


def _end(tensor: Any) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((tensor.storage_offset() + last + 1) * tensor.element_size())
