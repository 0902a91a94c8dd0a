"""How a test failed, in a form that can be compared between processes."""

from __future__ import annotations

import itertools
import os
import re
import traceback
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from . import locations, messages
from .locations import Frame
from .redaction import redact_text
from .stacks.cuda import errors
from .stacks.torch import state

# Corrupted memory ends in any of these, by chance.
_MEMORY_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL")
_ESCAPE = re.compile(r"\x1b\[[0-9;]*m")
_NO_MEMORY = re.compile(r"\[enforce fail at alloc_cpu.*DefaultCPUAllocator: |CUDA error: out of memory")
_DECIMAL = re.compile(r"\d\.|\de[-+]?\d|\bnan\b|\binf\b")
MAX_DISPLAYED_LENGTH = 300


@dataclass(frozen=True)
class Failure:
    phase: str
    symptom: str
    kind: str
    """The exception's class, or the signal."""
    message: str = ""
    place: tuple[Frame, ...] = ()
    """The user's frames outside compiled code, which are the same on every backend."""
    origin: Frame | None = None
    """The user's innermost line."""
    in_compiler: bool = False
    message_tail: str = ""
    """The rest of a first line that is too long for `message`. It is compared, and never displayed."""

    @classmethod
    def from_exception(cls, error: BaseException, phase: str) -> Failure:
        frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        outside = itertools.takewhile(lambda frame: not state.enters_compiled_code(frame[0]), frames)
        cause, traced, in_compiler = state.unwrap_error(error)
        kind, first_line = type(cause).__name__, _headline(cause)
        message = first_line[:MAX_DISPLAYED_LENGTH]
        symptom = _symptom(cause, kind, message, in_compiler)
        if symptom == "hang":
            return cls.of_hang(phase, kind, message, frames)
        return cls(
            phase=phase,
            symptom=symptom,
            kind=kind,
            message=message,
            place=tuple(frame for frame in outside if locations.is_user_file(frame[0])),
            origin=locations.user_line([*frames, *traced]),
            in_compiler=in_compiler,
            message_tail=first_line[MAX_DISPLAYED_LENGTH:],
        )

    @classmethod
    def of_hang(cls, phase: str, kind: str, message: str, frames: list[Frame]) -> Failure:
        outside = state.outside_compiler(frames)
        return cls(phase, "hang", kind, message, origin=locations.user_line(outside), in_compiler=outside != frames)

    @classmethod
    def load(cls, data: dict[str, Any]) -> Failure:
        place = tuple(tuple(frame) for frame in data["place"])
        return cls(**{**data, "place": place, "origin": data["origin"] and tuple(data["origin"])})

    @property
    def corrupts_memory(self) -> bool:
        return self.kind in _MEMORY_SIGNALS

    @property
    def may_be_late(self) -> bool:
        """A CUDA error that an earlier line's kernel may have caused."""
        return self.symptom == "device_fault" and errors.may_be_late(self.message)

    @property
    def signature(self) -> tuple[object, ...]:
        """Equal for failures that differ only in numbers, paths and addresses."""
        if self.symptom == "crash":
            return ("crash", "memory" if self.corrupts_memory else self.kind)
        # Where memory or time runs out, or a kernel's fault comes to light, differs from run to run.
        if self.symptom in ("oom", "hang") or self.may_be_late:
            return (self.symptom,)
        return (self.phase, self.kind, self.place, messages.compute_signature_text(self.message + self.message_tail))

    def truncate_signature(self, max_length: int) -> tuple[object, ...]:
        """Return `signature` with only the first `max_length` characters of the normalized message."""
        signature = self.signature
        return (*signature[:3], *(str(text)[:max_length] for text in signature[3:]))

    def compute_group_text(self, parameter_texts: Collection[str]) -> str:
        """The group key is a hash of this text, so it must not depend on a secret."""
        text = f"{self.kind}: {self.message}{self.message_tail}" if self.message else self.kind
        return messages.compute_group_text(redact_text(text), parameter_texts)

    def counts_differ(self, other: Failure) -> bool:
        """Whether whole numbers in the messages differ: `2 == 1` is another failure than `0 == 1`."""
        mine, theirs = (messages.PATH_OR_ADDRESS.sub("", failure.message) for failure in (self, other))
        return mine != theirs and not _DECIMAL.search(mine + theirs)

    def __str__(self) -> str:
        # A secret that the truncation has cut in two would no longer be recognized.
        message = redact_text(self.message + self.message_tail)[:MAX_DISPLAYED_LENGTH] if self.message_tail else None
        return f"{self.kind}: {message or self.message}" if self.message else self.kind


def colourless(text: str) -> str:
    return _ESCAPE.sub("", text)


def _headline(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(type(error), error)).partition(": ")[2]
    return colourless(text).strip().partition("\n")[0][: messages.MAX_MESSAGE_LENGTH]


def _symptom(error: BaseException, kind: str, message: str, in_compiler: bool) -> str:
    if kind == "Failed" and message.startswith("Timeout"):
        return "hang"
    if kind == "OverBudget":
        return "budget"
    if _is_out_of_memory(error):
        return "oom"
    if errors.is_from_cuda(message):
        return "device_fault"
    asserts = isinstance(error, AssertionError) or kind == "Failed" or "DocTestFailure" in kind
    return "assertion" if asserts and not in_compiler else "exception"


def out_of_memory(error: BaseException) -> BaseException | None:
    """The error that says that memory ran out: this one, one inside the compiler's wrappers, or its direct cause."""
    causes = (state.unwrap_error(error)[0], error.__cause__)
    return next((each for each in causes if each is not None and _is_out_of_memory(each)), None)


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.match(_headline(error)))


def relative(file: str, root: str) -> str:
    """A path as the user knows it: from the project's root if it lies inside."""
    return file.removeprefix(root.rstrip(os.sep) + os.sep)
