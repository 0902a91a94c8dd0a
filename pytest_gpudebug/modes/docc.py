"""Mode `docc`: chooses docc's target, and keeps the SDFG of each stage and the generated code."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pytest

from .. import target_option
from ..quantities import plural
from ..stacks import runner
from ..stacks.docc import NAME, targets
from .declaration import Mode, Setting, count, flag, words

if TYPE_CHECKING:
    from ..evidence import Evidence
    from ..stacks.docc.programs import Builds

_FIXTURE = "docc_target"
_CHECKS = {"cuda_debug": "DOCC_CUDA_DEBUG", "rocm_debug": "DOCC_ROCM_DEBUG"}
# It asks nvidia-smi.
_lacks_device = functools.cache(targets.lacks_device)


@contextlib.contextmanager
def _aid(evidence: Evidence) -> Iterator[str]:
    from ..stacks.docc import backend, programs

    def skip_if_impossible(original: Callable[..., Any], program: Any, /, *args: Any, **kwargs: Any) -> Any:
        if target and program.options.target == target:
            _skip_for(target, _lacks_device(target) or targets.lacks_compiler(target))
        return original(program, *args, **kwargs)

    settings, item = evidence.settings, evidence.item
    asks = _FIXTURE in getattr(item, "fixturenames", ())
    target, *others = settings["target"] or [target_option.of_project(item.config) or ("none" if asks else None)]
    # A target for the whole run must not skip the tests that have nothing to do with docc.
    if target and (asks or any("target" in mark.kwargs for mark in item.iter_markers("gpudebug"))):
        _skip_for(target, _lacks_device(target))
    builds = programs.Builds(evidence.folder() / NAME, functools.partial(_aids, settings))
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        if not programs.reuses_builds():
            patch.setenv(programs.FOLDER_VARIABLE, str(builds.folder))
        for name, variable in _CHECKS.items():
            if settings[name] is not None and variable not in os.environ:
                patch.setenv(variable, str(int(settings[name])))
        stack.enter_context(builds.open())
        stack.enter_context(programs.intercepted(compile=skip_if_impossible))
        stack.enter_context(backend.selecting(target, builds.on_compile))
        yield target or "none"
        # Before Dynamo's reset, which raises once the CUDA context is dead.
        _report(evidence, builds, others)


def _skip_for(target: str, reason: str | None) -> None:
    if reason:
        runner.skip(f"docc's target {target} cannot run here: {reason}")


def _aids(settings: Mapping[str, Any], options: Any) -> dict[str, Any]:
    # A build that fails in a thread aborts the process. Code for the CPU is one file, so threads gain nothing.
    threads = int(options.target in ("none", "sequential", "openmp"))
    threads = threads if settings["build_threads"] is None else settings["build_threads"]
    return {"debug_dump": settings["debug_dump"], "debug_build": settings["debug_build"], "build_thread_count": threads}


def _report(evidence: Evidence, builds: Builds, unused: list[str]) -> None:
    from ..stacks.docc import programs

    for path in [path for path in builds.folder.rglob("*") if path.is_file() and not programs.is_evidence(path)]:
        path.unlink()
    if unused:
        evidence.note(f"pytest cannot parametrise the test from there, so it was not run for {', '.join(unused)}")
        evidence.keep()
    if not (builds.facts or builds.folder.exists()):
        return
    evidence.facts[NAME] = {"builds": builds.facts}
    if built := [each["target"] for each in builds.facts if each["built"]]:
        evidence.note(f"docc built {plural(len(built), 'program')} for {', '.join(dict.fromkeys(built))}")
    if unknown := [name for name in dict.fromkeys(built) if name not in targets.known()]:
        evidence.note(f"{unknown[0]!r} is none of docc's targets, and docc ignores one that it does not know")
    if unknown or evidence.settings["debug_dump"]:
        evidence.keep()


def _targets(value: object) -> tuple[str, ...]:
    known = {name.lower(): name for name in targets.known()}
    if not (given := words(value)) or set(given) - known.keys():
        raise ValueError(f"must be one or more of docc's targets ({', '.join(known.values())})")
    return tuple(known[name] for name in dict.fromkeys(given))


MODE = Mode(
    NAME,
    "choose docc's target, and keep the SDFG of each stage and the generated code",
    _aid,
    {
        "target": Setting(_targets, None, "docc's target, for calls that name none; several run the test once each"),
        "debug_dump": Setting(flag, True, "keep the SDFG of each stage, also for a test that passes"),
        "debug_build": Setting(flag, False, "build docc's code with debug information"),
        "build_threads": Setting(count, None, "threads for building docc's code (default: 1 for the CPU)"),
        "cuda_debug": Setting(flag, None, "check each CUDA call in docc's code"),
        "rocm_debug": Setting(flag, None, "check each HIP call in docc's code"),
    },
    alters=True,
    fixture=_FIXTURE,
    needs=("docc.compiler",),
    install="'pytest-gpudebug[docc]'",
    survives=True,
    varies="target",
)
