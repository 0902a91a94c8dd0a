"""Which targets docc has, and which of them this machine can run."""

from __future__ import annotations

import os
import shutil
import sys

from . import TARGETS

_COMPILER, _DEFAULT_COMPILER = "DOCC_BACKEND_COMPILER", "clang++-21"
_CUDA_HOME = "/usr/local/cuda"


def known() -> list[str]:
    """With those that the project has registered."""
    registries = vars(sys.modules.get("docc.compiler.target_registry", sys)).items()
    added = (name for key, each in registries if key.startswith("_target_") and isinstance(each, dict) for name in each)
    return list(dict.fromkeys([*TARGETS, *added]))


def lacks_device(target: str) -> str | None:
    if target == "cuda":
        from ..cuda import devices

        if not devices.visible() or not shutil.which("nvidia-smi"):
            return "there is no CUDA device"
        return (
            None
            if os.path.isdir(_CUDA_HOME)
            else f"docc builds with the CUDA toolkit in {_CUDA_HOME}, which is missing"
        )
    if target == "rocm" and not os.path.exists("/dev/kfd"):
        return "there is no ROCm device"
    return None


def lacks_compiler(target: str) -> str | None:
    """A compiler that the user has named is the user's to mend, and is no reason to skip."""
    if target not in TARGETS or os.environ.get(_COMPILER) or shutil.which(_DEFAULT_COMPILER):
        return None
    return f"{_DEFAULT_COMPILER} is not on PATH. Install it, or name another compiler: {_COMPILER}=g++"
