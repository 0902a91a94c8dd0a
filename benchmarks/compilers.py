"""What the modes cute and docc cost, and how long docc's faults take to find: python benchmarks/compilers.py"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from modes import CONFTEST

CUTE = """import pytest, cutlass, cutlass.cute as cute
from cutlass.cute.runtime import make_fake_compact_tensor, make_fake_stream
@cute.kernel
def smooth(x: cute.Tensor, steps: cutlass.Constexpr):
    i, _, _ = cute.arch.thread_idx()
    for k in cutlass.range_constexpr(steps):
        x[i + k] = x[i + k + 1] * 0.5 + x[i + k + 2]
@cute.jit
def launch(x: cute.Tensor, steps: cutlass.Constexpr, stream):
    smooth(x, steps).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)
@cute.jit
def on_host(n: cutlass.Int32): cute.printf("%d", n)
def build(steps): cute.compile(launch, make_fake_compact_tensor(cutlass.Float32, (4096,)), steps, make_fake_stream())
@pytest.mark.parametrize("n", range(7))
def test_a(n): {}
"""
CUTE_WORK = {
    "A small kernel": "build(1)",
    "A kernel of 1,000 ops": "build(200)",
    "Four kernels": "[build(steps) for steps in (1, 2, 3, 4)]",
    "20 calls of one function": "[on_host(1) for _ in range(20)]",
}
BY_HAND = {"DEBUG": "1", "KEEP": "all", "COMPILER_OPT": "warnings,remarks", "NO_CACHE": "1"}
DOCC = """import pytest, torch, docc.torch
def model(x, weights):
    for number, weight in enumerate(weights):
        x = torch.tanh(x @ weight) + x
        if number == len(weights) // 2:
            x = {fault}
    return x
@pytest.mark.parametrize("n", range({count}))
@torch.no_grad()
def test_a(n):
    torch.compiler.reset()
    args = torch.randn(4, 16), [torch.randn(16, 16) / 8 for _ in range({layers})]
    args[0][0] = float("nan")
    compiled = torch.compile(model, backend="docc", options={{"target": "openmp"}})
    torch.testing.assert_close(compiled(*args), model(*args), equal_nan=True, atol=1e-3, rtol=1e-3)
"""


def run(source, *args, **variables):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_a.py").write_text(source)
        Path(folder, "conftest.py").write_text(CONFTEST * ("--gpudebug=auto" not in args))
        environ = {"DOCC_BACKEND_COMPILER": "g++", **os.environ, **variables}
        environ |= {"DOCC_TMP": f"{folder}/docc", "CUTE_DSL_CACHE_DIR": f"{folder}/cache"}
        command = [sys.executable, "-m", "pytest", "-q", "--tb=no", *args]
        done = subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True, check=False)
        if "--gpudebug=auto" in args:
            return json.loads(Path(folder, "gpudebug-report/report.json").read_text())
    if done.returncode:
        return "fails"
    return f"{1000 * float(done.stdout.partition('SECONDS')[2].split()[0]):.0f}"


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main():
    # An installed package has its bytecode.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    row("CuTe test", "Plain, ms", "The DSL's variables, ms", "`cute`, ms", "Limits with `keep=none`, ms")
    for name, body in CUTE_WORK.items():
        source, by_hand = CUTE.format(body), {f"CUTE_DSL_{key}": value for key, value in BY_HAND.items()}
        limits = ["--gpudebug-set=max_registers=255", "--gpudebug-set=keep=none"]
        row(name, run(source), run(source, **by_hand), run(source, "--gpudebug=cute"), run(source, *limits))
    row("docc model", "Plain, ms", "`docc`, ms", "Finding `relu`, s", "Finding `cumsum`, s")
    for layers in (2, 30):
        source = DOCC.format(fault="x", count=5, layers=layers)
        cells = [run(source), run(source, "--gpudebug=docc")]
        for op, fault in {"relu": "torch.relu(x)", "cumsum": "torch.cumsum(x, 1)"}.items():
            record = run(DOCC.format(fault=fault, count=1, layers=layers), "--gpudebug=auto")
            is_right = record["tests"][0]["culprit"]["op"] == f"aten.{op}"
            cells.append(f"{record['run']['diagnosis_seconds']:.1f}" + " (missed)" * (not is_right))
        row(f"{3 * layers + 1} ops", *cells)


if __name__ == "__main__":
    main()
