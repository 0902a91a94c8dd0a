"""The verdict in the terminal, in JUnit and in the report folder."""

import json
import os
import signal
from xml.etree import ElementTree

import pytest

FAILS = "def test_a(): assert 0"


def test_the_record_has_its_fixed_keys_and_lists_real_files(project):
    project.write("test_a.py", FAILS)
    run = project.run("--gpudebug=auto")
    entry = run["test_a"]
    assert run.record["version"] == 1
    assert [(group["summary"], group["nodeids"]) for group in run.record["groups"]] == [
        (entry["summary"], ["test_a.py::test_a"])
    ]
    assert {"outcome", "symptom", "cause", "summary", "culprit", "trials", "artifacts", "rerun"} <= set(entry)
    assert [entry["culprit"][part] for part in ("subsystem", "op", "file", "line", "test")] == [None] * 5
    on_disk = {path.relative_to(run.folder).as_posix() for path in run.folder.glob("tests/*/*")}
    assert on_disk == set(entry["artifacts"]) != set()


@pytest.mark.parametrize("args", [["--show-capture=no"], ["--tb=no"], ["--tb=line"], ["--tb=native"], ["-qq"]], ids=str)
def test_the_verdict_shows_once_in_any_style(project, args):
    project.write("test_a.py", FAILS)
    run = project.run("--gpudebug=auto", *args)
    assert run.output.count("gpudebug: [not_compiler]") == 1
    run.lines.fnmatch_lines(["gpudebug: diagnosing 1/1 test_a.py::test_a ...*s", "  again: pytest test_a.py::test_a*"])


@pytest.mark.parametrize("spread", [[], ["-n1"]], ids=["serial", "xdist"])
def test_junit_gets_the_verdict_and_stays_valid_whatever_the_message(project, spread):
    project.write(
        "sub/test_a.py",
        r"""
        import pytest
        class TestIt:
            @pytest.mark.parametrize("x", ["<b>&"])
            def test_a(self, x): raise ValueError("\x1b[31m<![CDATA[ \x00 \x07 </failure>")
        """,
    )
    run = project.run("--gpudebug=auto", "--junitxml=out.xml", "--junit-prefix=pre", *spread)
    [failure] = ElementTree.parse(project.path / "out.xml").iter("failure")
    assert "gpudebug: [not_compiler]" in failure.text
    assert r"<![CDATA[ \x00 \x07 </failure>" in failure.text
    assert run.record["tests"][0]["cause"] == "not_compiler"


def test_a_lone_surrogate_in_a_message_is_kept_as_text(project):
    project.write("test_a.py", r'def test_a(): raise ValueError("half \udc80")')
    run = project.run("--gpudebug=auto", "--junitxml=out.xml", PYTHONIOENCODING="ascii")
    assert run["test_a"]["cause"] == "not_compiler"
    assert r"half \udc80" in project.shell("python -m pytest_gpudebug show").output


def test_no_secret_and_no_unrelated_variable_is_saved(project):
    project.write(
        "conftest.py",
        "def pytest_addoption(parser):\n    for name in ('--api-token', '--db', '--size'): parser.addoption(name)",
    )
    project.write("test_a.py", FAILS)
    secrets = {
        "HF_TOKEN": "hush1",
        "TORCH_HUB_TOKEN": "hush2",
        "EDITOR": "hush3",
        "TORCH_INDEX": "https://u:hush4@x",
    }
    args = ["--api-token", "hush5", "--db=pg://u:hush6@x", "--size=3"]
    run = project.run("--gpudebug=auto", *args, OMP_NUM_THREADS="1", **secrets)
    assert not [path for path in run.folder.rglob("*") if path.is_file() and b"hush" in path.read_bytes()]
    assert "OMP_NUM_THREADS=1 " in run["test_a"]["rerun"]
    assert """TORCH_HUB_TOKEN="$TORCH_HUB_TOKEN" TORCH_INDEX="$TORCH_INDEX" pytest""" in run["test_a"]["rerun"]
    assert "--api-token '[redacted]' '--db=pg://u:[redacted]@x' --size=3" in run["test_a"]["rerun"]


def test_the_command_keeps_the_projects_options_that_begin_as_pytests_do(project):
    own = ["--distributed=1", "--dist-backend", "gloo", "--group-size=2", "--trace-dir=x", "--offset", "-1"]
    names = [word.partition("=")[0] for word in own if word.startswith("--")]
    project.write("conftest.py", f"def pytest_addoption(parser):\n    for name in {names}: parser.addoption(name)")
    project.write("test_a.py", FAILS)
    run = project.run("--gpudebug-timeout=60", "--junit-xml", "out.xml", *own, "--tb=short", "--durations-min=1")
    assert run["test_a"]["rerun"].endswith(f"test_a.py::test_a {' '.join(own)}")


def test_a_new_run_removes_its_old_evidence_and_nothing_else(project):
    project.write("test_a.py", FAILS)
    first = project.run("--gpudebug=auto", "--gpudebug-dir=out", report="out")
    mine = ["out/notes.txt", f"out/{first['test_a']['evidence']}/mine.txt", "outside.txt"]
    for name in mine:
        project.write(name, "mine")
    first["test_a"]["artifacts"] += ["../outside.txt", "notes.txt", str(project.path / "outside.txt")]
    project.write("out/report.json", json.dumps(first.record))
    project.write("test_a.py", "def test_a(): pass")
    second = project.run("--gpudebug=auto", "--gpudebug-dir=out", report="out")
    assert second.record["tests"] == []
    assert [project.read(name) for name in mine] == ["mine"] * 3
    assert [path.name for path in second.folder.glob("tests/*/*")] == ["mine.txt"]


def test_a_mistyped_command_keeps_the_last_report(project):
    project.write("test_a.py", FAILS)
    first = project.run("--gpudebug=auto")
    assert project.run("--gpudebug=auto", "no_such_file.py").record == first.record


@pytest.mark.parametrize(
    "text", ['{"someone": "else"}', "[1]", '{"tool": "pytest-gpudebug", "version": 99, "tests": []}']
)
def test_someone_elses_report_is_never_overwritten(project, text):
    project.write("test_a.py", FAILS)
    project.write("out/report.json", text)
    run = project.run("--gpudebug=auto", "--gpudebug-dir=out")
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "--gpudebug-dir" in run.output
    assert project.read("out/report.json") == text


def test_two_runs_at_once_keep_their_reports_apart(project):
    project.write(
        "test_slow.py",
        """
        import os, time
        def test_slow_run(): assert 0
        def test_waits():
            open("waiting", "w").close()
            while not os.path.exists("go"): time.sleep(0.05)
        """,
    )
    project.write("test_a.py", FAILS)
    slow = project.start("--gpudebug=auto", "test_slow.py")
    project.wait_for("waiting")
    quick = project.run("--gpudebug=auto", "test_a.py")
    project.write("go", "")
    slow.communicate(timeout=120)
    [other] = quick.folder.glob("run-*/report.json")
    assert str(other.relative_to(project.path)) in quick.output
    reports = [json.loads(path.read_text())["tests"] for path in (quick.folder / "report.json", other)]
    assert [[entry["nodeid"] for entry in tests] for tests in reports] == [
        ["test_slow.py::test_slow_run"],
        ["test_a.py::test_a"],
    ]


def test_show_prints_a_moved_folder(project):
    project.write("test_a.py", FAILS)
    project.run("--gpudebug=auto").folder.rename(project.path / "moved")
    shown = project.shell("python -m pytest_gpudebug show moved")
    shown.lines.fnmatch_lines(["test_a.py::test_a", "gpudebug: [[]not_compiler[]]*", "  evidence: moved/tests/*"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "cannot read"),
        ('{"version": 1, "te', "is damaged"),
        ('{"tool": "pytest-gpudebug", "version": 1, "tests": [{}]}', "is damaged"),
    ],
)
def test_show_names_what_is_wrong_with_a_folder(project, text, words):
    if text:
        project.write("out/report.json", text)
    shown = project.shell("python -m pytest_gpudebug show out")
    assert shown.status == 2
    assert words in shown.output
    assert "Traceback" not in shown.output


def test_the_users_own_files_and_links_are_never_written_to(project):
    quick = ("--gpudebug=auto", "--gpudebug-budget=0.001", "--gpudebug-dir=out")
    project.write("test_a.py", FAILS)
    first = project.run(*quick, report="out")
    assert {"index.html", "summary.md"} < {path.name for path in first.folder.iterdir()}
    links = [first.folder / "summary.md", first.evidence("test_a", "failure.txt")]
    mine = ["outside.txt", "out/index.html", "out/.lock", "out/tests/helper.txt"]
    for name in mine:
        project.write(name, "mine")
    for link in links:
        link.unlink()
        link.symlink_to(project.path / "outside.txt")
    first["test_a"]["artifacts"].append("tests/helper.txt")
    project.write("out/report.json", json.dumps(first.record))
    second = project.run(*quick, report="out")
    assert [project.read(name) for name in mine] == ["mine"] * len(mine)
    assert all(link.is_symlink() for link in links)
    assert "assert 0" in second.evidence("test_a", "failure.txt").read_text()
    assert "page: out/gpudebug-index.html" in second.output
    assert "test_a.py::test_a" in project.read("out/gpudebug-summary.md")


def test_a_killed_run_has_no_stale_renderings_and_can_be_rendered_and_merged(project):
    project.write("test_a.py", "def test_earlier(): pass")
    folder = project.run("--gpudebug=auto").folder
    project.write("test_a.py", f"{FAILS}\ndef test_waits(): open('waiting', 'w'); __import__('time').sleep(60)")
    process = project.start("--gpudebug=auto")
    project.wait_for("waiting")
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate(timeout=60)
    assert not (folder / "index.html").exists()
    merged = project.shell("gpudebug show --rebuild && gpudebug merge gpudebug-report -o all", "all")
    assert merged.record["results"] == {"test_a.py::test_a": "failed"}
    assert "The run was killed" in project.read("gpudebug-report/summary.md")
    assert project.shell("gpudebug diff all gpudebug-report").status == 1
    assert "The shard gpudebug-report was killed" in project.read("all/summary.md")
