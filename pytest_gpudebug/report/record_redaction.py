"""Applies redaction to a record, and leaves its structure intact."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..redaction import get_redactor

# Their values are the plugin's own terms, or name files whose names are already redacted.
_VERBATIM_KEYS = {"tool", "outcome", "symptom", "cause", "basis", "group", "ladder", "modes", "evidence", "artifacts"}


def redact_record(record: Mapping[str, Any]) -> dict[str, Any]:
    redactor = get_redactor()
    # First, so that every other mention of a test gets the same id.
    results = {redactor.redact_nodeid(nodeid): outcome for nodeid, outcome in record.get("results", {}).items()}
    redacted = {"results": results, "tests": [redact_entry(entry) for entry in record["tests"]]}
    return {
        key: redacted[key] if key in redacted else value if key in _VERBATIM_KEYS else redactor.redact_json(value)
        for key, value in record.items()
    }


def redact_entry(entry: Mapping[str, Any]) -> dict[str, Any]:
    redactor = get_redactor()
    nodeid = redactor.redact_nodeid(entry["nodeid"])
    fields = {key: value if key in _VERBATIM_KEYS else redactor.redact_json(value) for key, value in entry.items()}
    return {**fields, "nodeid": nodeid}
