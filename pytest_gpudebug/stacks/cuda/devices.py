"""Which GPUs there are, found without starting CUDA."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from typing import Any

from ...trials import processes

VARIABLE = "CUDA_VISIBLE_DEVICES"
_SECONDS, _SECONDS_FOR_THE_RECORD = 30, 10


def visible() -> list[str]:
    """Each as the variable would name it."""
    if (given := os.environ.get(VARIABLE)) is not None:
        # CUDA stops reading at the first entry that names no device.
        names = (name.strip() for name in given.split(","))
        return list(itertools.takewhile(re.compile(r"\d+|(GPU|MIG)-\S+").fullmatch, names))
    listing = _ask(_SECONDS, "-L")
    # A GPU that is split can be used only through its parts.
    return re.findall(r"UUID: (MIG-[\w/-]+)", listing) or re.findall(r"^GPU (\d+):", listing, re.MULTILINE)


def hardware() -> dict[str, Any]:
    """The name of every GPU, visible or not, and the driver's version."""
    listing = _ask(_SECONDS_FOR_THE_RECORD, "--query-gpu=name,driver_version", "--format=csv,noheader")
    found = re.findall(r"^(.+), ([\d.]+)\s*$", listing, re.MULTILINE)
    return {"gpus": [name for name, _ in found], "driver": found[0][1] if found else None}


def _ask(seconds: float, *args: str) -> str:
    return processes.output_of(["nvidia-smi", *args], seconds) if shutil.which("nvidia-smi") else ""
