"""Acts when a module is first imported. Every Python child of a test may load this, so it imports next to nothing."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any


def around(name: str, wrapper: Callable[[Callable[[Any], None], Any], None]) -> Callable[[], None]:
    """`wrapper(execute, module)` runs in place of the module's code. Returns the undo."""

    class Finder:
        is_busy = False

        def find_spec(self, wanted: str, path: Any, target: Any = None) -> ModuleSpec | None:
            if wanted != name or self.is_busy:
                return None
            from importlib.util import find_spec

            self.is_busy = True
            try:
                spec: Any = find_spec(name)
            finally:
                self.is_busy = False
            # Finding is not yet importing: a test may only be asking whether the module is there.
            if spec is not None and spec.loader is not None:
                execute = spec.loader.exec_module

                def execute_once(module: Any) -> None:
                    is_wanted = self in sys.meta_path
                    undo()
                    wrapper(execute, module) if is_wanted else execute(module)

                spec.loader.exec_module = execute_once
            return spec  # type: ignore[no-any-return]

    def undo() -> None:
        # In a new list: an import may still be going through the old one.
        sys.meta_path = [each for each in sys.meta_path if each is not finder]

    sys.meta_path.insert(0, finder := Finder())
    return undo


def call_after_import(name: str, callback: Callable[[Any], None]) -> None:
    """Call `callback(module)` once the module `name` is imported, or now if it already is."""

    def execute_and_call(execute: Callable[[Any], None], module: Any) -> None:
        execute(module)
        callback(module)

    if name in sys.modules:
        callback(sys.modules[name])
    else:
        around(name, execute_and_call)


def keep_from_rewriting(package: str) -> None:
    """pytest would parse and compile each module of a plugin anew, in every new CI job, and ignore pip's bytecode."""
    from importlib.machinery import PathFinder

    class Finder:
        def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
            return PathFinder.find_spec(name, path, target) if name.startswith(f"{package}.") else None

    sys.meta_path.insert(0, Finder())
