"""Points a trial's paths into the private copy, and the paths in its results back to the originals."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any

from .spec import SandboxSpec

_MAX_RESULT_FILE_BYTES = 2**28


class PathMapping:
    def __init__(self, spec: SandboxSpec) -> None:
        self._prefix = spec.copy_directory
        # A path starts after a delimiter, an escaped line end or an option letter such as -I.
        start = r"(?:(?<![\w./])|(?<=\\n)|(?<=-[a-zA-Z]))"
        self._pattern = re.compile(f"{start}(?!{_match_any(spec.unmapped_paths)})(?={_match_any(spec.private_roots)})")

    def map_text(self, text: str) -> str:
        return self._pattern.sub(lambda _: self._prefix, text)

    def map_json(self, text: str) -> str:
        return self._pattern.sub(lambda _: _escape_json(self._prefix), text)

    def unmap_text(self, text: str) -> str:
        # The last spelling is faulthandler's.
        for prefix in (
            self._prefix,
            _escape_json(self._prefix),
            self._prefix.encode("ascii", "backslashreplace").decode(),
        ):
            text = text.replace(prefix, "")
        return text

    def unmap_files(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path.is_file() and not path.is_symlink() and path.stat().st_size < _MAX_RESULT_FILE_BYTES:
                data = path.read_bytes()
                if b"\0" not in data and (unmapped := os.fsencode(self.unmap_text(os.fsdecode(data)))) != data:
                    path.write_bytes(unmapped)

    def map_process(self) -> None:
        """Map the working directory and the environment."""
        os.chdir(self.map_text(os.getcwd()))
        os.environ.update({name: self.map_text(value) for name, value in os.environ.items()})

    def map_imports(self) -> None:
        sys.path[:] = map(self.map_text, sys.path)
        sys.path_importer_cache.clear()
        # An editable install may have a finder of its own, which does not read `sys.path`.
        sys.meta_path[:] = [
            _MappedFinder(finder, self) if _is_editable_finder(finder) else finder for finder in sys.meta_path
        ]


class _MappedFinder:
    def __init__(self, finder: Any, mapping: PathMapping) -> None:
        self._finder, self._mapping = finder, mapping

    def __getattr__(self, name: str) -> Any:
        return getattr(self._finder, name)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: ModuleSpec | None = self._finder.find_spec(name, path, target)
        if spec and spec.origin and (origin := self._mapping.map_text(spec.origin)) != spec.origin:
            directories = spec.submodule_search_locations
            directories = directories and list(map(self._mapping.map_text, directories))
            return spec_from_file_location(name, origin, submodule_search_locations=directories)
        return spec


def _is_editable_finder(finder: object) -> bool:
    return "editable" in getattr(finder, "__module__", "")


def _escape_json(text: str) -> str:
    return json.dumps(text)[1:-1]


def _match_any(directories: Iterable[str]) -> str:
    """Also matches the spellings in JSON, and in JSON that is itself a JSON string."""
    spellings: set[str] = set()
    for directory in directories:
        spellings |= {directory, _escape_json(directory), _escape_json(_escape_json(directory))}
    return rf"(?:{'|'.join(map(re.escape, sorted(spellings)))})(?![\w.-])"
