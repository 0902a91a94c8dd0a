"""A test that needs a clean process is reported as if it had run in place."""

from xml.etree import ElementTree

import pytest

SUITE = """
    import os, sys, time, unittest, warnings, pytest, lib

    clean = pytest.mark.gpudebug(env={"EARLY": "1"})
    EARLY = os.environ.get("EARLY")

    @pytest.fixture(scope="module")
    def shared():
        yield
        open("log", "a").write(f"down {EARLY}\\n")

    def test_in_place(shared): assert EARLY is None

    @clean
    def test_passes(tmp_path, record_property, capfd):
        record_property("colour", "blue")
        warnings.warn("from afar", UserWarning)
        os.write(1, b"low level")
        assert (capfd.readouterr().out, EARLY, lib.only_there()) == ("low level", "1", 2)
        (tmp_path / "left").touch()

    @clean
    def test_fails():
        os.write(2, b"\\xff" * 2**20 + b"last words")
        assert 1 + 1 == 3

    @clean
    def test_skips(): pytest.skip("not today")

    @clean
    @pytest.mark.xfail(strict=True)
    def test_xfails(): assert 0

    @clean
    def test_crashes(): os.abort()  # crash

    @clean
    def test_exits_quietly(): os._exit(0)

    @clean
    @pytest.mark.timeout(0.5)
    def test_hangs(): time.sleep(60)

    @clean
    @pytest.mark.parametrize("pid", [os.getpid()])
    def test_not_found(pid): pass

    @clean
    class TestCase(unittest.TestCase):
        def test_unittest(self): self.assertEqual(EARLY, "1")

    @clean
    @pytest.mark.xdist_group("g")
    def test_last(shared, worker_id): assert worker_id == os.environ.get("PYTEST_XDIST_WORKER", "master")
"""


@pytest.fixture(scope="module")
def relayed(new_project, workers):
    project = new_project()
    project.write("lib.py", "def only_there():\n    return 2\n")
    project.write("test_a.py", SUITE)
    project.write("test_b.py", "def test_next_module(): pass")
    more = ["--dist=loadgroup"] * bool(workers)
    return project, project.run(
        *workers, *more, "-ra", "--junitxml=j.xml", "--cov=lib", "--basetemp=base", "--tb=short"
    )


def test_each_outcome_comes_back(relayed):
    project, run = relayed
    assert run.outcomes == {"passed": 5, "failed": 4, "skipped": 1, "xfailed": 1, "errors": 1}
    assert project.survivors() == []


def test_output_warnings_properties_files_and_coverage_come_back(relayed):
    project, run = relayed
    for expected in ("assert (1 + 1) == 3", "last words", "UserWarning: from afar", "not today", "Timeout"):
        assert expected in run.output
    junit = ElementTree.parse(project.path / "j.xml")
    assert len(junit.findall(".//testcase")) == 12
    assert junit.find(".//testcase//property").attrib == {"name": "colour", "value": "blue"}
    assert len(list(project.path.glob("base/**/left"))) == 1
    run.lines.fnmatch_lines(["lib.py * 100%"])


def test_a_process_that_dies_or_misses_its_test_is_never_a_pass(relayed):
    project, run = relayed
    assert [run[name]["failure"] for name in ("test_crashes", "test_exits_quietly")] == ["SIGABRT", "exit status 0"]
    assert f'test_a.py", line {project.line("test_a.py", "crash")} in test_crashes' in run.output
    assert "did not run there: the test could not be found again" in run.output


def test_wider_fixtures_are_torn_down_once_in_each_process(relayed):
    assert sorted(relayed[0].read("log").splitlines()) == ["down 1", "down None"]


def test_no_capture_reruns_and_exit_work(project):
    project.write(
        "test_a.py",
        """
        import os, pytest
        print("collected")
        pytestmark = pytest.mark.gpudebug(env={"EARLY": "1"})
        def test_a():
            print("attempt")
            assert os.path.exists("tried") or open("tried", "w").close()
        def test_b(): pytest.exit("enough", 7)
        """,
    )
    run = project.run("-s", "--reruns=1")
    assert (run.status, run.outcomes) == (7, {"passed": 1, "rerun": 1})
    assert (run.output.count("attempt"), run.output.count("collected\n")) == (2, 1)


def test_an_interrupt_leaves_no_process(project):
    project.write(
        "test_a.py",
        """
        import time, pytest
        @pytest.mark.gpudebug(env={"EARLY": "1"})
        def test_a():
            open("began", "w").close()
            time.sleep(60)
        """,
    )
    process = project.start()
    project.wait_for("began")
    process.send_signal(2)
    assert "KeyboardInterrupt" in process.communicate(timeout=30)[0]
    assert project.survivors() == []


def test_isolate_gives_each_test_a_clean_process_and_ends_hangs_there(project, workers):
    project.write(
        "test_a.py",
        """
        import os, time, pytest, torch
        seen = []
        @pytest.mark.parametrize("n", range(3))
        def test_alone(n):
            seen.append(torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
            assert (seen, torch.ones(500, 500).sum()) == ([torch.float32], 250_000)
        @pytest.mark.gpudebug(timeout=0.5)
        def test_hangs(): time.sleep(600)
        """,
    )
    run = project.run("--gpudebug=isolate", *workers)
    assert (run.outcomes, run["test_hangs"]["symptom"]) == ({"passed": 3, "failed": 1}, "hang")
    assert project.survivors() == []


@pytest.mark.parametrize("library", ["random", "torch"])
def test_isolated_tests_draw_the_numbers_of_a_plain_run_and_fork_from_one_import(project, library):
    draw = "random.random()" if library == "random" else "torch.rand(1).item(), numpy.random.rand()"
    seeds = "" if library == "random" else "import numpy, torch; torch.manual_seed(1); numpy.random.seed(1)"
    project.write(
        "test_a.py",
        f"""
        import random, pytest
        random.seed(1); {seeds}
        open("imports", "a").write("x")
        @pytest.mark.parametrize("n", range(4))
        def test_draws(n): print("drew", {draw})
        """,
    )
    plain, apart = (
        [line.partition("drew")[2] for line in project.run("-s", *args).output.splitlines() if "drew" in line]
        for args in ([], ["--gpudebug=isolate"])
    )
    assert len(set(plain)) == 4
    assert apart == plain
    assert project.read("imports") == "xxx"
