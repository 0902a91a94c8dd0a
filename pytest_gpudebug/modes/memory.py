"""Mode `memory`: who holds the memory when a test fails, and what each test takes and leaves."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ..defaults import DEFAULT_MAX_EVENTS
from .declaration import Mode, Read, Setting, Variable, choice, count, flag, size

if TYPE_CHECKING:
    from ..evidence import Evidence

NAME = "memory"
# It wins over PYTORCH_ALLOC_CONF.
ALLOCATOR_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"

_OPTION = re.compile(r"(\w+):(\[[^\]]*\]|[^,:\[\]]+)(?:,|$)")


@contextlib.contextmanager
def _aid(evidence: Evidence) -> Iterator[None]:
    from ..memory import books

    # The account is closed later than an aid ends, when pytest has let go of the test's fixtures.
    books.open_for(evidence)
    yield


def _options(value: object) -> dict[str, str]:
    """As torch's variable has them, or as a dict."""
    text = ",".join(f"{name}:{each}" for name, each in value.items()) if isinstance(value, Mapping) else str(value)
    if _OPTION.sub("", text := "".join(text.split())):
        raise ValueError("must be options of torch's allocator, such as expandable_segments:True,max_split_size_mb:128")
    # torch knows only one spelling of each truth value.
    truths = {"true": "True", "false": "False"}
    return {name.lower(): truths.get(each.lower(), each) for name, each in _OPTION.findall(text)}


def allocator_variable(environ: Mapping[str, str], options: Mapping[str, str]) -> str:
    """`options`, over those that the environment has."""
    given = "".join(environ.get(ALLOCATOR_VARIABLE, environ.get("PYTORCH_ALLOC_CONF", "")).split())
    return ",".join(f"{name}:{value}" for name, value in {**dict(_OPTION.findall(given)), **options}.items())


def _variables(settings: Mapping[str, Any]) -> Iterator[Variable]:
    if settings["allocator"]:
        yield Variable(ALLOCATOR_VARIABLE, allocator_variable(os.environ, settings["allocator"]), Read.IMPORT)
    if not settings["caching"]:
        yield Variable("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", Read.CUDA_START)


MODE = Mode(
    NAME,
    "who holds the memory at a failure, why it ran out, and each test's peak and leaks",
    _aid,
    {
        "limit": Setting(size, None, "fail a test that has more than this at once, such as 512MiB"),
        "max_leak": Setting(size, None, "fail a test that leaves more than this behind"),
        "device": Setting(choice("auto", "cpu", "cuda"), "auto", "whose memory counts"),
        "max_events": Setting(count, DEFAULT_MAX_EVENTS, "how many of the latest allocations and frees to keep"),
        "allocator": Setting(_options, {}, "options of the CUDA allocator, such as expandable_segments:True"),
        "caching": Setting(flag, True, "false gives each tensor a cudaMalloc of its own"),
    },
    _variables,
)
