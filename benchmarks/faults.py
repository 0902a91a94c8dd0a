"""Surviving faults, and what that costs: python benchmarks/faults.py [seeded] [green] [isolate]

`isolate` also times pytest-forked and pytest-isolated if they are installed.
"""

import collections
import importlib.util
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FAULTS = {
    "SIGSEGV": "ctypes.string_at(0)",
    "SIGABRT": "os.abort()",
    "SIGFPE": "os.kill(os.getpid(), signal.SIGFPE)",
    "SIGKILL": "os.kill(os.getpid(), signal.SIGKILL)",
    "exit status 0": "ctypes.CDLL(None).exit(0)",
    "sleep": "time.sleep(600)",
    "native": "ctypes.PyDLL(None).sleep(600)",
    "deaf": "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()); ctypes.CDLL(None).pause()",
}
SEEDED = """import ctypes, os, signal, time
def note(name):
    if "GPUDEBUG_CACHE" not in os.environ:
        print(name, file=open("ran", "a"), flush=True)
"""
GREEN = """import time, pytest, torch
@pytest.mark.parametrize("n", range({count}))
def test_a(n):
    end = time.perf_counter() + {seconds}
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 64))
    while time.perf_counter() < end:
        model(torch.randn(32, 64)).square().mean().backward()
"""
SMALL = """import pytest, torch
@pytest.mark.parametrize("n", range({count}))
def test_a(n):
    assert torch.ones(8).sum() == 8
"""


def run(folder, *args):
    began = time.perf_counter()
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", *args]
    output = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False).stdout
    return time.perf_counter() - began, output


def counts(output):
    return ", ".join(re.findall(r"\d+ (?:passed|failed|errors?)", output.strip().rpartition("\n")[2]))


def seeded():
    """1,000 tests in 20 files, of which 50 crash or hang."""
    chosen = random.Random(0).sample(range(1000), 50)
    faults = {number: list(FAULTS.values())[turn % len(FAULTS)] for turn, number in enumerate(chosen)}
    print("| Run | Result | Ran exactly once | With a tested line | Seconds |\n|---|---|---|---|---|")
    for args in ([], ["-n2", "--dist=load"], ["-n2", "--dist=loadfile"]):
        with tempfile.TemporaryDirectory() as folder:
            for file in range(20):
                numbers = range(50 * file, 50 * file + 50)
                tests = (f"def test_{n}():\n    note({n})\n    {faults.get(n, 'pass')}\n" for n in numbers)
                Path(folder, f"test_{file:02}.py").write_text(SEEDED + "".join(tests))
            seconds, output = run(folder, "--gpudebug=auto", "--gpudebug-timeout=1", *args)
            ran = collections.Counter(Path(folder, "ran").read_text().split())
            entries = json.loads(Path(folder, "gpudebug-report/report.json").read_text())["tests"]
        lines = sum(
            (entry["culprit"]["source"] or "").strip() == faults.get(int(entry["nodeid"].rpartition("_")[2]))
            for entry in entries
        )
        once = list(ran.values()).count(1)
        print(f"| {' '.join(args) or 'serial'} | {counts(output)} | {once} | {lines} | {seconds:.0f} |", flush=True)


def green():
    """A machine's speed drifts by more than the target in a minute, so each test's body lasts a fixed time."""
    ways = {"off": ["-p", "no:gpudebug"], "auto": ["--gpudebug=auto"]}
    ways["auto with a limit"] = ["--gpudebug=auto", "--gpudebug-timeout=60"]
    print(f"| Passing suite | {' | '.join(f'{name}, s' for name in ways)} |\n|---|---|---|---|")
    for count in (300, 3000):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "test_a.py").write_text(GREEN.format(count=1, seconds=0))
            run(folder, *ways["auto"])
            Path(folder, "test_a.py").write_text(GREEN.format(count=count, seconds=55 / count))
            plain, *others = (run(folder, *args)[0] for args in ways.values())
        cells = [f"{plain:.1f}", *(f"{each:.1f} ({each / plain - 1:+.1%})" for each in others)]
        print(f"| {count} tests | {' | '.join(cells)} |", flush=True)


def isolate():
    """Each figure is the time for one more test."""
    ways = {"isolate": ["--gpudebug=isolate"]}
    ways |= {"pytest-forked": ["--forked"]} if importlib.util.find_spec("pytest_forked") else {}
    ways |= {"pytest-isolated": []} if importlib.util.find_spec("pytest_isolated") else {}
    began = time.perf_counter()
    for _ in range(5):
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
    print(f"A new interpreter that imports torch: {200 * (time.perf_counter() - began):.0f} ms\n")
    print("| Way | 50 tests to a file, ms | 5 to a file, ms | 1 to a file, ms |\n|---|---|---|---|")
    for name, args in ways.items():
        cells = []
        for each in (50, 5, 1)[: 3 if args else 1]:
            times, most = [], 100 if args else 5
            for total in (1, most + 1):
                with tempfile.TemporaryDirectory() as folder:
                    source = SMALL.replace(
                        "def test_a", "@pytest.mark.isolated\ndef test_a" if not args else "def test_a"
                    )
                    for file, first in enumerate(range(0, total, each)):
                        text = source.format(count=min(each, total - first))
                        Path(folder, f"test_{file}.py").write_text(text)
                    seconds, output = run(folder, *args)
                    assert counts(output) == f"{total} passed", output
                    times.append(seconds)
            cells.append(f"{1000 * (times[1] - times[0]) / most:.0f}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    # An installed package has its bytecode.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for part in (seeded, green, isolate):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
            print()
