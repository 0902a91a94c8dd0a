"""Mode `memory` on CUDA. A limit on the process's share of the device stands for a small GPU."""

import pickle

import pytest

pytestmark = pytest.mark.gpu

MIB = 2**20
HEADER = """
    import pytest, torch

    KEPT = []

    def mib(count, device="cuda"):
        return torch.empty(count * 2**20, dtype=torch.uint8, device=device)  # allocates

    @pytest.fixture
    def small():
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
"""


@pytest.fixture
def on_cuda(run_suite):
    return lambda source, *args: run_suite(HEADER + source, "--gpudebug=memory", "--tb=short", *args)


def test_a_real_shortage_is_caught_before_the_stack_unwinds(on_cuda):
    from torch.cuda import _memory_viz

    source = """
    def test_huge():
        mib(2**22)

    def test_own(small):
        batches = []
        try:
            while True:
                batches.append(mib(64))
        finally:
            batches.clear()
    """
    project, run = on_cuda(source)
    own = run["test_own"]
    assert (run["test_huge"]["cause"], own["symptom"], own["cause"]) == ("huge_request", "oom", "live_tensors")
    assert own["culprit"]["line"] == project.line("test_a.py", "allocates")
    assert "batches[0] and 1" in own["notes"][0]
    assert own["confirmed"]
    snapshot = pickle.loads(run.evidence("test_own", "memory-cuda.pickle").read_bytes())
    assert "raise OutOfMemoryError" in _memory_viz.trace(snapshot)


def test_fragmentation_is_confirmed_by_expandable_segments(on_cuda):
    source = """
    def scatter():
        mib(800)
        pins = [mib(size) for _ in range(4) for size in (190, 10)][1::2]
        mib(400)

    def test_pieces(small):
        scatter()

    @pytest.mark.gpudebug(allocator="expandable_segments:True")
    def test_expandable(small):
        scatter()
    """
    _, run = on_cuda(source)
    entry = run["test_pieces"]
    assert (entry["cause"], run.failed) == ("fragmentation", {"test_pieces"})
    assert entry["workaround"] == "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"


def test_a_leak_is_named_and_blamed_for_a_later_shortage(on_cuda):
    source = """
    @pytest.mark.gpudebug(max_leak="1MiB")
    def test_leaks():
        KEPT.append(mib(700))

    def test_victim(small):
        mib(500)
    """
    project, run = on_cuda(source)
    leak, victim = run["test_leaks"], run["test_victim"]
    assert (leak["cause"], leak["facts"]["memory"]["retained"]) == ("leak", 700 * MIB)
    assert leak["notes"][0].startswith("700 MiB: test_a.KEPT[0] (uint8")
    assert leak["culprit"]["line"] == victim["culprit"]["line"] == project.line("test_a.py", "allocates")
    assert (victim["cause"], victim["culprit"]["test"]) == ("order", "test_a.py::test_leaks")


def test_workspaces_graphs_fixtures_and_the_last_failure_are_no_leaks(on_cuda):
    source = """
    @pytest.fixture(scope="session")
    def model():
        return torch.nn.Linear(512, 512, device="cuda")

    def test_cuda_is_not_started():
        assert not torch.cuda.is_initialized()

    @pytest.mark.gpudebug(limit="8MiB")
    def test_workspaces(model):
        model(torch.ones(8, 512, device="cuda")).sum().backward()

    def test_fails():
        big = mib(64)
        raise ValueError

    def test_resets_the_peak():
        mib(32)
        torch.cuda.reset_peak_memory_stats()
        mib(1)

    def test_graphs():
        fast = torch.compile(torch.sin, mode="reduce-overhead")
        for _ in range(3):
            fast(torch.ones(8, device="cuda"))

    @pytest.mark.gpudebug(limit="100MiB")
    def test_over_the_limit():
        first, reference = mib(80), mib(200, "cpu")
        second = mib(40)
    """
    _, run = on_cuda(source, "--gpudebug-set", "max_leak=0")
    assert run.failed == {"test_fails", "test_over_the_limit"}
    assert run["test_resets_the_peak"]["facts"]["memory"]["peak"] == 32 * MIB
    assert run["test_over_the_limit"]["summary"] == "the test had 120 MiB at once on cuda:0, over limit=100 MiB"
    assert run["test_over_the_limit"]["notes"][0].startswith("80 MiB: first (")
    assert "could not" not in run.output


def test_the_projects_statistics_are_not_reset_and_each_test_has_its_own_peak(on_cuda):
    source = """
    def test_large(): mib(256)

    def test_small():
        mib(8)
        assert torch.cuda.max_memory_allocated() >= 256 * 2**20

    @pytest.mark.gpudebug(max_events=4)
    def test_short_history():
        for _ in range(10): mib(4)

    def test_resets():
        assert torch.cuda.max_memory_allocated() >= 256 * 2**20
        mib(16)
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_accumulated_memory_stats()
        mib(2)
        assert torch.cuda.max_memory_allocated() == 2 * 2**20
    """
    _, run = on_cuda(source)
    assert run.outcomes == {"passed": 4}
    facts = [run[f"test_{name}"]["facts"]["memory"] for name in ("large", "small", "resets")]
    assert [(each["peak"] / MIB, each["is_lower_bound"]) for each in facts] == [(256, False), (8, False), (16, False)]
    assert run["test_short_history"]["facts"]["memory"]["is_lower_bound"]


def test_with_caching_off_tensors_have_names_and_a_budget_is_refused(on_cuda):
    source = """
    @pytest.mark.gpudebug(caching=False)
    def test_uncached():
        big = mib(64)
        assert torch.cuda.memory_reserved()

    @pytest.mark.gpudebug(caching=False, limit="1MiB")
    def test_budget():
        pass
    """
    _, run = on_cuda(source)
    assert "64 MiB  big (" in run.evidence("test_uncached", "memory.txt").read_text()
    assert "caching is off" in run["test_budget"]["failure"]
