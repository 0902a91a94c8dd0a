"""Gives CuTe DSL other settings for a while. By itself it reads them once, at import."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest

from .. import hooks
from . import ALL_DIAGNOSTICS, DSL, PREFIXES, variables

# What follows from the variables that a test may set. The others stay as the DSL read them.
_FOLLOWING = re.compile(r"debug|lineinfo|keep_\w+|compiler_opt|dump_dir|\w+_stacktrace|enable_optimization_warnings")
_SELECTS = re.compile(r"\b(warnings|remarks)\b")
_OPS = "cutlass._mlir_helpers.op"


class Settings:
    """`wanted` has values by the variable's name without its prefix. One that the user has set keeps the user's.

    `needed` are compiler options to add even to those.
    """

    def __init__(self, wanted: Mapping[str, str], needed: str, work: Path) -> None:
        self._wanted, self._needed = wanted, needed
        self.own_dumps, self.childrens_dumps = work / "own", work / "children"
        self.overruled: list[str] = []
        self._ours: dict[str, str] = {}
        self._saved: dict[Any, tuple[Any, Any]] = {}
        self._read: dict[Any, dict[str, str]] = {}

    def usual_dumps(self, dsl: Any) -> Path:
        """Where the files would have gone."""
        return Path(self._saved[dsl][0].dump_dir)

    def is_ours(self, name: str) -> bool:
        """Whether the variable has our value, and not the user's."""
        return os.environ.get(PREFIXES[0] + name) == self._ours.get(PREFIXES[0] + name)

    @contextlib.contextmanager
    def exported(self) -> Iterator[None]:
        for folder in (self.own_dumps, self.childrens_dumps):
            folder.mkdir(parents=True, exist_ok=True)
        # Each of a child's calls warns that keeping PTX turns the cache off, unless it is off.
        for_children = {"DUMP_DIR": str(self.childrens_dumps), "NO_CACHE": "1"}
        for name, value in {**self._wanted, **for_children}.items():
            if (users := os.environ.get(PREFIXES[0] + name)) is None:
                self._ours |= {key: value for key in variables(name, value) if key not in os.environ}
            elif users != value:
                self.overruled.append(name)
        os.environ.update(self._ours)
        try:
            yield
        finally:
            self._withdraw()

    @contextlib.contextmanager
    def withheld(self) -> Iterator[None]:
        """While the DSL reads the variables that it is to keep for good."""
        withdrawn = self._withdraw()
        try:
            yield
        finally:
            os.environ.update(withdrawn)

    def _withdraw(self) -> dict[str, str]:
        return {name: os.environ.pop(name) for name, value in self._ours.items() if os.environ.get(name) == value}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """To the loaded DSL."""
        instances = hooks.find(f"{DSL}:DSLSingletonMeta._instances")
        known, verifies = set(instances.values()), hooks.find(f"{_OPS}:get_verify_trace")()
        try:
            for dsl in known:
                self.update(dsl)
            yield
        finally:
            for dsl, (envar, cache) in self._saved.items():
                dsl.envar, dsl.jit_cache = envar, cache
            with self.withheld():
                _forget_environment()
                for dsl in set(instances.values()) - known:
                    dsl.envar = dsl._create_environment_manager()
            hooks.find(f"{_OPS}:set_verify_trace")(verifies)

    def update(self, dsl: Any) -> None:
        """Before each compile, since the test or a fixture may have set a variable."""
        now = {name: value for name, value in os.environ.items() if name.startswith(PREFIXES)}
        if self._read.get(dsl) == now:
            return
        if dsl not in self._saved:
            self._saved[dsl] = dsl.envar, dsl.jit_cache
            # A hit in a cache of earlier tests would bring neither files nor diagnostics.
            dsl.envar, dsl.jit_cache = copy.copy(dsl.envar), type(dsl.jit_cache)()
        _forget_environment()
        fresh, envar, before = vars(dsl._create_environment_manager()), dsl.envar, self._saved[dsl][0]
        vars(envar).update({name: fresh[name] for name in fresh if _FOLLOWING.fullmatch(name)})
        envar._arch = fresh["_arch"] or envar._arch
        if "ARCH" in self._wanted and self.is_ours("ARCH"):
            try:
                hooks.find("cutlass.base_dsl:Arch").from_string(envar._arch)
            except (KeyError, ValueError):
                raise ValueError(f"this CuTe DSL knows no architecture {envar._arch}") from None
        envar.no_cache, envar.disable_file_caching = before.no_cache, True
        if self.is_ours("DUMP_DIR"):
            envar.dump_dir = str(self.own_dumps)
        os.makedirs(envar.dump_dir, exist_ok=True)
        selects = "" if _SELECTS.search(envar.compiler_opt) else ALL_DIAGNOSTICS
        envar.compiler_opt = " ".join(filter(None, (envar.compiler_opt, selects, self._needed)))
        # Otherwise a mistake in them would pass for one in the first kernel.
        hooks.find("cutlass.base_dsl.compiler:CompileOptions")()._apply_opt_string(envar.compiler_opt)
        self._read[dsl] = now


def point_at_users_lines() -> None:
    """Debug mode puts each op at the line inside cutlass that made it."""
    hooks.find(f"{_OPS}:_set_include_lib_frame")(False)


@contextlib.contextmanager
def logged(path: Path, level: int, to_console: bool) -> Iterator[None]:
    log: logging.Logger = hooks.find("cutlass.base_dsl.utils.logger:log")()
    path.parent.mkdir(parents=True, exist_ok=True)
    handlers: list[logging.Handler] = [
        logging.FileHandler(path, encoding="utf-8", errors="backslashreplace", delay=True)
    ]
    if to_console and not any(type(each) is logging.StreamHandler for each in log.handlers):
        handlers.append(logging.StreamHandler())
    for handler in handlers:
        handler.setFormatter(logging.Formatter("%(levelname)s %(funcName)s: %(message)s"))
    before = log.level
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "handlers", [*log.handlers, *handlers])
        # pytest's own capture would hold all of it once more.
        patch.setattr(log, "propagate", False)
        log.setLevel(level)
        try:
            yield
        finally:
            log.setLevel(before)
            handlers[0].close()


def _forget_environment() -> None:
    for name, reader in vars(hooks.find("cutlass.base_dsl:env_manager")).items():
        if name.endswith("env_var") and hasattr(reader, "cache_clear"):
            reader.cache_clear()
