"""Children of multiprocessing's fork server, the default since Python 3.14, are treated like any other child."""

import time

HEADER = """
    import multiprocessing, os, time, pytest
    context = multiprocessing.get_context("forkserver")
    def run_child(target, *args):
        process = context.Process(target=target, args=args)
        process.start()
        process.join()
        assert process.exitcode == 0
    def block():
        time.sleep(600)  # blocks
    def test_starts_the_server(): run_child(os.getpid)
"""


def test_pytest_timeout_ends_the_stuck_child_and_spares_a_fixtures_child(run_suite):
    source = """
    @pytest.fixture(scope="module")
    def service():
        process = context.Process(target=block)
        process.start()
        yield process
        process.kill()
    @pytest.mark.timeout(1)
    def test_hangs(service): run_child(block)
    def test_later(service):
        for process in set(multiprocessing.active_children()) - {service}:
            process.join(30)
        assert multiprocessing.active_children() == [service]
        run_child(os.getpid)
    """
    start_time = time.monotonic()
    project, run = run_suite(HEADER + source, "--gpudebug=auto", "--gpudebug-budget=0.01")
    assert (run.outcomes, project.survivors()) == ({"failed": 1, "passed": 2}, [])
    assert time.monotonic() - start_time < 300


def test_a_child_of_an_earlier_tests_server_shows_its_stack(run_suite):
    source = """
    @pytest.mark.gpudebug(timeout=3)
    def test_hangs(): run_child(block)
    """
    project, run = run_suite(HEADER + source, "--gpudebug-budget=0.01")
    location = f"was at test_a.py:{project.line('test_a.py', 'blocks')}"
    assert any(note.endswith(location) for note in run["test_hangs"]["notes"])
    assert project.survivors() == []


def test_a_modes_variables_reach_the_children_of_its_test_only(run_suite):
    source = """
    def check_variables(expected):
        assert (os.environ.get("NCCL_DEBUG"), os.environ.get("TORCH_FAKE_SWITCH")) == expected
    @pytest.mark.gpudebug("distributed", env={"TORCH_FAKE_SWITCH": "1"})
    def test_marked(): run_child(check_variables, ("INFO", "1"))
    @pytest.mark.gpudebug("distributed")
    def test_marked_in_place(): run_child(check_variables, ("INFO", None))
    def test_unmarked(): run_child(check_variables, (None, None))
    """
    assert run_suite(HEADER + source)[1].outcomes == {"passed": 4}


def test_the_distributed_marker_reaches_ranks_of_an_earlier_tests_server(run_suite):
    source = """
    def run_rank(rank, store):
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        dist.all_reduce(torch.ones(2, dtype=(torch.float32, torch.int32)[rank]))  # reduces
    @pytest.mark.gpudebug("distributed")
    def test_ranks(tmp_path):
        ranks = [context.Process(target=run_rank, args=(rank, tmp_path / "store")) for rank in range(2)]
        for method in (context.Process.start, context.Process.join):
            list(map(method, ranks))
    """
    project, run = run_suite(HEADER + source)
    entry = run["test_ranks"]
    assert (entry["cause"], entry["culprit"]["line"]) == ("collective", project.line("test_a.py", "reduces"))
