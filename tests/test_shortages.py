"""The reasoning about a GPU that is full, on a recorded snapshot and error, and on trial results given by a rule."""

import dataclasses
import json
from pathlib import Path

import pytest

from pytest_gpudebug.cases import Case
from pytest_gpudebug.diagnosis.ladder import Diagnosis
from pytest_gpudebug.evidence import Gathered
from pytest_gpudebug.failures import Failure
from pytest_gpudebug.memory import Analysis, holders, shortage, snapshots
from pytest_gpudebug.memory.claims import Claims, compute_peak
from pytest_gpudebug.memory.holders import Owner
from pytest_gpudebug.trials.spec import Result

MIB, GIB = 2**20, 2**30
RECORDED = Path(__file__).parent / "recorded"
SNAPSHOT = json.loads((RECORDED / "oom-snapshot.json").read_text())
MESSAGE = json.loads((RECORDED / "faults.json").read_text())["out_of_memory"]["message"]
HERE = [{"filename": "test.py", "line": 7, "name": "test"}]
TEST, EARLIER = (Owner(f"test.py::{name}", holders.Test(f"test.py::{name}", "test.py", name)) for name in ("a", "b"))
OOM = Failure("call", "oom", "OutOfMemoryError")


def state(own=0, left=0, pieces=()):
    """In MiB: one segment, in which a block of 1 MiB follows each free piece."""
    sizes = [(own, TEST), (left, EARLIER), *(each for piece in pieces for each in ((piece, None), (1, TEST)))]
    blocks, owners, address = [], {}, 0
    for size, owner in (each for each in sizes if each[0]):
        blocks.append({"size": size * MIB, "state": "active_allocated" if owner else "inactive", "frames": HERE})
        owners["cuda:0", address] = owner
        address += size * MIB
    return Analysis([[{"address": 0, "total_size": address, "blocks": blocks}]], {}, owners)


def explain(state, request, free, limit=1000, message=""):
    refusal = shortage.Refusal("cuda:0", request * MIB, free * MIB, limit * MIB, HERE)
    return shortage.explain(refusal, state, TEST, message)


def test_the_recorded_shortage_is_the_loops_own_though_other_processes_run():
    found = explain(Analysis([SNAPSHOT]), 16, free=135_000, limit=256, message=MESSAGE)
    assert (found.cause, found.file, found.line) == ("live_tensors", "oom.py", 8)
    assert found.facts["oom"]["suspects"] == []


def test_the_recorded_workspaces_are_known_by_size_where_no_tensor_uses_them():
    from pytest_gpudebug.stacks.torch.memory import cuda

    [holdings] = Analysis([SNAPSHOT], {}, workspaces=cuda.workspace_sizes()).holdings.values()
    found = [each.block for each in holdings if each.use == holders.WORKSPACE]
    assert [(each.size, each.frames[0]["name"]) for each in found] == [(32 * MIB, "forward"), (MIB, "forward")]


@pytest.mark.parametrize(
    ("cause", "given", "asked", "free"),
    [
        ("huge_request", {"own": 10, "left": 800}, 1001, 190),
        ("huge_request", {"own": 300}, 900, 700),
        ("live_tensors", {"own": 990}, 20, 10),
        ("live_tensors", {"own": 960, "left": 30}, 20, 10),
        ("live_tensors", {"own": 900, "pieces": [30] * 3}, 40, 7),
        ("order", {"own": 100, "left": 800}, 200, 100),
        ("fragmentation", {"own": 100, "pieces": [100] * 8}, 300, 92),
        ("inconclusive", {"own": 600, "left": 300}, 200, 100),
        ("inconclusive", {"own": 100}, 200, 100),
        ("inconclusive", {"own": 100}, 200, 900),
    ],
)
def test_a_cause_needs_memory_that_would_have_sufficed_and_that_outweighs_the_tests(cause, given, asked, free):
    assert explain(state(**given), asked, free).cause == cause


@pytest.mark.parametrize("own_line", ["Including non-PyTorch memory, this process", "Process 9"])
def test_other_processes_are_named_from_torchs_message_also_where_nvml_does_not_know_ours(own_line):
    message = MESSAGE.replace("Including non-PyTorch memory, this process", own_line)
    found = explain(state(own=600), 200, free=100, limit=7500, message=message)
    assert (found.cause, found.notes[0]) == ("other_process", "746 MiB: process 650")
    assert sum(found.facts["oom"]["processes"].values()) == 6544 * MIB


def diagnose(seen, alone, expandable=None, environ=()):
    """A trial's result is what the mode sees there, or None for a pass."""

    class Trials:
        overlapped = False

        def run(self, switches):
            if (finding := expandable if switches.variables else alone) is None:
                return Result("passed")
            return Result("failed", OOM, events=[{"event": "evidence", "gathered": Gathered(finding=finding).dump()}])

        def close(self):
            pass

    case = Case("test.py::test", "test.py", "test", "", False, None, dict(environ), ["memory"], traces={"torch": "2"})
    diagnosis = Diagnosis(dataclasses.replace(case, failure=OOM), "/", lambda *args: Trials(), seen=seen)
    diagnosis.run()
    return diagnosis.latest.finding


def test_expandable_segments_are_tried_whenever_the_pieces_would_have_sufficed():
    pieces, full = explain(state(own=900, pieces=[30] * 3), 40, 7), explain(state(own=990), 20, 10)
    helped = diagnose(pieces, pieces, None, {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"})
    assert helped.cause == "fragmentation"
    assert helped.workaround == "PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:64,expandable_segments:True"
    in_vain = diagnose(pieces, pieces, full)
    assert (in_vain.cause, in_vain.workaround) == ("live_tensors", None)
    assert in_vain.notes[-1] == "expandable_segments did not help"
    on_already = diagnose(pieces, pieces, None, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    assert on_already.notes[-1] == "expandable_segments is on already"


def test_a_trial_confirms_or_refutes_what_the_mode_saw_but_not_if_the_run_itself_is_in_its_way():
    doubtful, left = explain(state(own=600, left=300), 200, 100), explain(state(own=100, left=800), 200, 100)
    full = explain(state(own=990), 20, 10)
    crowded = explain(state(own=100), 200, 100, message=MESSAGE)
    assert crowded.cause == "other_process"
    assert (diagnose(doubtful, None).cause, diagnose(doubtful, None).test) == ("order", EARLIER.name)
    assert diagnose(left, full).cause == "live_tensors"
    assert diagnose(left, full).notes[-1].endswith(f"In the run, {left.summary}")
    assert diagnose(full, None).cause == "inconclusive"
    assert (diagnose(left, crowded).cause, diagnose(left, crowded).confirmed) == ("order", None)
    assert diagnose(None, crowded).cause == "inconclusive"
    assert diagnose(crowded, crowded).confirmed == "a clean process finds the device as full"


def gpu(blocks, *events):
    """An event is the address and size of an allocation, or the address of a free."""
    trace = [
        {"action": "alloc", "addr": each[0], "size": each[1]}
        if isinstance(each, tuple)
        else {"action": "free", "addr": each}
        for each in events
    ]
    live = snapshots.of_blocks(snapshots.Block("cuda:0", *each) for each in blocks)
    return snapshots.devices({**live, "device_traces": [trace]})


@pytest.mark.parametrize("events", [[(3, 4)], []], ids=["in the history", "lost from it"])
def test_a_block_that_replaced_another_unseen_is_not_booked_to_a_later_test(events):
    claims, earlier, test = Claims(), Owner("earlier"), Owner("test")
    claims.update(gpu([(1, GIB)], (1, GIB)), earlier, {"cuda:0": 1}, ())
    claims.update(gpu([(2, GIB), (3, 4)], *events), test, {"cuda:0": 1}, ())
    assert ([each.size for each in claims.blocks_of(test)], claims.blocks_of(earlier)) == ([4], [])


def test_the_history_gives_a_tests_own_peak_whatever_it_frees_and_without_the_workspace():
    test = Owner("test")
    devices = gpu([(4, 32)], (1, 300), 1, (2, 20), (3, 30), 2, 3, (4, 32), (2, 25), 2)
    Claims().update(devices, test, {"cuda:0": 4}, [32])
    assert [each.size for each in test.at_peak["cuda:0"]] == [20, 30]


def test_the_recorded_history_gives_the_peak_without_a_reset_of_the_counters():
    [device] = snapshots.devices(SNAPSHOT)
    live_bytes = sum(block.size for block in device.blocks())
    allocation_count = sum(event["action"] == "alloc" for event in device.events)
    temporary = [{"action": each, "addr": 1, "size": GIB} for each in ("alloc", "free_requested", "free_completed")]
    small = [{"action": each, "addr": 1, "size": 4} for each in ("alloc", "free_requested", "free_completed")]
    events = [*device.events, *temporary, *small]
    assert compute_peak(events, 1, live_bytes) == (live_bytes + 4, True)
    assert compute_peak(events, 2, live_bytes) == (live_bytes + GIB, True)
    assert compute_peak(events, allocation_count + 3, live_bytes) == (live_bytes + GIB, False)


def test_the_recorded_history_books_its_last_blocks_to_the_test():
    claims, test = Claims(), Owner("test")
    claims.update(snapshots.devices(SNAPSHOT), test, {"cuda:0": 1}, ())
    assert [(each.size, each.frames[0]["line"]) for each in claims.blocks_of(test)] == [(16 * MIB, 8)]
