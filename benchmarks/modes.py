"""What each mode adds to a passing test: python benchmarks/modes.py"""

import subprocess
import sys
import tempfile
from pathlib import Path

MARKS = {
    "none": "",
    "auto": '"auto"',
    "deterministic": '"deterministic"',
    "blocking": '"blocking"',
    "nan": '"nan"',
    "compile": '"compile"',
    "profile": '"profile"',
    "native": '"native"',
    "distributed": '"distributed"',
    "switches": "warn_always=True",
}
HEADER = """import pytest, torch
device = "cuda" if torch.cuda.is_available() else "cpu"
def train(width, rows, steps, wrap=lambda model: model):
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(width, width), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers).to(device)
    optimizer, x, call = torch.optim.SGD(model.parameters(), 0.01), torch.randn(rows, width).to(device), wrap(model)
    for _ in range(steps):
        optimizer.zero_grad()
        call(x).square().mean().backward()
        optimizer.step()
    assert call(x).isfinite().all()
"""
# Each is a test's body and how many such tests to time.
WORK = {
    "One op": ("torch.ones(8, device=device).sum().item()", 100),
    "20 small training steps": ("train(16, 8, 20)", 20),
    "5 large training steps": ("train(1024, 512, 5)", 8),
    "Compiles, on a warm cache": ("torch.compiler.reset(); train(64, 8, 2, torch.compile)", 8),
}
# From one test's end to the next one's, so that a clean process and the filing of evidence count too.
CONFTEST = """import os, statistics, time
ends = []
def pytest_runtest_logfinish(): ends.append(time.perf_counter())
def pytest_terminal_summary(): print("\\nSECONDS", statistics.median(b - a for a, b in zip(ends[1:], ends[2:])))
"""


def seconds(body, count, mark, *args, fixture=""):
    with tempfile.TemporaryDirectory() as folder:
        marker = f"@pytest.mark.gpudebug({mark})\n" * bool(mark)
        test = f"{marker}@pytest.mark.parametrize('n', range({count + 2}))\ndef test_a(n, {fixture}): {body}\n"
        Path(folder, "test_a.py").write_text(HEADER + test)
        Path(folder, "conftest.py").write_text(CONFTEST)
        command = [sys.executable, "-m", "pytest", "-q", *args]
        output = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
    return float(output.partition("SECONDS")[2].split()[0])


def main():
    print(f"| Mode | {' | '.join(f'{name}, ms' for name in WORK)} |\n{'|---' * (len(WORK) + 1)}|")
    ways = {**{name: (mark,) for name, mark in MARKS.items()}, "blocking, for the run": ("", "--gpudebug=blocking")}
    for name in sys.argv[1:] or ways:
        times = [1000 * seconds(*work, *ways[name]) for work in WORK.values()]
        print(
            f"| {name} | {' | '.join(f'{each:.1f}' if each < 100 else f'{each:.0f}' for each in times)} |", flush=True
        )


if __name__ == "__main__":
    main()
