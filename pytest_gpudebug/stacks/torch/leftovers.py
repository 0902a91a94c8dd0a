"""The state that one test can leave for the next: read cheaply, compared, and put back. Imports no torch."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import itertools
import operator
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ...cases import switches_in
from ...redaction import looks_secret
from . import state

COMPILED_CODE = "compiled code"

_CONFIGS = {
    "torch._dynamo.config": "dynamo_config",
    "torch._inductor.config": "inductor_config",
    "torch._functorch.config": "functorch_config",
    "torch.compiler.config": "compiler_config",
}
_PRECISIONS = (
    ("generic", "all"),
    *(("cuda", op) for op in ("all", "matmul", "conv", "rnn")),
    *(("mkldnn", op) for op in ("all", "matmul", "conv", "rnn")),
)
_UNSET = "unset"


class _Part(NamedTuple):
    subsystem: str
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def _flag(subsystem: str, name: str) -> _Part:
    return _Part(
        subsystem,
        lambda torch: getattr(torch._C, f"_get_{name}")(),
        lambda torch, value: getattr(torch._C, f"_set_{name}")(value),
    )


def _read_tf32(torch: Any) -> tuple[str, ...]:
    # Reading the older flags raises once the newer have been set, and the newer follow the older.
    return tuple(itertools.starmap(torch._C._get_fp32_precision_getter, _PRECISIONS))


def _write_tf32(torch: Any, values: tuple[str, ...]) -> None:
    wanted = dict(zip(_PRECISIONS, values, strict=True))
    bf16, tf32 = wanted["mkldnn", "matmul"] == "bf16", wanted["cuda", "matmul"] == "tf32"
    torch.set_float32_matmul_precision("medium" if bf16 else "high" if tf32 else "highest")
    torch._C._set_cudnn_allow_tf32(wanted["cuda", "conv"] == "tf32")
    for (backend, op), value in wanted.items():
        torch._C._set_fp32_precision_setter(backend, op, value)


def _default_device(torch: Any) -> Any:
    # get_default_device() makes a tensor, which would start CUDA.
    return getattr(getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None), "device", None)


def _stance(torch: Any) -> str:
    return str(getattr(getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None), "stance", "default"))


_PARTS = {
    "TF32": _Part("tf32", _read_tf32, _write_tf32),
    "the default dtype": _Part("default_dtype", lambda t: t.get_default_dtype(), lambda t, v: t.set_default_dtype(v)),
    "the default device": _Part("default_device", _default_device, lambda t, v: t.set_default_device(v)),
    "deterministic algorithms": _Part(
        "determinism",
        lambda t: t._C._get_deterministic_algorithms() and ("warn_only" if _warns_only(t) else True),
        lambda t, v: t.use_deterministic_algorithms(bool(v), warn_only=v == "warn_only"),
    ),
    "cudnn.deterministic": _flag("determinism", "cudnn_deterministic"),
    "cudnn.benchmark": _flag("determinism", "cudnn_benchmark"),
    "cudnn.enabled": _flag("backends", "cudnn_enabled"),
    "mkldnn.enabled": _flag("backends", "mkldnn_enabled"),
    "grad mode": _Part("grad_mode", lambda t: t.is_grad_enabled(), lambda t, v: t.set_grad_enabled(v)),
    "anomaly mode": _Part("anomaly_mode", lambda t: t.is_anomaly_enabled(), lambda t, v: t.set_anomaly_enabled(v)),
    "the thread count": _Part("threads", lambda t: t.get_num_threads(), lambda t, v: t.set_num_threads(v)),
    "the compiler's stance": _Part("stance", _stance, lambda t, v: t.compiler.set_stance(v)),
}
_DIRECTORY = "the working directory"


def _warns_only(torch: Any) -> bool:
    return bool(torch._C._get_deterministic_algorithms_warn_only())


class Snapshot(NamedTuple):
    parts: dict[str, Any]
    environ: dict[Any, Any]
    configs: dict[str, Any]
    """Only the entries that have been given a value."""


def snapshot() -> Snapshot:
    parts: dict[str, Any] = {}
    with contextlib.suppress(OSError):
        parts[_DIRECTORY] = os.getcwd()
    if torch := state.loaded_torch():
        for name, part in _PARTS.items():
            try:  # noqa: SIM105  (this runs after every test)
                parts[name] = part.read(torch)
            except AttributeError:
                pass
    # os.environ decodes each item, which would be most of the cost.
    return Snapshot(parts, dict(getattr(os.environ, "_data", os.environ)), _configs())


def changes(before: Snapshot, after: Snapshot) -> dict[str, tuple[str, str]]:
    """By the name of each part that differs: its subsystem, and how it changed."""
    found = {}
    if before.parts != after.parts:
        for name in before.parts.keys() & after.parts.keys():
            if (old := before.parts[name]) != (new := after.parts[name]):
                found[name] = (_PARTS[name].subsystem if name in _PARTS else "directory"), _told(name, old, new)
    if before.environ != after.environ:
        for key in {key for key, _ in before.environ.items() ^ after.environ.items()}:
            name, value = os.fsdecode(key), os.fsdecode(after.environ.get(key, ""))
            # torch and pytest set these for themselves.
            if not name.endswith("_CACHE_DIR") and name != "PYTEST_CURRENT_TEST":
                shown = f"set to {value!r}" if switches_in({name: value}) else "changed"
                found[f"${name}"] = "environment", f"${name} {shown if key in after.environ else _UNSET}"
    for name in before.configs.keys() | after.configs.keys():
        old, new = (each.configs.get(name, _UNSET) for each in (before, after))
        if old is not new and not _equal(_or_default(name, old), new := _or_default(name, new)):
            text = repr(new)[:80] if isinstance(new, (bool, int, float, str, type(None))) else None
            told = f"{name} changed" if text is None or looks_secret(name, text) else f"{name} set to {text}"
            found[name] = _CONFIGS[_entry(name)[0]], told
    return dict(sorted(found.items()))


def put_back(before: Snapshot, names: Iterable[str]) -> None:
    torch = state.loaded_torch()
    for name in names:
        if name == COMPILED_CODE:
            torch.compiler.reset()
        elif name == _DIRECTORY:
            os.chdir(before.parts[name])
        elif name in _PARTS:
            _PARTS[name].write(torch, before.parts[name])
        elif not name.startswith("$"):
            module, key = _entry(name)
            setattr(sys.modules[module], key, _or_default(name, before.configs.get(name, _UNSET)))
        elif (value := before.environ.get(os.fsencode(name[1:]), before.environ.get(name[1:]))) is None:
            del os.environ[name[1:]]
        else:
            os.environ[name[1:]] = os.fsdecode(value)


class CompiledCode:
    """Follows Dynamo's list of the code that it has generated, which a reset empties."""

    def __init__(self) -> None:
        self._last = _generated()[-1:]

    def news(self) -> list[str]:
        """The functions that have been compiled since the last call, and still are."""
        found, generated = set(), _generated()
        for reference in reversed(generated):
            if self._last and reference is self._last[0]:
                break
            if code := reference():
                found.add(f"{code.co_name} in {os.path.basename(code.co_filename)}")
        self._last = generated[-1:]
        return sorted(found)


def _generated() -> list[Any]:
    return getattr(getattr(sys.modules.get("torch._dynamo.convert_frame"), "output_codes", None), "seen", [])


def _told(name: str, old: Any, new: Any) -> str:
    if name != "TF32":
        return f"{name} changed" if name == _DIRECTORY else f"{name} set to {new} (it was {old})"
    differing = [f"{'.'.join(key)}={now}" for key, was, now in zip(_PRECISIONS, old, new, strict=True) if was != now]
    return f"TF32 changed (fp32_precision of {', '.join(differing)})"


_names: dict[Any, str] = {}
_indexed: dict[str, tuple[list[str], list[Any]]] = {}
_override = operator.attrgetter("user_override")


def _configs() -> dict[str, Any]:
    """There are a thousand entries. From torch 2.12 on, those that are set can be found without a look at the rest."""
    given = {}
    for module in _CONFIGS:
        if module not in _indexed and (entries := getattr(sys.modules.get(module), "_config", None)):
            names, overrides = [f"{module}.{key}" for key in entries], list(map(_override, entries.values()))
            in_context = isinstance(overrides[0], contextvars.ContextVar)
            _names.update(zip(overrides, names, strict=True) if in_context else ())
            _indexed[module] = ([], []) if in_context else (names, list(entries.values()))
    if not _indexed:
        return {}
    unset = sys.modules["torch.utils._config_module"]._UNSET_SENTINEL
    for names, entries in _indexed.values():
        given.update(
            {names[i]: each.user_override for i, each in enumerate(entries) if each.user_override is not unset}
        )
    given.update({_names[key]: value for key, value in contextvars.copy_context().items() if key in _names})
    return {name: copy.copy(v) if type(v) in (dict, list, set) else v for name, v in given.items() if v is not unset}


def _entry(name: str) -> tuple[str, str]:
    module = next(module for module in _CONFIGS if name.startswith(f"{module}."))
    return module, name[len(module) + 1 :]


def _or_default(name: str, value: Any) -> Any:
    if value is not _UNSET:
        return value
    module, key = _entry(name)
    entry, unset = sys.modules[module]._config[key], sys.modules["torch.utils._config_module"]._UNSET_SENTINEL
    return copy.copy(entry.default if entry.env_value_default is unset else entry.env_value_default)


def _equal(first: Any, second: Any) -> bool:
    try:
        return bool(first == second)
    except (RuntimeError, ValueError):
        return False
