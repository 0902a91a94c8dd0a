"""Under xdist, a fault costs one test whatever the scheduler, and each worker has its own GPU."""

import collections
from xml.etree import ElementTree

import pytest

FAULTS = """
    import os, time, pytest
    @pytest.mark.xdist_group("{name}")
    @pytest.mark.parametrize("n", range(6))
    def test_{name}(n):
        if "PYTEST_XDIST_WORKER" in os.environ:
            print("{name}", n, file=open("ran", "a"), flush=True)
        if n in (0, 5):
            if os.fork() == 0:
                time.sleep(600)
            os._exit(3)
        if n == 1:
            raise RuntimeError("CUDA error: device-side assert triggered")
"""


@pytest.mark.parametrize("dist", ["load", "loadfile", "loadscope", "loadgroup", "worksteal", "each"])
def test_more_faults_than_the_restart_limit_lose_and_repeat_no_test(project, dist):
    for name in "ab":
        project.write(f"test_{name}.py", FAULTS.format(name=name))
    args = ["-n2", f"--dist={dist}", "--max-worker-restart=1", "--junitxml=out.xml"]
    run, times = project.run("--gpudebug=auto", "--gpudebug-budget=0.01", *args), 1 + (dist == "each")
    assert (run.status, run.outcomes) == (1, {"passed": 6 * times, "failed": 6 * times})
    counts = collections.Counter(project.read("ran").splitlines())
    assert counts == {f"{name} {n}": times for name in "ab" for n in range(6)}
    assert len(list(ElementTree.parse(project.path / "out.xml").iter("testcase"))) == 12 * times
    assert {entry["failure"] for entry in run.record["tests"] if entry["symptom"] == "crash"} == {"exit status 3"}
    assert project.survivors() == []


def test_exitfirst_stops_at_a_crash(project):
    project.write("test_a.py", "import os\ndef test_dies(): os.abort()\ndef test_after(): pass")
    run = project.run("--gpudebug=auto", "-n1", "-x")
    assert run.outcomes == {"failed": 1}
    assert "stopping after 1 failures" in run.output


def test_reruns_still_gives_a_crashed_test_another_try(project):
    project.write(
        "test_a.py",
        """
        import os
        def test_once():
            if not os.path.exists("crashed"):
                open("crashed", "w").close()
                os.abort()
        def test_always(): os.abort()
        """,
    )
    run = project.run("--gpudebug=auto", "-n1", "--dist=loadfile", "--reruns=1")
    assert (run.outcomes, run.failed) == ({"passed": 1, "failed": 1, "rerun": 2}, {"test_always"})


def test_an_unwatched_crash_is_left_to_xdist(project):
    project.write("test_a.py", "import os\ndef test_dies(): os.abort()\ndef test_after(): pass")
    run = project.run("-n1")
    assert (run.outcomes, run.record) == ({"failed": 1, "passed": 1}, None)
    assert "replacing crashed worker gw0" in run.output


NOTES_ITS_GPU = """
    import os
    if "PYTEST_XDIST_WORKER" in os.environ:
        print(os.environ["PYTEST_XDIST_WORKER"], os.environ.get("CUDA_VISIBLE_DEVICES"), file=open("seen", "a"))
"""


@pytest.mark.parametrize(
    ("given", "args", "expected"),
    [
        ("3, 5,7", [], ["3", "5"]),
        ("GPU-8932f937,MIG-GPU-11/1/0", [], ["GPU-8932f937", "MIG-GPU-11/1/0"]),
        ("", [], ["", ""]),
        ("2,-1,3", [], ["2,-1,3"] * 2),
        (None, [], ["0", "1"]),
        ("0,1,2,3", ["--gpudebug-set=gpus_per_worker=2"], ["0,1", "2,3"]),
        ("0,1", ["--gpudebug-set=gpus_per_worker=0"], ["0,1"] * 2),
        ("0,1", ["--gpudebug=off"], ["0,1"] * 2),
    ],
)
def test_each_worker_has_its_gpu_before_any_conftest_and_keeps_it_after_a_crash(project, given, args, expected):
    project.write("conftest.py", NOTES_ITS_GPU)
    project.write("test_a.py", "import os\ndef test_dies(): os._exit(1)\ndef test_b(): pass")
    project.write("bin/nvidia-smi", "#!/bin/sh\necho 'GPU 0: H100 (UUID: GPU-a)\nGPU 1: H100 (UUID: GPU-b)'")
    (project.path / "bin/nvidia-smi").chmod(0o755)
    project.environ.pop("CUDA_VISIBLE_DEVICES", None)
    environ = {"PATH": str(project.path / "bin")} if given is None else {"CUDA_VISIBLE_DEVICES": given}
    is_off = "--gpudebug=off" in args
    project.run("--gpudebug=auto", "--gpudebug-budget=0.01", "-n2", *args, *["-ktest_b"] * is_off, **environ)
    seen = project.read("seen").splitlines()
    assert (sorted(set(seen)), len(seen)) == ([f"gw{n} {gpu}" for n, gpu in enumerate(expected)], 3 - is_off)


def test_a_new_process_that_collects_other_tests_runs_the_right_ones(project):
    project.write(
        "test_a.py",
        """
        import os, pytest
        def test_dies():
            open("died", "w").close()
            os.abort()
        @pytest.mark.parametrize("name", ["new", "bad", "good"] if os.path.exists("died") else ["good", "gone", "bad"])
        def test_each(name): assert name != "bad"
        """,
    )
    run = project.run("--gpudebug-timeout=60", "-n1")
    assert (run.outcomes["passed"], run.failed) == (1, {"test_dies", "test_each[bad]", "test_each[gone]"})
    assert "the new process did not collect the test" in run.output
