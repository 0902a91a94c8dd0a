"""Gives trials a compile cache of their own. The user's is read, and never written."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .. import hooks
from . import remote_caches

_MOST_BYTES_TO_COPY = 2 * 2**30
_FIRST_CACHE = os.environ.get("GPUDEBUG_CACHE", "")
"""The cache that trials share. A single trial may move to one of its own."""
_GRAPH_CACHES = ("fxgraph", "aotautograd")


@functools.cache
def isolate() -> None:
    """Without the hooks that are tried here, trials are only slower or share torch's own headers."""
    remote_caches.disconnect()
    with contextlib.suppress(hooks.Missing):
        hooks.around("torch._inductor.cpu_vec_isa:VecISA.check_build", _check_build)
    with contextlib.suppress(hooks.Missing):
        hooks.around("torch._inductor.cpp_builder:run_compile_cmd", _build)
    with contextlib.suppress(hooks.Missing):
        codecache = hooks.find("torch._inductor.codecache")
        hooks.find("torch._inductor.codecache:_HEADER_LOCK_DIR")
        codecache._HEADER_DIR = str(_headers())
        codecache._HEADER_LOCK_DIR = str(_headers() / "locks")
    hooks.around("torch._dynamo.output_graph:OutputGraph.call_user_compiler", _in_own_cache)


def borrow_headers() -> bool:
    """Link to the precompiled headers, whose names hash all that they depend on. True if there are any."""
    _headers().mkdir(parents=True, exist_ok=True)
    found = list((_default() / "precompiled_headers").glob("*.h.[gp]ch"))
    for header in found:
        with contextlib.suppress(OSError):
            (_headers() / header.name).symlink_to(header)
    return bool(found)


def prepare_for_scripts() -> None:
    """A script has none of a trial's hooks, and would spend many seconds on torch's header and CPU probes."""
    script_cache = Path(os.environ["GPUDEBUG_SCRIPT_TMP"], _get_default_name())
    script_cache.mkdir(parents=True, exist_ok=True)
    (script_cache / _headers().name).symlink_to(_headers())
    # A kernel's name has one more suffix than a probe's.
    for probe in _users().glob(f"??/c{'?' * 51}.so"):
        if not (copy := Path(_FIRST_CACHE, probe.relative_to(_users()))).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(probe, copy)


def has_cpp_kernels() -> bool:
    return any(_users().glob("??/*.main.so"))


def ignore_compiled_graphs() -> None:
    """A cached graph would skip the very steps that a trial switches off."""
    for path, name in (("_inductor", "fx_graph"), ("_functorch", "enable_autograd")):
        config = hooks.find(f"torch.{path}.config")
        setattr(config, f"{name}_cache", False)
    for method in (
        "_inductor.codecache:FxGraphCache",
        "_functorch._aot_autograd.autograd_cache:AOTAutogradCache",
    ):
        # A test may switch the caches on again. Then it gets one that no other trial has filled.
        with contextlib.suppress(hooks.Missing):
            hooks.find(f"torch.{method}._get_tmp_dir")
            folder = os.path.join(os.environ["GPUDEBUG_CACHE"], f"graphs-{os.getpid()}", method[-12:])
            hooks.find(f"torch.{method}")._get_tmp_dir = staticmethod(functools.partial(str, folder))


def use_copy(folder: Path) -> None:
    """Work on a copy of the user's cache, or of its graphs alone if it is very large."""
    source = _users()
    parts = [part for part in source.glob("*") if part.name not in ("locks", "precompiled_headers")]
    if any(total > _MOST_BYTES_TO_COPY for total in _running_size(parts)):
        parts = [part for part in parts if part.name in _GRAPH_CACHES]
    for part in parts:
        if part.is_dir():
            shutil.copytree(part, folder / part.name, ignore_dangling_symlinks=True)
    use_empty(folder)


def use_empty(folder: Path) -> None:
    os.environ["GPUDEBUG_CACHE"] = str(folder)
    pin()
    for name in ("PyCodeCache", "CppPythonBindingsCodeCache"):
        hooks.find(f"torch._inductor.codecache:{name}").cache_clear()
    for name in filter(re.compile(r"c\w{51}\.kernel").fullmatch, list(sys.modules)):
        del sys.modules[name]


def pin() -> None:
    """A conftest or fixture may point the cache variables back at a folder that the user keeps."""
    own = os.environ["GPUDEBUG_CACHE"]
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=own, TRITON_CACHE_DIR=os.path.join(own, "triton"))


def _running_size(folders: list[Path]) -> Iterator[int]:
    total = 0
    for folder in folders:
        for file in folder.rglob("*"):
            total += file.lstat().st_size
            yield total


def _in_own_cache(original: Callable[..., Any], *args: Any) -> Any:
    pin()
    return original(*args)


def _check_build(original: Callable[..., bool], isa: Any, code: str) -> bool:
    """Probing the CPU's vector instructions takes seconds. If the failing run built a probe, it works."""
    with contextlib.suppress(hooks.Missing):
        fingerprint = hooks.find("torch._inductor.cpu_vec_isa:_get_isa_dry_compile_fingerprint")
        key = hooks.find("torch._inductor.codecache:get_hash")(code.strip(), fingerprint(isa.build_arch_flags()))
        if (_users() / key[1:3] / f"{key}.so").exists():
            return True
    return original(isa, code)


def _build(original: Callable[..., Any], command: str, *args: Any, **kwargs: Any) -> Any:
    """A kernel's file is named by the hash of its source and flags, so the user's copy can stand in."""
    target = re.search(rf"-o {re.escape(_FIRST_CACHE)}/(\S+\.so) ", command)
    if target and (built := _users() / target[1]).is_file():
        shutil.copy(built, Path(_FIRST_CACHE, target[1]))
        return None
    # Printing the warnings in torch's own headers takes a quarter of a small kernel's build.
    return original(command if "-Werror" in command else command.replace(" -Wall ", " -w "), *args, **kwargs)


def _headers() -> Path:
    return Path(_FIRST_CACHE, "precompiled_headers")


def _get_default_name() -> str:
    return Path(hooks.find("torch._inductor.runtime.cache_dir_utils:default_cache_dir")()).name


def _default() -> Path:
    return Path(os.environ["GPUDEBUG_USERS_TMP"], _get_default_name())


def _users() -> Path:
    return Path(os.environ.get("GPUDEBUG_USERS_CACHE") or _default())
