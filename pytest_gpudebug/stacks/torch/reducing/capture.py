"""Saves the graphs that hold the guilty line, with the inputs of their calls, while the test runs."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ... import hooks
from .. import backends, caches, graphs, tensors
from ..backends import Backend
from ..recorder import Recorder
from ..values import ValueProbe
from . import surroundings
from .programs import Program
from .transcript import Transcript, attribute, sites_in

_MOST_GRAPHS = 16


class Capture:
    """Each call is saved before it is made, since it may kill the process. Saving stops at the first wrong result."""

    def __init__(self, recorder: Recorder, values: ValueProbe) -> None:
        self._recorder, self._values = recorder, values
        self._saved: dict[Backend, _Saved] = {}
        recorder.after_test.append(self._finish)
        with contextlib.suppress(hooks.Missing, OSError):
            caches.prepare_for_scripts()

    def watch(self, gm: Any, example_inputs: list[Any], backend: Backend, own: Backend) -> Callable[..., Any]:
        recorder, site = self._recorder, self._recorder.switches.subject
        surroundings.describe_machine(recorder)
        if self._values.wrong or (site and site not in sites_in(recorder, gm)) or len(self._saved) >= _MOST_GRAPHS:
            return backend(gm, example_inputs)
        saved = self._saved[backend] = _Saved(recorder, gm, own, len(self._saved))
        saved.add(example_inputs)
        checked = self._values.watch(gm, example_inputs, backend)
        calls = itertools.count()

        def run(*args: Any) -> Any:
            if not self._values.wrong:
                saved.add(args if next(calls) else None)
            return checked(*args)

        return run

    def _finish(self) -> None:
        if self._values.wrong:
            call, backward = self._values.wrong
            saved = self._saved[call.backend]
            # A wrong gradient is found only now, after any number of later calls.
            saved.add(call.inputs if backward and len(saved.program.calls) > 1 else None, while_called=False)


class _Saved:
    """One graph, with its first call and its last two: a graph that is reused may go wrong only then."""

    def __init__(self, recorder: Recorder, gm: Any, own: Backend, number: int) -> None:
        self._log, self._path = recorder.log, recorder.folder / f"program-{number}.json"
        self._gm = graphs.duplicate(gm)
        self._transcript = Transcript(recorder, gm)
        flat = Transcript(recorder, gm, flat=recorder.switches.subject)
        self._flat = flat if flat.inlined and flat.program.inputs == self._transcript.program.inputs else None
        self._placeholders = list(gm.graph.find_nodes(op="placeholder"))
        self._count = itertools.count()
        self.program = self._transcript.program
        self.program.settings, left_out = surroundings.settings(own)
        self.program.needs_grad = any(each.requires_grad for each in tensors.among(_examples(gm)))
        self._about = {
            "backend": backends.name_of(own),
            "package": surroundings.package_of(own),
            "own": left_out + surroundings.replaced_by_the_project(),
        }

    def add(self, args: Any, while_called: bool = True) -> None:
        program = self.program
        if while_called:
            program.contexts = surroundings.contexts()
        try:
            if args is not None:
                number = next(self._count)
                file = str(self._path.with_suffix(f".{number and 1 + number % 2}.pt"))
                torch.save(self._named(args), file)
                program.calls = [*(each for each in program.calls if each != file), file]
            self._save(program, self._path)
            if self._flat:
                needs_grad = program.needs_grad and not self._flat.has_backward
                same = {name: getattr(program, name) for name in ("settings", "contexts", "calls")}
                flat = dataclasses.replace(self._flat.program, needs_grad=needs_grad, **same)
                self._save(flat, self._path.with_suffix(".flat.json"))
        except Exception:
            traceback.print_exc()

    def _save(self, program: Program, path: Path) -> None:
        program.save(path)
        self._log.write("captured", program=str(path), **self._about)

    def _named(self, args: Any) -> dict[str, Any]:
        transcript = self._transcript
        args = [each.node.hint if isinstance(each, (torch.SymInt, torch.SymFloat)) else each for each in args]
        values = dict(zip(self._placeholders, args, strict=True))
        if any(node.op != "get_attr" for node in transcript.computed):
            results = self._results(args)
            values |= {node: results.get(node.name) for node in transcript.computed}
        values |= {node: attribute(self._gm, node) for node in transcript.computed if node.op == "get_attr"}
        named = {transcript.names[node]: value for node, value in values.items()}
        numbers = [name for name, dims in self.program.dynamic.items() if not dims]
        named |= {name: named[name].item() for name in numbers if isinstance(named[name], torch.Tensor)}
        return {name: value for name, value in named.items() if _loads_safely(value)}

    def _results(self, args: list[Any]) -> dict[str, Any]:
        interpreter, results = torch.fx.Interpreter(self._gm), {}
        run_node, wanted = interpreter.run_node, {node.name for node in self._transcript.computed}

        def run_and_keep(node: Any) -> Any:
            result = run_node(node)
            if node.name in wanted:
                results[node.name] = tensors.copies(result)
            return result

        interpreter.run_node = run_and_keep
        with tensors.drawing_from(tensors.random_state()):
            interpreter.run(*tensors.copies(args))
        return results


def _examples(gm: Any) -> list[Any]:
    return [node.meta.get("example_value") for node in gm.graph.nodes]


def _loads_safely(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_loads_safely, value))
    return value is None or type(value) in (torch.Tensor, torch.nn.Parameter, int, float, bool)
