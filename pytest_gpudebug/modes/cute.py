"""Mode `cute`: CuTe DSL's debug mode, files and diagnostics for one test, and limits on registers and spills."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ..stacks import runner
from ..stacks.cute import ARTIFACTS, FOLDER, PREFIXES, is_loaded
from .declaration import Mode, Setting, count, flag, size, some_of

if TYPE_CHECKING:
    from ..diagnosis.finding import Finding
    from ..evidence import Evidence
    from ..stacks.cute.builds import CuteDebug
    from ..stacks.cute.messages import Build

NAME = "cute"
# Each limit's cause, and the figure of a kernel that it limits.
_LIMITS = {"max_spill_bytes": ("spill", "spill_bytes"), "max_registers": ("registers", "registers")}
_VARIABLES = {"debug": "DEBUG", "lineinfo": "LINEINFO", "compiler_opt": "COMPILER_OPT", "arch": "ARCH"}
_LEVELS = {"off": 0, "all": 1, "debug": 10, "info": 20, "warning": 30, "error": 40, "critical": 50}


@contextlib.contextmanager
def _aid(evidence: Evidence) -> Iterator[CuteDebug]:
    from ..diagnosis import cute
    from ..stacks.cute import builds

    def list_build(build: Build) -> None:
        # At once, since a kernel may then crash or hang.
        with contextlib.suppress(OSError):
            watch.folder.mkdir(exist_ok=True)
            with (evidence.folder() / cute.LISTING).open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(cute.listing(build, evidence.relative))

    given, folder = evidence.settings, evidence.folder()
    limits = [name for name in _LIMITS if given[name] is not None]
    needed = "warnings" * given["fail_on_warnings"] + " warnings{ptx} remarks{ptx}" * bool(limits)
    work = folder.parent / f"cute-{os.getpid()}"
    log = (level, given["log_to_console"]) if (level := _log_level(given)) else None
    watch = builds.CuteDebug(
        folder, work, _variables(given, bool(limits)), given["keep"], needed.strip(), list_build, log
    )
    with watch.open():
        evidence.on_end(builds.flush_printf)
        if checks := limits + ["fail_on_warnings"] * given["fail_on_warnings"]:
            evidence.on_pass(lambda: _over_budget(evidence, watch, checks))
            # A fixture's teardown may compile too.
            evidence.on_done(lambda: _over_budget(evidence, watch, checks) if watch.kernels else None, may_fail=True)
        yield watch
    _report(evidence, watch)


def explain(evidence: Evidence, error: BaseException) -> None:
    """For each failure of a watched test, with or without the mode."""
    if not is_loaded():
        return
    from ..diagnosis import cute
    from ..stacks.cute import messages

    if found := messages.error_in(error):
        finding = cute.finding_of(found, evidence.relative)
        if found.source == "compiler" and (options := evidence.settings["compiler_opt"]):
            finding.summary += f"; a word that the DSL does not know in compiler_opt={options!r} has this effect"
        evidence.blame(finding)


def _variables(given: Mapping[str, Any], has_limits: bool) -> dict[str, str]:
    # A limit is for the code that is shipped, which debug mode may change.
    values = {**given, "debug": not has_limits if given["debug"] is None else given["debug"]}
    texts = {name: str(int(value)) if isinstance(value, bool) else value for name, value in values.items()}
    return {variable: texts[name] for name, variable in _VARIABLES.items() if texts[name] is not None}


def _log_level(given: Mapping[str, Any]) -> int:
    users = {
        name: os.environ.get(f"{PREFIXES[0]}LOG_{name}", "").strip() for name in ("LEVEL", "TO_FILE", "TO_CONSOLE")
    }
    logs = given["log_to_console"] or any(flag(users[name] or False) for name in ("TO_FILE", "TO_CONSOLE"))
    if users["LEVEL"] and (logs or given["log_level"]):
        return _level(users["LEVEL"])
    return int(logs) if given["log_level"] is None else int(given["log_level"])


def _over_budget(evidence: Evidence, watch: CuteDebug, checks: list[str]) -> Finding | None:
    from ..diagnosis import cute
    from ..diagnosis.finding import Finding

    builds = [build for build in watch.builds if not build.failed]
    findings = [each for name in checks if name in _LIMITS for build in builds for each in _over(evidence, name, build)]
    if "fail_on_warnings" in checks:
        warnings = (each for build in builds for each in build.diagnostics if each.severity == "warning")
        findings += [cute.finding_of(each, evidence.relative) for each in warnings]
    if not watch.kernels:
        problem = f"{checks[0]} checked nothing: the test compiled no CuTe kernel"
        # A limit of a module or a run also covers tests that have no kernel.
        if any(name in mark.kwargs for mark in evidence.item.own_markers for name in checks):
            why = "one that is compiled at import, in a shared fixture or for the project's own cache does not count"
            findings.append(Finding("inconclusive", problem, notes=[why]))
        else:
            evidence.note(problem)
            evidence.keep()
    for other in findings[1:]:
        findings[0].notes.append(f"also {other.summary}")
    return findings[0] if findings else None


def _over(evidence: Evidence, name: str, build: Build) -> Iterator[Finding]:
    from ..diagnosis.finding import Finding

    (cause, figure), most = _LIMITS[name], evidence.settings[name]
    for kernel in build.kernels:
        if (value := getattr(kernel, figure)) is None:
            yield Finding("inconclusive", f"{name} was not checked: ptxas told nothing of {kernel.function}")
        elif value > most:
            # ptxas counts by the kernel. The DSL adds the line at which most values are alive.
            hints = [each for each in build.diagnostics if (each.code, each.kernel) == (cause, kernel.function)][:1]
            places = ((each.file, each.line) for each in hints if each.file and each.line)
            file, line = next(places, (kernel.file, kernel.line))
            does = f"spills {value} bytes" if cause == "spill" else f"uses {value} registers"
            summary = f"{kernel.function}{evidence.at((file, line))} {does} on {build.arch}, over {name}={most}"
            notes = [f"suggestion: {each.suggestion}" for each in hints]
            yield Finding(cause, summary, "ptxas", kernel.function, evidence.relative(file), line, notes=notes)


def _report(evidence: Evidence, watch: CuteDebug) -> None:
    from ..diagnosis import cute

    if not (watch.builds or any(watch.folder.glob("*/*"))):
        return
    evidence.keep()
    evidence.facts[NAME] = cute.facts_of(watch.builds, evidence.relative)
    notes = cute.notes_on(watch.builds, evidence.relative, evidence.gathered.finding) if watch.builds else []
    if any(watch.folder.glob("child-processes/*")) and any(evidence.settings[name] is not None for name in _LIMITS):
        notes.append("the kernels of child processes were not held to the limits")
    for name, variable in {**_VARIABLES, "keep": "KEEP"}.items():
        if variable in watch.overruled and evidence.settings[name] != MODE.settings[name].default:
            notes.append(f"{PREFIXES[0]}{variable} is set, and wins over {name}=")
    for note in (*notes, *watch.notes):
        evidence.note(note)
    if printed := runner.stdout_of(evidence.item):
        (evidence.folder() / FOLDER / "output.txt").write_text(printed, "utf-8", "backslashreplace")


def _level(value: object) -> int:
    if not ((word := str(value).strip().lower()) in _LEVELS or word.isdecimal()):
        raise ValueError(f"must be a number or one of {', '.join(_LEVELS)}")
    return _LEVELS[word] if word in _LEVELS else int(word)


def _arch(value: object) -> str:
    if not (found := re.fullmatch(r"(?:sm_?)?(\d{2,3}[af]?)", str(value).strip().lower())):
        raise ValueError("must be a GPU architecture, such as sm_90a")
    return f"sm_{found[1]}"


def _options(value: object) -> str:
    text = " ".join(map(str, value)) if isinstance(value, (list, tuple)) else value
    if not isinstance(text, str) or "\0" in text:
        raise ValueError("must be text, as in CUTE_DSL_COMPILER_OPT")
    return text.strip()


MODE = Mode(
    NAME,
    "CuTe DSL's debug mode: diagnostics with their kernel and line, and IR, PTX, CUBIN and SASS",
    _aid,
    {
        "debug": Setting(flag, None, "CuTe's debug mode (default: on, unless registers or spills are limited)"),
        "lineinfo": Setting(flag, None, "Python lines in PTX and SASS (default: as debug)"),
        "keep": Setting(some_of(*ARTIFACTS, none=True), ARTIFACTS, "CuTe's files to keep, or all or none"),
        "compiler_opt": Setting(_options, None, "CuTe's compiler options (default: all warnings and remarks)"),
        "arch": Setting(_arch, None, "the GPU that CuTe compiles for"),
        "log_level": Setting(_level, None, "keep CuTe's log, from this level on"),
        "log_to_console": Setting(flag, False, "also print that log"),
        "max_spill_bytes": Setting(size, None, "fail a test with a CuTe kernel that spills more"),
        "max_registers": Setting(count, None, "fail a test with a CuTe kernel that uses more registers"),
        "fail_on_warnings": Setting(flag, False, "fail a test for which CuTe's compiler warns"),
    },
    alters=True,
    fixture="cute_debug",
    needs=("cutlass.cute",),
    install="'pytest-gpudebug[cute]'",
)
