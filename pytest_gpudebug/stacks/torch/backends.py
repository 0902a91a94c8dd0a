"""Changes the backend of each graph at the moment Dynamo hands it over.

This reaches functions decorated at import and keeps `fullgraph`, `dynamic` and `options`,
which `set_stance(force_backend=...)` drops. A test's own `set_stance` cannot undo it.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._inductor.config

from .. import hooks
from . import BACKENDS

Backend = Callable[[Any, list[Any]], Callable[..., Any]]


def intercept(choose: Callable[[Backend], Backend]) -> Callable[[], None]:
    is_internal = hooks.find("torch._higher_order_ops.utils:_in_hop_compile")

    def call_user_compiler(original: Callable[..., Any], graph: Any, *args: Any) -> Any:
        own = graph.compiler_fn
        # torch.cond and its kin compile their branches for themselves, even in eager code.
        if not is_internal():
            graph.compiler_fn = choose(own)
        try:
            return original(graph, *args)
        finally:
            graph.compiler_fn = own

    return hooks.around("torch._dynamo.output_graph:OutputGraph.call_user_compiler", call_user_compiler)


def name_of(backend: Backend) -> str:
    inner = innermost(backend)
    name = str(getattr(inner, "compiler_name", None) or getattr(inner, "__name__", type(inner).__name__))
    # torch names a backend that is an object by its repr.
    return re.sub(r"<(?:.*\.)?(\w+) object at 0x\w+>", r"\1", name)


def lowered(backend: Backend, rung: str | None) -> Backend:
    """The backend of `rung`, unless the graph's own is that one or a lower one."""
    if rung not in BACKENDS or name_of(backend) in BACKENDS[BACKENDS.index(rung) :]:
        return backend
    lower, options = torch._dynamo.lookup_backend(rung), options_of(backend)

    def compile_lower(gm: Any, inputs: list[Any]) -> Any:
        # Some of Inductor's options, such as fallback_random, choose the decompositions.
        with torch._inductor.config.patch(options):
            return lower(gm, inputs)

    compile_lower.__name__ = rung
    return compile_lower


@contextlib.contextmanager
def options_over(backend: Backend, options: dict[str, Any]) -> Iterator[None]:
    """Inductor applies `mode=` and `options=` over its global config, so ours must go in there too."""
    inner: Any = innermost(backend)
    if not options or name_of(backend) != "inductor" or not hasattr(inner, "config"):
        yield
        return
    own, inner.config = inner.config, {**inner.config, **options}
    try:
        yield
    finally:
        inner.config = own


def options_of(backend: Backend) -> dict[str, Any]:
    return dict(getattr(innermost(backend), "config", {})) if name_of(backend) == "inductor" else {}


@contextlib.contextmanager
def forced(rung: str) -> Iterator[None]:
    # Without the resets, one rung's code would be reused for the next.
    torch.compiler.reset()
    undo = intercept(lambda own: lowered(own, rung))
    try:
        yield
    finally:
        undo()
        torch.compiler.reset()


def run_uncompiled() -> None:
    torch.compiler.set_stance("force_eager")
    stance = hooks.find("torch._dynamo.eval_frame:_stance")
    for module in ("eval_frame", "decorators"):
        hooks.around(f"torch._dynamo.{module}:_set_stance", lambda original, wanted: stance)


def innermost(backend: Any) -> Any:
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend
