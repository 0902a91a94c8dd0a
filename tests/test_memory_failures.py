"""Mode `memory` on tests that fail: the holders, and why memory ran out. A limit on the address space makes it so."""

import json
import pickle
import re
import sys

import pytest

MIB = 2**20

HOLDERS = """
    import pytest, torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(256, 256 * (1 + (n == 3))) for n in range(4))
            self.register_buffer("mask", torch.ones(2**16))

        def forward(self, x, check=False):
            for layer in self.layers:
                x = layer(x).tanh()
            hidden = x.repeat(4, 1)  # hidden
            assert not check, "wrong"
            return x

    @pytest.fixture
    def emptied():
        batch = [torch.ones(2**19)]
        yield batch
        batch.clear()

    def test_body():
        model = Net()
        weights = list(model.parameters())
        optimizer = torch.optim.Adam(weights)
        model(torch.ones(1, 256)).sum().backward()
        optimizer.step()
        model(torch.ones(1024, 256), check=True)

    @pytest.fixture
    def broken(emptied):
        raise ValueError

    def test_setup(broken): pass

    @pytest.fixture
    def broken_later():
        still = torch.ones(2**19)
        yield
        raise ValueError

    def test_teardown(broken_later): pass

    def test_native():
        import ctypes
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(torch.ones(2**19).untyped_storage()))
        assert False

    def test_checkpoint():
        from torch.utils.checkpoint import checkpoint
        def noisy(x):
            print("forward ran")
            return x.exp().exp()
        out = checkpoint(noisy, torch.ones(8, requires_grad=True), use_reentrant=False)
        assert False
"""


@pytest.fixture(scope="module")
def holders(run_suite, workers):
    return run_suite(HOLDERS, "--gpudebug=memory", "--tb=no", "-s", *workers)


def held(run, name):
    return json.loads(run.evidence(name, "memory.json").read_text())["cpu"]


def test_each_tensor_at_a_failure_has_the_name_that_its_owner_would_look_for(holders):
    project, run = holders
    found = {each["name"]: each for each in held(run, "test_body")["holders"]}
    assert (found["hidden"]["scope"], found["hidden"]["shape"]) == ("local of forward", [4096, 512])
    assert found["hidden"]["line"] == project.line("test_a.py", "hidden")
    assert {name: found[name]["role"] for name in found if "layers.3.weight" in name or "mask" in name} == {
        "model.layers.3.weight": "parameter",
        "model.layers.3.weight.grad": "gradient",
        "optimizer.state[model.layers.3.weight]['exp_avg']": "optimizer state",
        "model.mask": "buffer",
    }
    assert any(each["role"] == "saved for backward" for each in found.values())
    assert held(run, "test_body")["unattributed"] == 0
    assert run["test_body"]["notes"][1].startswith("8 MiB: hidden (float32[4096, 512], local of forward), allocated at")
    assert run["test_body"]["trials"] == []


def test_failures_in_set_up_and_teardown_are_seen_before_fixtures_free_anything(holders):
    run = holders[1]
    assert "emptied[0]" in run.evidence("test_setup", "memory.txt").read_text()
    assert "still (float32[524288], local of broken_later)" in run.evidence("test_teardown", "memory.txt").read_text()
    assert run.outcomes == {"failed": 3, "passed": 1, "errors": 2}


def test_what_has_no_holder_is_shown_as_such(holders):
    assert held(holders[1], "test_native")["unattributed"] == 2 * MIB
    assert any("2 MiB: 1 block, not attributed, allocated at" in note for note in holders[1]["test_native"]["notes"])


def test_looking_at_a_graph_does_not_run_its_checkpoints(holders, workers):
    assert holders[1].output.count("forward ran") == (0 if workers else 1)


def test_the_snapshot_is_in_torchs_format(holders):
    from torch.cuda import _memory_viz

    run = holders[1]
    snapshot = pickle.loads(run.evidence("test_body", "memory-cpu.pickle").read_bytes())
    assert f"total_allocated: {_memory_viz.Bytes(held(run, 'test_body')['allocated'])}" in _memory_viz.segsum(snapshot)
    assert "free completed" in _memory_viz.trace(snapshot)


CAPPED = """
    import gc, resource, sys
    import psutil, pytest, torch

    torch.set_num_threads(1)
    ROOM = 1000 * 2**20
    KEPT = []

    def mib(count):
        return torch.empty(count * 2**20, dtype=torch.uint8)  # allocates

    @pytest.fixture(autouse=True, scope="class")
    def cap():
        # Freed later, the last failure's memory would add to the room.
        sys.last_type = sys.last_value = sys.last_traceback = sys.last_exc = None
        gc.collect()
        before = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + ROOM, before[1]))
        yield
        resource.setrlimit(resource.RLIMIT_AS, before)
        KEPT.clear()
"""

SHORTAGES = """
    class TestHuge:
        def test_huge(self):
            torch.ones(2**40)  # huge

    class TestOwn:
        def test_leaves_a_little(self):
            KEPT.append(mib(200))

        def test_own(self):
            batches = []
            try:
                while True:
                    batches.append(mib(64))
            finally:
                batches.clear()

    class TestEarlier:
        def test_leaves_much(self):
            KEPT.append(mib(400))

        def test_victim(self):
            pieces = [mib(100) for _ in range(8)]

    class TestFixture:
        @pytest.fixture(scope="class")
        def big(self):
            return mib(700)

        def test_sets_it_up(self, big):
            pass

        def test_does_not_use_it(self):
            mib(500)

    class TestNumpy:
        def test_array(self):
            import numpy
            array = numpy.empty(800 * 2**20, "uint8")
            mib(400)

    class TestTraceback:
        def test_fails(self):
            big = mib(700)
            KEPT.append(ValueError())
            raise KEPT[-1]

        def test_after_a_failure(self):
            mib(500)

    class TestHandler:
        def test_retries_in_the_handler(self):
            def attempt(size):
                first = mib(size)
                second = mib(size)
            try:
                attempt(700)
            except RuntimeError:
                attempt(400)

    class TestCaught:
        def test_fails_otherwise(self):
            with pytest.raises(RuntimeError):
                mib(2000)
            assert False

        @pytest.mark.gpudebug("off", "memory")
        def test_only_once(self):
            torch.ones(2**40)
"""

linux = pytest.mark.skipif(sys.platform != "linux", reason="it takes a limit on the address space")


@pytest.fixture(scope="module")
def shortages(run_suite):
    return run_suite(CAPPED + SHORTAGES, "--gpudebug=memory")


@linux
def test_one_huge_request(shortages):
    project, run = shortages
    entry = run["test_huge"]
    assert (entry["symptom"], entry["cause"]) == ("oom", "huge_request")
    assert entry["culprit"]["line"] == project.line("test_a.py", "huge")
    assert entry["summary"].startswith("one request for 4 TiB on cpu")


@linux
def test_the_tests_own_tensors_are_seen_before_the_stack_unwinds_and_a_small_leak_is_not_blamed(shortages):
    entry = shortages[1]["test_own"]
    assert (entry["cause"], entry["culprit"]["test"]) == ("live_tensors", None)
    assert entry["confirmed"] == "it runs out alone too, in a clean process"
    assert "batches[0] and 1" in entry["notes"][0]
    assert re.search(r"MiB for test_a.py:\d+ in test_own", shortages[1].evidence("test_own", "memory.txt").read_text())
    assert "no room for 64 MiB" in shortages[1].evidence("test_own", "memory.html").read_text()


@linux
def test_memory_left_by_an_earlier_test_though_the_victim_has_more(shortages):
    project, run = shortages
    entry = run["test_victim"]
    assert (entry["cause"], entry["culprit"]["test"]) == ("order", "test_a.py::TestEarlier::test_leaves_much")
    assert entry["culprit"]["line"] == project.line("test_a.py", "allocates")
    assert entry["notes"][0].startswith("400 MiB: test_a.KEPT[0]")
    assert entry["confirmed"] == "the test passes alone, in a clean process"
    assert project.shell(entry["rerun"]).outcomes == {"passed": 1, "failed": 1}


@linux
def test_memory_that_is_not_the_tests_is_not_called_its_own(shortages):
    fixture, array = shortages[1]["test_does_not_use_it"], shortages[1]["test_array"]
    assert (fixture["cause"], fixture["culprit"]["test"]) == ("order", "test_a.py::TestFixture::test_sets_it_up")
    assert "the fixture big" in fixture["summary"]
    assert array["cause"] == "inconclusive"
    assert "are in use, but not by this process's tensors" in array["summary"]


@linux
def test_a_retained_traceback(shortages):
    earlier, own = shortages[1]["test_after_a_failure"], shortages[1]["test_retries_in_the_handler"]
    assert earlier["cause"] == own["cause"] == "retained_traceback"
    assert (earlier["culprit"]["test"], own["culprit"]["test"]) == ("test_a.py::TestTraceback::test_fails", None)
    assert "big (uint8[734003200], local of test_fails, in a traceback" in earlier["notes"][0]
    assert "leave the `except` block" in " ".join(own["notes"])


@linux
def test_only_a_shortage_that_fails_the_test_is_blamed_and_off_forbids_a_trial(shortages):
    otherwise, once = shortages[1]["test_fails_otherwise"], shortages[1]["test_only_once"]
    assert (otherwise["cause"], otherwise["trials"]) == ("inconclusive", [])
    assert (once["cause"], once["trials"], once["confirmed"]) == ("huge_request", [], None)


@linux
def test_auto_turns_the_mode_on_for_a_shortage(run_suite):
    source = """
    class TestOwn:
        def test_own(self):
            pieces = [mib(100) for _ in range(20)]

    class TestEarlier:
        def test_leaves(self):
            KEPT.append(mib(600))

        def test_victim(self):
            mib(600)
    """
    _, run = run_suite(CAPPED + source, "--gpudebug=auto")
    own, victim = run["test_own"], run["test_victim"]
    assert (own["cause"], len(own["trials"])) == ("live_tensors", 1)
    assert run.evidence("test_own", "memory.html").exists()
    assert (victim["cause"], victim["culprit"]["test"]) == ("order", "test_a.py::TestEarlier::test_leaves")
    assert victim["notes"][0].startswith("600 MiB: test_a.KEPT[0]")
