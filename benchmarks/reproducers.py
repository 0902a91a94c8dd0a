"""Runs failing tests under --gpudebug=bisect, and then each reproducer by itself in a new interpreter.

    python benchmarks/reproducers.py
    python benchmarks/reproducers.py --cases benchmarks/unseen_cases --keep reproducers

Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-p", "no:cacheprovider", "--gpudebug=bisect"]
COUNTED, SHOWN = {"inductor", "decomposition"}, {"aot_autograd", "backend"}
LEAST_SHARE, MOST_OPS = 0.8, 5


def run(command, folder):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")


def measure(case, folder, alone):
    """The script is run in `alone`, where nothing of the project can be imported."""
    shutil.rmtree(folder / "gpudebug-report", ignore_errors=True)
    seconds = re.search(r"gpudebug: reducing .* ([\d.]+)s", run([*PYTEST, case["file"]], folder).stdout)
    report = folder / "gpudebug-report" / "report.json"
    tests = json.loads(report.read_text())["tests"] if report.exists() else []
    row = {"case": case, "fails": False, "ops": None, "seconds": seconds and float(seconds[1]), "note": "did not fail"}
    for entry in tests[:1]:
        row["note"] = next((note for note in entry["notes"] if note.startswith("no standalone")), entry["cause"])
        if facts := entry["facts"].get("reproducer"):
            shutil.copytree(report.parent / entry["evidence"], alone, dirs_exist_ok=True)
            script = [sys.executable, "-I", facts["script"]]
            # A script that fails on every backend shows nothing.
            row |= {
                **facts,
                "fails": bool(run(script, alone).returncode) and not run([*script, "eager"], alone).returncode,
            }
    return row


def print_row(row):
    ops = f"{row['ops_before']} | {row['ops']}" if row["ops"] is not None else "- | -"
    fails = "yes" if row["fails"] else f"no ({row['note']})"
    print(
        f"| {row['case']['file']} | {row['case']['cause'][0]} | {fails} | {ops} | {row['seconds'] or '-'} |", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=Path, default=HERE / "cases", help="a folder with truth.json")
    parser.add_argument("--keep", type=Path, help="a folder for the reproducers")
    parser.add_argument("-k", default="", metavar="PATTERN", help="only the cases with this in their name")
    args = parser.parse_args()
    cases = json.loads((args.cases / "truth.json").read_text())
    cases = [case for case in cases if re.search(args.k, case["file"]) and (COUNTED | SHOWN) & set(case["cause"])]
    if not cases:
        parser.error(f"no compiler fault has {args.k!r} in its name")
    print("| Case | Cause | Fails alone | Ops before | Ops after | Seconds to reduce |\n" + "|---" * 6 + "|")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(Path(scratch, "cache")))
        folder = shutil.copytree(args.cases, Path(scratch, "cases"))
        for case in cases:
            rows.append(measure(case, folder, (args.keep or Path(scratch)) / Path(case["file"]).stem))
            print_row(rows[-1])
    counted = [row for row in rows if COUNTED & set(row["case"]["cause"])] or rows
    good = [row for row in counted if row["fails"]]
    print(f"\nfail alone: {len(good)} of {len(counted)} (target {LEAST_SHARE:.0%} of Inductor and decomposition cases)")
    if not good:
        return 1
    ops = statistics.median(row["ops"] for row in good)
    print(f"median ops: {ops:g} (target {MOST_OPS})")
    print(f"median seconds to reduce: {statistics.median(row['seconds'] for row in good):.1f}")
    return 0 if len(good) >= LEAST_SHARE * len(counted) and ops <= MOST_OPS else 1


if __name__ == "__main__":
    sys.exit(main())
