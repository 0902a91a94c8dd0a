"""Keeps the work of an observing dispatch mode out of a running profiler."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch

from .. import hooks

MODE_EVENT = "PythonDispatchMode"


class _ThreadState(threading.local):
    is_paused = False


_thread = _ThreadState()
_NO_PROFILER = contextlib.nullcontext()


def pause_profiler() -> contextlib.AbstractContextManager[None]:
    """Return a context in which this thread's ops are not recorded."""
    return _pause() if torch.autograd._profiler_enabled() and not _thread.is_paused else _NO_PROFILER


@contextlib.contextmanager
def hide_mode_events() -> Iterator[None]:
    """torch records an event for each call of a mode. Leave those out of the profiler's event list."""

    def is_hidden(original: Callable[[str], bool], name: str) -> bool:
        return name == MODE_EVENT or original(name)

    undo = hooks.around("torch.autograd.profiler:_filter_name", is_hidden)
    try:
        yield
    finally:
        undo()


@contextlib.contextmanager
def _pause() -> Iterator[None]:
    _thread.is_paused = True
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)
        _thread.is_paused = False
