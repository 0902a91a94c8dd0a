"""The mode `memory` beside stormlog: python benchmarks/memory.py [PART ...] [SNAPSHOT.pickle ...]

The parts are index, evidence, analysis and overhead. The first two need `pip install stormlog==0.4.3`.
"""

import contextlib
import ctypes
import gc
import pickle
import random
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from modes import seconds

from pytest_gpudebug import cli, memory

TRANSFORMER = (
    "m = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer({0}, 8, 4 * {0}, batch_first=True), {1})"
    ".to(device); o = torch.optim.AdamW(m.parameters()); x = torch.randn({2}, 128, {0}, device=device); "
    "[(o.zero_grad(), m(x).square().mean().backward(), o.step()) for _ in range(2)]"
)
CONVOLUTIONS = (
    "m = torch.nn.Sequential(*(each for _ in range(16) for each in (torch.nn.Conv2d(64, 64, 3, padding=1), "
    "torch.nn.BatchNorm2d(64), torch.nn.ReLU()))).to(device); "
    "m(torch.randn(8, 64, 56, 56, device=device)).mean().backward()"
)
# Each is a test's body and how many such tests to time.
WORK = {
    "No tensor": ("pass", 300),
    "One op": ("torch.ones(8, device=device).sum().item()", 300),
    "One op, which leaks": ("globals().setdefault('KEPT', []).append(torch.ones(8, device=device))", 300),
    "20 training steps, 16 wide": ("train(16, 8, 20)", 20),
    "5 training steps, 1024 wide": ("train(1024, 512, 5)", 6),
    "16 convolutions, forward and backward": (CONVOLUTIONS, 5),
    "Transformer, 4 layers of 128": (TRANSFORMER.format(128, 4, 4), 10),
    "Transformer, 6 layers of 512": (TRANSFORMER.format(512, 6, 4), 3),
}


@contextlib.contextmanager
def stormlog():
    """Its CUDA checks are made to accept CPU tensors, at no cost for each tensor."""
    from stormlog import cuda_native_debug as peer

    with (
        mock.patch.object(peer, "_require_cuda_history_support"),
        mock.patch.object(peer, "_resolve_device_index", lambda device: device),
        mock.patch.object(torch.Tensor, "is_cuda", torch.Tensor.is_cpu, create=True),
    ):
        yield peer


def timed(action):
    gc.collect()
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def trained_modules():
    blocks = [torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(10))) for _ in range(1000)]
    model = torch.nn.Sequential(*blocks)
    optimizer = torch.optim.Adam(model.parameters())
    for each in model.parameters():
        each.grad = torch.ones_like(each)
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def with_orphan(count):
    """Our worst case: only C code holds one tensor, so the walk goes through every library before it gives up."""
    orphan = torch.ones(4)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(orphan))
    return [torch.ones(4) for _ in range(count)]


HEAPS = {
    "1,000 tensors in a list": lambda: [torch.ones(4) for _ in range(1000)],
    "100,000 in a list": lambda: [torch.ones(4) for _ in range(100_000)],
    "100,000 in a dict": lambda: {f"t{n}": torch.ones(4) for n in range(100_000)},
    "100,000 in 10,000 layers with Adam": trained_modules,
    "1,000 in a list, and one with no name": lambda: with_orphan(1000),
    "100,000 in a list, and one with no name": lambda: with_orphan(100_000),
}


def index(_):
    print("| Heap | stormlog, s | Ours, s | Times faster |\n|---|---|---|---|")
    for name, make in HEAPS.items():
        kept = make()
        times = []
        for _ in range(5):
            with stormlog() as peer:
                theirs = timed(peer.build_cuda_tensor_attribution_index)
            times.append((theirs, timed(memory.tensor_index)))
        theirs, ours = map(min, zip(*times, strict=True))
        print(f"| {name} | {theirs:.2f} | {ours:.2f} | {theirs / ours:.1f} |", flush=True)
        del kept


def evidence(paths):
    print("| Snapshot | Its size, MB | stormlog, MB | Ours, MB | Share | stormlog, s | Ours, s |\n" + "|---" * 7 + "|")
    with memory.recording("cpu"):
        kept = [torch.ones(4) * 2 for _ in range(20_000)]
        ours = memory.snapshot("cpu")
    for name, snapshot in {**{path.name: memory.load(path) for path in paths}, "20,000 live tensors": ours}.items():
        with tempfile.TemporaryDirectory() as a, tempfile.TemporaryDirectory() as b, stormlog() as peer:
            theirs, mine = peer.build_cuda_tensor_attribution_index(), memory.tensor_index()
            if snapshot is not ours:
                theirs, mine = {}, {}
            write = peer.write_cuda_snapshot_artifacts
            times = (
                timed(lambda: write(Path(a), snapshot, theirs, history_recorded=True, device=0)),  # noqa: B023
                timed(lambda: memory.write(b, snapshot, mine)),  # noqa: B023
            )
            sizes = [sum(file.stat().st_size for file in Path(each).iterdir()) / 1e6 for each in (a, b)]
        figures = [len(pickle.dumps(snapshot)) / 1e6, *sizes, sizes[1] / sizes[0], *times]
        print(f"| {name} | {' | '.join(f'{each:.2f}' for each in figures)} |", flush=True)
    del kept


def synthetic(events):
    """Random allocations and frees from 500 lines, each with its own list of 20 frames, as torch gives them."""
    rng, trace, live = random.Random(0), [], []
    inner = [{"filename": "site-packages/torch/nn/module.py", "line": n, "name": "call"} for n in range(19)]
    lines = [{"filename": "model.py", "line": n, "name": "forward"} for n in range(500)]
    while len(trace) < events:
        if live and rng.random() < 0.48:
            event = live.pop(rng.randrange(max(0, len(live) - 50), len(live)))
            trace += [{**event, "action": each, "frames": []} for each in ("free_requested", "free_completed")]
        else:
            frames = [*inner, rng.choice(lines)]
            event = {"action": "alloc", "addr": len(trace) << 24, "size": rng.randrange(1, 2**24), "frames": frames}
            live.append({**event, "stream": 0, "time_us": len(trace) + 1})
            trace.append(live[-1])
    blocks = ({**each, "state": "active_allocated"} for each in live)
    segments = [{"address": each["addr"], "total_size": each["size"], "blocks": [each]} for each in blocks]
    return {"segments": segments, "device_traces": [trace]}


def analysis(_):
    print("| Events | File, MB | `gpudebug memory --html`, s | Microseconds an event |\n|---|---|---|---|")
    for events in (10_000, 100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "snapshot.pickle")
            file.write_bytes(pickle.dumps(synthetic(events)))
            with contextlib.redirect_stdout(None):
                command = ["memory", str(file), "--html", str(Path(folder, "page.html"))]
                took = min(timed(lambda: cli.main(command)) for _ in range(3))  # noqa: B023
            print(f"| {events:,} | {file.stat().st_size / 1e6:.1f} | {took:.2f} | {1e6 * took / events:.1f} |")


def overhead(_):
    print("| Passing test | Without, ms | The mode adds, ms | Share |\n|---|---|---|---|")
    for name, work in WORK.items():
        # In turns, so that a slow spell of the machine falls on both alike.
        times = [[1000 * seconds(*work, "", *args) for args in ([], ["--gpudebug=memory"])] for _ in range(5)]
        plain, watched = map(min, zip(*times, strict=True))
        print(f"| {name} | {plain:.1f} | {watched - plain:.1f} | {watched / plain - 1:.0%} |", flush=True)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (index, evidence, analysis, overhead)}
    for part in [word for word in sys.argv[1:] if word in parts] or parts:
        parts[part]([Path(word) for word in sys.argv[1:] if word not in parts])
        print()
