"""`native` takes a GPU core dump without hiding the fault. The driver is simulated; test_faults_gpu has a GPU."""

from test_contexts import DEVICE

SUITE = """
    import os, subprocess, sys, pytest
    from conftest import ERRORS, faults
    def launch_faulty_kernel(writes_dump=True):
        print("launch", file=open("log", "a"), flush=True)
        if "CUDA_ENABLE_COREDUMP_ON_EXCEPTION" not in os.environ:
            faults.append("illegal_access")
        elif writes_dump:
            open(os.environ["CUDA_COREDUMP_FILE"].replace("%p", str(os.getpid())), "w").close()
            os.abort()
    def test_dumps(): launch_faulty_kernel()
    def test_fault_is_lost_with_dumps_enabled(): launch_faulty_kernel(writes_dump=False)
    def test_child_faults():
        if path := os.environ.get("CUDA_COREDUMP_FILE"):
            open(path.replace("%p", "1"), "w").close()
        print("torch.AcceleratorError:", ERRORS["illegal_access"]["message"], file=sys.stderr)
        assert 0, "the child failed"
    def test_past_the_limit(): launch_faulty_kernel()
    def test_ordinary_failure():
        print("ordinary", file=open("log", "a"), flush=True)
        assert 0
"""


def test_the_dump_is_taken_in_a_second_run_and_no_fault_is_hidden(project):
    project.write("conftest.py", DEVICE)
    project.write("test_a.py", SUITE)
    run = project.run("--gpudebug=native", "--gpudebug-writable=log", TMPDIR=str(project.path))
    assert run.outcomes == {"failed": 5}
    notes = {name: [note for note in run[name]["notes"] if "GPU core dump" in note] for name in run.failed}
    commands = [f"GPU core dump: cuda-gdb -ex 'target cudacore {path}'" for path in project.path.rglob("*.nvcudmp")]
    assert sorted(notes["test_dumps"] + notes["test_child_faults"]) == sorted(commands)
    assert len(list(project.path.glob("gpudebug-core-*"))) == 2
    assert "with dumps enabled, the test passed" in notes["test_fault_is_lost_with_dumps_enabled"][0]
    assert notes["test_past_the_limit"] == notes["test_ordinary_failure"] == []
    assert sorted(project.read("log").split()) == ["launch"] * 5 + ["ordinary"]
