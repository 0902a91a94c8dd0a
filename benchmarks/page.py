"""How long the HTML report of a large run takes to build and to open: python benchmarks/page.py

Needs playwright, and chromium on PATH.
"""

import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from pytest_gpudebug.report import groups, page, picture, record, renderings

SIZES = ((10_000, 1_000), (100_000, 10_000))
REPEATS = 3
RUNGS = ("inductor", "aot_eager_decomp_partition", "aot_eager", "eager", "uncompiled")
FAILURE = "AssertionError: Tensor-likes are not close!"
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def nodeid_of(number):
    return f"tests/models/test_family_{number // 100}.py::test_block[float32-{number}]"


def files_of(number, is_head):
    def lines(text, count):
        return "".join(text.format(test=number, line=line) + "\n" for line in range(count)).encode()

    files = {
        "failure.txt": lines("    out_{line} = block(x, scale={test})", 60) + f"E   {FAILURE}\n".encode(),
        "verdict.txt": lines("the verdict of test {test}", 8),
        "mismatch.png": picture.png([[(number + row * column) % 7 / 7 for column in range(16)] for row in range(4)]),
        "mismatch.txt": lines("at [0, {line}]: 0.{test}, expected 0.64", 20),
    }
    of_trials = {
        "graph-0.txt": lines('        mul_{line}: "f32[4, 64]" = torch.mul(x, {test})', 150),
        "generated-0.txt": lines("    auto tmp{line} = at::vec::Vectorized<float>::loadu(in_ptr0 + {test});", 400),
        "trial-01.txt": lines("line {line} of the output of test {test}", 80),
    }
    return files | of_trials if is_head else files


def entry_of(number, head, folder):
    op, line, evidence = f"aten.op{head}", 10 + head % 90, f"tests/test_block-{number}"
    files = files_of(number, number == head)
    (folder / evidence).mkdir(parents=True)
    for name, data in files.items():
        (folder / evidence / name).write_bytes(data)
    trial = {"switches": "as written", "rung": None, "outcome": "fail", "detail": FAILURE, "graphs": 1, "seconds": 0.4}
    source = "    level = torch.log1p(energy)"
    return {
        "nodeid": nodeid_of(number),
        "outcome": "failed",
        "symptom": "assertion",
        "failure": FAILURE,
        "cause": "inductor",
        "summary": f"Inductor miscompiles {op} at model.py:{line} (lowerings)",
        "culprit": {
            "subsystem": "lowerings",
            "op": op,
            "file": "model.py",
            "line": line,
            "test": None,
            "source": source,
        },
        "excerpt": {"file": "model.py", "line": line, "first": line - 6, "lines": [source] * 13},
        "basis": "diagnosed" if number == head else "matched",
        "like": None if number == head else nodeid_of(head),
        "ladder": {rung: "fail" if rung == "inductor" else "pass" for rung in RUNGS},
        "confirmed": "the test passes when only this op falls back to eager",
        "workaround": None,
        "facts": {"mismatches": [{"shape": [4, 64], "count": 252, "largest": 0.337, "worst": [0, 21]}]},
        "notes": ["252 of 256 values differ; worst at [0, 21]: 0.302918226, expected 0.64002037"],
        "trials": [trial] * (12 if number == head else 0),
        "evidence": evidence,
        "artifacts": [f"{evidence}/{name}" for name in files],
        "rerun": f"pytest '{nodeid_of(number)}' --gpudebug=bisect",
    }


def record_of(tests, failures, folder):
    """Half of the failures are in five large groups, and each of the others is a group of its own."""
    entries = [entry_of(n, n % 5 if n < failures // 2 else n, folder) for n in range(failures)]
    results = {nodeid_of(number): "failed" if number < failures else "passed" for number in range(tests)}
    return record.whole(entries, results, {"python": "3.11.7", "torch": "2.13.0"}, {"seconds": 900})


def measure(whole, folder, browser):
    """The seconds to build the report, to see its groups, to find the last test, and to open the last failure."""
    began = time.perf_counter()
    (folder / "report.json").write_text(json.dumps({**whole, "groups": groups.of(whole["tests"])}, indent=1))
    renderings.write(whole, folder)
    seconds = [time.perf_counter() - began]
    tab = browser.new_page()
    steps = (
        (lambda: tab.goto((folder / page.NAME).as_uri()), ".group"),
        (lambda: tab.fill("#search", next(reversed(whole["results"]))), ".found"),
        (lambda: tab.evaluate("to => location.hash = to", page.fragment(whole["tests"][-1]["nodeid"])), ".ladder"),
    )
    for act, selector in steps:
        began = time.perf_counter()
        act()
        tab.wait_for_selector(selector)
        tab.evaluate(PAINTED)
        seconds.append(time.perf_counter() - began)
    tab.close()
    return seconds


def main():
    print("| Tests | Failures | Groups | Page, MiB | Build, s | Usable, s | First search, s | Open a test, s |")
    print("|---|---|---|---|---|---|---|---|")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        for tests, failures in SIZES:
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                whole = record_of(tests, failures, folder)
                runs = [measure(whole, folder, browser) for _ in range(REPEATS)]
                size = (folder / page.NAME).stat().st_size / 2**20
            medians = " | ".join(f"{statistics.median(seconds):.2f}" for seconds in zip(*runs, strict=True))
            print(f"| {tests:,} | {failures:,} | {len(whole['groups']):,} | {size:.1f} | {medians} |", flush=True)


if __name__ == "__main__":
    main()
