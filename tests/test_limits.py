"""Time limits, the budget and signals: diagnosis ends, tells what it knows, and leaves nothing behind."""

import json
import os
import signal
import sys
import time

import pytest

HANGS_IN_TRIALS = """
    import os, signal, subprocess, sys, time
    def test_a():
        if os.path.exists("ran"):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
            open("ran", "w").write("by a trial")
            print("started", file=(marker := open("hanging", "w")), flush=True)
            time.sleep(600)
        open("ran", "w").close()
        assert 0
"""


@pytest.mark.parametrize(
    ("limit", "words"),
    [("--gpudebug-timeout=3", "ran out of time"), ("--gpudebug-budget=4", "budget of 4 s is spent")],
)
def test_a_trial_that_hangs_is_ended_with_its_children(project, limit, words):
    project.write("test_a.py", HANGS_IN_TRIALS)
    project.write("hanging", "")
    run = project.run("--gpudebug=auto", "--gpudebug-writable=hanging", limit)
    assert (run.status, run["test_a"]["cause"]) == (1, "inconclusive")
    assert words in run.output
    assert project.read("hanging") == "started\n"
    assert project.survivors() == []


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to pytest", "to its group"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_during_diagnosis_leaves_no_process_and_a_readable_report(project, send, number):
    project.write("test_a.py", HANGS_IN_TRIALS)
    (project.path / "tmp").mkdir()
    project.environ["TMPDIR"] = str(project.path / "tmp")
    process = project.start("--gpudebug=auto", "test_a.py")
    project.wait_for_open_file("hanging")
    send(process.pid, number)
    output = process.communicate(timeout=60)[0]
    assert project.survivors() == []
    assert json.loads(project.read("gpudebug-report/report.json"))["tests"][0]["nodeid"] == "test_a.py::test_a"
    if number == signal.SIGINT:
        assert process.returncode == 1
        assert "cut short by an interrupt" in output
        assert "1 failed" in output
    else:
        assert process.returncode == -number
    assert list((project.path / "tmp").glob("gpudebug-*")) == []
    assert project.read("ran") == ""


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to pytest", "to its group"])
def test_an_interrupt_during_the_tests_starts_no_diagnosis(project, send):
    project.write(
        "test_a.py",
        """
        import time
        def test_fails(): assert 0
        def test_waits():
            open("waiting", "w").close()
            time.sleep(600)
        """,
    )
    process = project.start("--gpudebug=auto")
    project.wait_for("waiting")
    send(process.pid, signal.SIGINT)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == pytest.ExitCode.INTERRUPTED
    assert "not diagnosed" in output
    assert "1 failed" in output
    assert project.survivors() == []


def test_many_failures_keep_to_the_budget_and_hundreds_alike_starve_no_other_kind(project):
    project.write(
        "test_a.py",
        """
        import pytest
        @pytest.mark.parametrize("n", range(300))
        def test_alike(n): assert n < 0
        """,
    )
    project.write("test_b.py", "".join(f"def test_{n}(): assert 0\n" for n in range(200)))
    run = project.run("--gpudebug=auto", "--gpudebug-budget=20", "--tb=line", "-q")
    assert run.outcomes == {"failed": 500}
    assert run["test_0"]["cause"] == run["test_alike[150]"]["cause"] == "not_compiler"
    assert "budget of 20 s is spent" in run["test_199"]["summary"]
    assert sum(path.stat().st_size for path in run.folder.rglob("*") if path.is_file()) < 10 * 2**20


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("report.folder.Folder.attach", "could not save the evidence: [Errno 28]"),
        ("report.folder.Folder.write", "could not write the report: [Errno 28]"),
        ("trials.lab.Lab.order", "cut short by an error in gpudebug"),
        ("faults.journal._seek", "[not_compiler]"),
        ("history.Writer", "[not_compiler]"),
        ("faults.post._open", "could not be run again"),
        ("report.folder.Folder.log_test", "could not write the report: [Errno 28]"),
    ],
)
def test_a_full_disk_does_not_hide_the_failure(project, target, words):
    project.write(
        "conftest.py",
        f"""
        import pytest
        def full(*args, **kwargs): raise OSError(28, "No space left on device")
        pytest.MonkeyPatch().setattr("pytest_gpudebug.{target}", full)
        """,
    )
    project.write("test_a.py", "def test_a(): assert 1 == 2")
    run = project.run("--gpudebug=auto")
    assert (run.status, run.outcomes) == (1, {"failed": 1})
    assert "assert 1 == 2" in run.output
    assert words in run.output


FILLS = """
    import contextlib, os, time
    def test_before(): assert 1 == 2
    def test_fills():
        with contextlib.suppress(OSError), open("small/filler", "wb", 0) as file:
            while True: file.write(bytes(4096))
    def test_after(): assert 2 == 3
    def test_dies(): os.abort()
    def test_hangs(): time.sleep(600)
    def test_last(): pass
"""


def test_a_disk_that_a_test_fills_loses_no_test_to_a_later_crash_or_hang(project, workers):
    (project.path / "small").mkdir()
    # The mount is seen by this command alone, and goes with it.
    in_small = "unshare -rm sh -c 'mount -t tmpfs -o size=4m none small && {}'"
    if project.shell(in_small.format("true")).status:
        pytest.skip("needs a user namespace")
    project.write("test_a.py", FILLS)
    command = f"TMPDIR=$PWD/small pytest --gpudebug --gpudebug-timeout=2 --gpudebug-dir=small/out {' '.join(workers)}"
    run = project.shell(in_small.format(command))
    assert (run.status, run.outcomes) == (1, {"passed": 2, "failed": 4})
    assert [words for words in ("assert 1 == 2", "assert 2 == 3", "SIGABRT") if words not in run.output] == []


STUCK = """
    import ctypes, os, signal, subprocess, pytest
    @pytest.mark.parametrize("n", range(3))
    def test_fails(n): assert 0
    def test_passes(): pass
    def test_stuck():
        subprocess.run("sleep 600 &", shell=True, start_new_session=True)
        if os.environ["DEAF"]:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        open("stuck", "w").close()
        while True: ctypes.CDLL(None).sleep(600)
"""


@pytest.mark.parametrize(("args", "deaf"), [([], ""), ([], "yes"), (["-n1"], "")], ids=["serial", "deaf", "xdist"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_during_a_test_shows_the_failures_and_leaves_no_process(project, number, args, deaf):
    project.write("test_a.py", STUCK)
    project.environ["DEAF"] = deaf
    process = project.start("--gpudebug=auto", *args)
    project.wait_for("stuck")
    time.sleep(0.3)
    os.killpg(process.pid, number)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == (pytest.ExitCode.INTERRUPTED if number == signal.SIGINT else -number)
    assert ("3 failed, 1 passed" in output, "test_fails[2]" in output) == (True, True), output
    assert "test_stuck" in output or (number == signal.SIGINT and not deaf)
    assert project.survivors() == []


def test_after_sigkill_show_has_every_finished_test_and_none_from_the_run_before(project, workers):
    project.write("test_a.py", "def test_old(): assert 0")
    project.run("--gpudebug=auto")
    project.write("test_a.py", STUCK.replace("sleep 600 &", "true"))
    project.environ["DEAF"] = ""
    process = project.start("--gpudebug=auto", *workers)
    project.wait_for("stuck")
    time.sleep(0.3)
    process.kill()
    process.communicate(timeout=60)
    shown = project.shell([sys.executable, "-m", "pytest_gpudebug", "show"])
    shown.lines.fnmatch_lines([*["*::test_fails[[]?]"] * 3, "*3 failed, 1 passed.", "It was in test_a.py::test_stuck"])
    assert "test_old" not in shown.output
    assert project.survivors() == []
