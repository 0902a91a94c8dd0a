"""Watches each build of docc. All its frontends derive their programs from one class, so this reaches them all."""

from __future__ import annotations

import contextlib
import os
import shutil
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest

from .. import hooks

FOLDER_VARIABLE = "DOCC_TMP"
EXACT_OPTION = "approximate_math"
# The metrics hold values from the environment.
_NO_EVIDENCE = ("*.o", "*.so", "*.properties")


@contextlib.contextmanager
def intercepted(**wrappers: Callable[..., Any]) -> Iterator[None]:
    """Send calls of these methods to `wrapper(original, program, *args)`, also in a frontend that loads later."""
    base = hooks.find("docc.compiler:DoccProgram")

    def adopt(frontend: Any) -> None:
        for name in wrappers.keys() & vars(frontend).keys():
            patch.setattr(frontend, name, hooks.wrapped(vars(frontend)[name], wrappers[name]))
        for each in frontend.__subclasses__():
            adopt(each)

    def on_subclass(frontend: type) -> None:
        if outer:
            outer.__func__(frontend)
        adopt(frontend)

    outer = vars(base).get("__init_subclass__")
    with pytest.MonkeyPatch.context() as patch:
        adopt(base)
        patch.setattr(base, "__init_subclass__", classmethod(on_subclass), raising=False)
        yield


class Builds:
    """Puts the files of each build into `folder`. `aids` are options for every program that does not set them."""

    def __init__(self, folder: Path, aids: Callable[[Any], Mapping[str, Any]]) -> None:
        self.folder, self._aids = folder, aids
        self.facts: list[dict[str, Any]] = []
        self._output: str | None = None
        self._patch = pytest.MonkeyPatch()
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()

    @contextlib.contextmanager
    def open(self) -> Iterator[Builds]:
        noting = dict.fromkeys(("to_sdfg", "sdfg_pipe"), self._note_output)
        with intercepted(compile=self._compile, **noting), self._patch.context() as self._patch:
            yield self

    def _compile(self, original: Callable[..., Any], program: Any, /, *args: Any, **kwargs: Any) -> Any:
        options, self._output, compiled = vars(program.options), None, None
        wanted = {name: value for name, value in self._aids(program.options).items() if not options[name]}
        before = {name: options[name] for name in wanted}
        options.update(wanted)
        if program not in self._seen:
            self._seen.add(program)
            # What an earlier test has built would leave this one no files.
            self._patch.setattr(program, "cache", {})
        try:
            compiled = original(program, *args, **kwargs)
            return compiled
        finally:
            # A program that was made at import serves later tests too.
            options.update(before)
            if self._output or compiled is None:
                self._note(program, compiled)

    def _note_output(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._output = next((each for each in (*args, *kwargs.values()) if isinstance(each, str)), self._output)
        return original(*args, **kwargs)

    def _note(self, program: Any, compiled: Any) -> None:
        facts = {"name": program.name, "graph": None, "target": program.options.target}
        facts |= {"category": program.options.category, "built": compiled is not None, "folder": None}
        facts |= {name: getattr(compiled, name, None) for name in ("device_resident", "device_backend")}
        self.facts.append(facts)
        if self._output and (output := Path(self._output)).is_dir():
            facts["folder"] = f"{self.folder.name}/{output.name}"
            with contextlib.suppress(OSError):
                if output.parent != self.folder:
                    ignore = shutil.ignore_patterns(*_NO_EVIDENCE)
                    shutil.copytree(output, self.folder / output.name, ignore=ignore, dirs_exist_ok=True)
                # Now, since the process may die before the test ends.
                for each in (self.folder / output.name).glob(_NO_EVIDENCE[-1]):
                    each.unlink()

    def on_compile(self, info: Mapping[str, Any]) -> None:
        if self.facts:
            self.facts[-1] |= {name: value for name, value in info.items() if isinstance(value, (str, int, float))}


def is_evidence(path: Path) -> bool:
    return path.is_file() and not any(map(path.match, _NO_EVIDENCE))


def reuses_builds() -> bool:
    values = (os.environ.get(f"DOCC_REUSE_{what}", "") for what in ("BINARIES", "SOURCES"))
    return any(value.strip().lower() in ("1", "true", "yes", "on") for value in values)


def retarget(options: Any, target: str) -> None:
    """Along with the options whose defaults follow from the target."""
    before, after = (vars(type(options)(target=each)) for each in (options.target, target))
    vars(options).update(
        {name: after[name] for name, value in vars(options).items() if value == before[name] != after[name]}
    )
