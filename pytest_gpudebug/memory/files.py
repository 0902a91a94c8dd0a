"""Writes an analysis into a folder."""

from __future__ import annotations

import json
from pathlib import Path

from ..report.folder import unused
from ..report.text import printable
from . import page, snapshots
from .analysis import Analysis


def write(state: Analysis, folder: Path, title: str = "Memory", verdict: str = "") -> list[Path]:
    """Under a name that no file there has, so that nothing is overwritten."""
    folder.mkdir(parents=True, exist_ok=True)
    endings = (".txt", ".html", ".json", "-cuda.pickle", "-cpu.pickle")
    stem = unused("memory", lambda each: any((folder / (each + ending)).exists() for ending in endings))
    texts = {
        ".txt": printable(f"{state}\n"),
        ".html": page.render(state, title, verdict),
        ".json": json.dumps(state.facts(), indent=1),
    }
    written = []
    for ending, text in texts.items():
        written.append(path := folder / (stem + ending))
        path.write_text(text, encoding="utf-8")
    for snapshot in state.snapshots:
        written.append(path := folder / f"{stem}-{'cpu' if snapshot.get('device_type') == 'cpu' else 'cuda'}.pickle")
        snapshots.save(snapshot, path)
    return written
