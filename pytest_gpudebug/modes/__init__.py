"""The modes, one to a file, and the names with which another plugin declares its own.

These files load with the plugin, so each imports torch only inside its aid.
"""

from . import (
    auto,
    blocking,
    compile,
    cute,
    deterministic,
    distributed,
    docc,
    isolate,
    memory,
    nan,
    native,
    profile,
    sanitize,
    switches,
)
from .declaration import Mode, Read, Setting, Variable

__all__ = ["Mode", "Read", "Setting", "Variable"]

BUILT_IN = (
    auto.AUTO,
    auto.BISECT,
    deterministic.MODE,
    blocking.MODE,
    compile.MODE,
    profile.MODE,
    # After `profile`, whose profiler it would make way for. Before `nan`, which must lie beneath it.
    memory.MODE,
    nan.MODE,
    switches.MODE,
    isolate.MODE,
    sanitize.MODE,
    native.MODE,
    distributed.MODE,
    cute.MODE,
    docc.MODE,
)
