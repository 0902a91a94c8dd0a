"""The CUDA context of a library that launches kernels without torch, such as CuTe DSL or docc."""

from __future__ import annotations

import ctypes
import os
import sys

from .. import cute, docc


def has_context() -> bool:
    """In this thread. It neither loads the driver nor starts it."""
    context = ctypes.c_void_p()
    return (driver := _loaded()) is not None and driver.cuCtxGetCurrent(ctypes.byref(context)) == 0 and bool(context)


def synchronize() -> None:
    """Waits for all kernels, and raises as torch would if one has faulted."""
    if (driver := _loaded()) and (status := driver.cuCtxSynchronize()):
        text = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error: {text.value.decode() if text.value else status}")


def _loaded() -> ctypes.CDLL | None:
    if sys.platform != "linux" or not (cute.is_loaded() or docc.is_loaded()):
        return None
    try:
        return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None
