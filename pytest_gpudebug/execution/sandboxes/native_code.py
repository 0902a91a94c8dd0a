"""Which child processes and native libraries may run where only an audit hook confines a trial."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ... import imports
from .policy import WRITE_FLAGS
from .spec import SandboxSpec, is_beneath

WRITE_EVENT, _SPAWN_EVENT = "gpudebug.native_write", "gpudebug.spawn"
PROCESS_EVENTS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn", _SPAWN_EVENT)
LOAD_EVENTS = ("import", "ctypes.dlopen")

_LAUNCH_MODULES = (
    *("subprocess", "os", "ctypes", "multiprocessing.util"),
    *("pytest_gpudebug.execution", "pytest_gpudebug.faults.family", "pytest_gpudebug.faults.forkserver"),
)
# These start compilers that write to the trials' own caches, or programs that only print.
_TRUSTED_LAUNCHERS = (
    *("torch._inductor", "torch._dynamo", "torch.cuda", "triton", "cutlass", "docc", "numpy", "setuptools"),
    *("ctypes.util", "platform", "uuid", "multiprocessing.resource_tracker", "pytest_gpudebug"),
)
# These open files through Python, in the trials' own caches, or in the functions of `_NATIVE_WRITERS`.
_TRUSTED_PACKAGES = {
    *("torch", "functorch", "triton", "cutlass", "cuda", "docc", "torch_mlir", "optree", "ml_dtypes", "tvm_ffi"),
    *("numpy", "scipy", "pandas", "sklearn", "PIL", "safetensors", "tokenizers", "regex", "yaml", "markupsafe"),
    *("psutil", "coverage", "charset_normalizer", "pydantic_core", "greenlet", "gmpy2", "pynvml", "hypothesis"),
    "pytest_gpudebug",
}
# For each module: a function that writes to a path from native code, and the index of that argument.
_NATIVE_WRITERS = {
    "torch": {
        "_C.PyTorchFileWriter.__init__": 1,
        "from_file": 0,
        "UntypedStorage.from_file": 0,
        "_C.ScriptModule.save": 1,
        "_C.ScriptFunction.save": 1,
        "_C._autograd._ProfilerResult.save": 1,
        "_C._distributed_c10d.FileStore.__init__": 1,
    },
    "safetensors": {"serialize_file": 1},
    "tokenizers": {"Tokenizer.save": 1},
    "os": {"mkfifo": 0, "mknod": 0},
}


def raise_missing_events(includes_writers: bool) -> None:
    """Wrap the functions that start a process, or with `includes_writers` write a file, without an audit event."""
    imports.call_after_import("multiprocessing.util", _wrap_spawn)
    for module_name in _NATIVE_WRITERS if includes_writers else ():
        imports.call_after_import(module_name, _wrap_writers)
    if includes_writers:
        _wrap_relative_open()


def _wrap_relative_open() -> None:
    """The audit event of `os.open` leaves out `dir_fd`."""
    original = os.open

    def open_descriptor(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if dir_fd is not None and flags & WRITE_FLAGS:
            sys.audit(WRITE_EVENT, os.path.join(f"/proc/self/fd/{dir_fd}", os.fsdecode(path)))
        return original(path, flags, mode, dir_fd=dir_fd)

    os.open = open_descriptor
    os.supports_dir_fd |= {open_descriptor} if original in os.supports_dir_fd else set()


def _wrap_spawn(module: Any) -> None:
    _wrap_function(module, "spawnv_passfds", _SPAWN_EVENT, 0)


def _wrap_writers(module: Any) -> None:
    for name, path_index in _NATIVE_WRITERS[module.__name__].items():
        _wrap_function(module, name, WRITE_EVENT, path_index)


def _wrap_function(owner: Any, dotted_name: str, event: str, argument_index: int) -> None:
    *owner_names, name = dotted_name.split(".")
    for owner_name in owner_names:
        owner = getattr(owner, owner_name, None)
    original: Callable[..., Any] | None = getattr(owner, name, None)
    if original is None or owner is None:
        return

    @functools.wraps(original)
    def raise_event(*args: Any, **kwargs: Any) -> Any:
        argument = [*args, *kwargs.values(), None, None][argument_index]
        # `from_file` writes only through a shared mapping.
        is_read_only = name == "from_file" and not (kwargs.get("shared") or any(args[1:2]))
        if isinstance(argument, (str, bytes, os.PathLike)) and not is_read_only:
            sys.audit(event, argument)
        return original(*args, **kwargs)

    setattr(owner, name, raise_event)


def find_untrusted_program(event: str, arguments: tuple[Any, ...]) -> str | None:
    """Return the name of the program that a process event starts, unless a trusted module starts it."""
    if _matches_module(_get_calling_module(), _TRUSTED_LAUNCHERS):
        return None
    if event == "os.system":
        return "a shell"
    return os.path.basename(os.fsdecode(arguments[event == "os.spawn"]))


def find_untrusted_library(event: str, arguments: tuple[Any, ...], spec: SandboxSpec) -> str | None:
    """Return the name of the extension module or shared library that a load event loads, unless it is trusted."""
    module, path = arguments[:2] if event == "import" else (_get_calling_module(), arguments[0] or "the C library")
    if path is None:
        return None
    path, package = os.fsdecode(path), module.partition(".")[0]
    is_generated = is_beneath(path, [spec.scratch_directory]) and not is_beneath(path, [spec.copy_directory])
    # `torch.ops.load_library` loads the project's own operators.
    is_trusted = package in _TRUSTED_PACKAGES and module != "torch._ops"
    is_trusted |= package in sys.stdlib_module_names
    # An extension module may be loaded under a name outside its package.
    is_trusted |= event == "import" and path.rpartition("-packages/")[2].partition("/")[0] in _TRUSTED_PACKAGES
    return None if is_generated or is_trusted else os.path.basename(path)


def is_called_by_plugin() -> bool:
    return _get_calling_module().startswith("pytest_")


def _get_calling_module() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = str(frame.f_globals.get("__name__", ""))
        if name == "ctypes.util" or not _matches_module(name, _LAUNCH_MODULES):
            return name
        frame = frame.f_back
    return ""


def _matches_module(name: str, packages: tuple[str, ...]) -> bool:
    return any(name == package or name.startswith(f"{package}.") for package in packages)
