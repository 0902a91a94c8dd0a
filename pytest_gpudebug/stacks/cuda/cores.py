"""The core dumps that the driver writes when a kernel faults."""

from __future__ import annotations

import shlex
import tempfile
from pathlib import Path

# With the device's memory, a dump is as large as all that is allocated.
_FLAGS = "skip_nonrelocated_elf_images,skip_global_memory,skip_constbank_memory"


def get_variables(output_directory: Path) -> dict[str, str]:
    """Return the variables with which a process that faults, or its child, writes a dump and then aborts."""
    return {
        "CUDA_ENABLE_COREDUMP_ON_EXCEPTION": "1",
        "CUDA_COREDUMP_FILE": str(output_directory / "core-%p.nvcudmp"),
        "CUDA_COREDUMP_GENERATION_FLAGS": _FLAGS,
    }


def list_debugger_commands(output_directory: Path) -> list[str]:
    dumps = sorted(output_directory.glob("core-*.nvcudmp"))
    return [shlex.join(["cuda-gdb", "-ex", f"target cudacore {dump}"]) for dump in dumps]


def private_folder() -> Path:
    """A core holds the environment and all that the process had read, so it stays out of the report folder."""
    return Path(tempfile.mkdtemp(prefix="gpudebug-core-"))
