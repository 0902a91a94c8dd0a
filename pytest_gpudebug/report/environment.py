"""The versions, hardware, settings and commit of a run, for telling what has changed since another."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Sequence
from typing import Any

import pytest

from .. import machine, packages
from ..cases import Case, get_secret_switches, switches_in
from ..redaction import PLACEHOLDER
from ..settings import SETTINGS, START
from ..stacks.cuda import devices
from ..trials import processes

_PACKAGES = (
    *("pytest-gpudebug", "triton", "pytorch-triton", "numpy", "nvidia-cutlass-dsl", "docc-compiler"),
    *(f"nvidia-{name}{cuda}" for name in ("cublas", "cudnn", "nccl") for cuda in ("", "-cu12", "-cu13")),
)
_SECONDS = 10


def of_tests(cases: Sequence[Case]) -> dict[str, Any]:
    """Cheap enough for a record that is still being written."""
    return {
        "python": platform.python_version(),
        "platform": machine.system(),
        "pytest": pytest.__version__,
        "torch": next((case.traces["torch"] for case in cases if case.traces.get("torch")), None),
        "variables": cases[0].environ if cases else switches_in(os.environ),
    }


def in_full(config: pytest.Config, cases: Sequence[Case]) -> dict[str, Any]:
    found, chosen = of_tests(cases), config.stash[SETTINGS]
    defaults = chosen.catalogue.nothing().settings
    # `env` may hold anything.
    given = {
        name: str(value) for name, value in chosen.plan.settings.items() if value != defaults[name] and name != "env"
    }
    return found | {
        "torch": found["torch"] or packages.version("torch"),
        "packages": {name: version for name in _PACKAGES if (version := packages.version(name))},
        "hardware": {"cpu": machine.cpu(), **devices.hardware()},
        "modes": list(chosen.plan.modes),
        "variables": found["variables"] | dict.fromkeys(get_secret_switches(config.stash[START].environ), PLACEHOLDER),
        "settings": given,
    }


def checkout(root: str) -> dict[str, str | None]:
    """The commit, and the path from the top of the repository to pytest's rootdir."""
    command = ["git", "-C", root, "rev-parse", "HEAD", "--show-prefix"]
    found = re.fullmatch(r"([0-9a-f]{40,})\n(.*)\n", processes.output_of(command, _SECONDS))
    return {"commit": found and found[1], "prefix": found and found[2]}
