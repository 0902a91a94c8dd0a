"""Normalizes error messages, so that two occurrences of one error compare equal."""

from __future__ import annotations

import enum
import re
from collections.abc import Collection, Iterator
from pathlib import PurePath

PREFIX_LENGTH = 60
"""Of a normalized message. It usually names the error, and the operands follow."""
MAX_MESSAGE_LENGTH = 5000
# Shorter, so that the truncation of a message does not show in its normalized form.
_MAX_NORMALIZED_LENGTH = 2000

PATH_OR_ADDRESS = re.compile(r"(?<![\w.~-])[\w.~-]*+(?:[/\\][\w.~-]++){2,}|0x[0-9a-f]+")
# A UUID, a hex digest, a name from `tempfile`, or a key of Inductor's cache.
_GENERATED_NAME = re.compile(
    r"\b(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{8,}|tmp[a-z0-9_]{8}|[a-z][a-z2-7]{51})\b"
)
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|\bnan\b|\binf\b)")
_SEPARATORS = re.compile(r"[#\s,.\[\]]+")
_SET_ITEMS = re.compile(r"(?<=\{)[^{}:]+(?=\})")
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")
_MISSING_NAME = re.compile("No module named|cannot import name|is not defined")
# Their text is short and costs nothing, unlike a tensor's or an arbitrary object's.
_NAMED_CONSTANT_TYPES = {"dtype", "device", "layout", "memory_format"}


def _normalize_message(message: str) -> str:
    """Remove what varies between runs: numbers, paths, addresses, generated names and the order of a set."""
    # torch's error for an overwritten output of a CUDA graph has a stack trace only if the graph was not cached.
    message = message[:MAX_MESSAGE_LENGTH].partition(" Stack trace: ")[0]
    text = _NUMBER.sub("#", _GENERATED_NAME.sub("#", PATH_OR_ADDRESS.sub("#", message)))
    text = _SET_ITEMS.sub(lambda items: ", ".join(sorted(items[0].split(", "))), text)
    # pytest abbreviates an operand at a fixed width, so the words that remain depend on the numbers before them.
    is_abbreviated = "..." in message and message.removeprefix("AssertionError: ").startswith("assert ")
    # A printed tensor has as many numbers and spaces as happen to fit.
    return _SEPARATORS.sub("#", text)[: PREFIX_LENGTH if is_abbreviated else _MAX_NORMALIZED_LENGTH]


def compute_signature_text(message: str) -> str:
    """Normalize `message` for the comparison of trials of one test."""
    # FX names its nodes `add`, `add_1` and so on, and renumbers them when a trial changes the graph.
    return _normalize_message(message).replace("_#", "#")


def compute_group_text(error_text: str, parameter_texts: Collection[str]) -> str:
    """Normalize `error_text`, which is `Type: message`, so that it is equal for one error in different tests.

    Quoted text is usually an argument and is removed, unless it is the missing key, module or name.
    """
    is_key_error = error_text.startswith("KeyError: ")
    keeps_quoted_text = is_key_error or _MISSING_NAME.search(error_text)
    text = _normalize_message(error_text if keeps_quoted_text else _QUOTED.sub("", error_text))
    values = sorted({_normalize_message(value).strip("#") for value in parameter_texts} - {""}, key=len, reverse=True)
    if not values:
        return text
    # A value such as "cuda" may also be a fixed word of the message, most likely in the prefix.
    start = len("KeyError:") if is_key_error else PREFIX_LENGTH
    pattern = rf"(?<![^\W_])(?:{'|'.join(map(re.escape, values))})(?![^\W_])"
    return _SEPARATORS.sub("#", re.sub(pattern, lambda match: "#" if match.end() > start else match[0], text))


def format_parameter(value: object, max_depth: int = 4) -> Iterator[str]:
    """Yield the texts by which a message may show the test parameter `value`, or an item of it."""
    if isinstance(value, (dict, list, tuple, set, frozenset)):
        for item in (value.items() if isinstance(value, dict) else value) if max_depth else ():
            yield from format_parameter(item, max_depth - 1)
    elif isinstance(value, enum.Enum):
        yield from (repr(value), str(value), value.name, str(value.value))
    elif isinstance(value, (str, bytes, bool, PurePath, type(None))):
        yield from (str(value), repr(value).strip("'\""))
    elif any(base.__name__ in _NAMED_CONSTANT_TYPES for base in type(value).__mro__):
        yield from (repr(value), str(value), str(value).rpartition(".")[2])
    elif callable(value) and isinstance(name := getattr(value, "__name__", None), str):
        yield name
