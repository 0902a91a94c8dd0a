"""What `auto` adds for one trivial failure, and how long a trial takes: python benchmarks/forking.py"""

import json
import statistics
import tempfile
from pathlib import Path

from run import COMMANDS, timed

COMPILES = 'def test_a(): assert torch.compile(torch.sin, backend="eager")(torch.zeros(())) == 1'
SUITES = {
    "No torch": "def test_a(): assert 0",
    "One tensor op": "import torch\ndef test_a(): assert torch.zeros(()).sin() == 1",
    "Compiles one op": f"import torch\n{COMPILES}",
    "The same, and imports transformers' Llama": f"import torch\nfrom transformers import LlamaModel\n{COMPILES}",
}
ROUND_COUNT = 3


def main():
    print("| Failing test | Plain, s | `auto`, s | Trials | Median trial, s |\n|---|---|---|---|---|")
    for name, source in SUITES.items():
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "test_a.py").write_text(source)
            rounds = [
                [timed(COMMANDS[way], Path(directory))[0] for way in ("plain", "auto")] for _ in range(ROUND_COUNT)
            ]
            [entry] = json.loads(Path(directory, "gpudebug-report", "report.json").read_text())["tests"]
        plain_seconds, auto_seconds = map(min, zip(*rounds, strict=True))
        trial_seconds = statistics.median(trial["seconds"] for trial in entry["trials"])
        print(f"| {name} | {plain_seconds:.1f} | {auto_seconds:.1f} | {len(entry['trials'])} | {trial_seconds:.2f} |")


if __name__ == "__main__":
    main()
