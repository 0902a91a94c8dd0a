"""How long it takes to name the one test in 200 that spoils a later one: python benchmarks/order.py"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LIBRARY = """import torch
options = {}
scale = torch.compile(lambda x, word: x * len(word), fullgraph=True)
def work():
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256))
    for _ in range(5):
        model(torch.randn(256, 256)).sum().backward()
"""
# What the guilty test does, and what the last test then trips on.
KINDS = {
    "Default dtype": ("torch.set_default_dtype(torch.float64)", "assert torch.ones(1).nbytes == 4"),
    "Inductor config": (
        "torch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = 'accuracy'",
        "assert torch.compile(torch.relu)(-3 * torch.ones(2)).sum() == 0",
    ),
    "Recompile limit": ("[lib.scale(torch.ones(2), word) for word in 'abcdefgh']", "lib.scale(torch.ones(2), 'z')"),
    "A global of the project's": ("lib.options['fast'] = True", "assert not lib.options"),
}
HEADER = "import lib, torch, torch._inductor.config\n"
FILES, TESTS, GUILTY = 10, 20, (3, 7)


def run(folder, *args):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "pytest", "-q", *args], cwd=folder, capture_output=True)
    return time.perf_counter() - began


def main():
    print("| What is left | Found | State named | Plain pytest, s | With `auto`, s |\n|---|---|---|---|---|")
    for kind, (spoil, trip) in KINDS.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "lib.py").write_text(LIBRARY)
            for file in range(FILES):
                tests = (f"def test_{n}(): lib.work(); {spoil * ((file, n) == GUILTY)}\n" for n in range(TESTS))
                Path(folder, f"test_{file}.py").write_text(HEADER + "".join(tests))
            Path(folder, "test_z.py").write_text(f"{HEADER}def test_last(): {trip}\n")
            run(folder)
            plain, auto = run(folder), run(folder, "--gpudebug=auto")
            [entry] = json.loads(Path(folder, "gpudebug-report", "report.json").read_text())["tests"]
        found = "yes" if entry["culprit"]["test"] == "test_{}.py::test_{}".format(*GUILTY) else "NO"
        print(f"| {kind} | {found} | {entry['culprit']['subsystem'] or '-'} | {plain:.1f} | {auto:.1f} |", flush=True)


if __name__ == "__main__":
    main()
