"""What a record must look like to be rendered. A report may have been edited, cut short or made by another release."""

from __future__ import annotations

from typing import Any

# A type stands for itself, a tuple for any of its shapes, and a list for many of its one shape.
# In a dict, `key?` may be absent and `*` is every key. Keys that are not named may hold anything.
_NULL = type(None)
_TEXT, _WHOLE, _NUMBER = (str, _NULL), (int, _NULL), (int, float, _NULL)

_FACTS = {
    "compile?": {"graph_breaks?": list, "recompiles?": list, "recompile_limit?": list},
    "memory?": {
        "peak?": (int, float),
        "retained?": (int, float),
        "device?": _TEXT,
        "holders?": [dict],
        "devices?": {"*": {"peak": (int, float)}},
    },
    "cute?": {"builds?": [{"arch?": _TEXT, "kernels?": [{"function?": _TEXT, "spill_bytes?": _WHOLE}]}]},
    "elsewhere?": {"summary": str},
}
_ENTRY = {
    **dict.fromkeys(("nodeid", "outcome", "rerun"), str),
    **dict.fromkeys(("symptom", "cause", "summary", "confirmed", "workaround", "evidence"), _TEXT),
    **dict.fromkeys(("failure?", "basis?", "like?", "group?", "bisect?", "shard?"), _TEXT),
    **{key: [str] for key in ("notes", "artifacts", "dropped?", "modes?")},
    "culprit": {**dict.fromkeys(("subsystem", "op", "file", "test", "source"), _TEXT), "line": _WHOLE},
    "excerpt?": ({"file": str, "line": int, "first": int, "lines": [str]}, _NULL),
    "ladder": {"*": str},
    "trials?": [dict],
    "facts?": _FACTS,
}
_RUN = {
    **dict.fromkeys(("began?", "commit?", "prefix?", "directory?", "sandbox?"), _TEXT),
    **dict.fromkeys(("seconds?", "diagnosis_seconds?"), _NUMBER),
    "counts?": {"*": int},
    "baseline?": {"folder": str, "commit": _TEXT, "problem": _TEXT},
    "unfinished?": {"counts": {"*": int}, "running": [str]},
}
_ENVIRONMENT = {**dict.fromkeys(("variables?", "packages?", "hardware?", "settings?"), dict), "modes?": [str]}
_BASELINE = {
    **{key: [str] for key in ("new", "fixed", "unchanged", "gone")},
    "growth": [{"nodeid": str, "what": str, "text": str}],
    "changes": [{"what": str, "old": _TEXT, "new": _TEXT}],
    "is_regression": bool,
}

RECORD = {
    "tests": [_ENTRY],
    "groups?": [dict],
    "results?": {"*": str},
    "run?": _RUN,
    "environment?": _ENVIRONMENT,
    "baseline?": (_BASELINE, _NULL),
    "shards?": [{"name": str, "run": _RUN, "environment": _ENVIRONMENT}],
}
EVIDENCE = {"tests": [{"nodeid": str, "artifacts": [str]}]}
"""Enough to replace a report."""


def flaw(value: Any, shape: Any) -> str | None:
    """The first part that does not fit, such as `.tests[2].culprit is missing`."""
    if isinstance(shape, tuple):
        flaws = [flaw(value, each) for each in shape]
        return flaws[0] if all(flaws) else None
    kind = shape if isinstance(shape, type) else type(shape)
    if not issubclass(type(value), kind):
        return " has the wrong type"
    if isinstance(shape, list):
        for index, each in enumerate(value):
            if found := flaw(each, shape[0]):
                return f"[{index}]{found}"
    elif isinstance(shape, dict):
        for key, part in (dict.fromkeys(value, shape["*"]) if "*" in shape else shape).items():
            name = key if "*" in shape else key.removesuffix("?")
            if name in value and (found := flaw(value[name], part)):
                return f".{name}{found}"
            if name not in value and name == key:
                return f".{name} is missing"
    return None
