"""The system and the processor, for a record, a bug report and the doctor."""

from __future__ import annotations

import contextlib
import platform
import re


def system() -> str:
    return f"{platform.system()} {platform.machine()}"


def cpu() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as file:
        if found := re.search(r"model name\s*: (.+)", file.read(4096)):
            return found[1].strip()
    return platform.machine()
