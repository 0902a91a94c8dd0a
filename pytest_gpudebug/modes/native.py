"""Mode `native`: C++ stack traces, core dumps, and the command that opens them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .declaration import Mode, Read, Setting, Variable, count

NAME = "native"


def _variables(settings: Mapping[str, Any]) -> Iterator[Variable]:
    yield Variable("TORCH_SHOW_CPP_STACKTRACES", "1", Read.IMPORT)
    # Released builds have no lines to look up, and looking takes seconds for each error.
    yield Variable("TORCH_DISABLE_ADDR2LINE", "1", Read.IMPORT)


MODE = Mode(
    NAME,
    "C++ stack traces in torch's errors, and a core dump of a crash, a hang or a kernel's fault",
    None,
    {"cores": Setting(count, 3, "how many core dumps of processes, and how many of the GPU, a run keeps")},
    _variables,
    needs=(),
    survives=True,
)
