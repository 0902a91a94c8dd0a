"""Does once, in a template, the loading that each trial would otherwise repeat.

Nothing here may run a kernel: after OpenMP or CUDA has started, a forked child hangs.
"""

from __future__ import annotations

import contextlib
import functools
import importlib

import torch

from .. import hooks
from . import caches


def import_compiler() -> None:
    for module in ("torch._inductor.compile_fx", "torch._inductor.codegen.cpp", f"{__package__}.trial"):
        importlib.import_module(module)
    caches.isolate()


def warm_up_compiler() -> None:
    # Dynamo saves the CUDA random state whenever there is a device, which starts CUDA.
    with contextlib.suppress(Exception):
        if torch.cuda.is_available():
            _prepare_triton()
        else:
            _compile_nothing()
    prepare_cpp()


def _prepare_triton() -> None:
    for module in ("codegen.triton", "codegen.cuda_combined_scheduling", "runtime.triton_heuristics"):
        importlib.import_module(f"torch._inductor.{module}")
    # Each hashes a whole package's source, once in a process.
    hooks.find("torch._inductor.codecache:torch_key")()
    hooks.find("torch._inductor.runtime.triton_compat:triton_key")()
    # A pool of compile workers would load torch anew, and be ready only after a small trial has ended.
    torch._inductor.config.compile_threads = 1


def prepare_cpp() -> None:
    """Only if the user builds C++ kernels: on a GPU this would be seconds spent for nothing."""
    with contextlib.suppress(Exception):
        if caches.borrow_headers() and caches.has_cpp_kernels():
            _check_toolchain()


@functools.cache
def _check_toolchain() -> None:
    cache = hooks.find("torch._inductor.codecache:CppPythonBindingsCodeCache")
    # Everything up to the build itself: the compiler's version, the vector width, the header's hash.
    cache.load_pybinding_async([], 'extern "C" void kernel() {}', submit_fn=lambda build: None)


def _compile_nothing() -> None:
    try:
        with torch._inductor.config.patch(fx_graph_cache=False):
            torch.compile(lambda x: x.t())(torch.empty(2, 2, requires_grad=True))
    finally:
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        torch._inductor.metrics.reset()
        # It holds a copy of the decomposition table, which the project may yet change.
        torch._inductor.decomposition.fast_random_decomps.cache_clear()
