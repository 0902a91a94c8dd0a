"""One wrong op in a model of real size, beside PyTorch's bisector in one process.

python benchmarks/models.py [--no-peer] [ResNet18 GPT2 forward backward]
"""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from run import COMMANDS, HERE, timed

CASES = HERE / "model_cases"
MODULES = {"ResNet18": "blocks.5.gate", "GPT2": "blocks.7.gate"}
OPS = {"forward": "aten.log1p", "backward": "aten.cos"}


def memory_of(process):
    """Of it and all that it started, with each shared page counted once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += each.memory_full_info().pss
    return total


def measure(way, folder, variables):
    """Seconds, peak bytes and output, starting from a copy of the warm cache if there is one."""
    if (folder / "warm").exists():
        shutil.rmtree(folder / "cache")
        shutil.copytree(folder / "warm", folder / "cache")
    environ = {**os.environ, **variables, "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache"), "PYTHONPATH": str(HERE)}
    began, peak = time.monotonic(), 0
    with (folder / "output").open("w") as output:
        process = psutil.Popen(
            [*COMMANDS[way], "test_model.py"], cwd=folder, env=environ, stdout=output, stderr=subprocess.STDOUT
        )
        while process.poll() is None:
            # Looking slows it a little, which the peer is spared.
            peak = max(peak, memory_of(process) if way != "in-process" else 0)
            time.sleep(0.25)
    return time.monotonic() - began, peak, (folder / "output").read_text(errors="replace")


def row(model, fault, blank, with_peer):
    variables = {"MODEL": model, "FAULT": fault}
    line = next(n for n, text in enumerate((CASES / "networks.py").read_text().splitlines(), 1) if f"# {fault}" in text)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(CASES, Path(scratch, "case")))
        shutil.copytree(blank, folder / "cache")
        _, cold_peak, _ = measure("plain", folder, variables)
        shutil.copytree(folder / "cache", folder / "warm")
        plain, own_peak, _ = measure("plain", folder, variables)
        auto, peak, _ = measure("auto", folder, variables)
        [entry] = json.loads((folder / "gpudebug-report/report.json").read_text())["tests"]
        peer, _, output = measure("in-process", folder, variables) if with_peer else (None, None, "")
    found = entry["culprit"]
    right = (found["op"], found["line"]) == (OPS[fault], line) and str(found["module"]).endswith(MODULES[model])
    cells = [f"{model}, {fault}", "yes" if right else f"NO: {entry['summary']}", f"{auto - plain:.1f}"]
    if peer:
        runs = json.loads(output.rpartition("PEER ")[2].splitlines()[0])["runs"]
        cells += [f"{peer - plain:.1f} ({runs} runs)", f"{(peer - plain) / (auto - plain):.1f}"]
    cells += ["-", "-"] * (not peer) + [f"{peak / 2**30:.2f}"]
    cells += [f"{own / 2**30:.2f} ({peak / own:.1f}x)" for own in (cold_peak, own_peak)]
    print(f"| {' | '.join(cells)} |", flush=True)


def main(words):
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    peaks = "Peak with `auto`, GiB | Plain, compiling | Plain, from the cache"
    print(f"| Case | Op, module and line | `auto`, s | Bisector, s | Times faster | {peaks} |\n{'|---' * 8}|")
    with tempfile.TemporaryDirectory() as scratch:
        # A machine's first compile probes the CPU and builds a header, whichever tool causes it.
        timed([sys.executable, "-c", "import torch; torch.compile(torch.sin)(torch.ones(3))"], Path(scratch))
        for case in itertools.product(*([name for name in each if name in words] or each for each in (MODULES, OPS))):
            row(*case, Path(scratch, "cache"), "--no-peer" not in words)


if __name__ == "__main__":
    main(sys.argv[1:])
