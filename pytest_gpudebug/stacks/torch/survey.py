"""What this torch can do here. Run as a program, it prints its `survey` as JSON."""

from __future__ import annotations

import json
import platform
import sys
from typing import Any

import torch

from ... import machine


def survey() -> dict[str, Any]:
    versions = {"torch": torch.__version__, "CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    return {
        "versions": {name: str(version) for name, version in versions.items() if version},
        "cpu": f"{_cpu()}, {torch.get_num_threads()} threads",
        "distributed": torch.distributed.is_available(),
        "gpus": list(map(_gpu, range(torch.cuda.device_count()))) if torch.cuda.is_available() else [],
    }


def in_use() -> dict[str, str]:
    """For a bug report. Unlike `survey`, it does not start CUDA."""
    about = {
        "torch": f"{torch.__version__} ({torch.version.git_version[:10]})",
        "Python": platform.python_version(),
        "System": machine.system(),
        "CPU": _cpu(),
    }
    if torch.cuda.is_initialized():
        about["GPU"] = f"{_gpu(torch.cuda.current_device())}, CUDA {torch.version.cuda}"
        about["Triton"] = str(getattr(sys.modules.get("triton"), "__version__", "not loaded"))
    return about


def _cpu() -> str:
    return f"{machine.cpu()}, {torch.backends.cpu.get_cpu_capability()}"


def _gpu(index: int) -> str:
    found = torch.cuda.get_device_properties(index)
    return f"{found.name}, {found.total_memory / 2**30:.0f} GiB, capability {found.major}.{found.minor}"


if __name__ == "__main__":
    print(json.dumps(survey()))
