"""`gpudebug doctor`: what is installed, which modes can work here, and which variables are set in vain."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from . import machine, packages
from .cases import switches_in
from .execution.sandboxes.spec import SandboxKind, SandboxSettings
from .faults.native import has_pystack
from .modes import BUILT_IN, Mode, auto, blocking, compile, cute, distributed, docc, isolate, native, sanitize
from .plans import missing_package
from .report.text import printable
from .stacks.cuda import sanitizer
from .stacks.docc import targets
from .stacks.torch import variables
from .trials import fork_safety, processes, sandboxing, tlparse
from .trials.templates import Interpreter, ProcessSpec, Template

_PACKAGES = (
    "pytest-gpudebug",
    "pytest",
    "pytest-xdist",
    "pystack",
    "triton",
    "numpy",
    "nvidia-cutlass-dsl",
    "docc-compiler",
)
_TOOLS = ("nvidia-smi", "nvcc", "compute-sanitizer", "cuda-gdb", "gdb")
_SECONDS_FOR_TORCH = 120

_Survey = Mapping[str, Any]
_Tools = Mapping[str, str | None]
_Limit = tuple[tuple[Mode, ...], str]
"""The modes that are held back, and by what."""


def examine() -> str:
    idle = variables.idle(os.environ) | variables.mistyped(os.environ)
    environ = {name: value for name, value in os.environ.items() if name not in idle}
    with ThreadPoolExecutor() as pool:
        fork_obstacle = pool.submit(_find_fork_obstacle, environ)
        torch = _ask_torch(environ)
    if "problem" not in torch:
        torch["fork_obstacle"] = fork_obstacle.result()
    # A virtual environment's programs count, also when it has not been activated.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    compiler = os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    tools = {name: shutil.which(name, path=path) for name in (compiler, *_TOOLS)}
    tools["tlparse"] = tlparse.find()
    tools["compute-sanitizer"] = sanitizer.find()
    versions = {
        "Python": platform.python_version(),
        **{name: packages.version(name) or "not installed" for name in _PACKAGES},
    }
    gpus = {f"cuda:{index}": gpu for index, gpu in enumerate(torch.get("gpus", ()))}
    limits = list(_limits(torch, tools, compiler))
    sections = {
        "Versions": {**versions, **torch.get("versions", {"torch": torch.get("problem")})},
        "Devices": {"cpu": torch.get("cpu", machine.cpu()), **(gpus or {"cuda": "none found"})},
        "Tools": {name: found or "not found" for name, found in tools.items()},
        "Sandbox for re-runs": _describe_sandboxes(),
        "Modes": {mode.name: _can_work(mode, torch, tools, limits) for mode in BUILT_IN},
        "Variables that steer torch": {k: v for k, v in switches_in(os.environ).items() if k not in idle},
        "Variables that are set in vain": idle,
    }
    return printable("\n\n".join(_section(*each) for each in sections.items()))


def _ask_torch(environ: dict[str, str]) -> dict[str, Any]:
    """In another process: the installation that needs a doctor may hang or crash on import."""
    with tempfile.TemporaryFile() as output:
        process = Interpreter(["-m", f"{__package__}.stacks.torch.survey"], environ, Path.cwd(), output=output)
        try:
            status = process.wait(_SECONDS_FOR_TORCH)
        finally:
            process.stop()
        output.seek(0)
        lines = output.read().decode(errors="replace").splitlines()
    # Whatever torch prints as it loads may not end its line.
    if status == 0 and (printed := re.search(r'\{"versions".*', "\n".join(lines))):
        return dict(json.loads(printed[0]))
    reason = "it hangs" if status is None else lines[-1] if lines else f"exit status {status}"
    return {"problem": f"cannot be loaded: {reason}"}


def _find_fork_obstacle(environ: dict[str, str]) -> str | None:
    """Start a template as a run would, and return why it cannot fork, if it cannot."""
    if not processes.CAN_FORK_TORCH:
        return fork_safety.PLATFORM_OBSTACLE
    with tempfile.TemporaryDirectory() as directory:
        environ = {**environ, **fork_safety.VARIABLES, "TORCHINDUCTOR_CACHE_DIR": directory}
        template = Template.start(ProcessSpec(environ, sys.path, Path.cwd()), "modules", Path(directory, "output.txt"))
        try:
            return None if template.ready(_SECONDS_FOR_TORCH) else template.describe_failure()
        finally:
            template.stop()


def _describe_sandboxes() -> dict[str, str]:
    """Select one as a run in the working directory would, and say why each stronger one does not work."""
    with tempfile.TemporaryDirectory(prefix="gpudebug-") as directory, contextlib.ExitStack() as cleanup:
        spawner = None
        if processes.CAN_FORK:
            spawner = sandboxing.start_spawner(dict(os.environ), Path(directory))
            cleanup.callback(spawner.stop)
        spawner = spawner if spawner and spawner.ready(_SECONDS_FOR_TORCH) else None
        selection = sandboxing.run_self_tests(spawner, SandboxSettings(), Path(directory), [os.getcwd()])
    assert selection.spec
    kind, has_monitor = selection.spec.kind, selection.spec.has_monitor
    limit = "" if has_monitor else ", but without seccomp only Python's own connections and denials are seen"
    if kind == SandboxKind.COPY:
        limit = ", so a test that starts a process or loads its own native code needs --gpudebug-allow=native"
    return {**{name: f"no: {error}" for name, error in selection.errors.items()}, kind: f"selected{limit}"}


def _can_work(mode: Mode, torch: _Survey, tools: _Tools, limits: list[_Limit]) -> str:
    if missing := missing_package(mode) or ("torch" in mode.needs and "problem" in torch and "torch"):
        return f"no: it needs {missing}" + f": pip install {mode.install}" * bool(mode.install)
    if mode is sanitize.MODE and not (tools["compute-sanitizer"] and torch.get("gpus")):
        return "no: it needs a CUDA device, and compute-sanitizer for all but tools=streams"
    if mode is distributed.MODE and not torch["distributed"]:
        return "no: this torch was built without torch.distributed"
    own = "; ".join(text for modes, text in limits if mode in modes)
    return f"yes, but {own}" if own else "yes"


def _limits(torch: _Survey, tools: _Tools, compiler: str) -> Iterator[_Limit]:
    diagnosing, has_gpu = (auto.AUTO, auto.BISECT), bool(torch.get("gpus"))
    if not tools[compiler]:
        yield (*diagnosing, compile.MODE), "Inductor has no C++ compiler for CPU kernels"
    if has_gpu and not packages.is_installed("triton"):
        yield (*diagnosing, compile.MODE), "Inductor has no Triton for GPU kernels"
    if not has_pystack():
        yield (*diagnosing, native.MODE), "a crash or hang has no native stacks: pip install 'pytest-gpudebug[pystack]'"
    if not tools["gdb"]:
        yield (native.MODE,), "without gdb, only the kernel can dump a core, and only of a crash"
    if obstacle := torch.get("fork_obstacle"):
        yield (*diagnosing, isolate.MODE), f"cannot fork, so each clean process imports torch again: {obstacle}"
    if not has_gpu:
        yield (cute.MODE,), "kernels compile and cannot be launched"
        yield (blocking.MODE,), "there is no CUDA device to wait for"
    if not tools["tlparse"]:
        yield (compile.MODE,), "traces are not rendered without tlparse: pip install 'pytest-gpudebug[tlparse]'"
    problems = {name: targets.lacks_device(name) or targets.lacks_compiler(name) for name in targets.known()}
    for problem in dict.fromkeys(filter(None, problems.values())):
        yield (docc.MODE,), f"not for {', '.join(name for name in problems if problems[name] == problem)}: {problem}"


def _section(title: str, rows: Mapping[str, str]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join([title, *([f"  {name:{width}}  {text}" for name, text in rows.items()] or ["  none"])])
