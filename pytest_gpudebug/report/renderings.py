"""The files beside report.json that people read."""

from __future__ import annotations

from pathlib import Path

from . import folder, markdown
from .folder import Record


def write(record: Record, path: Path) -> list[str]:
    """Returns their names."""
    return [write_markdown(record, path), write_page(record, path)]


def write_markdown(record: Record, path: Path) -> str:
    # Paths start from the file, so that the folder can be moved.
    return folder.put(path, markdown.NAME, markdown.render(record, ""))


def write_page(record: Record, path: Path) -> str:
    from . import page

    return folder.put(path, page.NAME, page.render(record, path))
