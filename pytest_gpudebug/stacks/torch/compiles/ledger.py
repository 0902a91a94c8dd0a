"""Counts what Dynamo does: graphs, graph breaks, recompiles and hits of the recompile limit.

It reads neither Dynamo's logs nor its counters: both repeat some breaks and omit others, and a test may change them.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from .... import locations
from ....locations import Frame
from ... import hooks
from .. import configs, state

_CONVERT = "torch._dynamo.convert_frame"
_COMPILES_FOR_ITSELF = re.compile(r"torch[/\\](?:_higher_order_ops[/\\]|nn[/\\]attention[/\\])")
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+?)(?:_at_\d+)+")
_EXPLANATION = re.compile(r"Explanation: (.+?)(?:\. +[A-Z]|\.? *$)", re.MULTILINE)
# A compile id, a comment, and addresses that differ in each run.
_NOISE = re.compile(r"^[\d!/-]+: |  +# .*| at 0x\w+|, \d{12,}(?=\))")
_SOFT_ERRORS = ("Unsupported", "UserError", "RecompileLimitExceeded")
# Dynamo reports an error in the traced program as a break too.
_PROGRAMS_ERROR = re.compile("Observed exception|fake tensor call")


@dataclass
class Event:
    function: str
    place: Frame
    reason: str
    detail: str = ""
    uncompiled: str | None = None
    """The function that Dynamo gave up because of it."""


@dataclass
class Counts:
    frames: int = 0
    graphs: int = 0
    breaks: dict[object, Event] = field(default_factory=dict)
    recompiles: list[Event] = field(default_factory=list)
    limits: list[Event] = field(default_factory=list)


@dataclass
class Attempt:
    """Dynamo's work on one frame, with all its restarts."""

    function: str
    place: Frame
    callers: list[Frame]
    internal: bool
    """torch.cond and its kin compile their branches for themselves, even in eager code."""
    has_graph: bool = False
    failed_guards: list[str] | None = None
    limit: str | None = None
    given_up: str | None = None


class Ledger:
    def __init__(self) -> None:
        self.own, self.shared = Counts(), Counts()
        self._counts = self.own
        self._attempts: list[Attempt] = []

    @property
    def attempt(self) -> Attempt | None:
        return self._attempts[-1] if self._attempts else None

    @contextlib.contextmanager
    def open(self) -> Iterator[Ledger]:
        wrappers: dict[str, Callable[..., Any]] = {
            f"{_CONVERT}:_compile": self._compile,
            f"{_CONVERT}:get_and_maybe_log_recompilation_reasons": self._failed_guards,
            f"{_CONVERT}:exceeds_recompile_limit": self._limit,
            "torch._dynamo.symbolic_convert:InstructionTranslatorBase.log_graph_break": self._logged_break,
            "torch._dynamo.output_graph:OutputGraph.call_user_compiler": self._graph,
            # A profile from an earlier run makes shapes dynamic at once, and so hides recompiles.
            "torch._dynamo.pgo:get_cache_key": lambda original: None,
        }
        with contextlib.ExitStack() as stack:
            for path, wrapper in wrappers.items():
                stack.callback(hooks.around(path, wrapper))
            _start_afresh()
            stack.callback(_start_afresh)
            yield self

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For work that is shared between tests, and falls to whichever of them comes first."""
        outer, self._counts, before = self._counts, self.shared, self.shared.frames
        try:
            yield
        finally:
            self._counts = outer
            if self.shared.frames > before and not self.own.frames:
                _start_afresh()

    def cause_of(self, error: BaseException) -> tuple[str, Event] | None:
        """The break or recompile that Dynamo was told to raise, if that is what the error is."""
        if not type(error).__module__.startswith("torch._dynamo."):
            return None
        refused = {"RecompileError": self.own.recompiles, "FailOnRecompileLimitHit": self.own.limits}
        if events := refused.get(type(error).__name__):
            return "recompile", events[-1]
        if type(error).__name__ != "Unsupported" or _PROGRAMS_ERROR.search(_first_line(str(error))):
            return None
        function, place = _stopped_in(error)
        return ("graph_break", Event(function, place, _reason(error))) if place else None

    def _compile(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        attempt = _attempt_on(given["code"], given["locals"])
        # Dynamo drops its own frames from the stacks that it records by counting them, and ours are two more.
        kwargs["skip"] = kwargs.get("skip", 0) + 2
        self._attempts.append(attempt)
        try:
            return original(*args, **kwargs)
        except Exception as error:
            raises = given["one_graph"] or getattr(given.get("convert_frame_box"), "error_on_graph_break", False)
            is_soft = type(error).__name__ in _SOFT_ERRORS or torch._dynamo.config.suppress_errors
            if is_soft and not raises:
                attempt.given_up = attempt.function
                if not attempt.limit:
                    self._add_break(attempt, error)
            raise
        finally:
            self._attempts.pop()
            self._close(attempt)

    def _close(self, attempt: Attempt) -> None:
        if attempt.internal:
            return
        counts, guards = self._counts, attempt.failed_guards
        counts.frames += 1
        counts.graphs += attempt.has_graph
        reason = _first_line(_NOISE.sub("", guards[0])) if guards else "Dynamo names no guard"
        caller = locations.user_line(attempt.callers)
        detail = "\n".join([*(guards or ()), *([f"called at {caller[0]}:{caller[1]}"] if caller else ())])
        if attempt.limit:
            reason = f"{attempt.limit}, and the last guard to fail was: {reason}"
            counts.limits.append(Event(attempt.function, attempt.place, reason, detail, attempt.given_up))
        elif guards is not None:
            counts.recompiles.append(Event(attempt.function, attempt.place, reason, detail))

    def _failed_guards(self, original: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
        attempt = self.attempt
        if attempt is None or attempt.failed_guards is not None:
            return original(*args, **kwargs)
        # With error_on_recompile the call that logs does not return.
        if torch._dynamo.config.error_on_recompile:
            attempt.failed_guards = original(*args, **{**kwargs, "skip_logging": True})
        attempt.failed_guards = original(*args, **kwargs)
        return attempt.failed_guards

    def _limit(self, original: Callable[..., tuple[bool, str]], *args: Any) -> tuple[bool, str]:
        exceeded, name = original(*args)
        if exceeded and self.attempt:
            self.attempt.limit = f"{name} is {getattr(torch._dynamo.config, name)}"
        return exceeded, name

    def _graph(self, original: Callable[..., Any], *args: Any) -> Any:
        if self.attempt:
            self.attempt.has_graph = True
        return original(*args)

    def _logged_break(
        self, original: Callable[..., None], translator: Any, options: Any, reason: str, exc: Any
    ) -> None:
        if self.attempt:
            self._add_break(self.attempt, exc)
        original(translator, options, reason, exc)

    def _add_break(self, attempt: Attempt, error: BaseException) -> None:
        """A break is known by its line and kind, so it is one however often and by whatever way Dynamo meets it."""
        if attempt.internal:
            return
        breaks, traced = self._counts.breaks, state.unwrap_error(error)[1]
        function, stopped = _stopped_in(error)
        place = locations.user_line([*attempt.callers, *(traced or [attempt.place])]) or attempt.place
        if stopped is None and any(each.place == place for each in breaks.values()):
            # Dynamo went on into the tool's code at which it had broken.
            return
        # A library has lines of its own behind the one line of the project that calls it.
        innermost = next((frame for frame in reversed(traced) if locations.is_user_file(frame[0])), place)
        event = Event(function or attempt.function, place, _reason(error), str(error).strip())
        if innermost != place:
            event.reason += f", in {innermost[0].rpartition('-packages')[2].lstrip('/')}:{innermost[1]}"
        event = breaks.setdefault((innermost, _first_line(str(error))), event)
        event.uncompiled = event.uncompiled or attempt.given_up


def is_switched_off() -> bool:
    return bool(torch._dynamo.config.disable) or os.environ.get("TORCHDYNAMO_DISABLE") == "1"


def lost_its_warm_up(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "stance is 'fail_on_recompile'" in str(error)


def _start_afresh() -> None:
    """A reset also drops the callbacks that the project has registered."""
    handler = hooks.find("torch._dynamo.callback:callback_handler")
    callbacks = list(handler.start_callbacks), list(handler.end_callbacks)
    try:
        configs.forget_compiled_code()
    finally:
        handler.start_callbacks[:], handler.end_callbacks[:] = callbacks


def _attempt_on(code: Any, variables: dict[str, Any]) -> Attempt:
    callers = locations.live_stack()
    function, place = _plain(code.co_name), (code.co_filename, code.co_firstlineno)
    if not locations.is_user_file(place[0]):
        place = locations.user_line(callers) or place
        # torch's own modules and functions are compiled inside one wrapper.
        if function == "inner" and (wrapped := variables.get("fn")) is not None:
            function = getattr(wrapped, "__name__", type(wrapped).__name__)
    files = [file for file, _ in callers]
    entries = (index for index in reversed(range(1, len(files))) if state.enters_compiled_code(files[index]))
    starter = next((files[index - 1] for index in entries if not state.enters_compiled_code(files[index - 1])), "")
    return Attempt(function, place, callers, internal=bool(_COMPILES_FOR_ITSELF.search(starter)))


def _stopped_in(error: BaseException) -> tuple[str, Frame | None]:
    names = {(frame.filename, frame.lineno or 0): frame.name for frame in getattr(error, "real_stack", None) or ()}
    place = locations.user_line(state.unwrap_error(error)[1])
    return (_plain(names[place]), place) if place else ("", None)


def _reason(error: BaseException) -> str:
    """Dynamo's name for the kind of break, and the sentence that says what it met."""
    if (inner := state.unwrap_error(error)[0]) is not error:
        return f"the backend raised {type(inner).__name__}: {_first_line(str(inner))}"
    explanation = _EXPLANATION.search(str(error))
    return _first_line(str(error)) + (f": {_NOISE.sub('', explanation[1])}" if explanation else "")


def _first_line(text: str) -> str:
    return " ".join(text.strip().partition("\n")[0].split())


def _plain(name: str) -> str:
    """The part of a function after a break has a name that Dynamo made up."""
    while resumed := _RESUMED.fullmatch(name):
        name = resumed[1]
    return name
