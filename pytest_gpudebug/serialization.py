"""Converts arbitrary Python values to strict JSON values."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from typing import Any

_MAX_DEPTH = 50
# Below the lowest limit that `sys.set_int_max_str_digits` accepts.
_MAX_DECIMAL_BITS = 2000


def convert_to_json(value: Any, ancestor_ids: tuple[int, ...] = ()) -> Any:
    """Never raises: each part of `value` that JSON cannot represent becomes a string, and the rest is preserved."""
    if id(value) in ancestor_ids:
        return "<circular reference>"
    if len(ancestor_ids) > _MAX_DEPTH:
        return f"<nested more than {_MAX_DEPTH} levels deep>"
    try:
        return _convert_value(value, (*ancestor_ids, id(value)))
    except Exception as error:
        return f"<{type(value).__name__}: conversion raised {type(error).__name__}>"


def _convert_value(value: Any, ancestor_ids: tuple[int, ...]) -> Any:
    # Not `isinstance`, which a mock or a proxy satisfies and the JSON encoder then rejects.
    value_type = type(value)
    if issubclass(value_type, float):
        return value if math.isfinite(value) else json.dumps(value)
    if issubclass(value_type, int):
        return value if value.bit_length() <= _MAX_DECIMAL_BITS else hex(value)
    if value is None or issubclass(value_type, str):
        return value
    if issubclass(value_type, (list, tuple)):
        return [convert_to_json(item, ancestor_ids) for item in value]
    if issubclass(value_type, dict):
        return _convert_dict(value, ancestor_ids)
    if dataclasses.is_dataclass(value_type):
        return _convert_dict(
            {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, ancestor_ids
        )
    return os.fsdecode(value) if issubclass(value_type, os.PathLike) else repr(value)


def _convert_dict(mapping: dict[Any, Any], ancestor_ids: tuple[int, ...]) -> dict[str, Any]:
    converted = {}
    for key, value in mapping.items():
        name = convert_to_json(key, ancestor_ids)
        name = name if isinstance(name, str) else json.dumps(name)
        # `1` and `"1"` are distinct keys. The string keeps its name.
        while name is not key and (name in mapping or name in converted):
            name += f" ({type(key).__name__})"
        converted[name] = convert_to_json(value, ancestor_ids)
    return converted
