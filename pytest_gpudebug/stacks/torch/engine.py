"""Autograd's engine and its nodes. Imports no torch."""

from __future__ import annotations

from . import state


def in_backward() -> bool:
    return (torch := state.loaded_torch()) is not None and bool(torch._C._current_graph_task_id() != -1)


def saved_by(kind: type) -> list[str]:
    """The attributes in which a class of nodes has its saved tensors, not yet unpacked."""
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
