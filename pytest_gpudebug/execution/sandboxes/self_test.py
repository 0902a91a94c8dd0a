"""Checks a sandbox from inside, and exits with a message if it does not work. Runs by path, without site packages.

Arguments: the sandbox's kind, a directory with a file `data/file`, a writable directory, then any of the checks
`monitor` and `cuda`.
"""

import ctypes
import os
import socket
import sys
from collections.abc import Callable


def is_denied(action: Callable[[], object]) -> bool:
    try:
        action()
    except PermissionError:
        return True
    return False


def check_files(kind: str, directory: str, has_monitor: bool) -> None:
    path = os.path.join(directory, "data", "file")
    if kind == "namespaces":
        os.chmod(path, 0o400)
        os.unlink(path)
        # This needs extended attributes in the upper layer.
        os.rmdir(os.path.dirname(path))
        os.mkdir(os.path.dirname(path))
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname()).close()
    elif kind == "landlock" and not is_denied(lambda: os.chmod(path, 0o400) if has_monitor else os.unlink(path)):
        sys.exit("a write was not denied")


def check_cuda() -> None:
    """Do what starts to fail in a sandbox: `nvidia-smi` and NVML work regardless."""
    driver, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    for name, *arguments in (
        ("cuInit", 0),
        ("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0),
        ("cuCtxSetCurrent", context),
        ("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(1024)),
        ("cuMemsetD8_v2", address, 0, ctypes.c_size_t(1024)),
        ("cuCtxSynchronize",),
    ):
        if status := getattr(driver, str(name))(*arguments):
            sys.exit(f"CUDA does not work: {name} returned {status}")


if __name__ == "__main__":
    kind, protected_directory, output_directory, *checks = sys.argv[1:]
    os.mkdir(os.path.join(output_directory, "created"))
    check_files(kind, protected_directory, "monitor" in checks)
    if "cuda" in checks:
        check_cuda()
