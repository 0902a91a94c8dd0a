"""What each sandbox adds to a trial: python benchmarks/sandboxes.py

The kinds take turns in one process, since the machine's speed drifts by more than they cost. This file is also the
pytest plugin that runs those trials. Exits with 1 if a kind adds more than 20 ms.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import pytest
from run import COMMANDS, timed

WRITER = 'def test_a(): assert not open("output.txt", "a").write("x")'
# For each: the test's source, and the number of other files in the project.
SUITES = {
    "No torch": ("def test_a(): assert 0", 100),
    "One tensor op": ("import torch\ndef test_a(): assert torch.zeros(()).sin() == 1", 100),
    "Writes a file, in a project of 100": (WRITER, 100),
    "The same, in a project of 10,000": (WRITER, 10_000),
}
KINDS = ("none", "namespaces", "landlock", "copy")
ROUND_COUNT, TARGET_MILLISECONDS = 30, 20
cases = []


def pytest_runtest_logreport(report):
    from pytest_gpudebug.run import watcher

    cases.extend(filter(None, [watcher.case_of(report)]))


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session):
    from pytest_gpudebug.execution.sandboxes.spec import SandboxKind, SandboxSettings
    from pytest_gpudebug.settings import SETTINGS
    from pytest_gpudebug.trials import scratch_directory
    from pytest_gpudebug.trials.bench import Bench
    from pytest_gpudebug.trials.lab import Lab
    from pytest_gpudebug.trials.spec import Switches

    stash, runners, seconds = session.config.stash, {}, {kind: [] for kind in KINDS}
    for kind in KINDS:
        stash[SETTINGS] = stash[SETTINGS]._replace(sandbox=SandboxSettings(SandboxKind(kind)))
        lab = Lab(session.config, scratch := scratch_directory.create_directory())
        runners[kind] = lab, Bench(lab, cases[0], cold=False, alone=True), scratch
    for index in range(ROUND_COUNT):
        for kind, (lab, bench, _) in runners.items():
            start_time = time.perf_counter()
            result = bench.run(Switches(repeat=index))
            lab.tidy()
            seconds[kind].append(time.perf_counter() - start_time)
            assert result.failure.signature == cases[0].failure.signature, result
    for lab, _, scratch in runners.values():
        lab.close()
        scratch_directory.remove_tree(scratch)
    Path("seconds.json").write_text(json.dumps(seconds))


def measure_suite(source, file_count):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "test_a.py").write_text(source)
        for index in range(file_count):
            path = Path(directory, "data", str(index // 50), str(index))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("data")
        command = [*COMMANDS["auto"], "--gpudebug-budget=0.001", "-p", "sandboxes", "test_a.py"]
        output = timed(command, Path(directory))[1]
        assert Path(directory, "seconds.json").exists(), output
        return json.loads(Path(directory, "seconds.json").read_text())


def main():
    print("| Failing test | A trial with `none`, ms |", *(f"`{kind}` adds, ms |" for kind in KINDS[1:]))
    print("|---" * (1 + len(KINDS)) + "|")
    largest_cost = 0
    for name, suite in SUITES.items():
        baseline, *others = measure_suite(*suite).values()
        costs = [1000 * statistics.median(a - b for a, b in zip(other, baseline, strict=True)) for other in others]
        print(
            f"| {name} | {1000 * statistics.median(baseline):.0f} |", *(f"{cost:.0f} |" for cost in costs), flush=True
        )
        largest_cost = max(largest_cost, *costs)
    return int(largest_cost > TARGET_MILLISECONDS)


if __name__ == "__main__":
    sys.exit(main())
