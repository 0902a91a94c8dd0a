"""Real gloo ranks on loopback, started as users start them."""

import importlib.metadata
import json
import os

import psutil
import pytest

TRAIN = """
    import contextlib, datetime, os, signal, sys, time, torch, torch.distributed as dist
    def missing(rank):
        for step in range(7):
            if rank == 1 and step == 6:
                time.sleep(600)  # sleeps
            dist.all_reduce(torch.ones(4))  # missing
    def other_op(rank):
        if rank == 0:
            dist.all_reduce(torch.ones(4))
        else:
            dist.broadcast(torch.ones(4), 0)  # other_op
    def shape(rank):
        dist.all_reduce(torch.ones(8 if rank == 1 else 4))  # shape
    def dtype(rank):
        x = torch.ones(4, dtype=torch.int32 if rank == 1 else torch.float32)
        dist.all_reduce(x)  # dtype
        assert x[0] == 2
    def raises(rank):
        if rank == 1:
            raise ValueError("bad batch")  # raises
        dist.barrier()
    def crashes(rank):
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSEGV)  # crashes
        dist.barrier()
    def both_receive(rank):
        dist.recv(torch.ones(1), 1 - rank)  # both_receive
    def uneven_ddp(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        for _ in range(4 - rank):
            model(torch.ones(2)).sum().backward()  # uneven_ddp
    def never_joins(rank): pass
    def create_named_group():
        # It runs on the CPU. torch selects the flight recorder by the backend's name, and gloo has no gather_single.
        class NamedBackend(torch._C._distributed_c10d.Backend):
            def getBackendName(self): return "nccl2"
            def allreduce(self, *args): return dist.group.WORLD.barrier()
            gather_single = allreduce
        create_backend = lambda details, options: NamedBackend(details.group_rank, details.group_size)
        dist.Backend.register_backend("named", create_backend, extended_api=True, devices=["cpu"])
        return dist.new_group(backend="named")
    def gather_root(rank):
        dist.gather_single(torch.ones(1), torch.ones(2), dst=rank, group=create_named_group())  # gather_root
    def nccl2_recorder(rank):
        dist.all_reduce(torch.ones(1), group=create_named_group())
        raise ValueError
    def in_finally(rank):
        try:
            if rank == 1:
                raise KeyError("lr")  # in_finally
            dist.all_reduce(torch.ones(1))
        finally:
            dist.barrier()
    def tags(rank):
        (dist.send if rank == 0 else dist.recv)(torch.ones(1), 1 - rank, tag=1 + rank)  # tags
    def killed(rank):
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
    def odd_but_right(rank):
        if rank == 0:
            with contextlib.suppress(RuntimeError, ValueError):
                dist.all_gather([torch.ones(1)] * 3, torch.ones(1))
            dist.all_reduce(torch.ones(1, device="meta"))
            with torch._subclasses.FakeTensorMode():
                dist.all_reduce(torch.ones(1))
        dist.broadcast(torch.ones(2) if rank == 0 else torch.zeros(8, dtype=torch.uint8), 0)
        with contextlib.suppress(RuntimeError, ValueError):
            dist.broadcast(torch.ones(1), 7)
        impatient = dist.new_group(timeout=datetime.timedelta(seconds=0.6))
        if rank == 0:
            with contextlib.suppress(RuntimeError):
                dist.all_reduce(torch.ones(1), group=impatient)
        dist.barrier()
    def fine(rank):
        groups = [dist.new_group([0]), dist.new_group([1])]
        dist.all_reduce(torch.ones(1 + rank), group=groups[rank])
        dist.all_gather_object([None, None], "x" * (1 + rank))
        (dist.send if rank == 0 else dist.recv)(torch.ones(1), 1 - rank)
        dist.destroy_process_group()
    def wrong_sum(rank):
        dist.all_reduce(x := torch.ones(1))
        assert x == 3 or rank == 0  # wrong_sum
    def main(rank, size, store, name):
        if name == "never_joins" and rank == 1:
            time.sleep(600)
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)  # never_joins
        globals()[name](rank)
    if __name__ == "__main__":
        dist.init_process_group("gloo")
        globals()[sys.argv[1]](dist.get_rank())
"""
TESTS = """
    import os, subprocess, sys, pytest, torch._dynamo, torch.multiprocessing as mp
    import train
    @pytest.mark.gpudebug("distributed", timeout=2.5)
    @pytest.mark.parametrize("name", {names})
    def test_forked(name, tmp_path):
        size = 3 if name == "shape" else 2
        mp.start_processes(train.main, (size, tmp_path / "store", name), size, start_method="fork")
    @pytest.mark.parametrize("then", ["passes", "fails"])
    def test_odd(then, tmp_path):
        mp.start_processes(train.main, (2, tmp_path / "store", "odd_but_right"), 2, start_method="fork")
        assert then == "passes"
    def test_spawned(tmp_path):
        mp.spawn(train.main, (2, tmp_path / "store", "dtype"), 2)
    def test_torchrun():
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        environ = {{**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}}
        subprocess.run([*command, "--nproc-per-node=2", "train.py", "other_op"], env=environ, check=True)
"""
FAULTS = {
    "missing": ("missing_rank", 1, "rank 1 never reached all_reduce #7 at train.py:"),
    "other_op": ("op_mismatch", 1, "rank 1 called broadcast #1 at train.py:* where rank 0 called all_reduce #1"),
    "shape": ("shape_mismatch", 1, "with shape [[]8], and ranks 0, 2 with shape [[]4]"),
    "dtype": ("dtype_mismatch", 1, "with dtype int32, and rank 0 with dtype float32"),
    "raises": ("rank_failed", 1, "rank 1 *raised ValueError: bad batch"),
    "crashes": ("rank_failed", 1, "rank 1 *died of SIGSEGV"),
    "both_receive": ("deadlock", 1, "rank 0 waits for rank 1 in recv #1*rank 1 waits for rank 0"),
    "uneven_ddp": ("missing_rank", 1, "rank 1 never reached all_reduce #"),
    "in_finally": ("rank_failed", 1, "rank 1 raised KeyError: 'lr'"),
    "tags": ("deadlock", 1, "send #1 with tag 1*recv #1 with tag 2"),
    "never_joins": ("missing_rank", 1, "rank 1 never reached init_process_group"),
}

TORCH_VERSION = tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))
NEW_IN_2_16 = ["gather_root", "nccl2_recorder"] if TORCH_VERSION >= (2, 16) else []
needs_2_16 = pytest.mark.skipif(not NEW_IN_2_16, reason="needs torch 2.16")


@pytest.fixture(scope="module")
def ranks(new_project):
    project = new_project()
    project.environ["GLOO_SOCKET_IFNAME"] = "lo"
    project.write("train.py", TRAIN)
    project.write("test_a.py", TESTS.format(names=[*FAULTS, "fine", "wrong_sum", "killed", *NEW_IN_2_16]))
    return project


@pytest.fixture(scope="module")
def run(ranks):
    return ranks.run("--gpudebug=distributed", "--gpudebug-dir=mode", report="mode")


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_between_ranks_names_the_rank_and_the_line(ranks, run, name):
    entry, (subsystem, rank, words) = run[f"test_forked[{name}]"], FAULTS[name]
    pytest.LineMatcher([entry["summary"]]).fnmatch_lines([f"*{words}*"])
    culprit = entry["culprit"]
    assert (culprit["rank"], culprit["file"], culprit["line"]) == (rank, "train.py", ranks.line("train.py", name))
    # A rank may be ended for its peer's failure before it has come to wait.
    if subsystem != "rank_failed" or "never reached" in entry["summary"]:
        assert (entry["cause"], culprit["subsystem"]) == ("collective", subsystem)


def test_each_rank_leaves_its_stacks_calls_and_flight_record(ranks, run):
    name = "test_forked[missing]"
    assert f"rank 1 was at train.py:{ranks.line('train.py', 'sleeps')}" in "\n".join(run[name]["notes"])
    for rank, calls in enumerate((7, 6)):
        assert "in missing" in run.evidence(name, f"rank{rank}-stacks.txt").read_text()
        assert len(run.evidence(name, f"rank{rank}-collectives.txt").read_text().splitlines()) == calls
        flight = json.loads(run.evidence(name, f"rank{rank}-flight.json").read_text())
        assert sum(entry["profiling_name"] == "gloo:all_reduce" for entry in flight["entries"]) >= 6
    assert ranks.survivors() == []


@needs_2_16
def test_a_gather_into_one_tensor_is_logged(ranks, run):
    culprit = run["test_forked[gather_root]"]["culprit"]
    expected = ("root_mismatch", "gather_into_tensor", ranks.line("train.py", "gather_root"))
    assert (culprit["subsystem"], culprit["op"], culprit["line"]) == expected


@needs_2_16
def test_the_nccl_flight_record_comes_from_the_recorder_of_nccl2(run):
    # The first rank that raises ends the other.
    [path, *_] = run.evidence("test_forked[nccl2_recorder]", "").glob("rank?-nccl-flight.json")
    assert [entry["profiling_name"] for entry in json.loads(path.read_text())["entries"]] == ["nccl2:all_reduce"]


def test_ranks_in_new_interpreters_are_followed(ranks, run):
    assert run["test_spawned"]["culprit"]["line"] == ranks.line("train.py", "dtype")
    assert run["test_torchrun"]["culprit"]["line"] == ranks.line("train.py", "other_op")


def test_ranks_that_agree_are_not_blamed_on_a_collective(ranks, run):
    assert "test_forked[fine]" not in {entry["nodeid"].partition("::")[2] for entry in run.record["tests"]}
    entry = run["test_forked[wrong_sum]"]
    assert (entry["cause"], entry["culprit"]["line"]) == ("inconclusive", ranks.line("train.py", "wrong_sum"))


def test_calls_that_are_refused_faked_or_given_up_on_are_no_cause(run):
    assert ("test_odd[passes]" in run.failed, run["test_odd[fails]"]["cause"]) == (False, "inconclusive")


def test_a_killed_rank_is_named(run):
    assert run["test_forked[killed]"]["summary"].startswith("rank 1 ended without a word")


def test_auto_finds_the_same_in_one_rerun(ranks):
    ranks.write("test_b.py", ranks.read("test_a.py").replace('"distributed", ', ""))
    run = ranks.run("test_b.py", "--gpudebug=auto", "-k", "missing or other_op or spawned")
    for name, marker in (("forked[missing]", "missing"), ("forked[other_op]", "other_op"), ("spawned", "dtype")):
        entry = run[f"test_{name}"]
        assert (entry["cause"], entry["culprit"]["line"]) == ("collective", ranks.line("train.py", marker))
        assert len(entry["trials"]) == 1
    assert ranks.survivors() == []


def test_no_port_is_opened_but_gloos_own(ranks):
    ranks.write(
        "test_c.py",
        """
        import time, torch.multiprocessing as mp, train
        def wait(rank):
            open(f"waiting{rank}", "w").close()
            time.sleep(600)
        def test_waits(tmp_path):
            train.wait = wait
            mp.start_processes(train.main, (2, tmp_path / "store", "wait"), 2, start_method="fork")
        """,
    )

    def ports(*args):
        process = ranks.start("test_c.py", *args)
        for rank in range(2):
            ranks.wait_for(f"waiting{rank}")
            (ranks.path / f"waiting{rank}").unlink()
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        found = [each.laddr.ip for member in family for each in member.net_connections() if each.status == "LISTEN"]
        os.killpg(process.pid, 9)
        process.communicate()
        return found

    assert ports("--gpudebug=distributed") == ports() != []
