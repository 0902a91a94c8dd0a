"""Faults on a real device."""

import shutil

import pytest

from pytest_gpudebug.stacks.cuda import devices, sanitizer

pytestmark = pytest.mark.gpu
needs_the_sanitizer = pytest.mark.skipif(sanitizer.find() is None, reason="needs compute-sanitizer")

SUITE = """
    import pytest, torch, triton, triton.language as tl
    @triton.jit
    def store_at(out, offset):
        tl.store(out + offset + tl.arange(0, 32), 1.0)  # stores
    @triton.jit
    def spin(flag):
        while tl.atomic_add(flag, 0) == 0:
            pass
    def healthy():
        assert torch.ones(2, device="cuda").sum().item() == 2
    def test_device_assert():
        table, index = torch.ones(4, 2, device="cuda"), torch.tensor([9], device="cuda")
        rows = torch.nn.functional.embedding(index, table)  # asserts
        (rows + 1).cpu()
    def test_after_the_assert(): healthy()
    def test_illegal_access():
        store_at[(1,)](torch.ones(32, device="cuda"), 2**40)  # launches
    def test_after_the_access(): healthy()
    @pytest.mark.gpudebug(timeout=30)
    def test_hung_kernel():
        spin[(1,)](torch.zeros(1, dtype=torch.int32, device="cuda"))  # spins
        torch.cuda.synchronize()
    def test_after_the_hang(): healthy()
    def test_small_overrun():
        store_at[(1,)](torch.ones(32, device="cuda"), 2)
    def test_two_streams():
        x = torch.rand(1000, device="cuda")  # first stream
        with torch.cuda.stream(torch.cuda.Stream()):
            x.mul_(2)  # second stream
        torch.cuda.synchronize()
"""
FAULTY_LOAD = """
    import torch, triton, triton.language as tl
    @triton.jit
    def copy_from(out, offset):
        tl.store(out + tl.arange(0, 32), tl.load(out + offset + tl.arange(0, 32)))
    def test_illegal_load():
        copy_from[(1,)](torch.ones(32, device="cuda"), 2**40)
"""


@pytest.fixture(scope="module")
def faulted(run_suite, workers):
    return run_suite(SUITE, "--gpudebug=auto", *workers)


@pytest.fixture
def suite(project):
    project.write("test_a.py", SUITE)
    return project


def test_each_fault_costs_one_test(faulted):
    project, run = faulted
    assert run.outcomes == {"failed": 3, "passed": 5}
    assert run.failed == {"test_device_assert", "test_illegal_access", "test_hung_kernel"}
    assert project.survivors() == []


def test_a_device_side_assert_gets_its_op_and_line(faulted):
    project, run = faulted
    entry = run["test_device_assert"]
    assert (entry["cause"], entry["culprit"]["op"]) == ("kernel", "aten.embedding")
    assert entry["culprit"]["line"] == project.line("test_a.py", "asserts")


def test_an_illegal_access_in_a_test_that_passed_gets_its_line(faulted):
    project, run = faulted
    entry = run["test_illegal_access"]
    assert (entry["symptom"], entry["cause"]) == ("device_fault", "kernel")
    assert entry["culprit"]["line"] == project.line("test_a.py", "stores" if sanitizer.find() else "launches")


def test_a_hung_kernel_gets_the_line_that_launched_it(faulted):
    project, run = faulted
    entry = run["test_hung_kernel"]
    assert (entry["symptom"], entry["cause"]) == ("hang", "kernel")
    assert entry["culprit"]["line"] == project.line("test_a.py", "spins")


@needs_the_sanitizer
def test_memcheck_finds_an_overrun_that_the_cache_hides(suite):
    run = suite.run("--gpudebug=sanitize", "-k", "small_overrun or after_the_hang")
    assert run.failed == {"test_small_overrun"}
    culprit = run["test_small_overrun"]["culprit"]
    assert (culprit["op"], culprit["line"]) == ("store_at", suite.line("test_a.py", "stores"))


def test_the_stream_sanitizer_names_both_ops(suite):
    entry = suite.run("--gpudebug-set=tools=streams", "-k", "two_streams")["test_two_streams"]
    assert (entry["culprit"]["op"], entry["culprit"]["line"]) == ("aten.mul_", suite.line("test_a.py", "second stream"))
    assert f"test_a.py:{suite.line('test_a.py', 'first stream')}" in entry["summary"]


@pytest.mark.skipif(not shutil.which("cuda-gdb"), reason="needs cuda-gdb")
def test_native_gives_a_command_that_opens_the_gpus_core(suite):
    suite.write("test_b.py", FAULTY_LOAD)
    run = suite.run("--gpudebug=native", "-k", "illegal_access or illegal_load", TMPDIR=str(suite.path))
    # A store as a kernel's last instruction is the fault that the driver can lose while dumps are enabled.
    assert run.outcomes["failed"] == 2
    assert any("GPU core dump: " in note for note in run["test_illegal_access"]["notes"])
    [note] = [note for note in run["test_illegal_load"]["notes"] if note.startswith("GPU core dump: ")]
    assert "copy_from" in suite.shell(f"{note.partition(': ')[2]} -batch").output


def test_isolate_keeps_a_dead_context_from_the_next_test(suite):
    assert suite.run("--gpudebug=isolate", "-k", "assert").failed == {"test_device_assert"}


def test_a_worker_sees_one_gpu(project):
    if len(devices.visible()) < 2:
        pytest.skip("needs two GPUs")
    project.write("test_a.py", "import torch\ndef test_a(): assert torch.cuda.device_count() == 1")
    assert project.run("--gpudebug=auto", "-n2", "--dist=each").outcomes == {"passed": 2}


def test_nccl_ranks_are_logged(project):
    project.write(
        "test_a.py",
        """
        import torch, torch.distributed as dist, torch.multiprocessing as mp
        def main(rank, store):
            dist.init_process_group("nccl", f"file://{store}", rank=0, world_size=1)
            dist.all_reduce(x := torch.ones(2, device="cuda"))
            assert x[0] == 2  # wrong
        def test_a(tmp_path): mp.spawn(main, (tmp_path / "store",))
        """,
    )
    run = project.run("--gpudebug=distributed")
    assert run["test_a"]["culprit"]["line"] == project.line("test_a.py", "wrong")
    assert "all_reduce #1" in run.evidence("test_a", "rank0-collectives.txt").read_text()
    assert "NCCL INFO" in run.evidence("test_a", "rank0-nccl.txt").read_text()
    assert "all_reduce" in run.evidence("test_a", "rank0-nccl-flight.json").read_text()
