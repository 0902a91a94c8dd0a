"""docc as a backend of torch.compile. This uses only its public options, which both frontends share."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ...packages import is_installed
from . import FRONTENDS, NAME


@contextlib.contextmanager
def selecting(target: str | None, on_compile: Callable[[Mapping[str, Any]], None]) -> Iterator[None]:
    """Calls that name no target get this one."""
    installed = [name for name in FRONTENDS if is_installed(name)]
    if not (installed and is_installed("torch")):
        yield
        return
    # Both register the same name, so between two the project has to choose.
    if len(installed) == 1:
        importlib.import_module(installed[0])
    import torch

    from ..torch import backends, wrappers

    def choose(own: backends.Backend) -> backends.Backend:
        function, kwargs = wrappers.unwrapped(own)
        if not getattr(function, "__module__", "").startswith(f"{NAME}."):
            return own
        options = dict(kwargs.get("options") or {})
        theirs = options.get("on_compile")

        def tell_both(info: Mapping[str, Any]) -> None:
            on_compile(info)
            if theirs:
                theirs(info)

        options |= {"target": target} if target and options.get("target") is None else {}
        options |= {"on_compile": tell_both} if theirs is None or callable(theirs) else {}

        def compile_for_target(gm: Any, inputs: list[Any]) -> Any:
            return function(gm, inputs, **{**kwargs, "options": options})

        return wrappers.standing_for(backends.innermost(own), NAME, compile_for_target)

    # Dynamo's cache would answer with the code of another target, and docc would write no files.
    torch.compiler.reset()
    undo = backends.intercept(choose)
    try:
        yield
    finally:
        undo()
        torch.compiler.reset()
