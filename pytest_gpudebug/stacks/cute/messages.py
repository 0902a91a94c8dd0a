"""What CuTe DSL's compiler and its errors say, as plain data."""

from __future__ import annotations

import dataclasses
import os
import re
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ... import locations
from ...failures import colourless
from ...locations import Frame
from .. import names

BUILD_OF_ERROR = "gpudebug_build"
"""The attribute of an exception that ended a watched build."""

_LOCATION = re.compile(r'"([^"]+\.py)":(\d+):\d+|--> (.+\.py):(\d+)')
_HEADLINE = re.compile(r"^error(?:\[(.+?)\])?: *(.*)", re.MULTILINE)
_SUGGESTION = re.compile(r"^ *suggestion: (.*(?:\n {6,}\S.*)*)", re.MULTILINE)
_MLIR_ERROR = re.compile(r"^error: (?:.*:\d+:\d+\)*|unknown): (.*)", re.MULTILINE)
_ENTRY = re.compile(r"Compiling entry function '(.+?)'")
_IN_DSL = os.path.join("cutlass", "base_dsl", "")
_TRACING = ("generate_mlir", "_device_func_impl", "_prepare_compilation", "run_preprocessor")
_LONGEST = 400


@dataclass
class Diagnostic:
    severity: str
    """error, warning or remark."""
    source: str
    """nvvm, ptxas, loop, tracing or compiler."""
    code: str
    message: str
    kernel: str | None = None
    """The Python function."""
    file: str | None = None
    line: int | None = None
    reason: str = ""
    suggestion: str = ""


@dataclass
class Kernel:
    function: str
    symbol: str
    """Its name in the PTX and in NVIDIA's tools."""
    file: str
    line: int
    registers: int | None = None
    spill_bytes: int | None = None
    stack_bytes: int | None = None


@dataclass
class Build:
    """One compile of a `@cute.jit` function."""

    function: str
    symbol: str
    arch: str
    folder: str | None = None
    kernels: list[Kernel] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    failed: bool = False

    @classmethod
    def load(cls, data: dict[str, Any]) -> Build:
        kernels, found = [Kernel(**each) for each in data["kernels"]], [Diagnostic(**d) for d in data["diagnostics"]]
        return cls(**{**data, "kernels": kernels, "diagnostics": found})

    def read_usage(self, log: str) -> None:
        """From ptxas's verbose output. A function that is not inlined has figures of its own, after its kernel's."""
        _, *parts = _ENTRY.split(log)
        texts = dict(zip(parts[::2], parts[1::2], strict=True))
        for kernel in self.kernels:
            if registers := re.search(r"Used (\d+) registers", text := texts.get(kernel.symbol, "")):
                kernel.registers = int(registers[1])
                kernel.spill_bytes = sum(map(int, re.findall(r"(\d+) bytes spill stores", text)))
                kernel.stack_bytes = sum(map(int, re.findall(r"(\d+) bytes stack frame", text)))

    def add(self, found: Any, kernel: str | None, lines: Mapping[Frame, set[str]]) -> None:
        """One of the DSL's `CompilerDiagnostic`s. `lines` has the kernels that were traced through each line."""
        reason = found.reason.partition("\n\nptxas output:")[0]
        source = re.search("nvvm|ptxas|sync|loop|pipeline", f"{found.namespace} {found.code} {found.name}".lower())
        file, line = _place_in(found.location) or (None, None)
        # An op with no place of its own, as a loop is, gets that of the host function's decorator.
        if found.location.startswith('loc("<module>"') and len({each.function for each in self.kernels}) == 1:
            file, line = self.kernels[0].file, self.kernels[0].line
        kernel = kernel or self._kernel_at((file, line) if file and line else None, lines)
        texts = [_short(self._readable(text)) for text in (found.message, reason, found.suggestion)]
        code = found.code if " " not in found.code else found.name
        source_name = {"sync": "nvvm", "pipeline": "loop"}.get(source[0], source[0]) if source else "compiler"
        new = Diagnostic(found.severity, source_name, code, texts[0], kernel, file, line, *texts[1:])
        self.diagnostics += [new] * (new not in self.diagnostics)

    def _readable(self, text: str) -> str:
        for kernel in sorted(self.kernels, key=lambda each: -len(each.symbol)):
            text = text.replace(kernel.symbol, kernel.function)
        return text

    def _kernel_at(self, place: Frame | None, lines: Mapping[Frame, set[str]]) -> str | None:
        around = names.function_at(*place) if place else None
        kernels = {each.function for each in self.kernels}
        if around and around.name in (*kernels, self.function):
            return around.name
        users = (place and lines.get(place)) or kernels
        return min(users) if len(users) == 1 else around and around.name


def error_in(error: BaseException) -> Diagnostic | None:
    """What was wrong, if this ended the tracing or compiling of CuTe code. An error of a launch is not that."""
    frames = traceback.extract_tb(error.__traceback__)
    entry = next((n for n, each in enumerate(frames) if _IN_DSL in each.filename and each.name in _TRACING), None)
    kinds = {kind.__name__ for kind in type(error).__mro__}
    launches = any(each.name == "run_compiled_program" for each in frames)
    if entry is None or launches or "DSLCudaRuntimeError" in kinds:
        return None
    text = colourless(str(error))
    if "CompilerDiagnosticError" in kinds:
        return _of_compiler(error, text)
    traced = [(each.filename, each.lineno or 0) for each in frames[entry:] if locations.is_user_file(each.filename)]
    found = Diagnostic("error", "tracing", type(error).__name__, _short(text.strip().partition("\n")[0]))
    place = locations.user_line(traced)
    if "DSLBaseError" in kinds:
        own, cause = vars(error), str(vars(error).get("cause") or "")
        found.source = "compiler" if "DSLRuntimeError" in kinds and not traced else "tracing"
        found.code = own.get("code") or found.code
        of_mlir = _MLIR_ERROR.search(cause)
        found.message = _short(of_mlir[1] if of_mlir else colourless(str(own.get("message"))))
        found.reason = "" if of_mlir or cause in found.message else _short(colourless(cause))
        suggestion = own.get("suggestion") or ""
        found.suggestion = _short(colourless(suggestion if isinstance(suggestion, str) else " ".join(suggestion)))
        reported = (own["filename"], own["line"]) if own.get("filename") and own.get("line") else None
        # The DSL may name the call that began the tracing, or a file of its own. A line that is not on the stack
        # comes from its analysis of the source, as for an early `return`, which never runs.
        is_static = reported is not None and reported not in [(each.filename, each.lineno) for each in frames]
        location = reported or _place_in(cause)
        if location and locations.is_user_file(location[0]) and (is_static or location in traced or not place):
            place = location
    return _placed(found, place, traced)


def _of_compiler(error: BaseException, text: str) -> Diagnostic:
    headline = _HEADLINE.search(text)
    code, message = (headline[1] or "", headline[2]) if headline else ("", text.strip().partition("\n")[0])
    build: Build | None = getattr(error, BUILD_OF_ERROR, None)
    for each in build.diagnostics if build else ():
        if each.message == _short(message) and each.source != "compiler":
            # A warning may have been made an error.
            return dataclasses.replace(each, severity="error")
    source = re.search("nvvm|ptxas", f"{code} {vars(error).get('backend')}".lower())
    found = Diagnostic("error", source[0] if source else "compiler", code.rpartition(":")[2], _short(message))
    found.reason = _short(vars(error).get("ptxas_error") or vars(error).get("nvvm_error") or "")
    found.suggestion = _short(" ".join(_SUGGESTION.findall(text)))
    return _placed(found, _place_in(text), [])


def _placed(found: Diagnostic, place: Frame | None, traced: list[Frame]) -> Diagnostic:
    found.file, found.line = place or (None, None)
    around = [function for each in (*traced, place) if each and (function := names.function_at(*each))]
    found.kernel = next((each.name for each in around if each.is_kernel), around[-1].name if around else None)
    return found


def _place_in(text: str) -> Frame | None:
    """MLIR lists the frames of a call site from the innermost."""
    frames = [(found[1] or found[3], int(found[2] or found[4])) for found in _LOCATION.finditer(text)]
    return locations.user_line(frames[::-1])


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
