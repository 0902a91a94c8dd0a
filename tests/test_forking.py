"""Trials fork from a warm process wherever that is safe, and the run names what prevents it elsewhere."""

import sys
from pathlib import Path

import pytest

from pytest_gpudebug import interpreter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks a process that has loaded torch")

START_THREAD = "threading.Thread(target=threading.Event().wait, name='metrics-poller', daemon=True).start()"
LOG_IMPORT = 'print("imported", file=open("log", "a"), flush=True)'


def install_site_hook(project, source):
    """Run `source` at the start of each interpreter, as a .pth file of an installed package would."""
    project.write("site_hook/sitecustomize.py", source)
    project.environ["PYTHONPATH"] = f"{project.path / 'site_hook'}:{project.environ.get('PYTHONPATH', '')}"


def list_fork_warnings(run):
    return [line for line in run.output.splitlines() if line.startswith("gpudebug: cannot fork")]


def test_trials_fork_beside_tqdm_and_transformers_and_leave_no_semaphore(project):
    pytest.importorskip("tqdm")
    project.write(
        "test_a.py",
        f"""
        import multiprocessing, torch, transformers
        from huggingface_hub.utils import _telemetry
        from tqdm.auto import tqdm
        multiprocessing.set_start_method("spawn")  # Raises if our warm-up has fixed the start method.
        multiprocessing.current_process()._config["semprefix"] = "/{project.environ["TEST_PROJECT"]}"
        list(tqdm(range(3)))
        _telemetry._start_telemetry_thread()
        {LOG_IMPORT}
        def test_a():
            lock = multiprocessing.Lock()
            assert torch.compile(torch.sin, backend="eager")(torch.zeros(())) == 1
        """,
    )
    run = project.run("--gpudebug=auto", "--gpudebug-writable=log")
    assert (run["test_a"]["cause"], list_fork_warnings(run)) == ("not_compiler", [])
    assert len(run["test_a"]["trials"]) > 5
    assert project.read("log").count("imported") == 2
    assert project.survivors() == []
    assert list(Path("/dev/shm").glob(f"sem.{project.environ['TEST_PROJECT']}*")) == []


def test_a_trial_that_dies_with_tqdms_lock_blocks_no_later_trial(project):
    pytest.importorskip("tqdm")
    project.write(
        "test_a.py",
        """
        import os, tqdm
        list(tqdm.tqdm(range(3)))
        def test_a():
            assert tqdm.tqdm.get_lock().locks[0].acquire(timeout=2)
            os.abort()
        """,
    )
    trials = project.run("--gpudebug=auto")["test_a"]["trials"]
    assert len(trials) > 1
    assert {trial["outcome"] for trial in trials} == {"fail"}


def test_a_warm_up_that_starts_a_thread_is_left_out(project):
    install_site_hook(
        project,
        f"""
        import sys, threading
        def start_thread_in_first_compile(event, args):
            if event == "exec" and args[0].co_filename.endswith("/site-packages/torch/__init__.py"):
                print("torch", file=open("log", "a"), flush=True)
            if event == "exec" and "<eval_with_key>" in args[0].co_filename and threading.active_count() == 1:
                {START_THREAD}
        sys.addaudithook(start_thread_in_first_compile)
        """,
    )
    project.write("test_a.py", "import torch._dynamo\ndef test_a(): assert 0")
    run = project.run("--gpudebug=auto")
    assert (run["test_a"]["cause"], list_fork_warnings(run)) == ("not_compiler", [])
    # The run, the template whose warm-up started the thread, and its replacement.
    assert project.read("log").count("torch") == 3


@pytest.mark.parametrize("args", [["--gpudebug=auto"], ["--gpudebug=isolate", "-n1"]], ids=["auto", "isolate"])
def test_a_thread_of_the_test_module_is_named_once(project, args):
    project.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    project.environ["PYTEST_PLUGINS"] = "pytest_gpudebug.plugin,xdist.plugin"
    for name in "ab":
        tests = f"def test_{name}(): assert 0, {name!r}\ndef test_passes(): pass"
        project.write(f"test_{name}.py", f"import threading\n{START_THREAD}\n{tests}")
    run = project.run(*args)
    [warning] = list_fork_warnings(run)
    assert "after importing test_a.py and the conftests" in warning
    assert "thread 'metrics-poller' (threading.Event.wait) is running" in warning
    assert run.outcomes == {"failed": 2, "passed": 2}


def test_a_thread_of_the_environment_is_kept_and_named_by_the_run_and_by_doctor(project):
    install_site_hook(project, f"import threading\n{START_THREAD}")
    project.write(
        "test_a.py",
        """
        import threading
        def test_has_the_thread(): assert "metrics-poller" in [thread.name for thread in threading.enumerate()]
        def test_a():
            test_has_the_thread()
            raise ValueError
        """,
    )
    run = project.run("--gpudebug=auto")
    assert (run.outcomes, run["test_a"]["cause"]) == ({"passed": 1, "failed": 1}, "not_compiler")
    [warning] = list_fork_warnings(run)
    assert run.output.count("test session starts") == 1
    assert "each trial starts a new interpreter: thread 'metrics-poller'" in warning
    doctor = project.shell([sys.executable, "-m", "pytest_gpudebug", "doctor"])
    doctor.lines.fnmatch_lines(["  auto * yes, but *cannot fork*thread 'metrics-poller'*"])


@pytest.mark.parametrize("args", [[], ["--gpudebug=isolate"]], ids=["marker", "isolate"])
def test_a_fork_server_that_an_import_started_still_works(project, args):
    project.write(
        "conftest.py",
        """
        import multiprocessing, os
        def run_child():
            process = multiprocessing.get_context("forkserver").Process(target=os.getpid)
            process.start()
            process.join()
        run_child()
        """,
    )
    project.write(
        "test_a.py",
        """
        import pytest
        from conftest import run_child
        def test_unmarked(): run_child()
        @pytest.mark.gpudebug("auto")
        def test_marked():
            run_child()
            assert 0
        """,
    )
    run = project.run(*args)
    assert (run.outcomes, run["test_marked"]["cause"]) == ({"passed": 1, "failed": 1}, "not_compiler")
    assert "fork server is running" in list_fork_warnings(run)[0]


def test_trials_share_no_multiprocessing_value(project):
    project.write(
        "test_a.py",
        """
        import multiprocessing
        COUNTER = multiprocessing.Value("i", 0)
        def test_a():
            COUNTER.value += 1
            assert COUNTER.value > 1
        """,
    )
    run = project.run("--gpudebug=auto")
    assert run["test_a"]["cause"] == "not_compiler"
    assert "is shared memory" in list_fork_warnings(run)[0]


def test_a_new_interpreter_leaves_no_semaphore(project):
    project.write(
        "test_a.py",
        f"""
        import multiprocessing
        multiprocessing.current_process()._config["semprefix"] = "/{project.environ["TEST_PROJECT"]}"
        LOCK = multiprocessing.get_context("spawn").Lock()
        def test_a(): assert 0
        """,
    )
    run = project.run("--gpudebug=auto", f"--gpudebug-python={sys.executable}")
    assert (run["test_a"]["facts"]["elsewhere"]["outcome"], project.survivors()) == ("fail", [])
    assert list(Path("/dev/shm").glob(f"sem.{project.environ['TEST_PROJECT']}*")) == []


def test_an_interpreter_that_cannot_be_executed_is_named(project):
    project.write("broken-python", "#!/no/such/interpreter")
    (project.path / "broken-python").chmod(0o755)
    project.write("test_a.py", "def test_a(): assert 0")
    summary = project.run("--gpudebug=auto", "--gpudebug-python=broken-python")["test_a"]["notes"][0]
    assert summary.endswith(f"No such file or directory: '{project.path / 'broken-python'}'")


def test_a_trial_that_cannot_start_shows_its_stderr(project):
    install_site_hook(
        project,
        """
        import os
        if "GPUDEBUG_CACHE" in os.environ:
            os.write(2, b"libfoo.so.1: cannot open shared object file\\n")
            os._exit(127)
        """,
    )
    project.write("test_a.py", "def test_a(): assert 0")
    entry = project.run("--gpudebug=auto")["test_a"]
    assert entry["cause"] == "inconclusive"
    assert entry["summary"].endswith("the trial did not start: libfoo.so.1: cannot open shared object file")


@pytest.mark.parametrize(("pytest_args", "failed_count"), [([], 3), (["-n1"], 0)], ids=["serial", "xdist"])
def test_trials_get_the_interpreter_options_of_the_process_that_ran_the_test(project, pytest_args, failed_count):
    project.write(
        "test_a.py",
        """
        import sys
        def test_dev_mode(): assert not sys.flags.dev_mode
        def test_x_option(): assert sys.get_int_max_str_digits() != 700
        def test_warning_option(): assert "error::ImportWarning" not in sys.warnoptions
        def test_fails_without_the_options(): assert sys.flags.dev_mode
        """,
    )
    options = ["-X", "dev", "-Xint_max_str_digits=700", "-W", "error::ImportWarning"]
    run = project.shell([sys.executable, *options, "-m", "pytest", "--gpudebug=auto", *pytest_args])
    # xdist does not pass the options to its workers.
    assert [entry["cause"] for entry in run.record["tests"]] == ["not_compiler"] * (failed_count or 1)
    entry = run.record["tests"][0]
    recheck = [sys.executable, "-m", "pytest_gpudebug", "recheck", "gpudebug-report", entry["nodeid"]]
    assert project.shell(recheck).status == 1
    assert project.shell(entry["rerun"]).outcomes == {"failed": 1}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-uOO -m pytest -W error -x", ("-O", "-O")),
        ("-bW ignore -Xdev /bin/pytest -s", ("-b", "-Wignore", "-Xdev")),
        ("--check-hash-based-pycs always -Impytest -X", ("-I",)),
        ("-X utf8=0 -c pass -O", ("-Xutf8=0",)),
    ],
)
def test_interpreter_options_end_at_the_program(arguments, expected):
    assert interpreter.parse_options(arguments.split()) == expected
