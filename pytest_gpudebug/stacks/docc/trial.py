"""Puts one trial's rung into docc, and notes what it builds."""

from __future__ import annotations

import contextlib
import inspect
import math
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy

from ... import locations
from ...trials.events import Log
from ...trials.spec import Switches
from .. import hooks, names
from . import NAME, OFF, below, programs, target_of

_MOST_CALLS = 20
_FOR_GOOD = contextlib.ExitStack()


def install(switches: Switches, log: Log, folder: Path) -> None:
    trial = _Trial(switches, log, folder)
    try:
        _FOR_GOOD.enter_context(programs.intercepted(compile=trial.compile, __call__=trial.call))
    except hooks.Missing as error:
        log.write("missing", reason=f"trying docc's targets is off: {error}")


def prepare() -> None:
    """In a template. docc.torch loads this only when it compiles."""
    if f"{NAME}.torch" in sys.modules:
        with contextlib.suppress(ImportError):
            __import__("torch_mlir.fx")


class _Trial:
    def __init__(self, switches: Switches, log: Log, folder: Path) -> None:
        self._switches, self._log, self._folder = switches, log, folder
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._built: weakref.WeakSet[Any] = weakref.WeakSet()
        self._calls = 0

    def compile(self, original: Callable[..., Any], program: Any, /, *args: Any, **kwargs: Any) -> Any:
        # docc empties the folder that it builds in, and that of the user is also that of the other trials.
        if not Path(os.environ.get(programs.FOLDER_VARIABLE, "")).is_relative_to(self._folder):
            os.environ[programs.FOLDER_VARIABLE] = str(self._folder / NAME)
        if program not in self._seen and hasattr(program, "options"):
            self._seen.add(program)
            self._switch(program)
        try:
            compiled = original(program, *args, **kwargs)
        except Exception:
            # docc compiles a backward graph when that first runs, and then torch does not wrap its error.
            backward = (torch := sys.modules.get("torch")) is not None and torch._C._current_graph_task_id() != -1
            self._log.write("build_error", name=program.name, backward=backward)
            raise
        if program not in self._built:
            self._built.add(program)
            self._log.write("docc_built")
        return compiled

    def _switch(self, program: Any) -> None:
        options, rung, source = program.options, self._switches.rung or "", _source_of(program)
        code = getattr(inspect.unwrap(getattr(source, "forward", source)), "__code__", None)
        self._log.write(
            NAME,
            target=options.target,
            approximates=bool(getattr(options, programs.EXACT_OPTION, False)),
            is_graph=_is_graph(source),
            name=program.name,
            place=_place(code),
        )
        program.cache.clear()
        if (target := target_of(rung)) and target in below(options.target):
            programs.retarget(options, target)
        if rung.endswith("+exact"):
            setattr(options, programs.EXACT_OPTION, False)
        options.debug_dump |= self._switches.may_stand_for_test

    def call(self, original: Callable[..., Any], program: Any, /, *args: Any) -> Any:
        source, rung = _source_of(program), self._switches.rung
        if rung == OFF and not _is_graph(source):
            result = source(*args)
        elif target_of(rung) in ("none", "sequential") and (device := _gpu_of(args)):
            # Code for the CPU refuses a GPU's tensors.
            moved = sys.modules["torch.utils._pytree"].tree_map_only
            tensor = sys.modules["torch"].Tensor
            result = moved(tensor, lambda each: each.to(device), original(program, *moved(tensor, tensor.cpu, args)))
        else:
            result = original(program, *args)
        if not _is_graph(source) and self._calls < _MOST_CALLS:
            self._calls += 1
            with contextlib.suppress(Exception):
                values = [*(result if isinstance(result, tuple) else [result]), *args]
                self._log.write(
                    "docc_call", name=program.name, sizes=[size for each in values if (size := _size(each))]
                )
        return result


def _place(code: Any) -> locations.Frame | None:
    """Of the `def`, or for one of torch's own layers of the call."""
    if not (code and locations.is_user_file(code.co_filename)):
        return locations.user_line(locations.live_stack())
    found = names.function_at(code.co_filename, code.co_firstlineno)
    return code.co_filename, found.line if found and found.name.endswith(code.co_name) else code.co_firstlineno


def _source_of(program: Any) -> Any:
    return next((vars(program)[name] for name in ("func", "model", "gm") if name in vars(program)), None)


def _is_graph(source: object) -> bool:
    fx = sys.modules.get("torch.fx")
    return fx is not None and isinstance(source, fx.GraphModule)


def _gpu_of(args: tuple[Any, ...]) -> Any:
    return next((each.device for each in args if getattr(each, "is_cuda", False)), None)


def _size(value: Any) -> tuple[float, float] | None:
    """A sum that rounding hardly changes, and the share by which it may."""
    array = numpy.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if array.dtype.kind not in "fiub":
        return None
    total = float(numpy.abs(array, dtype=float).sum())
    return total, math.sqrt(numpy.finfo(array.dtype).eps) * 10 if array.dtype.kind == "f" else 0
