"""Forwards our environment variables to the children of multiprocessing's fork server, the default since Python 3.14.

They inherit the environment in which the server started, which may have been an earlier test's.
Every Python child may load this, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys

from .. import imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

# The child may run another Python, which lacks this plugin.
_CHILD_CODE = """\
try:
    from pytest_gpudebug.faults.startup import start_forkserver_child
except ImportError:
    pass
else:
    start_forkserver_child(variables)
"""
_forwarded_names: set[str] = set()


def forward_variables(names: Iterable[str]) -> None:
    """From now on, give each child the value that each of `names` has in this process when it starts, or none."""
    is_installed = bool(_forwarded_names)
    _forwarded_names.update(names)
    if _forwarded_names and not is_installed:
        imports.call_after_import("multiprocessing.popen_forkserver", _extend_preparation_data)


class _ChildSetup:
    """Unpickling this in the child applies the variables, before the child imports the test's module."""

    def __reduce__(self) -> tuple[object, ...]:
        return exec, (_CHILD_CODE, {"variables": {name: os.environ.get(name) for name in _forwarded_names}})


def _extend_preparation_data(module: object) -> None:
    spawn: Any = sys.modules["multiprocessing.spawn"]
    get_preparation_data = spawn.get_preparation_data
    # multiprocessing ignores keys that it does not know.
    spawn.get_preparation_data = lambda name: {**get_preparation_data(name), "gpudebug": _ChildSetup()}
