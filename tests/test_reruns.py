"""Running a test again changes nothing about the run, and runs the same test."""

import fcntl
import os
from xml.etree import ElementTree

import pytest

both_ways = pytest.mark.parametrize("spread", [[], ["-n2"]], ids=["serial", "xdist"])

MIXED = """
    import asyncio, unittest, warnings, pytest

    @pytest.fixture
    def bad_setup(): raise ValueError("in setup")
    @pytest.fixture
    def bad_teardown():
        yield
        raise ValueError("in teardown")

    def test_passes(): warnings.warn("mine")
    def test_fails(): assert 1 == 2
    def test_setup(bad_setup): pass
    def test_teardown(bad_teardown): pass
    def test_skips(): pytest.skip()
    @pytest.mark.xfail
    def test_xfails(): assert 0
    @pytest.mark.xfail(strict=True)
    def test_xpasses(): pass
    @pytest.mark.asyncio
    async def test_async():
        await asyncio.sleep(0)
        assert 0
    class Case(unittest.TestCase):
        def test_unit(self): self.assertEqual(1, 2)
    def documented():
        '''
        >>> 1 + 1
        3
        '''
"""


@both_ways
def test_outcomes_are_those_of_a_plain_run_and_every_kind_of_test_is_rerun(project, spread):
    project.enable_all_plugins().write("test_a.py", MIXED)
    plain = project.run("--doctest-modules", "--junitxml=plain.xml", *spread)
    run = project.run("--doctest-modules", "--junitxml=ours.xml", "--gpudebug=auto", *spread)
    assert (run.status, run.outcomes) == (plain.status, plain.outcomes)
    assert cases_in(project, "ours.xml") == cases_in(project, "plain.xml")
    found = {entry["nodeid"].rpartition("::")[2]: (entry["outcome"], entry["cause"]) for entry in run.record["tests"]}
    assert found == {
        **dict.fromkeys(["test_fails", "test_async", "test_unit", "test_a.documented"], ("failed", "not_compiler")),
        **dict.fromkeys(["test_setup", "test_teardown"], ("error", "not_compiler")),
    }
    assert run.output.count("= gpudebug =") == 1
    assert all(run[name]["artifacts"] for name in ("test_setup", "test_teardown"))


def cases_in(project, name):
    return sorted(
        (case.get("name"), [child.tag for child in case if child.tag != "system-out"])
        for case in ElementTree.parse(project.path / name).iter("testcase")
    )


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest 9 added subtests")
@both_ways
def test_a_failing_subtest_is_diagnosed(project, spread):
    project.write(
        "test_a.py",
        """
        import unittest
        def test_fixture(subtests):
            for i in range(3):
                with subtests.test(i=i):
                    assert i != 1
        class Case(unittest.TestCase):
            def test_unit(self):
                for i in range(3):
                    with self.subTest(i=i):
                        self.assertNotEqual(i, 1)
        """,
    )
    plain, run = project.run(*spread), project.run("--gpudebug=auto", *spread)
    assert run.outcomes == plain.outcomes
    assert run["test_fixture"]["cause"] == run["test_unit"]["cause"] == "not_compiler"


def test_each_process_tears_fixtures_down_once_and_the_run_does_so_before_any_trial(project):
    project.write(
        "test_a.py",
        """
        import os, pytest
        @pytest.fixture(scope="session")
        def resource():
            print("up", os.getpid(), file=open("log", "a"), flush=True)
            yield
            print("down", os.getpid(), file=open("log", "a"), flush=True)
        def test_passes(resource): pass
        def test_last_fails(resource): assert 0
        """,
    )
    project.run("--gpudebug=auto", "--gpudebug-writable=log")
    log = [line.split() for line in project.read("log").splitlines()]
    assert log[:2] == [["up", log[0][1]], ["down", log[0][1]]]
    assert len(log) > 2
    assert sorted(pid for word, pid in log if word == "up") == sorted({pid for word, pid in log if word == "down"})


def test_a_lock_that_the_run_still_holds_gives_inconclusive(project):
    project.write(
        "test_a.py",
        """
        import fcntl, pytest
        held = []
        @pytest.fixture
        def lock():
            held.append(open("lock", "w"))
            fcntl.flock(held[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
        def test_a(lock): assert 0
        """,
    )
    entry = project.run("--gpudebug=auto", "--gpudebug-writable=lock")["test_a"]
    assert entry["cause"] == "inconclusive"
    assert "fails differently alone (BlockingIOError" in entry["summary"]


def test_trials_that_clash_with_each_other_are_run_one_at_a_time(project):
    project.write(
        "test_a.py",
        """
        import fcntl, time
        def test_a():
            with open("lock", "w") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return
                time.sleep(0.2)
            assert 0
        """,
    )
    assert project.run("--gpudebug=auto", "--gpudebug-writable=lock")["test_a"]["cause"] == "not_compiler"


def test_a_lock_that_another_process_holds_is_not_taken_for_flakiness(project):
    project.write(
        "test_a.py", 'import fcntl\ndef test_a(): fcntl.flock(open("lock", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)'
    )
    with (project.path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        entry = project.run("--gpudebug=auto", "--gpudebug-sandbox=copy", "test_a.py")["test_a"]
    assert (entry["cause"], "file locks" in entry["summary"]) == ("inconclusive", True)


@pytest.mark.parametrize("escape", ["os._exit(0)", "pytest.skip()", "pytest.exit('bye', 0)"])
def test_a_trial_that_does_not_report_a_pass_is_not_one(project, escape):
    project.write(
        "test_a.py",
        f"""
        import os, pytest
        def test_a():
            if os.path.exists("ran"):
                {escape}
            open("ran", "w").close()
            assert 0
        """,
    )
    entry = project.run("--gpudebug=auto")["test_a"]
    assert entry["cause"] == "inconclusive"
    assert "pass" not in {trial["outcome"] for trial in entry["trials"]}


def test_a_trial_may_write_megabytes_of_anything_and_read_its_own_output(project):
    project.write(
        "test_a.py",
        """
        import os
        def test_a(capfd):
            os.write(1, b"seen")
            assert capfd.readouterr().out == "seen"
            with capfd.disabled():
                os.write(2, (b"\\xff\\xfe" * 999 + b"\\n") * 2000 * os.path.exists("ran") + b"last words")
            open("ran", "w").close()
            raise ValueError("the real one")
        """,
    )
    run = project.run("--gpudebug=auto", "-s")
    assert run["test_a"]["cause"] == "not_compiler"
    log = (run.folder / run["test_a"]["evidence"] / "trial-01.txt").read_bytes()
    assert b"last words" in log
    assert len(log) < 300_000


def test_a_debugger_never_reaches_a_trial(project):
    project.write(
        "test_a.py",
        """
        import os, pdb
        def test_a():
            if os.path.exists("ran"):
                breakpoint()
                pdb.set_trace()
            open("ran", "w").close()
            assert 0
        """,
    )
    run = project.shell("echo continue | pytest --gpudebug=auto --pdb")
    assert run.output.count("entering PDB") == 1
    assert run["test_a"]["cause"] == "not_compiler"


def test_trials_leave_the_runs_own_files_alone(project):
    project.write("lib.py", "def first():\n    return 1\ndef later():\n    return 2\n")
    project.write(
        "test_a.py",
        """
        import logging, os, lib
        def test_a(tmp_path):
            (tmp_path / "kept").write_text(str(os.getpid()))
            logging.warning("logged once")
            lib.later() if os.path.exists("ran") else lib.first()
            open("ran", "w").close()
            assert 0
        def test_b(): pass
        """,
    )
    args = [
        "--cov=lib",
        "--cov-report=term-missing",
        "--log-file=run.log",
        "--basetemp=base",
        "--cache-clear",
    ]
    run = project.run("--gpudebug=auto", *args)
    assert run["test_a"]["cause"] == "not_compiler"
    assert project.read("run.log").count("logged once") == 1
    assert len(list(project.path.glob("base/test_a0/kept"))) == 1
    assert "test_a.py::test_a" in project.read(".pytest_cache/v/cache/lastfailed")
    assert [path.name for path in project.path.glob(".coverage*")] == [".coverage"]
    project.shell("coverage report -m").lines.fnmatch_lines(["lib.py * 75% * 4"])


def test_what_the_run_wrote_outlives_trials_that_clear_it(project):
    project.write(
        "conftest.py",
        """
        import os, shutil, tempfile
        def pytest_sessionstart(session):
            shutil.rmtree("out", ignore_errors=True)
            os.makedirs("out/deep", exist_ok=True)
            session.config.own = tempfile.mkdtemp(prefix="project-")
        def pytest_unconfigure(config):
            shutil.rmtree(config.own)
        """,
    )
    project.write(
        "test_a.py",
        """
        import os, pathlib
        def test_writes():
            for name in ("out/deep/result", "overwritten", "removed"):
                pathlib.Path(name).write_text("real")
        def test_a():
            if os.path.exists("ran"):
                pathlib.Path("overwritten").write_text("trial")
                pathlib.Path("removed").unlink(missing_ok=True)
            open("ran", "w").close()
            assert 0
        """,
    )
    (project.path / "tmp").mkdir()
    run = project.run("--gpudebug=auto", "test_a.py", TMPDIR=str(project.path / "tmp"))
    assert run["test_a"]["cause"] == "not_compiler"
    assert [project.read(name) for name in ("out/deep/result", "overwritten", "removed")] == ["real"] * 3
    assert list(project.path.glob("tmp/project-*")) == []


def test_trials_inherit_the_projects_options_even_after_chdir(project):
    project.write("conf/other.ini", "[pytest]\npython_functions = check_*\npythonpath = ../plugins\n")
    project.write(
        "plugins/mine.py",
        "def pytest_addoption(parser):\n    parser.addoption('--size')\n    parser.addini('colour', '')",
    )
    project.write(
        "test_a.py",
        """
        import os
        def check_a(request):
            os.chdir("/")
            assert (request.config.option.size, request.config.getini("colour")) != ("7", "red")
        """,
    )
    args = [
        "-c",
        "conf/other.ini",
        "-p",
        "mine",
        "--size",
        "7",
        "-o",
        "colour=red",
        "--rootdir",
        ".",
        "test_a.py",
    ]
    entry = project.run("--gpudebug=auto", "--lf", "--reruns=1", "-x", *args)["check_a"]
    assert entry["cause"] == "not_compiler"
    assert project.shell(entry["rerun"]).outcomes == {"failed": 1}


@both_ways
def test_awkward_ids_select_one_test_and_get_folders_of_their_own(project, spread):
    project.write(
        "test_a.py",
        """
        import pytest
        IDS = ["a::b", "x[0]", "it's \\"q\\" $HOME", "../../up", "Case", "case", "é中", "long" * 200, "a@b"]
        @pytest.mark.xdist_group("group")
        @pytest.mark.parametrize("name", IDS, ids=IDS)
        def test_a(name):
            raise ValueError("abcdefghi"[IDS.index(name)])
        """,
    )
    run = project.run("--gpudebug=auto", *spread, *["--dist=loadgroup"] * bool(spread))
    entries = run.record["tests"]
    assert [entry["cause"] for entry in entries] == ["not_compiler"] * 9
    assert all(entry["trials"][0]["detail"] == entry["failure"] for entry in entries)
    assert len({entry["evidence"].lower() for entry in entries}) == 9
    assert all(len(os.fsencode(folder.name)) < 255 for folder in (run.folder / "tests").iterdir())
    for entry in entries[:3]:
        again = project.shell(entry["rerun"] + " --gpudebug=off")
        assert again.outcomes == {"failed": 1}
        assert entry["failure"] in again.output


def test_parameters_that_move_are_followed_and_those_that_change_are_reported(project):
    project.write(
        "test_a.py",
        """
        import os, random, pytest
        shapes = [(1, 2), (3, 4)][:: -1 if os.path.exists("ran") else 1]
        @pytest.mark.parametrize("shape", shapes)
        def test_moved(shape):
            open("ran", "w").close()
            assert shape != (1, 2)
        @pytest.mark.parametrize("x", [random.SystemRandom().random()], ids=["x"])
        def test_changed(x): assert 0
        """,
    )
    run = project.run("--gpudebug=auto")
    assert run["test_moved[shape0]"]["cause"] == "not_compiler"
    assert run["test_changed[x]"]["cause"] == "inconclusive"
    assert "could not be found again" in run["test_changed[x]"]["summary"]


def test_diagnosis_does_not_trip_the_runs_timers(project):
    project.write("test_a.py", "import time\ndef test_a():\n    time.sleep(0.5)\n    assert 0")
    run = project.run(
        "--gpudebug=auto", "--timeout=2", "-o", "faulthandler_timeout=2", "-W", "error", "-p", "no:asyncio"
    )
    assert run["test_a"]["cause"] == "not_compiler"
    assert sum(trial["seconds"] for trial in run["test_a"]["trials"]) > 4
    assert "Timeout" not in run.output


def test_with_reruns_a_test_is_diagnosed_once_from_its_first_failure(project):
    project.write(
        "test_a.py",
        """
        attempts = []
        def test_always():
            attempts.append(1)
            raise (ValueError if len(attempts) == 1 else KeyError)("attempt")
        def test_recovers():
            attempts.append(2)
            assert attempts.count(2) > 1
        """,
    )
    run = project.run("--gpudebug=auto", "--reruns=2")
    [entry] = run.record["tests"]
    assert (entry["failure"], entry["cause"]) == ("ValueError: attempt", "not_compiler")
    assert "ValueError" in (run.folder / entry["evidence"] / "failure.txt").read_text().splitlines()[-1]


def test_failures_that_come_and_go_are_told_apart(project):
    project.write(
        "test_a.py",
        """
        import os
        state = []
        def test_polluter(): state.append(1)
        def test_victim(): assert not state
        def test_flaky():
            with open("runs", "a") as runs:
                runs.write("x")
            assert os.path.getsize("runs") % 2 == 0
        """,
    )
    run = project.run("--gpudebug=auto", "--gpudebug-writable=runs")
    assert run["test_flaky"]["cause"] == "flaky"
    assert (run["test_victim"]["cause"], run["test_victim"]["culprit"]["test"]) == ("order", "test_a.py::test_polluter")


def test_a_suite_that_mocks_torch_files_and_processes_is_still_diagnosed(project):
    project.write(
        "test_a.py",
        """
        import sys
        from unittest import mock
        sys.modules["torch"] = mock.MagicMock()
        def test_a(monkeypatch):
            for name in ("subprocess.Popen", "pathlib.Path.mkdir", "pathlib.Path.write_bytes"):
                monkeypatch.setattr(name, mock.MagicMock())
            assert 0
        """,
    )
    run = project.run("--gpudebug=auto", "--", "test_a.py")
    assert run["test_a"]["cause"] == "not_compiler"
    assert all((run.folder / name).is_file() for name in run["test_a"]["artifacts"])


def test_no_failed_tests_locals_are_kept_alive(project):
    project.write(
        "test_a.py",
        """
        import gc, weakref
        class Big: pass
        refs = []
        def test_fails():
            big = Big()
            refs.append(weakref.ref(big))
            assert 0
        def test_freed():
            gc.collect()
            assert refs[0]() is None
        """,
    )
    assert project.run("--gpudebug=auto", "-p", "no:rerunfailures").outcomes == {"failed": 1, "passed": 1}


def test_without_fork_trials_are_new_interpreters(project):
    project.write("nofork/sitecustomize.py", "import os\ndel os.fork")
    project.write("test_a.py", "def test_a(): assert 0")
    path = os.pathsep.join([str(project.path / "nofork"), project.environ.get("PYTHONPATH", "")])
    assert project.run("--gpudebug=auto", PYTHONPATH=path)["test_a"]["cause"] == "not_compiler"
    assert project.survivors() == []
