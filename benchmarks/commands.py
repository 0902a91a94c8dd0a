"""The commands on small and large reports, and the fixtures on small and large inputs: python benchmarks/commands.py"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from modes import seconds
from page import record_of

SIZES = ((10, 1), (10_000, 1_000), (100_000, 10_000))
COMMANDS = ("show a", "show a --markdown", "diff a b", "merge a b -o merged", "doctor")
# Each is a test's arguments and body.
FIXTURES = {
    "no fixture": ("", "pass"),
    "`gpudebug.attach`": ("gpudebug", "gpudebug.attach('x', x)"),
    "`gpudebug.snapshot`": ("gpudebug", "gpudebug.snapshot()"),
    "`gpudebug.compare`": ("gpudebug", "gpudebug.compare(torch.sin, x)"),
    "`deterministic_algorithms`": ("deterministic_algorithms", "pass"),
    "`cuda_launch_blocking`": ("cuda_launch_blocking", "pass"),
    "`compile_backend`, for each rung": ("compile_backend", "torch.compile(torch.sin)(x)"),
}


def command_seconds(words, folder):
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "pytest_gpudebug", *words.split()], cwd=folder, capture_output=True)
    assert done.returncode in (0, 1), done.stderr
    return time.perf_counter() - began


def commands():
    columns = []
    for tests, failures in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            for name, count in (("a", failures), ("b", 2 * failures)):
                record = record_of(tests, count, Path(folder, name))
                Path(folder, name, "report.json").write_text(json.dumps(record))
            columns.append([command_seconds(words, folder) for words in COMMANDS])
    print(f"| Command | {' | '.join(f'{tests:,} tests, s' for tests, _ in SIZES)} |\n{'|---' * (len(SIZES) + 1)}|")
    for words, *times in zip(COMMANDS, *columns, strict=True):
        print(f"| `{words}` | {' | '.join(f'{each:.2f}' for each in times)} |")


def fixtures():
    print("| Fixture | 8 values, ms | 4 million values, ms |\n|---|---|---|")
    for name, (fixture, body) in FIXTURES.items():
        times = (seconds(f"x = torch.ones({size}); {body}", 4, "", fixture=fixture) for size in (8, 4_000_000))
        print(f"| {name} | {' | '.join(f'{1000 * each:.1f}' for each in times)} |", flush=True)


if __name__ == "__main__":
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    commands()
    print()
    fixtures()
