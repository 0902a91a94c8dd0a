"""CuTe DSL's errors and diagnostics in words, and the re-run of a failed test in its debug mode."""

from __future__ import annotations

import dataclasses
import itertools
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..failures import colourless
from ..stacks.cute import FOLDER
from ..stacks.cute.messages import Build, Diagnostic, Kernel
from ..trials import events
from ..trials.spec import Switches
from .finding import Finding
from .inquiry import AS_WRITTEN, Inquiry, Verdict

CAUSE = "cute"
DEBUG = Switches(probe="cute")
LISTING = f"{FOLDER}/diagnostics.txt"

_SEVERITIES = ("error", "warning", "remark")
_MOST_NOTES = 5
_DIFFERS = "the debug build differs from the one that failed: it has line information and more checks"

Relative = Callable[[str], str | None]


def finding_of(found: Diagnostic, relative: Relative) -> Finding:
    file = found.file and relative(found.file)
    finding = Finding(CAUSE, _headline(found, relative), found.source, found.kernel, file, found.line)
    finding.notes = _details(found)
    return finding


def notes_on(builds: Sequence[Build], relative: Relative, said: Finding | None = None) -> list[str]:
    """The totals and the gravest diagnostics, apart from the one that is `said`."""
    kernels = [kernel for build in builds for kernel in build.kernels]
    totals = f"CuTe DSL compiled {len(kernels)} kernel{'s' * (len(kernels) != 1)}"
    totals += f" in {len(builds)} build{'s' * (len(builds) != 1)}"
    if measured := [each for each in kernels if each.registers is not None]:
        most = max(measured, key=lambda each: (each.spill_bytes, each.registers))
        totals += f"; {'the largest, ' * (len(measured) > 1)}{most.function}{',' * (len(measured) > 1)} {_usage(most)}"
    known = said and (said.file, said.line, said.subsystem)
    unsaid = (
        each for each in _gravest_first(builds) if (each.file and relative(each.file), each.line, each.source) != known
    )
    others = {_headline(each, relative): each for each in unsaid}
    notes = [totals]
    for line, each in list(others.items())[:_MOST_NOTES]:
        notes.append(line + f"\n  suggestion: {each.suggestion}" * bool(each.suggestion))
    return notes + [f"{LISTING} has all {len(others)} diagnostics"] * (len(others) > _MOST_NOTES)


def listing(build: Build, relative: Relative) -> str:
    lines = [f"{build.function} for {build.arch}, as {build.symbol}" + " (failed)" * build.failed]
    lines += [f"  files in {build.folder}"] * bool(build.folder)
    for kernel in build.kernels:
        lines.append(f"  kernel {kernel.function} at {relative(kernel.file)}:{kernel.line}, as {kernel.symbol}")
        lines += [f"    {_usage(kernel)}"] * (kernel.registers is not None)
    for each in build.diagnostics:
        lines += [f"  {_headline(each, relative)}", *(textwrap.indent(text, "    ") for text in _details(each))]
    return "\n".join(lines) + "\n\n"


def facts_of(builds: Sequence[Build], relative: Relative) -> dict[str, Any]:
    facts = [dataclasses.asdict(build) for build in builds]
    for each in (each for build in facts for each in (*build["kernels"], *build["diagnostics"])):
        each["file"] = each["file"] and relative(each["file"])
    return {"builds": facts}


def refusal(inquiry: Inquiry, seen: Finding) -> Finding | None:
    """The run's failure was the DSL's own error. None unless that comes back in a clean process."""
    inquiry.expect(AS_WRITTEN, DEBUG)
    if not inquiry.fails(AS_WRITTEN):
        return None
    result = inquiry.result(DEBUG)
    same_call = result.failure is not None and result.failure.place[:1] == inquiry.failure.place[:1]
    finding = dataclasses.replace(seen)
    for event in result.all("cute_error") if same_call else ():
        debug = finding_of(Diagnostic(**event["error"]), inquiry.path)
        # Debug mode checks each op as it is traced, and so has the line of what otherwise fails as a whole.
        if (debug.file, debug.line) == (seen.file, seen.line) or (not seen.line and debug.subsystem != "nvvm"):
            finding = debug
    finding.confirmed = "the same error ends the compile in a clean process"
    return finding


def with_debug_build(inquiry: Inquiry) -> Finding:
    """The inquiry's finding, with what debug mode shows. A defect that it finds need not be why the test failed."""
    result, finding = inquiry.result(DEBUG), inquiry.finding
    if not (builds := [Build.load(event["build"]) for event in result.all("cute")]):
        return finding
    finding = dataclasses.replace(not_cleared(finding))
    own = "cute" in itertools.dropwhile("began".__ne__, (event["event"] for event in result.events))
    # Only an error that ends the test, since it may expect one.
    ended_by = [Diagnostic(**event["error"]) for event in result.all("cute_error")]
    if finding.cause == "inconclusive" and own and ended_by:
        defect = finding_of(ended_by[0], inquiry.path)
        defect.summary = f"in debug mode the compiler stops at an {defect.summary}"
        defect.notes += ["it is not shown that this is why the test failed", finding.summary, *finding.notes]
        finding = dataclasses.replace(defect, cause=finding.cause, facts=finding.facts, files=finding.files)
    outcome = {Verdict.PASS: "passes", Verdict.SAME: "fails the same way", Verdict.OTHER: "fails in another way"}
    ran = outcome.get(inquiry.verdict(DEBUG), f"did not end ({inquiry.why_void(DEBUG)})")
    more = [f"run again in CuTe's debug mode, the test {ran}; {_DIFFERS}", *notes_on(builds, inquiry.path, finding)]
    more += ["they were compiled while the test's file was imported, and may be for other tests"] * (not own)
    more += [note for event in result.all("cute_notes") for note in event["notes"]]
    folder = Path(result.folder)
    files = {each.relative_to(folder).as_posix(): each.read_bytes() for each in sorted(folder.glob(f"{FOLDER}/*/*"))}
    texts = {
        LISTING: "".join(listing(build, inquiry.path) for build in builds),
        f"{FOLDER}/output.txt": colourless(events.text_of(folder / "output.txt")),
    }
    files |= {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    finding.notes, finding.files = [*finding.notes, *more], finding.files | files
    finding.facts = finding.facts | {"cute": facts_of(builds, inquiry.path) | {"rerun": True}}
    return finding


def not_cleared(finding: Finding) -> Finding:
    """For a test with CuTe code. The control switches off torch's compiler, and there is none for this one."""
    if finding.cause != "not_compiler":
        return finding
    summary = finding.summary.removeprefix("not a compiler fault: ").removesuffix(", and compiles nothing")
    summary = summary.replace("its code runs uncompiled", "torch.compile is off")
    return dataclasses.replace(finding, cause="inconclusive", summary=f"{summary}; its CuTe code was not ruled out")


def _gravest_first(builds: Sequence[Build]) -> list[Diagnostic]:
    found = (each for build in builds for each in build.diagnostics)
    return sorted(found, key=lambda each: _SEVERITIES.index(each.severity) if each.severity in _SEVERITIES else 3)


def _headline(found: Diagnostic, relative: Relative) -> str:
    where = f" in {found.kernel}" * bool(found.kernel) + (
        f" at {relative(found.file)}:{found.line}" if found.file else ""
    )
    return f"{found.severity}{where}: {found.message} ({' '.join(filter(None, (found.source, found.code)))})"


def _details(found: Diagnostic) -> list[str]:
    return [found.reason] * bool(found.reason) + [f"suggestion: {found.suggestion}"] * bool(found.suggestion)


def _usage(kernel: Kernel) -> str:
    return (
        f"has {kernel.registers} registers, {kernel.spill_bytes} bytes spilled and {kernel.stack_bytes} bytes of stack"
    )
