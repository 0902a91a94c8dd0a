"""In a process that a test starts, and in the test's own: prints its stacks when asked.

Every Python child may load this, so it imports next to nothing.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import faulthandler
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# A process that has not loaded this ignores it.
ASK = getattr(_signal, "SIGURG", None)
RECORD, CHECK = "record", "check"
"""Files that switch on the log of collectives, and the end of a rank that is stuck on a mismatch."""
HOOK_DIRECTORY_NAME = "gpudebug-hook"
"""Holds the `sitecustomize` that loads this module."""

_truncate = os.ftruncate


class Child:
    def __init__(self, folder: str, runs_tests: bool = False) -> None:
        self.folder, self.runs_tests = folder, runs_tests
        self.on_error: Callable[[BaseException], None] | None = None
        self._tells_of_end = self.is_watching_ranks = False
        self._stacks = self._open()
        self.listen()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def path(self, kind: str) -> str:
        return os.path.join(self.folder, f"{os.getpid()}.{kind}")

    def wants(self, switch: str) -> bool:
        return os.path.exists(os.path.join(self.folder, switch))

    def listen(self) -> None:
        """Again, if a test may have taken the signal."""
        if ASK:
            faulthandler.unregister(ASK)
            faulthandler.register(ASK, self._stacks)

    def tell_of_end(self, crashes: bool) -> None:
        """Also print the stacks when the process is terminated, as a rank is once another has failed."""
        if ASK:
            self._tells_of_end = True
            faulthandler.register(_signal.SIGTERM, self._stacks, chain=True)
        if crashes:
            faulthandler.enable(self._stacks)

    def print_stacks(self) -> None:
        faulthandler.dump_traceback(self._stacks)

    def forget_stacks(self) -> None:
        try:  # noqa: SIM105  (contextlib is an import)
            _truncate(self._stacks, 0)
        except OSError:
            pass

    def _open(self) -> int:
        return os.open(self.path("stacks"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def _after_fork(self) -> None:
        self.runs_tests = False
        try:
            self._stacks = self._open()
        except OSError:
            return
        self.listen()
        if self._tells_of_end:
            # Reading the other threads' frames is not quite safe, and pools end their workers this way.
            faulthandler.register(_signal.SIGTERM, self._stacks, all_threads=False, chain=True)
