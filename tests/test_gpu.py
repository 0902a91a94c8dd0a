"""The same on CUDA. From a bare checkout: python -m pytest -m gpu -n 8"""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

HEADER = """
    import os, time, pytest, torch, torch._inductor.config
    from torch.testing import assert_close

    pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no device")

    def sums():
        index = torch.arange(10**6, device="cuda") % 4
        values = torch.linspace(-9, 9, 10**6, device="cuda").sin()
        return tuple(torch.zeros(4, device="cuda").index_add_(0, index, values).tolist())
"""


@pytest.fixture
def on_cuda(run_suite):
    return lambda source, *args: run_suite(HEADER + source, "--tb=short", *args)


def test_a_triton_miscompile_is_traced_to_its_op_and_line_and_reduced(on_cuda):
    source = """
    def f(x):
        y = x.cumsum(0) - 3
        y = torch.relu(y)  # relu
        return y * 2

    def test_triton():
        x = torch.arange(8.0, device="cuda")
        assert_close(torch.compile(f, options={"triton.inject_relu_bug_TESTING_ONLY": "accuracy"})(x), f(x))
    """
    project, run = on_cuda(source, "--gpudebug=bisect")
    entry = run["test_triton"]
    found = entry["cause"], entry["culprit"]["op"], entry["culprit"]["line"]
    assert found == ("inductor", "aten.relu", project.line("test_a.py", "relu"))
    assert entry["facts"]["mismatches"][0]["count"]
    assert "cannot fork" not in run.output
    script = [sys.executable, run.evidence("test_triton", "repro.py")]
    assert "AssertionError" in subprocess.run(script, env=project.environ, capture_output=True, text=True).stderr


def test_an_output_overwritten_by_a_cuda_graph_is_blamed_on_cuda_graphs(on_cuda):
    source = """
    def test_a():
        fast, x = torch.compile(torch.sin, mode="reduce-overhead"), torch.ones(8, device="cuda")
        results = [fast(x + step) for step in range(4)]
        assert_close(results[0], x.sin())
    """
    assert on_cuda(source, "--gpudebug=auto")[1]["test_a"]["culprit"]["subsystem"] == "cudagraphs"


def test_rounding_and_random_numbers_are_told_apart(on_cuda):
    source = """
    def test_rounding():
        g = lambda x: (x * x.sigmoid() + x) * x - x * x
        x = torch.randn(64, 64, device="cuda").bfloat16()
        assert_close(torch.compile(g)(x), g(x))

    def test_random():
        g, x, results = (lambda x: x + torch.rand_like(x)), torch.zeros(999, device="cuda"), []
        for each in (g, torch.compile(g)):
            torch.manual_seed(0)
            results.append(each(x))
        assert_close(*results)
    """
    run = on_cuda(source, "--gpudebug=auto")[1]
    assert [run[name]["cause"] for name in ("test_rounding", "test_random")] == ["precision", "rng"]


@pytest.mark.parametrize("before", ["torch.rand(9, device='cuda')", "torch.manual_seed(77)"])
def test_a_trial_draws_the_failing_runs_numbers_on_the_device(on_cuda, before):
    source = f"""
    def test_before(): {before}
    def test_a(): raise ValueError(torch.randint(10**9, (), device="cuda").item())
    """
    project, run = on_cuda(source, "--gpudebug=auto")
    assert run["test_a"]["trials"][0]["detail"] == run["test_a"]["failure"]
    assert project.survivors() == []


def test_a_module_that_starts_cuda_behind_torchs_back_is_not_forked(on_cuda):
    source = """
    import ctypes
    ctypes.CDLL("libcuda.so.1").cuInit(0)
    def test_a(): assert torch.ones(2, device="cuda").sum() == 3
    """
    run = on_cuda(source, "--gpudebug=auto")[1]
    assert run["test_a"]["cause"] == "not_compiler"
    run.lines.fnmatch_lines(["gpudebug: cannot fork after importing test_a.py *: CUDA is initialized"])


def test_tf32_left_by_an_earlier_test_is_named(on_cuda):
    source = """
    def test_fast(): torch.set_float32_matmul_precision("high")
    def test_a():
        x = torch.linspace(0, 1, 256 * 256, device="cuda").view(256, 256)
        assert_close(x @ torch.eye(256, device="cuda"), x)
    """
    culprit = on_cuda(source, "--gpudebug=auto")[1]["test_a"]["culprit"]
    assert (culprit["test"], culprit["subsystem"]) == ("test_a.py::test_fast", "tf32")


def test_determinism_settles_atomics(on_cuda):
    source = """
    def test_a():
        # The run itself must fail. Its trials fail by the order of the additions alone.
        is_trial = os.path.exists("ran") or open("ran", "w").close()
        if not is_trial or sums()[0] < sums()[0] or sums()[1] < sums()[1]:
            raise ValueError
    """
    assert on_cuda(source, "--gpudebug=auto")[1]["test_a"]["facts"]["flaky"]["settled_by"] == "determinism"


def test_each_switch_works_on_the_device_and_is_off_for_the_next_test(on_cuda, workers):
    source = """
    from torch._inductor.utils import run_and_get_code

    def blocks():
        torch.cuda._sleep(1), torch.cuda.synchronize()
        began = time.perf_counter()
        torch.cuda._sleep(10**9)
        return time.perf_counter() - began > 0.2

    def kernels_wait():
        return "synchronize()" in run_and_get_code(torch.compile(torch.sin), torch.ones(2, device="cuda"))[1][0]

    def test_before(): assert not blocks()

    def test_blocking(cuda_launch_blocking): assert blocks() and kernels_wait()

    def test_blocking_cuda_graphs(cuda_launch_blocking):
        fast = torch.compile(torch.cos, mode="reduce-overhead")
        assert [fast(torch.zeros(2, device="cuda")).sum().item() for _ in range(4)] == [2] * 4

    @pytest.mark.gpudebug(sync_debug="error")
    def test_sync_debug():
        x = torch.ones(1, device="cuda")
        with pytest.raises(RuntimeError, match="synchronizing"):
            x.item()

    def test_deterministic(deterministic_algorithms):
        assert len({sums() for _ in range(5)}) == 1 and os.environ["CUBLAS_WORKSPACE_CONFIG"]

    @pytest.mark.gpudebug(cublas=False)
    def test_refused():
        x = torch.ones(1, 1, 8, 8, device="cuda", requires_grad=True)
        torch.nn.functional.adaptive_avg_pool2d(x, 3).sum().backward()

    @pytest.mark.gpudebug("profile")
    def test_profile():
        x = torch.ones(4096, 4096, device="cuda")
        (x @ x).sum().item()

    def test_compare(gpudebug):
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64)).cuda().half()
        gpudebug.compare(model, torch.randn(32, 64, device="cuda").half().requires_grad_())
        gpudebug.gradcheck(torch.sin, torch.randn(3, device="cuda", requires_grad=True))

    def test_after(): assert not blocks() and not kernels_wait() and len({sums() for _ in range(5)}) > 1
    """
    run = on_cuda(source, *workers)[1]
    assert (run.outcomes, run.failed) == ({"passed": 8, "failed": 1}, {"test_refused"})
    assert run["test_refused"]["culprit"]["op"] == "adaptive_avg_pool2d_backward_cuda"
    top = run["test_profile"]["facts"]["profile"]["ops"][0]
    assert (top["name"], top["calls"], top["device_ms"] > 0.5) == ("aten::mm", 1, True)


def test_blocking_names_the_line_that_launched_a_bad_kernel(project):
    shutil.copy(Path(__file__).parents[1] / "examples" / "test_blocking.py", project.path)
    run = project.run()
    assert run.outcomes == {"failed": 1, "passed": 1}
    entry = run["test_unknown_token"]
    assert (entry["cause"], entry["culprit"]["source"].strip()) == ("kernel", "vectors = table[tokens]")
