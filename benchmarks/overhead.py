"""What the plugin costs while tests pass: python benchmarks/overhead.py"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMPILES = "import torch\ndef test_a(): torch.compile(torch.sin)(torch.ones(3))"
TRIVIAL = "import pytest\n@pytest.mark.parametrize('n', range({}))\ndef test_a(n): pass"
# Each is a suite and how often to time it.
SUITES = {
    "1 trivial test": (TRIVIAL.format(1), 30),
    "10,000 trivial tests": (TRIVIAL.format(10_000), 3),
    "10,000 trivial tests, torch loaded": ("import torch\n" + TRIVIAL.format(10_000), 3),
    "1 test that compiles": (COMPILES, 5),
}
WAYS = {"not installed": ["-p", "no:gpudebug"], "installed": [], "auto": ["--gpudebug=auto"]}


def seconds(folder, args):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "pytest", "-q", *args], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - began


def main():
    # An installed package has its bytecode.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print("| Passing suite | Not installed, s | Installed adds, ms | `auto` adds, ms |\n|---|---|---|---|")
    for name, (source, rounds) in SUITES.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "test_a.py").write_text(source)
            seconds(folder, [])
            # In turns, so that a slow spell of the machine falls on all alike.
            times = [[seconds(folder, args) for args in WAYS.values()] for _ in range(rounds)]
        plain, installed, auto = map(min, zip(*times, strict=True))
        print(f"| {name} | {plain:.2f} | {1000 * (installed - plain):.0f} | {1000 * (auto - plain):.0f} |", flush=True)


if __name__ == "__main__":
    main()
