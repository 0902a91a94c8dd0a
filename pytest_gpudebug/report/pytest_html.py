"""Adds verdicts and links to pytest-html's report. Its hooks have seen each test before diagnosis begins."""

from __future__ import annotations

import os
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pytest

from . import outcomes, page, text
from .folder import Entry


def add_verdicts(config: pytest.Config, failures: dict[str, Entry], folder: Path, name: str, index: str | None) -> None:
    """`failures` is keyed by pytest's own test ids. `name` is the folder as typed, and `index` our page in it."""
    plugins: set[Any] = config.pluginmanager.get_plugins()
    for plugin in (each for each in plugins if type(each).__module__.startswith("pytest_html.")):
        start = Path(os.path.relpath(folder, os.path.abspath(plugin._report_path.parent)))
        for nodeid, entry in failures.items():
            links = {"gpudebug": _url(start / index) + page.fragment(entry["nodeid"])} if index else {}
            for path in outcomes.main_files(entry):
                links[path.removeprefix(f"{entry['evidence']}/")] = _url(start / path)
            for row in plugin._report.data["tests"].get(nodeid, ()):
                if row.get("result", "Failed") in ("Failed", "Error"):
                    _add(row, text.verdict(entry, name), links)
        # Which of the two plugins ends the session first depends on the order in which they were loaded.
        if plugin._report.running_state == "finished":
            plugin._generate_report()


def _add(row: dict[str, Any], verdict: str, links: dict[str, str]) -> None:
    row["log"] = f"{escape(verdict)}\n\n{row['log']}"
    anchors = " ".join(
        f'<a target="_blank" href="{escape(url)}" class="col-links__extra url">{escape(text.printable(label))}</a>'
        for label, url in links.items()
    )
    cells = row["resultsTableRow"]
    if places := [place for place, cell in enumerate(cells) if "col-links" in cell]:
        cells[places[0]] = f"{cells[places[0]].removesuffix('</td>')} {anchors}</td>"
    else:
        # A project can remove the column.
        row["log"] = f"{anchors}\n{row['log']}"


def _url(path: Path) -> str:
    return quote(os.fsencode(path.as_posix()))
