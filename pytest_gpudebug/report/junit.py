"""Adds the verdicts to the JUnit file, which pytest has written before diagnosis begins."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from xml.etree import ElementTree

from ..failures import relative
from ..stacks import runner
from . import outcomes, text
from .folder import Entry, replace

# GitLab and Jenkins look for attachments from there.
_WORKSPACES = ("CI_PROJECT_DIR", "WORKSPACE")


def add_verdicts(
    path: Path, prefix: str | None, family: str, failures: Mapping[str, Entry], folder: str, start: Path
) -> None:
    """`failures` is keyed by pytest's own test ids. `folder` is relative to `start`, where pytest was started."""
    by_address = {runner.junit_address(nodeid, prefix): entry for nodeid, entry in failures.items()}
    workspace = next(filter(None, map(os.environ.get, _WORKSPACES)), str(start))
    attached = relative(str(start / folder), workspace)
    root = ElementTree.parse(path).getroot()
    for suite in root.iter("testsuite"):
        of_suite: dict[str, str] = {}
        for case in suite.findall("testcase"):
            problems = [*case.findall("failure"), *case.findall("error")]
            if not (problems and (found := by_address.get((case.get("classname", ""), case.get("name", ""))))):
                continue
            for problem in problems:
                problem.text = f"{problem.text or ''}\n\n{text.verdict(found, folder)}"
            _attach(case, found, attached)
            # The schema of xunit2 has properties only for a suite.
            if family == "xunit2":
                of_suite |= {f"{name}:{found['nodeid']}": value for name, value in _properties(found, folder)}
            else:
                _add_properties(case, dict(_properties(found, folder)))
        _add_properties(suite, of_suite)
    replace(path.resolve(), ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))


def _properties(entry: Entry, folder: str) -> Iterator[tuple[str, str]]:
    values = {
        "cause": entry["cause"],
        **{part: entry["culprit"][part] for part in ("op", "file", "line")},
        "group": entry.get("group"),
        "artifacts": "\n".join(os.path.join(folder, each) for each in outcomes.main_files(entry)),
    }
    return ((f"gpudebug.{name}", str(value)) for name, value in values.items() if value)


def _add_properties(element: ElementTree.Element, properties: dict[str, str]) -> None:
    if not properties:
        return
    if (parent := element.find("properties")) is None:
        element.insert(0, parent := ElementTree.Element("properties"))
    for name, value in properties.items():
        ElementTree.SubElement(parent, "property", name=text.printable(name), value=text.printable(value))


def _attach(case: ElementTree.Element, entry: Entry, folder: str) -> None:
    if not (lines := [f"[[ATTACHMENT|{os.path.join(folder, each)}]]\n" for each in outcomes.main_files(entry)]):
        return
    if (output := case.find("system-out")) is None:
        output = ElementTree.SubElement(case, "system-out")
    output.text = f"{output.text}\n" * bool(output.text) + text.printable("".join(lines))
