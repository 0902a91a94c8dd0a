"""A test that kills its process is one failure, and the run goes on."""

import shutil
import signal
from xml.etree import ElementTree

import pytest

from pytest_gpudebug.faults import dumps

SUITE = """
    import os, signal, warnings, pytest
    {prologue}
    def note(name):
        print(name, file=open("ran", "a"), flush=True)
    @pytest.fixture(scope="module")
    def shared(): return []
    def test_before(shared, record_property):
        record_property("kept", 1)
        warnings.warn("from before the crash")
        note("before")
    def test_fails(): assert 0
    def test_skips(): pytest.skip("why")
    {marker}
    def test_dies(shared):
        os.kill(os.getpid(), signal.SIGFPE)  # dies
    def test_after(shared): note("after")
"""
STARTS_A_THREAD = "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"


@pytest.mark.parametrize(
    ("args", "marker", "prologue"),
    [
        (["--gpudebug=auto"], "", ""),
        ([], "@pytest.mark.compile_bisect", ""),
        ([], "@pytest.mark.compile_bisect", STARTS_A_THREAD),
        (["-n2"], "@pytest.mark.compile_bisect", ""),
    ],
    ids=["auto", "marker", "marker, unsafe to fork", "marker, xdist"],
)
def test_a_crash_is_one_failure_and_every_other_test_runs_once(project, args, marker, prologue):
    project.write("test_a.py", SUITE.format(marker=marker, prologue=prologue))
    run = project.run(*args, "--junitxml=out.xml", "-rs")
    assert (run.status, run.outcomes) == (1, {"passed": 2, "failed": 2, "skipped": 1})
    assert sorted(project.read("ran").split()) == ["after", "before"]
    entry = run["test_dies"]
    assert (entry["symptom"], entry["failure"], entry["cause"]) == ("crash", "SIGFPE", "not_compiler")
    assert entry["culprit"]["line"] == project.line("test_a.py", "dies")
    assert run.output.count("test session starts") == 1
    assert "from before the crash" in run.output
    assert len(list(ElementTree.parse(project.path / "out.xml").iter("testcase"))) == 5
    assert 'name="kept"' in project.read("out.xml")
    assert project.survivors() == []


def test_an_unmarked_crash_ends_the_run_as_it_would_have(project):
    project.write(
        "test_a.py",
        """
        import os, pytest
        @pytest.mark.compile_bisect
        def test_marked(): pass
        def test_dies(): os.abort()
        """,
    )
    run = project.run()
    assert run.status == -signal.SIGABRT
    run.lines.fnmatch_lines(["*Fatal Python error: Aborted", "*test_a.py*line 4 in test_dies"])


def test_crashes_in_any_phase_and_of_any_kind(project):
    project.write(
        "test_a.py",
        """
        import logging, os, signal, pytest
        @pytest.fixture
        def dies_before(): os.abort()
        @pytest.fixture
        def dies_after():
            yield
            os.abort()
        def test_logs(): logging.warning("before any crash")
        def test_setup(dies_before): pass
        def test_teardown(dies_after): pass
        def test_exits(): os._exit(0)
        def test_killed(): os.kill(os.getpid(), signal.SIGKILL)
        @pytest.mark.xfail
        def test_xfail(): os.abort()
        def test_last(): pass
        """,
    )
    run = project.run("--gpudebug=auto", "--log-file=run.log")
    assert (run.status, run.outcomes) == (1, {"passed": 3, "failed": 3, "errors": 2})
    assert [run[name]["failure"] for name in ("test_exits", "test_killed")] == ["exit status 0", "SIGKILL"]
    assert [run[name]["culprit"]["line"] for name in ("test_exits", "test_killed")] == [11, 12]
    assert {entry["cause"] for entry in run.record["tests"]} == {"not_compiler"}
    assert "before any crash" in project.read("run.log")


def test_exitfirst_stops_at_a_crash(project):
    project.write("test_a.py", "import os\ndef test_dies(): os.abort()\ndef test_after(): pass")
    run = project.run("--gpudebug=auto", "-x")
    assert (run.status, run.outcomes) == (1, {"failed": 1})
    assert "stopping after 1 failures" in run.output


def test_tests_still_share_one_process(project):
    project.write(
        "test_a.py",
        """
        import pytest
        state = []
        def test_first(): state.append(1)
        @pytest.mark.compile_bisect
        def test_second(): assert state
        """,
    )
    assert project.run().outcomes == project.run("--gpudebug=bisect").outcomes == {"passed": 2}


def test_a_hard_exit_by_pytest_timeout_keeps_the_name_and_earlier_results(project):
    project.write("test_a.py", "import time\ndef test_first(): pass\ndef test_hangs(): time.sleep(600)")
    run = project.run("--gpudebug=auto", "--timeout=1", "--timeout-method=thread", "--gpudebug-timeout=1")
    assert run.outcomes == {"passed": 1, "failed": 1}
    assert (run["test_hangs"]["symptom"], run["test_hangs"]["culprit"]["line"]) == ("hang", 3)


def test_a_process_that_dies_while_diagnosing_is_replaced(project):
    project.write(
        "test_a.py",
        """
        import os, signal
        def test_a():
            if not os.path.exists("pid"):
                open("pid", "w").write(str(os.getpid()))
            elif not os.path.exists("killed"):
                open("killed", "w").close()
                os.kill(int(open("pid").read()), signal.SIGSEGV)
            assert 0
        """,
    )
    # In a sandbox, each trial would find no file "killed".
    run = project.run("--gpudebug=auto", "--gpudebug-sandbox=none")
    assert (run.status, run.outcomes, run["test_a"]["cause"]) == (1, {"failed": 1}, "not_compiler")


KERNEL = """
#include <stdlib.h>
void scale_rows(volatile int *row) {
#pragma omp parallel num_threads(4)
    *row = 1;
}
int descend(volatile int depth) { return descend(depth + 1) + 1; }
void give_up(void) { exit(7); }
"""
NATIVE = """
    import ctypes, faulthandler, logging, multiprocessing, os, signal, sys, pytest
    kernel = ctypes.CDLL("./kernel.so")
    @pytest.fixture
    def talks(): print("from the set-up")
    def test_keeps_evidence(gpudebug):
        gpudebug.attach("early.txt", "kept")
        assert 0
    def test_a_child_may_crash():
        child = multiprocessing.get_context("fork").Process(target=os.abort)
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGABRT
    def test_in_threads(talks, gpudebug):
        gpudebug.attach("input.txt", "kept")
        os.write(2, b"x" * 3_000_000 + b"\\xff last words\\n")
        logging.warning("logged")
        kernel.scale_rows(None)  # threads
    def test_overflow(): kernel.descend(0)  # overflow
    def test_exit(): kernel.give_up()  # exit
    def test_terminated():
        os.kill(os.getpid(), signal.SIGTERM)  # terminated
    def test_without_faulthandler():
        faulthandler.disable()
        os.kill(os.getpid(), signal.SIGBUS)
    def test_last(): pass
"""


def native_project(new_project):
    project = new_project()
    project.write("kernel.c", KERNEL)
    project.write("test_é.py", NATIVE)
    assert project.shell("gcc -g -shared -fPIC -fopenmp -w kernel.c -o kernel.so").status == 0
    return project


@pytest.fixture(scope="module", params=[["--gpudebug=auto"], ["--gpudebug=auto", "-n1"], ["--gpudebug=isolate"]])
def crashed(new_project, request):
    project = native_project(new_project)
    return project, project.run(*request.param, "-k", "not overflow")


def test_native_crashes_have_their_signal_line_and_native_frames(crashed):
    project, run = crashed
    assert (run.outcomes["passed"], run.outcomes["failed"]) == (2, 5)
    kinds = {
        "in_threads": "SIGSEGV",
        "exit": "exit status 7",
        "without_faulthandler": "SIGBUS",
        "terminated": "SIGTERM",
    }
    assert {name: run[f"test_{name}"]["failure"] for name in kinds} == kinds
    for name, marker in (("in_threads", "threads"), ("terminated", "terminated"), ("exit", "exit")):
        assert f'test_é.py", line {project.line("test_é.py", marker)} in test_{name}' in run.output
    assert run["test_in_threads"]["facts"]["process"]["native"][0] == "scale_rows._omp_fn.0 (kernel.c:4)"
    assert project.survivors() == []


def test_a_crash_keeps_its_output_and_all_evidence(crashed):
    _, run = crashed
    output = run.evidence("test_in_threads", "output.txt").read_text()
    assert [words for words in ("from the set-up", "\ufffd last words", "logged") if words not in output] == []
    assert "last words" in run.output
    assert run.evidence("test_in_threads", "input.txt").read_text() == "kept"
    assert run.evidence("test_keeps_evidence", "early.txt").read_text() == "kept"


def test_without_pystack_a_crash_has_its_python_stack(new_project):
    project = native_project(new_project)
    project.write("blocker.py", "import sys\nsys.modules['pystack'] = None")
    run = project.run("--gpudebug=auto", "-pblocker", "-k", "overflow or in_threads")
    assert run["test_overflow"]["culprit"]["line"] == project.line("test_é.py", "overflow")
    assert run["test_in_threads"]["culprit"]["line"] == project.line("test_é.py", "threads")
    assert run["test_overflow"]["facts"]["process"]["native"] == []


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
@pytest.mark.parametrize("taken", [False, True], ids=["as the kernel likes", "a file named core is in the way"])
def test_native_keeps_a_core_outside_the_report_and_its_command_works(new_project, taken):
    project = native_project(new_project)
    if taken:
        project.write("core", "the user's")
    args = ["--gpudebug-set=cores=1", "-k", "in_threads or without"]
    run = project.run(*args, TMPDIR=str(project.path), API_TOKEN="s3cr3t-value")
    command = run["test_in_threads"]["facts"]["process"]["debugger"]
    assert f"core dump: {command}" in run.output
    assert "kernel.c:4" in project.shell(f"{command} -batch -ex 'thread apply all bt 6'").output
    assert run["test_without_faulthandler"]["facts"]["process"]["debugger"] is None
    live = run["test_without_faulthandler"]["notes"][-1].partition("To catch it live: ")[2]
    assert "received signal SIGBUS" in project.shell(live.replace("gdb ", "gdb -batch ")).output
    assert not any(b"s3cr3t" in path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
    assert [path.read_text() for path in project.path.glob("core*")] == ["the user's"] * taken


def test_native_puts_cpp_frames_into_torchs_errors(project):
    project.write("test_a.py", "import torch\ndef test_a(): torch.ones(2) + torch.ones(3)")
    assert "at::infer_size" in project.run("--gpudebug=native").output


def test_parameters_drawn_at_random_are_not_run_again_after_a_crash(project):
    project.write(
        "test_a.py",
        """
        import os, uuid, pytest
        @pytest.mark.parametrize("n", [uuid.uuid4().hex for _ in range(3)])
        def test_before(n, tmp_path): (tmp_path / "kept").touch()
        def test_dies(): os.abort()
        def test_after(tmp_path): pass
        """,
    )
    assert project.run("--gpudebug=auto", "--basetemp=base").outcomes == {"passed": 4, "failed": 1}
    assert len(list(project.path.glob("base/*[0-9]/kept"))) == 3


def test_a_run_that_cannot_start_again_still_shows_the_crash_and_earlier_failures(project):
    project.write("conftest.py", "import os\ndef pytest_sessionstart(): os.mkdir('once')")
    project.write("test_a.py", "import os\ndef test_fails(): assert 0\ndef test_dies(): os.abort()")
    run = project.run("--gpudebug=auto", "-q")
    assert run.status == pytest.ExitCode.INTERNAL_ERROR
    run.lines.fnmatch_lines(["*FileExistsError*", "*ends at test_a.py::test_dies*SIGABRT*", "test_a.py::test_fails"])


@pytest.mark.parametrize("fault", ["os.abort()", "raise ValueError"])
def test_a_fault_in_the_teardown_of_another_tests_fixture_is_that_fixtures(project, fault):
    project.write(
        "test_a.py",
        f"""
        import os, pytest
        @pytest.fixture(scope="module")
        def engine():
            yield
            {fault}  # fault
        def test_uses(engine): pass
        def test_last(): pass
        """,
    )
    entry = project.run("--gpudebug=auto")["test_last"]
    assert (entry["cause"], entry["culprit"]["line"]) == ("fixture", project.line("test_a.py", "fault"))
    assert project.shell(entry["rerun"]).failed == {"test_last"}


def test_a_crash_after_a_failure_hides_neither(project, workers):
    project.write(
        "test_a.py",
        """
        import os, unittest, pytest
        @pytest.fixture
        def dies_after():
            yield
            os.abort()
        def test_fixture(dies_after): assert 0
        class Case(unittest.TestCase):
            def tearDown(self): os.abort()
            def test_unit(self): self.assertEqual("real", "failure")
        """,
    )
    run = project.run("--gpudebug=auto", *workers)
    assert "a second fault followed (SIGABRT) at test_a.py:5" in run["test_fixture"]["notes"]
    assert "'real' != 'failure'" in run.output
    # pytest 8 gives no reason for a failure that has no traceback.
    reason = " - the test killed its process (SIGABRT)" * (pytest.version_tuple >= (9,))
    run.lines.fnmatch_lines([f"FAILED*test_unit{reason}*"])


def test_a_crash_has_its_line_without_a_trial_and_no_c_frames_in_its_message(project):
    project.write("test_a.py", "import ctypes\ndef test_a():\n    ctypes.string_at(0)  # crashes")
    run = project.run("--gpudebug-timeout=60", "--gpudebug=isolate")
    assert 'test_a.py", line 3 in test_a' in run.output
    assert "Binary file" not in run.output
    dump = run.evidence("test_a", "stacks.txt").read_text()
    for crashed in (True, False):
        assert (str(project.path / "test_a.py"), 3) in dumps.frames(dump, crashed)
