"""Runs unchanged failing tests under --gpudebug=auto and beside PyTorch's CompilerBisector.

    python benchmarks/run.py                     # everything: about 25 minutes on 2 cores
    python benchmarks/run.py --peers in-process  # without the bisector's slow command line
    python benchmarks/run.py --peers none --cases benchmarks/unseen_cases

Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-p", "no:cacheprovider"]
PLAIN = [*PYTEST, "-p", "no:gpudebug"]
COMMANDS = {
    "plain": PLAIN,
    "auto": [*PYTEST, "--gpudebug=auto"],
    "in-process": [*PLAIN, "-p", "peer_bisect"],
    "command": [sys.executable, "-m", "torch._inductor.compiler_bisector", "run", *PLAIN],
}
PEERS = {"none": [], "in-process": ["in-process"], "all": ["in-process", "command"]}
# The most that we may add, as a share of what each peer adds.
TARGETS = {"in-process": 0.5, "command": 0.1}


def timed(command, folder, start_from=None):
    """Run in `folder` with a compile cache of its own, which is a copy of `start_from`."""
    cache = folder / "cache"
    if start_from:
        shutil.rmtree(cache, ignore_errors=True)
        shutil.copytree(start_from, cache)
    environ = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(cache), "PYTHONPATH": str(HERE)}
    began = time.monotonic()
    done = subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True, errors="replace")
    return time.monotonic() - began, done


def measure(case, folder, blank_cache, peers):
    """Every contender starts from the cache that one plain run of the test leaves."""
    timed([*PLAIN, case["file"]], folder, blank_cache)
    warm = folder / "warm"
    shutil.rmtree(warm, ignore_errors=True)
    shutil.copytree(folder / "cache", warm)
    shutil.rmtree(folder / "gpudebug-report", ignore_errors=True)
    seconds, died = {}, False
    for name in ("plain", "auto", *peers):
        seconds[name], done = timed([*COMMANDS[name], case["file"]], folder, warm)
        died |= name == "in-process" and "PEER {" not in done.stdout
    report = folder / "gpudebug-report" / "report.json"
    tests = json.loads(report.read_text())["tests"] if report.exists() else []
    added = {name: value - seconds["plain"] for name, value in seconds.items() if name != "plain"}
    return {"case": case, "found": tests[0] if tests else None, "added": added, "peer_died": died}


def grade(row):
    case, found = (
        row["case"],
        row["found"] or {"cause": "did not fail", "culprit": {"op": None, "line": None}},
    )
    culprit = found["culprit"]
    return {
        "cause": found["cause"] in case["cause"],
        "wrong": found["cause"] not in (*case["cause"], "inconclusive", "did not fail"),
        "op": culprit["op"] in case["ops"] if case["ops"] else None,
        "line": culprit["line"] == case["line"] if case["line"] else None,
        "text": (found["cause"], culprit["op"] or "-", str(culprit["line"] or "-")),
    }


def print_row(row):
    marks = grade(row)
    cells = [
        text + " (miss)" * (marks[part] is False)
        for part, text in zip(("cause", "op", "line"), marks["text"], strict=True)
    ]
    times = [f"{row['added'][name]:+.1f}" if name in row["added"] else "-" for name in ("auto", *TARGETS)]
    times[1] = "died" if row["peer_died"] else times[1]
    print(f"| {row['case']['file']} | {' | '.join(cells + times)} |", flush=True)


def print_totals(rows, peers):
    """True if every target is met."""
    grades, met = [grade(row) for row in rows], []
    for part, target in (("cause", 1), ("op", 0.9), ("line", 0.9)):
        marks = [each[part] for each in grades if each[part] is not None]
        print(f"right {part}: {sum(marks)} of {len(marks)} (target {target:.0%})")
        met.append(sum(marks) >= target * len(marks))
    wrong = sum(each["wrong"] for each in grades)
    print(f"wrong causes: {wrong} (target 0)")
    print(f"median seconds added by auto: {statistics.median(row['added']['auto'] for row in rows):.1f}")
    for peer in peers:
        # A peer that dies has no time to compare, so those cases count for neither side.
        timed_rows = [row for row in rows if peer in row["added"] and not (peer == "in-process" and row["peer_died"])]
        if timed_rows:
            ours, theirs = (sum(row["added"][name] for row in timed_rows) for name in ("auto", peer))
            print(
                f"added over {len(timed_rows)} Inductor cases: auto {ours:.1f} s, bisector ({peer}) {theirs:.1f} s, "
                f"ratio {ours / theirs:.3f} (target {TARGETS[peer]})"
            )
            met.append(ours <= TARGETS[peer] * theirs)
    return all(met) and not wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=Path, default=HERE / "cases", help="a folder with truth.json")
    parser.add_argument("--peers", choices=PEERS, default="all")
    parser.add_argument("-k", default="", metavar="WORD", help="only the cases with this in their name")
    parser.add_argument("--sandbox", default="auto", metavar="KIND", help="the sandbox of the trials")
    args = parser.parse_args()
    COMMANDS["auto"].append(f"--gpudebug-sandbox={args.sandbox}")
    cases = [case for case in json.loads((args.cases / "truth.json").read_text()) if args.k in case["file"]]
    if not cases:
        parser.error(f"no case has {args.k!r} in its name")
    with tempfile.TemporaryDirectory() as scratch:
        folder, blank = Path(scratch, "cases"), Path(scratch, "blank")
        shutil.copytree(args.cases, folder)
        blank.mkdir()
        # A machine's first compile probes the CPU and builds a header, whichever tool causes it.
        timed([sys.executable, "-c", "import torch; torch.compile(torch.sin)(torch.ones(3))"], blank)
        print(
            "| Case | Cause | Op | Line | auto, s | Bisector in process, s | Bisector command, s |\n" + "|---" * 7 + "|"
        )
        rows = []
        for case in cases:
            peers = PEERS[args.peers] if case["cause"] == ["inductor"] else []
            rows.append(measure(case, folder, blank / "cache", peers))
            print_row(rows[-1])
    print()
    return 0 if print_totals(rows, PEERS[args.peers]) else 1


if __name__ == "__main__":
    sys.exit(main())
