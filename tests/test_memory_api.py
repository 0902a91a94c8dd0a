"""The Python API, in a program that is not a test."""

import json
import sys

PROGRAM = """
    import gc, json, pathlib, sys, weakref
    import torch
    from pytest_gpudebug import memory

    before = torch.ones(1000)
    found = {"supported": [memory.supported(each) for each in (None, "CPU", torch.device("cpu"), "cuda:99", "mps")]}

    def main():
        with memory.recording(max_events=4):
            for _ in range(100):
                cache = {"k": [torch.ones(2000)]}  # cache
            with memory.recording("cpu"):
                index, snapshot = memory.tensor_index("cpu"), memory.snapshot()
            late = torch.ones(3000)
            found["files"] = [path.name for path in memory.capture("out") + memory.write("out", snapshot, index)]
        found["events"] = [event["action"] for event in snapshot["device_traces"][0]]
        found["names"] = sorted([each.name, each.shape, each.dtype, each.size] for each in index.values())
        found["joined"] = memory.attribute(snapshot, index).facts()["cpu"]["holders"]
        alive = weakref.ref(cache["k"][0])
        del cache
        found["is_freed"] = alive() is None

    gc.disable()
    main()
    memory.start()
    recorded = torch.ones(5000)
    memory.stop()
    unrecorded = torch.ones(6000)
    found["sizes"] = [each["total_size"] for each in memory.snapshot()["segments"]]
    found["loaded"] = [name for name in ("pytest", "torch._dynamo") if name in sys.modules]
    pathlib.Path("found.json").write_text(json.dumps(found))
"""


def test_recording_indexing_and_capturing(project):
    project.write("program.py", PROGRAM)
    assert project.shell([sys.executable, "program.py"]).status == 0
    found = json.loads(project.read("found.json"))
    assert found["supported"] == [True, True, True, False, False]
    assert found["names"] == [["__main__.before", [1000], "float32", 4000], ["cache['k'][0]", [2000], "float32", 8000]]
    [joined] = found["joined"]
    assert (joined["name"], joined["line"]) == ("cache['k'][0]", project.line("program.py", "cache"))
    assert found["events"] == ["segment_alloc", "alloc", "free_requested", "free_completed", "segment_free"] * 2
    endings = (".txt", ".html", ".json", "-cpu.pickle")
    assert found["files"] == [stem + ending for stem in ("memory", "memory-2") for ending in endings]
    assert "late (float32[3000], local of main), allocated at" in project.read("out/memory.txt")
    assert "__main__.before" in project.read("out/memory.txt")
    assert (found["is_freed"], found["sizes"], found["loaded"]) == (True, [20_000], [])
    assert (
        "program.py"
        in project.shell([sys.executable, "-m", "pytest_gpudebug", "memory", "out/memory-cpu.pickle"]).output
    )
