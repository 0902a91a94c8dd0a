"""The two modes that run a failed test again. All others only watch its first run."""

from .declaration import Mode, Setting, flag

AUTO = Mode(
    "auto",
    "watch cheaply, survive crashes, and re-run a failure as far as its symptom calls for",
    settings={"reproducer": Setting(flag, None, "reduce a compiler fault to a script (default: only under bisect)")},
    needs=(),
    survives=True,
)
BISECT = Mode(
    "bisect", "as auto, and also reduce a compiler fault to a script and a bug report", needs=(), survives=True
)
DIAGNOSING = frozenset((AUTO.name, BISECT.name))
