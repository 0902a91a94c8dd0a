"""300 failures from three real bugs of torch 2.13, beside one failure of each: python benchmarks/triage.py"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

LIBRARY = """import torch

def row_positions(feat):
    valid = torch.ones(feat.shape, dtype=torch.bool)
    rows = valid.cumsum(0, dtype=torch.float64)
    return feat + rows / 8

def add_votes(tally, district, ballots):
    weight = ballots.clamp(min=0) * 2
    tally = tally.index_put((district.expand(ballots.shape[0]),), weight, accumulate=True)
    return tally / tally.sum()

def mirror(state, rows, fresh):
    state[rows] = fresh
    return state.add_(state.flip(0))
"""
HEADER = """import pytest, torch, library
def check(function, *args):
    fast = torch.compile(function, dynamic=False)
    torch.testing.assert_close(fast(*(each.clone() for each in args)), function(*args))
"""
TEST = """@pytest.mark.parametrize("size", [6, 8, 10, 12])
@pytest.mark.parametrize("seed", range(5))
def test_{name}_{number}(size, seed):
    torch.manual_seed(seed + 10 * {number})
    check(library.{name}, {args})
"""
ARGS = {
    "row_positions": "torch.randn(size, 5)",
    "add_votes": "torch.ones(5), torch.tensor([2]), torch.randint(-1, 4, (1000 * size,)).float()",
    "mirror": "torch.randn(6, size), torch.tensor([0, 4]), torch.randn(2, size)",
}


def run(folder, *args):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "--gpudebug=auto", *args]
    subprocess.run(command, cwd=folder, check=False, capture_output=True)
    return json.loads(Path(folder, "gpudebug-report/report.json").read_text())


def main():
    # An installed package has its bytecode.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "library.py").write_text(LIBRARY)
        for number in range(5):
            tests = (TEST.format(name=name, number=number, args=args) for name, args in ARGS.items())
            Path(folder, f"test_{number}.py").write_text(HEADER + "".join(tests))
        singles = [f"test_0.py::test_{name}_0[0-6]" for name in ARGS]
        # To fill Inductor's cache.
        subprocess.run([sys.executable, "-m", "pytest", "test_0.py"], cwd=folder, check=False, capture_output=True)
        runs = {"One of each cause": run(folder, *singles), "All": run(folder)}
    print("| Run | Failures | Groups | Diagnosed | Confirmed | Matched | Diagnosis, s |\n" + "|---" * 7 + "|")
    for name, record in runs.items():
        counts = [sum(len(each[key]) for each in record["groups"]) for key in ("diagnosed", "confirmed", "matched")]
        cells = [name, len(record["tests"]), len(record["groups"]), *counts, record["run"]["diagnosis_seconds"]]
        print(f"| {' | '.join(map(str, cells))} |")
    print("", *(f"{len(group['nodeids'])}: {group['summary']}" for group in runs["All"]["groups"]), sep="\n")


if __name__ == "__main__":
    main()
