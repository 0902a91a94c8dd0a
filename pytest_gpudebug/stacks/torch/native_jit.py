"""Reads which of torch's JIT-compiled overrides of eager ops may have run. It does not import torch."""

from __future__ import annotations

import sys
from typing import Any

DISABLE_VARIABLE = "TORCH_DISABLE_NATIVE_JIT"

# The DSLs whose overrides `DISABLE_VARIABLE` removes, each with the module that its kernels import.
_DSL_MODULES = {"triton": "triton", "cutedsl": "cutlass", "flydsl": "flydsl", "helion": "helion"}


def list_candidate_ops() -> list[str]:
    """Return the ops, such as `aten.bmm`, with an override that this process may have called."""
    # torch 2.11 has no such registry.
    graphs = getattr(sys.modules.get("torch._native.registry"), "_graphs", {})
    nodes = (node for graph in graphs.values() for node in graph if _may_have_run(node))
    return sorted({f"{getattr(node, 'lib_symbol', 'aten')}.{node.op_symbol.partition('.')[0]}" for node in nodes})


def _may_have_run(node: Any) -> bool:
    if _DSL_MODULES.get(getattr(node, "dsl_name", "")) not in sys.modules:
        return False
    # Dynamo imports Triton too. torch calls this cached hook before the first override of that DSL runs.
    get_cache_info = getattr(getattr(node, "try_initialize_runtime", None), "cache_info", None)
    return get_cache_info is None or bool(get_cache_info().misses)
