"""A failure's verdict as plain text, for the terminal, JUnit and `gpudebug show`."""

from __future__ import annotations

import os
import re
import textwrap

from ..redaction import redact_text
from .folder import Entry

# What a terminal would obey or XML would refuse.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Return `text` without secrets, and with its control characters escaped."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], redact_text(text))


def headline(entry: Entry) -> str:
    return printable(f"[{entry['cause'] or entry['outcome']}] {entry['summary']}")


def brief(entry: Entry) -> str:
    """For where the whole verdict has been printed above."""
    culprit, elsewhere = entry["culprit"], entry.get("facts", {}).get("elsewhere")
    lines = [f"  {culprit['line']} | {culprit['source']}"] if culprit["source"] else []
    lines += [entry["failure"]] if entry["cause"] in ("not_compiler", "inconclusive") and entry.get("failure") else []
    lines += [elsewhere["summary"]] if elsewhere else []
    return textwrap.indent(
        "\n".join([headline(entry), printable("\n".join([*lines, f"again: {entry['rerun']}"]))]), "  "
    )


def verdict(entry: Entry, folder: str) -> str:
    culprit, lines = entry["culprit"], []
    if culprit["source"]:
        lines.append(f"  {culprit['line']} | {culprit['source']}")
    if culprit.get("module"):
        lines.append(f"in the module {culprit['module']}")
    if entry["ladder"]:
        rungs = (f"{name} {'FAIL' if result == 'fail' else result}" for name, result in entry["ladder"].items())
        lines.append("   ".join(rungs))
    lines += entry["notes"]
    if dropped := entry.get("dropped"):
        lines.append(f"evidence was dropped, as the folder reached its limit: {', '.join(dropped[:5])}")
    evidence = entry["evidence"] and os.path.join(folder, entry["evidence"], "")
    labelled = {
        "confirmed": entry["confirmed"],
        "workaround": entry["workaround"],
        "evidence": evidence,
        "again": entry["symptom"] and entry["rerun"],
    }
    lines += [f"{label}: " + text.replace("\n", "\n    ") for label, text in labelled.items() if text]
    return f"gpudebug: {headline(entry)}\n" + textwrap.indent(printable("\n".join(lines)), "  ")
