"""A test that runs past its limit is one failure with every stack, and nothing that it started is left."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

HANGS = """
    import ctypes, multiprocessing, os, signal, subprocess, sys, threading, time, pytest
    def note(name):
        print(name, file=open("ran", "a"), flush=True)
    def wait_in_a_thread():
        time.sleep(600)  # thread
    def wait_in_a_fork():
        time.sleep(600)  # fork
    @pytest.fixture
    def stuck_after():
        yield
        if "GPUDEBUG_CACHE" not in os.environ:
            time.sleep(600)  # teardown
    def test_first(): note("first")
    def test_native():
        print("last words")
        threading.Thread(target=wait_in_a_thread).start()
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_IGN)
        ctypes.PyDLL(None).sleep(600)  # holds the GIL
    def test_children():
        multiprocessing.get_context("fork").Process(target=wait_in_a_fork).start()
        subprocess.run("sleep 600 &", shell=True, start_new_session=True)
        subprocess.run([sys.executable, "helper.py"])  # waits
    def test_fails_and_hangs(stuck_after):
        assert "real" == "failure"
    def test_last(): note("last")
"""


@pytest.fixture(scope="module")
def hung(new_project, workers):
    project = new_project()
    project.write("test_a.py", HANGS)
    project.write("helper.py", "import time\ntime.sleep(600)")
    return project, project.run("--gpudebug=auto", "--gpudebug-timeout=1", *workers)


def test_each_hang_is_one_failure_and_the_other_tests_run_once(hung):
    project, run = hung
    assert (run.status, run.outcomes) == (1, {"passed": 2, "failed": 3, "errors": 1})
    assert project.read("ran").split() == ["first", "last"]
    assert project.survivors() == []


def test_the_runs_time_includes_that_of_its_dead_processes(project):
    project.write("test_a.py", "import time\ndef test_a(): time.sleep(600)")
    run = project.run("--gpudebug-timeout=1.5", "--junitxml=out.xml")
    times = re.findall(r'(?:failed in |<testsuite .*? time=")([\d.]+)', run.output + project.read("out.xml"))
    assert [float(seconds) > 1.5 for seconds in times] == [True, True]


def test_native_code_that_holds_the_gil_and_ignores_signals_gives_its_line_threads_and_output(hung):
    project, run = hung
    entry = run["test_native"]
    assert (entry["symptom"], entry["cause"]) == ("hang", "not_compiler")
    assert entry["culprit"]["line"] == project.line("test_a.py", "holds the GIL")
    assert f"line {project.line('test_a.py', 'thread')} in" in run.evidence("test_native", "stacks.txt").read_text()
    assert "sleep" in run.evidence("test_native", "native-stacks.txt").read_text()
    run.lines.fnmatch_lines(["*Captured stdout call*", "last words"])


def test_the_stacks_of_child_processes_are_taken(hung):
    project, run = hung
    notes = "\n".join(run["test_children"]["notes"])
    assert "was at helper.py:2" in notes
    assert f"was at test_a.py:{project.line('test_a.py', 'fork')}" in notes


def test_a_hang_in_teardown_does_not_hide_the_failure_before_it(hung):
    project, run = hung
    assert run["test_fails_and_hangs"]["symptom"] == "assertion"
    run.lines.fnmatch_lines(["*ERROR at teardown*", f"*line {project.line('test_a.py', 'teardown')} in stuck_after"])


def test_a_limit_needs_no_mode_and_a_marker_overrides_it(project):
    project.write(
        "test_a.py",
        """
        import os, subprocess, sys, time, pytest
        def test_hangs(): time.sleep(600)
        @pytest.mark.gpudebug(timeout=30)
        def test_slow(): time.sleep(1)
        @pytest.mark.gpudebug(timeout=30)
        def test_a_child_keeps_its_own_sitecustomize_and_path():
            code = "import sys, sitecustomize; assert sitecustomize.MINE and not any('hook' in p for p in sys.path)"
            subprocess.run([sys.executable, "-c", code], check=True)
        """,
    )
    project.write("site/sitecustomize.py", "MINE = True")
    path = os.pathsep.join(filter(None, [str(project.path / "site"), os.environ.get("PYTHONPATH")]))
    run = project.run("--gpudebug-timeout=0.5", PYTHONPATH=path)
    assert run.outcomes == {"passed": 2, "failed": 1}
    assert run["test_hangs"]["summary"] == "time ran out while the test was at test_a.py:2"
    assert project.shell(run["test_hangs"]["rerun"]).outcomes == {"failed": 1}


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_pytest_timeouts_limit_also_ends_native_code_and_children(project, method):
    project.write(
        "test_a.py",
        """
        import ctypes, multiprocessing, signal, time
        def test_first(): pass
        def test_python():
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
            child.start()
            child.join()  # joins
        def test_native():
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            ctypes.CDLL(None).sleep(600)  # sleeps
        def test_last(): pass
        """,
    )
    run = project.run("--gpudebug=auto", "--timeout=0.5", f"--timeout-method={method}")
    assert run.outcomes == {"passed": 2, "failed": 2}
    for name, marker in (("test_python", "joins"), ("test_native", "sleeps")):
        assert (run[name]["symptom"], run[name]["culprit"]["line"]) == ("hang", project.line("test_a.py", marker))
    assert project.survivors() == []


@pytest.mark.parametrize(
    ("body", "args"),
    [("breakpoint()", []), ("pass", ["--trace"]), ("assert 0", ["--pdb"]), ("pdb.Pdb().set_trace(); pass", ["-s"])],
    ids=["breakpoint", "trace", "post mortem", "unknown to pytest"],
)
def test_the_limit_stands_down_for_a_debugger(project, body, args):
    project.write("test_a.py", f"import pdb\ndef test_a():\n    {body}\n    pass\ndef test_b(): pass")
    command = [sys.executable, "-m", "pytest", "--gpudebug-timeout=0.3", *args]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(command, cwd=project.path, env=project.environ, **pipes)
    seen = b""
    while b"(Pdb)" not in seen and (more := process.stdout.read1()):
        seen += more
    time.sleep(1)
    output = process.communicate(b"c\nc\n", timeout=60)[0].decode()
    assert "still running" not in output
    assert ("1 failed, 1 passed" if "--pdb" in args else "2 passed") in output, seen.decode() + output


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_the_limit_stands_down_under_gdb(project):
    project.write("test_a.py", "import time\ndef test_a(): time.sleep(1)")
    assert "1 passed" in project.shell("gdb -batch -ex run --args python -m pytest --gpudebug-timeout=0.3").output


def test_time_for_which_the_run_was_suspended_does_not_count(project):
    waits = "while not os.path.exists('resumed'): time.sleep(0.05)\n    time.sleep(0.5)"
    project.write("test_a.py", f"import os, time\ndef test_a():\n    open('began', 'w').close()\n    {waits}")
    process = project.start("--gpudebug-timeout=2")
    project.wait_for("began")
    os.killpg(process.pid, signal.SIGSTOP)
    time.sleep(2.5)
    project.write("resumed", "")
    os.killpg(process.pid, signal.SIGCONT)
    assert "1 passed" in process.communicate(timeout=60)[0]


def test_under_pytest_main_a_hang_ends_the_run_with_its_stack_and_a_readable_report(project):
    project.write("test_a.py", "import time\ndef test_fails(): assert 0\ndef test_hangs(): time.sleep(600)")
    project.write("run.py", "import pytest\npytest.main(['--gpudebug=auto', '--gpudebug-timeout=1'])")
    run = project.shell([sys.executable, "run.py"])
    assert run.status == 1
    assert "line 3 in test_hangs" in run.output
    shown = project.shell([sys.executable, "-m", "pytest_gpudebug", "show"])
    shown.lines.fnmatch_lines(["test_a.py::test_fails", "It was in test_a.py::test_hangs"])


def test_a_hang_that_the_compiler_causes_is_told_from_slow_compiling(run_suite):
    project, run = run_suite(
        """
        import time, torch
        def endless_sin(gm, inputs):
            if any(node.target is torch.sin for node in gm.graph.nodes):
                return lambda *args: time.sleep(600)
            return gm
        def slow(gm, inputs):
            time.sleep(2)
            return gm
        def f(x):
            y = x + 1
            return torch.sin(y)  # guilty
        torch.compile(lambda x: x * 2, backend="eager")
        def test_endless(): torch.compile(f, backend=endless_sin)(torch.ones(2))
        def test_slow(): torch.compile(f, backend=slow)(torch.ones(2))  # slow
        """,
        "--gpudebug=auto",
        "--gpudebug-timeout=1",
    )
    endless, slow = run["test_endless"], run["test_slow"]
    assert (endless["cause"], endless["culprit"]["line"]) == ("backend", project.line("test_a.py", "guilty"))
    assert (slow["cause"], slow["culprit"]["line"]) == ("slow_compile", project.line("test_a.py", "slow"))


def test_reporting_a_failure_does_not_count_against_the_timeout(project):
    project.write("conftest.py", "import time\ndef pytest_runtest_logreport(report): time.sleep(1.5 * report.failed)")
    project.write("test_a.py", "def test_a(): assert 0")
    assert project.run("--gpudebug-timeout=1").outcomes == {"failed": 1}
