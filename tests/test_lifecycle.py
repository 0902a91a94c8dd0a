"""A crash or timeout in startup, collection or exit is reported, and never leaves the previous report."""

import os
import shutil
import signal

import pytest

from pytest_gpudebug import cli

SEGFAULT = "import ctypes; ctypes.string_at(0)  # fault"
AUTO = "--gpudebug=auto"


@pytest.fixture(scope="module")
def baseline(run_suite):
    _, run = run_suite("def test_a(gpudebug): pass", AUTO)
    assert run.outcomes == {"passed": 1}
    return run.folder


@pytest.fixture
def project(project, baseline):
    """A project whose previous run has passed."""
    project.write("test_a.py", "def test_a(): pass")
    # Loading the other installed plugins would double the duration of each run.
    project.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_PLUGINS="pytest_gpudebug.plugin,xdist.plugin")
    shutil.copytree(baseline, project.path / "gpudebug-report")
    return project


def get_errors(record):
    return {
        entry["nodeid"]: (entry["failure"].partition(":")[0], entry["culprit"]["file"], entry["culprit"]["line"])
        for entry in record["tests"]
    }


def compare_reports(baseline, project):
    return cli.main(["diff", str(baseline), str(project.path / "gpudebug-report")])


def read_report_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".gpudebug.lock"}


def test_import_crash_is_a_collection_error(project, baseline):
    project.write("test_b.py", f"print('last output', flush=True)\n{SEGFAULT}")
    run = project.run(AUTO, "--junitxml=out.xml", GITHUB_STEP_SUMMARY="step.md")
    assert (run.status, run.outcomes, compare_reports(baseline, project)) == (2, {"errors": 1}, 1)
    assert get_errors(run.record) == {"test_b.py": ("SIGSEGV", "test_b.py", 2)}
    assert run.output.count("test session starts") == 1
    run.lines.fnmatch_lines(["*ERROR collecting test_b.py*", "*2 | import ctypes*", "last output"])
    for name in ("step.md", "out.xml", "gpudebug-report/index.html", "gpudebug-report/summary.md"):
        assert "SIGSEGV" in project.read(name)


def test_other_files_run_after_collection_crashes_in_a_worker(project, baseline):
    project.write("test_b.py", "import os\nos._exit(0)")
    project.write("package/conftest.py", SEGFAULT)
    project.write("package/test_c.py", "def test_c(): pass")
    run = project.run(AUTO, "-n1")
    assert (run.status, run.outcomes, compare_reports(baseline, project)) == (1, {"passed": 1, "errors": 2}, 1)
    expected = {"test_b.py": ("exit status 0", None, None), "package": ("SIGSEGV", "package/conftest.py", 1)}
    assert get_errors(run.record) == expected


@pytest.mark.parametrize(
    ("conftest", "nodeid", "failure", "status"),
    [
        (SEGFAULT, "<startup>", "SIGSEGV", -signal.SIGSEGV),
        ("raise ValueError", "<startup>", "ValueError", pytest.ExitCode.USAGE_ERROR),
        ("def pytest_configure(): raise ValueError", "<startup>", "ValueError", pytest.ExitCode.INTERNAL_ERROR),
        (f"def pytest_sessionfinish(): {SEGFAULT}", "<exit>", "SIGSEGV", -signal.SIGSEGV),
    ],
    ids=["import crash", "import exception", "configure exception", "sessionfinish crash"],
)
def test_conftest_fault_is_the_runs_error(project, baseline, conftest, nodeid, failure, status):
    project.write("conftest.py", conftest)
    run = project.run(AUTO)
    assert (run.status, compare_reports(baseline, project)) == (status, 1)
    assert get_errors(run.record) == {nodeid: (failure, "conftest.py", 1)}
    assert ("test_a.py::test_a" in run.record["results"]) == (nodeid == "<exit>")
    assert failure in run.output
    assert failure in project.read("gpudebug-report/summary.md")


def test_startup_crash_is_redacted(project):
    project.write("conftest.py", f"import os\nprint('using', os.environ['API_TOKEN'], flush=True)\n{SEGFAULT}")
    run = project.run(AUTO, API_TOKEN="kq83nd0Zp1x7")
    assert "using [redacted]" in run.output
    assert [path for path in run.folder.rglob("*") if path.is_file() and b"kq83nd0Zp1x7" in path.read_bytes()] == []


def test_atexit_crash_in_a_worker_is_the_runs_error(project, baseline):
    project.write("test_b.py", f"import atexit\n@atexit.register\ndef crash(): {SEGFAULT}")
    run = project.run(AUTO, "-n1")
    assert (run.status, run.outcomes, compare_reports(baseline, project)) == (1, {"passed": 1}, 1)
    assert get_errors(run.record) == {"<exit>": ("SIGSEGV", "test_b.py", 3)}


def test_timeout_bounds_collection_and_exit(project, baseline):
    project.write("test_b.py", "import time\ntime.sleep(600)")
    project.write(
        "test_c.py",
        """
        import threading
        def wait_forever(): threading.Event().wait()
        def test_c(): threading.Thread(target=wait_forever).start()
        """,
    )
    run = project.run(AUTO, "--continue-on-collection-errors", "-ogpudebug_lifecycle_timeout=1.5")
    assert (run.status, compare_reports(baseline, project), project.survivors()) == (1, 1, [])
    assert get_errors(run.record) == {"test_b.py": ("Timeout", "test_b.py", 2), "<exit>": ("Timeout", "test_c.py", 2)}


def test_import_slower_than_the_test_timeout_and_os_exit_with_the_sessions_status_pass(project):
    project.write("conftest.py", "import atexit, os, time\ntime.sleep(0.8)\natexit.register(os._exit, 0)")
    run = project.run(AUTO, "--gpudebug-timeout=0.5", "-k", "no_such_test")
    assert (run.status, run.record["results"]) == (0, {})


def test_sigkill_in_collection_replaces_the_previous_report(project, baseline):
    project.write("test_b.py", "import time\nopen('importing', 'w').close()\ntime.sleep(600)")
    with project.start(AUTO) as process:
        project.wait_for("importing")
        os.killpg(process.pid, signal.SIGKILL)
    assert compare_reports(baseline, project) == 1
    assert not (project.path / "gpudebug-report/index.html").exists()
    (project.path / "test_b.py").unlink()
    assert read_report_files(project.run(AUTO).folder).keys() == read_report_files(baseline).keys()


@pytest.mark.parametrize("argument", ["--no-such-option", "test_a.py::no_such_test", "--collect-only"])
def test_usage_error_and_collect_only_keep_the_previous_report(project, baseline, argument):
    run = project.run(AUTO, argument)
    assert run.status == (0 if argument == "--collect-only" else pytest.ExitCode.USAGE_ERROR)
    assert read_report_files(run.folder) == read_report_files(baseline)


def test_the_start_up_after_a_crash_does_not_cost_the_output_of_earlier_tests(project):
    project.write(
        "conftest.py",
        """
        import os, shutil
        def pytest_configure():
            shutil.rmtree("output", ignore_errors=True)
            os.makedirs("output/nested")
        """,
    )
    project.write(
        "test_a.py",
        """
        import os, pathlib
        def test_before():
            pathlib.Path("output/nested/first").write_text("first")
            pathlib.Path("output/latest").write_text("first")
        def test_crash(): os.abort()
        def test_after(): pathlib.Path("output/latest").write_text("last")
        """,
    )
    assert project.disable_other_plugins().run("--gpudebug=auto").outcomes == {"passed": 2, "failed": 1}
    assert (project.read("output/nested/first"), project.read("output/latest")) == ("first", "last")
