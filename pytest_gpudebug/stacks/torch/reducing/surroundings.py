"""How torch is set up around a compiled call, as lines for a script."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch

from .... import locations
from ....redaction import looks_secret
from ... import hooks
from .. import backends, survey, tensors, wrappers
from ..backends import Backend
from ..recorder import Recorder
from .literals import Unwritable, literal
from .programs import THREADS

_CONFIGS = ("torch._inductor.config", "torch._dynamo.config", "torch._functorch.config")
# Trials set the caches, and torch.compile's own arguments the handling of sizes.
_NOT_THE_TESTS = re.compile(r"cache|remote|pgo|assume_static|automatic_dynamic|^trace\.|debug_dir|suppress_errors")
# What reads each switch, what sets it, and its value in a new process.
_SWITCHES = (
    ("torch.get_default_dtype()", "torch.set_default_dtype({})", torch.float32),
    ("torch.get_float32_matmul_precision()", "torch.set_float32_matmul_precision({})", "highest"),
    ("torch.are_deterministic_algorithms_enabled()", "torch.use_deterministic_algorithms({})", False),
    ("torch.backends.cudnn.allow_tf32", "torch.backends.cudnn.allow_tf32 = {}", True),
    ("torch.backends.mkldnn.enabled", "torch.backends.mkldnn.enabled = {}", True),
)
_TABLES = {
    "lowering": "torch._inductor.lowering:lowerings",
    "decomposition": "torch._inductor.decomposition:decompositions",
}


def settings(backend: Backend) -> tuple[list[str], list[str]]:
    """The lines, and the names of the settings that no script can hold, such as a pass of the project's."""
    # A script must not access a remote cache.
    compile_options = backends.options_of(backend).items()
    options = {f"{_CONFIGS[0]}.{name}": value for name, value in compile_options if "remote" not in name}
    lines, left_out = [f"{THREADS}({torch.get_num_threads()})"], []
    for name, value in ({name: value for name, value, _ in _changed()} | options).items():
        try:
            text = literal(value)
        except Unwritable:
            left_out += [name.rpartition("config.")[2]] * bool(callable(value))
            continue
        if not re.search(r"[/\\]", text) and not looks_secret("", f"{name} = {text}"):
            lines.append(f"{name} = {text}")
    for read, write, default in _SWITCHES:
        # torch refuses to read a precision that was set through its newer names.
        with contextlib.suppress(RuntimeError):
            if (value := eval(read)) != default:
                lines.append(write.format(literal(value)))
    return lines, left_out


def reset() -> None:
    """Undo what importing the project has set, so that a script has only the settings that it states."""
    for name, _, default in list(_changed()):
        exec(f"{name} = default", {"torch": torch, "default": default})
    for read, write, default in _SWITCHES:
        with contextlib.suppress(RuntimeError):
            if eval(read) != default:
                exec(write.format(literal(default)))
    torch.set_grad_enabled(True)
    # A fault that needs threads then keeps the line that asks for them.
    torch.set_num_threads(1)


def contexts() -> list[str]:
    found = [f'torch.autocast("{device}", {dtype})' for device, dtype in tensors.autocasts().items()]
    if torch.is_inference_mode_enabled():
        return ["torch.inference_mode()", *found]
    return ["torch.no_grad()"] * (not torch.is_grad_enabled()) + found


def replaced_by_the_project() -> list[str]:
    found = []
    for kind, path in _TABLES.items():
        with contextlib.suppress(hooks.Missing):
            found += [f"the {kind} of {op}" for op, function in hooks.find(path).items() if _is_users(function)]
    return found


def package_of(backend: Backend) -> str | None:
    """The module that a backend comes from, unless that is part of the project."""
    function, _ = wrappers.unwrapped(backend)
    module = inspect.getmodule(getattr(function, "func", function))
    file = getattr(module, "__file__", None) or ""
    if module and (not locations.is_user_file(file) or locations.is_installed(file)):
        return module.__name__
    return None


def describe_machine(recorder: Recorder) -> None:
    recorder.log.write("machine", about=survey.in_use())


def _is_users(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and locations.is_user_file(code.co_filename)


def _changed() -> Iterator[tuple[str, Any, Any]]:
    for path in _CONFIGS:
        config = hooks.find(path)
        for name, entry in hooks.find(f"{path}:_config").items():
            # An alias is read under its other name, and a deprecated setting warns when it is read.
            if _NOT_THE_TESTS.search(name) or entry.alias or getattr(entry, "deprecated", False):
                continue
            if (value := getattr(config, name)) != entry.default:
                yield f"{path}.{name}", value, entry.default
