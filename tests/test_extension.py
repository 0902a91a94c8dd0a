"""Another package adds a mode: examples/gc_mode, found through its own entry point."""

import os
import re
import shutil
from pathlib import Path

import pytest_gpudebug

PACKAGE = Path(__file__).parents[1] / "examples/gc_mode"
EXAMPLE_RUN = ["examples/gc_mode"]

BY_FLAG = """
    import gc, os, pytest
    def note_process(name): print(os.getpid(), file=open(name, "w"), flush=True)
    def test_in_place():
        note_process("in-place")
        gc.collect()
    @pytest.mark.gpudebug("isolate", max_gc_pause=1e-6)
    def test_isolated():
        note_process("isolated")
        gc.collect()  # collects
    @pytest.mark.gpudebug("off")
    def test_exempt(): gc.collect()
"""


def install(project):
    """What pip would leave, without the seconds and the network that a build takes."""
    site = shutil.copytree(PACKAGE / "src", project.path / "site")
    entry = re.search(r"entry-points.pytest11\]\n(.*)", (PACKAGE / "pyproject.toml").read_text())[1].replace('"', "")
    project.write("site/gpudebug_gc-1.0.dist-info/METADATA", "Name: gpudebug-gc\nVersion: 1.0\n")
    project.write("site/gpudebug_gc-1.0.dist-info/entry_points.txt", f"[pytest11]\n{entry}\n")
    project.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), project.environ.get("PYTHONPATH")]))


def test_the_example_works_by_marker_and_by_flag_under_xdist_and_in_a_clean_process(project):
    install(project)
    shutil.copytree(PACKAGE, project.path / "examples/gc_mode")
    marked = project.run(*EXAMPLE_RUN)["test_steps_are_even"]
    assert (marked["symptom"], marked["cause"]) == ("budget", "gc_pause")
    assert marked["culprit"]["file"] == "examples/gc_mode/test_pauses.py"

    project.write("test_a.py", BY_FLAG)
    run = project.run("test_a.py", "--gpudebug=gc", "-n1")
    assert (run.outcomes, len(run.record["tests"])) == ({"passed": 2, "failed": 1}, 2)
    assert project.read("in-place") != project.read("isolated")
    assert run["test_isolated"]["cause"] == "gc_pause"
    assert run["test_isolated"]["culprit"]["line"] == project.line("test_a.py", "collects")
    for name in ("test_in_place", "test_isolated"):
        assert run[name]["facts"]["gc"]["longest"]["generation"] == 2
        assert " ms at test_a.py:" in run.evidence(name, "gc-pauses.txt").read_text()


def test_the_public_names_are_there_and_the_example_uses_no_others():
    assert all(getattr(pytest_gpudebug, name).__name__ == name for name in pytest_gpudebug.__all__)
    source = (PACKAGE / "src/gpudebug_gc/__init__.py").read_text()
    [names] = re.findall(r"^(?:from|import) pytest_gpudebug(.*)", source, re.MULTILINE)
    assert set(names.removeprefix(" import ").split(", ")) <= set(pytest_gpudebug.__all__)
    listed = (PACKAGE.parents[1] / "docs/modes.md").read_text().partition("| Part of the `Evidence`")[2]
    assert [name for name in re.findall(r"\bevidence\.(\w+)", source) if f"`{name}" not in listed] == []
