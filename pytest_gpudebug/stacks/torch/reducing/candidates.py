"""A trial that writes one script and runs it in place of the test, which spares a new interpreter's start."""

from __future__ import annotations

import math
import os
import signal
import sys
import traceback
from typing import Any, NoReturn

import torch

from ....failures import Failure
from .. import backends, numerics, tensors
from ..recorder import Recorder
from ..values import ValueProbe
from . import scripts, surroundings
from .excerpts import Excerpt
from .programs import DATA, SCRIPT, Recipe

# A cut can turn a loop in a kernel into an endless one.
_MOST_SECONDS = 120


def run(recorder: Recorder) -> NoReturn:
    """The script's end is logged as a test's would be."""
    try:
        if hasattr(signal, "alarm"):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_MOST_SECONDS)
        failure = _Candidate(recorder).attempt()
        recorder.log.write(
            "phase", when="call", outcome="failed" if failure else "passed", failure=failure and vars(failure)
        )
        recorder.log.write("ended")
    except Exception as error:
        traceback.print_exc()
        recorder.log.write("unusable", reason=str(Failure.from_exception(error, "call")))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


class _Candidate:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._recipe = recorder, Recipe.load(recorder.switches.subject)
        surroundings.reset()
        exec("\n".join(self._recipe.settings), {"torch": torch})
        self._excerpt = Excerpt(self._recipe)
        if self._excerpt.saved:
            torch.save(self._excerpt.saved, recorder.folder / DATA)

    def attempt(self) -> Failure | None:
        excerpt, log = self._excerpt, self._recorder.log
        draft = excerpt.draft
        draft.tolerance = _round_down(math.sqrt(excerpt.eps) * self._scale())
        shapes = [each.shape for call in excerpt.calls for each in tensors.among(call.values)]
        log.write(
            "script",
            ops=sum(statement.ops for statement in draft.statements),
            seedable={name: count for call in excerpt.calls for name, count in call.seedable.items()},
            shapes=[list(shape) for shape in shapes],
        )
        self._load()["main"](self._recipe.control)
        log.write("began")
        probe = ValueProbe(self._recorder)
        undo = backends.intercept(lambda own: lambda gm, inputs: probe.watch(gm, inputs, own))
        failure = self._failure()
        for action in self._recorder.after_test:
            action()
        undo()
        if failure is None and probe.gap > 0:
            # The error is small, but float64 shows that it is not rounding.
            draft.tolerance = _round_down(min(probe.gap / 2, draft.tolerance / 10))
            self._load()["main"](self._recipe.control)
            return self._failure()
        return failure

    def _load(self) -> dict[str, Any]:
        path = self._recorder.folder / SCRIPT
        path.write_text(source := scripts.script(self._recipe, self._excerpt.draft), "utf-8")
        torch.compiler.reset()
        scope: dict[str, Any] = {"__name__": "repro", "__file__": str(path)}
        exec(compile(source, path, "exec", dont_inherit=True), scope)
        return scope

    def _scale(self) -> float:
        if self._excerpt.draft.raises:
            return 0
        scope = self._load()
        results = [scope["run"](scope["f"], *scope[name]()) for name in scope if name.startswith("inputs")]
        # Inputs that nothing writes to say nothing of how large the errors may be.
        made = tensors.among([[each["outputs"], each.get("gradients")] for each in results]) or tensors.among(results)
        return max((numerics.scale_of(each) for each in made if each.numel() and tensors.is_plain(each)), default=1)

    def _failure(self) -> Failure | None:
        main = self._load()["main"]
        try:
            main(self._recipe.backend)
        except Exception as error:
            traceback.print_exc()
            return Failure.from_exception(error, "call")
        return None


def _round_down(number: float) -> float:
    return float(10.0 ** math.floor(math.log10(number))) if 0 < number < math.inf else 0.0
