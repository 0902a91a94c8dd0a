"""From a failing test to a tested cause. Tests use options, markers and fixtures; the names here are for adding a mode.

PYTEST_DONT_REWRITE
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .diagnosis.finding import Finding
    from .evidence import Evidence
    from .modes import Mode, Read, Setting, Variable

__all__ = ["Evidence", "Finding", "Mode", "Read", "Setting", "Variable"]

if not TYPE_CHECKING:

    def __getattr__(name):
        """On first use, since a test's child processes import this package too and must not load pytest for it."""
        if name == "Finding":
            from .diagnosis import finding as home
        elif name == "Evidence":
            from . import evidence as home
        elif name in __all__:
            from . import modes as home
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(home, name)
