"""A failed test, with all that is needed to run it again under the same conditions."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pytest

from .failures import Failure
from .redaction import looks_secret

_SWITCH = re.compile(
    r"(PY)?TORCH|TRITON_|INDUCTOR_|ATEN_|OMP_|MKL_|ONEDNN_|CUDA_(VISIBLE|LAUNCH)|CUBLAS_|"
    r"CUTE_(EXPERIMENTAL_)?DSL_(?!LIBS|DUMP_DIR)|DOCC_(?!TMP)"
)


@dataclass(frozen=True)
class Case:
    nodeid: str
    path: str
    name: str
    """The node id after the file, without the group that xdist adds."""
    params: str
    """The plain values among the parameters: an id such as `x0` need not name the same ones twice."""
    first: bool
    """Nothing ran before this test, and no other test module was imported."""
    timeout: float | None
    environ: dict[str, str]
    """The switches in the environment when collection ended."""
    modes: list[str] = field(default_factory=list)
    runs_once: bool = False
    """It is marked "off", so no mode may run it again."""
    history: tuple[str, int] | None = None
    """The file that lists the tests of its process, and how many of those came before it."""
    reduces: bool = False
    """A compiler fault is to be reduced to a script."""
    max_core_count: int = 0
    """How many core dumps the run may keep, if the test's modes ask for any."""
    variables: dict[str, str] = field(default_factory=dict)
    """What the test's modes need in the environment. A user may have put anything there, so it is not saved."""
    conditions: dict[str, Any] = field(default_factory=dict)
    """Thread count and random state when the test began."""
    traces: dict[str, Any] = field(default_factory=dict)
    """What the process had used when the test failed: torch, the compiler, a GPU, a cache folder."""
    fixture: tuple[str, str, str] | None = None
    """Another test's fixture that was being torn down: what to call it, and that test's path and name."""
    seconds: float = 0.0
    failure: Failure = field(default_factory=lambda: Failure("call", "crash", "process exit"))

    @property
    def start_environ(self) -> dict[str, str]:
        return {**self.environ, **self.variables}

    def dump(self) -> dict[str, Any]:
        return {**vars(self), "failure": vars(self.failure)}

    @classmethod
    def load(cls, data: dict[str, Any]) -> Case:
        return cls(**{**data, "failure": Failure.load(data["failure"])})

    def failed(self, failure: Failure, **changes: Any) -> Case:
        return dataclasses.replace(self, failure=failure, **changes)


def name_of(item: pytest.Item) -> str:
    name = item.nodeid.partition("::")[2]
    if "@" in name and not name.endswith(item.name):
        return name[: name.rindex(item.name) + len(item.name)]
    return name


def params_of(item: pytest.Item) -> str:
    callspec = getattr(item, "callspec", None)
    return _plain(list(callspec.params.values())) if callspec else ""


def _plain(value: object, depth: int = 3) -> str:
    if isinstance(value, (list, tuple)) and depth:
        return "(" + ",".join(_plain(each, depth - 1) for each in value[:16]) + ")"
    if isinstance(value, str):
        return repr(value[:100])
    return repr(value) if type(value) in (bool, float) or _is_small_int(value) else type(value).__name__


def _is_small_int(value: object) -> bool:
    return type(value) is int and value.bit_length() < 512


def switches_in(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that steer the compilers, less those with a secret: a case is attached to pytest's reports."""
    return {name: value for name, value in environ.items() if is_switch(name) and not looks_secret(name, value)}


def get_secret_switches(environ: Mapping[str, str]) -> list[str]:
    """Return the names of the variables that `switches_in` omits for their secrets."""
    return [name for name, value in environ.items() if is_switch(name) and looks_secret(name, value)]


def is_switch(name: str) -> bool:
    return bool(_SWITCH.match(name)) and not name.endswith("_CACHE_DIR")
