"""Prints every figure in the docs: python benchmarks/all.py [NAME ...] [--outside FOLDER] [--snapshots FILE ...]"""

import argparse
import importlib.util
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
UNSEEN = ["--cases", str(HERE / "unseen_cases")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these scripts, such as `models`")
    parser.add_argument("--outside", metavar="FOLDER", help="the checkouts of other projects; left out without it")
    parser.add_argument("--snapshots", nargs="+", default=[], metavar="FILE", help="CUDA snapshots for `memory`")
    args = parser.parse_args()
    if missing := [name for name in ("transformers", "tqdm") if not importlib.util.find_spec(name)]:
        parser.error(f"install {' and '.join(missing)}: users have them, and they change the timings")
    plain = ("models", "overhead", "forking", "modes", "faults", "triage", "page", "commands", "compilers", "order")
    plain += ("reproducers", "sandboxes")
    runs = [["run"], ["run", "--peers", "in-process", *UNSEEN], *([name] for name in plain), ["reproducers", *UNSEEN]]
    runs += [["memory", *args.snapshots], *[["outside", args.outside]] * bool(args.outside)]
    if unknown := set(args.names) - {name for name, *_ in runs}:
        parser.error(f"no benchmark {min(unknown)!r}" + " without --outside" * (min(unknown) == "outside"))
    failed = []
    for name, *words in (run for run in runs if run[0] in args.names or not args.names):
        print(f"\n## {' '.join([name, *words])}\n", flush=True)
        if subprocess.run([sys.executable, HERE / f"{name}.py", *words], check=False).returncode:
            failed.append(name)
    return f"failed or missed a target: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
