"""Reads torch's state in a process that may not have imported it."""

from __future__ import annotations

import array
import base64
import contextlib
import gc
import importlib
import inspect
import itertools
import os
import random
import sys
import types
from collections.abc import Callable
from typing import Any

from ... import interpreter
from ...locations import Frame
from .. import cute, docc
from ..cuda import driver, errors
from . import native_jit

UNCOMPILED_CHILDREN = {"TORCH_COMPILE_DISABLE": "1"}

_EVAL_FRAME = os.path.join("torch", "_dynamo", "eval_frame.py")
_COMPILER_FILES = (os.path.join("_dynamo", "convert_frame.py"), os.path.join("_inductor", "compile_fx.py"))
_WAITING_FILES = (
    *(os.path.join("torch", "cuda", name) for name in ("__init__.py", "streams.py")),
    os.path.join("stacks", "cuda", "driver.py"),
    os.path.join("base_dsl", "runtime", "cuda.py"),
)
_COMPILER_ERRORS = ("torch._dynamo.", "torch._inductor.", "torch._functorch.", "torch.fx.experimental.symbolic_shapes")


def conditions() -> dict[str, Any]:
    """Thread count and random state, so that a trial draws the same inputs as the run that failed."""
    found: dict[str, Any] = {"python": _python_text(random.getstate()[1])}
    if torch := loaded_torch():
        found |= {"threads": torch.get_num_threads(), "cpu": _tensor_text(torch.get_rng_state())}
    if torch and torch.cuda.is_initialized():
        # The context may be dead, or a mock.
        with contextlib.suppress(Exception):
            found["cuda"] = _tensor_text(torch.cuda.get_rng_state())
    if numpy_random := sys.modules.get("numpy.random"):
        state = numpy_random.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":
            found["numpy"] = [_numpy_text(state["state"]["key"].tobytes()), state["state"]["pos"]]
    return found


def restore(found: dict[str, Any], other_seed: int | None, threads: bool = True, seed_of_the_rest: int = 0) -> None:
    """Put `conditions` back. With a seed, draw other random numbers than that run did."""
    seed(other_seed or seed_of_the_rest)
    if threads and "threads" in found and (torch := loaded_torch()) and torch.get_num_threads() != found["threads"]:
        torch.set_num_threads(found["threads"])
    if found and other_seed is None:
        set_random_state(found)


def take_over(found: dict[str, Any]) -> None:
    """Go on from another process's `conditions`. Forks of one template would otherwise all draw the same numbers."""
    restore(found, None, seed_of_the_rest=int.from_bytes(os.urandom(4), "big"))


def seed(number: int) -> None:
    random.seed(number)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(number)
    if torch := loaded_torch():
        torch.manual_seed(number)


def set_random_state(found: dict[str, Any]) -> None:
    torch, numpy = loaded_torch(), sys.modules.get("numpy")
    random.setstate((3, tuple(array.array("I", base64.b64decode(found["python"]))), None))
    if numpy and "numpy" in found:
        key, position = found["numpy"]
        numpy.random.set_state(("MT19937", numpy.frombuffer(base64.b64decode(key), "uint32"), position))
    if not (torch and "cpu" in found):
        return
    torch.set_rng_state(_text_tensor(found["cpu"]))
    if "cuda" in found:
        # Until CUDA starts, torch puts off both calls, and then makes the one that seeds last.
        torch.cuda.init()
        torch.cuda.set_rng_state(_text_tensor(found["cuda"]))
    else:
        # What torch.manual_seed has left waiting for CUDA's start.
        torch.cuda.manual_seed_all(torch.initial_seed())


def traces() -> dict[str, Any]:
    """What this process has used so far."""
    torch, uses_gpu = loaded_torch(), _torch_has_context() or driver.has_context()
    return {
        "torch": str(getattr(torch, "__version__", "")),
        "compiler": "torch._dynamo" in sys.modules,
        "gpu": uses_gpu,
        "native_jit_ops": native_jit.list_candidate_ops() if uses_gpu else [],
        "cute": cute.is_loaded(),
        "docc": docc.is_loaded(),
        "hashes_vary": os.environ.get("PYTHONHASHSEED", "").strip() in ("", "random"),
        "interpreter_options": interpreter.get_options(),
        "cache": os.environ.get("TORCHINDUCTOR_CACHE_DIR"),
    }


def versions() -> dict[str, str]:
    """Of Python, and of the compilers that this process has loaded."""
    loaded = {name: sys.modules.get(name) for name in ("torch", "triton", "cutlass", "numpy")}
    found = {
        name: str(module.__version__) for name, module in loaded.items() if module and hasattr(module, "__version__")
    }
    return {**found, "Python": "{}.{}.{}".format(*sys.version_info)}


def has_cuda() -> bool:
    """Whether there is a device. This loads torch, and does not start CUDA."""
    return bool(importlib.import_module("torch").cuda.device_count())


def release_memory() -> None:
    """Hand back what failures hold and what the allocators have cached, or trials would find the device full."""
    import ctypes

    _empty_tracebacks()
    gc.collect()
    if _torch_has_context():
        sys.modules["torch"].cuda.empty_cache()
    # Only glibc has it.
    with contextlib.suppress(AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _empty_tracebacks() -> None:
    """pytest keeps the last failure's, and pytest-rerunfailures keeps them all."""
    for frame in [each.tb_frame for each in gc.get_objects() if type(each) is types.TracebackType]:
        # Clearing would close a suspended generator, and is refused for a running frame.
        if not frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            with contextlib.suppress(RuntimeError):
                frame.clear()
                # Before Python 3.13, only reading them drops the copy that pytest made to print them.
                len(frame.f_locals)


def context_probe() -> object:
    """The functions that `context_error` calls, to tell if a test has replaced them."""
    torch = loaded_torch()
    return torch and (torch.cuda.is_initialized, torch.cuda.synchronize)


def context_error() -> Exception | None:
    """Waits for all kernels. The error that every CUDA call now gives, if one of them has faulted."""
    if _torch_has_context():
        synchronize = _synchronize
    elif driver.has_context():
        synchronize = driver.synchronize
    else:
        return None
    error = None
    # An error that leaves the context alive is given only once.
    for _ in range(2):
        try:
            synchronize()
        except Exception as raised:
            error = raised.with_traceback(None) if errors.is_from_cuda(str(raised)) else None
        else:
            return None
    return error


def _torch_has_context() -> bool:
    return (torch := loaded_torch()) is not None and bool(torch.cuda.is_initialized())


def _synchronize() -> None:
    torch = loaded_torch()
    devices: list[int] = []
    if torch.cuda.device_count():
        # Waiting would spoil the graph.
        if torch.cuda.is_current_stream_capturing():
            return
        devices = list(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))
    for device in [[device] for device in devices] or [[]]:
        torch.cuda.synchronize(*device)


def outside_compiler(frames: list[Frame]) -> list[Frame]:
    """Up to the call that is being compiled. All of them, if none is."""
    return list(itertools.takewhile(lambda frame: not frame[0].endswith(_COMPILER_FILES), frames))


def waits_for_gpu(frames: list[Frame], native_stack: str) -> bool:
    """Given a stuck thread's Python frames, the outermost first, and its native ones if they are known."""
    return "libcuda" in native_stack or any(file.endswith(_WAITING_FILES) for file, _ in frames[-1:])


def has_compiled() -> bool:
    convert_frame = sys.modules.get("torch._dynamo.convert_frame")
    return bool(getattr(convert_frame, "FRAME_COUNTER", 0))


def fork_broke_cuda() -> bool:
    """In a forked child: whether its parent had started CUDA. Merely finding no device also sets torch's flag."""
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and cuda._is_in_bad_fork() and cuda.device_count())


def enters_compiled_code(file: str) -> bool:
    return file.endswith(_EVAL_FRAME)


def unwrap_error(error: BaseException) -> tuple[BaseException, list[Frame], bool]:
    """The error inside torch.compile's wrappers, the stack being traced, and whether the compiler raised."""
    if not type(error).__module__.startswith(_COMPILER_ERRORS):
        return error, [], False
    traced = [(frame.filename, frame.lineno or 0) for frame in getattr(error, "real_stack", None) or ()]
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    return error, traced, True


def loaded_torch() -> Any:
    """The real torch, if it is loaded. Some suites put a mock in its place."""
    torch = sys.modules.get("torch")
    return torch if isinstance(getattr(torch, "_C", None), types.ModuleType) else None


def _remembering(encode: Callable[[Any], str]) -> Callable[[Any], str]:
    """Most tests leave most generators as they were, and comparing a state is quicker than hashing or encoding it."""
    last: list[Any] = [None, ""]

    def text_of(state: Any) -> str:
        if state != last[0]:
            last[:] = state, encode(state)
        return str(last[1])

    return text_of


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()


_python_text = _remembering(lambda state: _encode(array.array("I", state).tobytes()))
_numpy_text, _torch_text = _remembering(_encode), _remembering(_encode)


def _tensor_text(tensor: Any) -> str:
    import ctypes

    # Not through numpy, which torch may lack, nor through a list, which takes 50 times as long.
    return _torch_text(ctypes.string_at(tensor.data_ptr(), tensor.numel()))


def _text_tensor(text: str) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)
