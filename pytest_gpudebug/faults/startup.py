"""Makes a process a `Child`, and has it log its collectives if it turns out to be a rank.

Every Python child may load this, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys

from .. import imports
from . import forkserver
from .child import HOOK_DIRECTORY_NAME, RECORD, Child

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_children: dict[str, Child] = {}


def start(folder: str) -> None:
    """From `sitecustomize` in a new interpreter, and again in each of its children if it is a fork server."""
    disconnect_remote_caches()
    if folder not in _children:
        _children[folder] = Child(folder)
    if _children[folder].wants(RECORD):
        watch_for_ranks(_children[folder])


def disconnect_remote_caches() -> None:
    """In a trial or its descendant, before any of the project's code runs."""
    if "GPUDEBUG_CACHE" in os.environ:
        from ..stacks.torch import remote_caches

        remote_caches.disconnect()


def start_forkserver_child(variables: dict[str, str | None]) -> None:
    """Apply the parent's current `variables`, and do what our `sitecustomize` would do in a new interpreter."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    forkserver.forward_variables(variables)
    for directory in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        if os.path.basename(directory) == HOOK_DIRECTORY_NAME and os.path.isdir(directory):
            start(os.path.dirname(directory))


def watch_for_ranks(child: Child) -> None:
    if child.is_watching_ranks:
        return
    child.is_watching_ranks = True
    _after_import("torch.distributed.distributed_c10d", lambda module: _record(child))
    _after_import("multiprocessing.process", lambda module: _wrap_run(child, module))


def _record(child: Child) -> None:
    from ..stacks.torch import ranks

    ranks.Recorder(child).install()


def _wrap_run(child: Child, module: Any) -> None:
    """multiprocessing and `mp.spawn` catch a rank's error before `sys.excepthook` could see it."""
    original = module.BaseProcess.run

    def run(process: object) -> None:
        try:
            original(process)
        except BaseException as error:
            if child.on_error:
                child.on_error(error)
            raise
        if child.on_error:
            child.on_error(SystemExit())

    module.BaseProcess.run = run


def _after_import(name: str, act: Callable[[Any], None]) -> None:
    def act_safely(module: Any) -> None:
        try:
            act(module)
        except Exception as error:
            print(f"gpudebug cannot follow the ranks in this process: {error!r}", file=sys.stderr)

    imports.call_after_import(name, act_safely)
