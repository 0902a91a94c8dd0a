"""Other projects' compile tests: whether outcomes stay the same, and what is made of planted faults.

    python benchmarks/outside.py FOLDER [outcomes] [faults] [kornia tensordict ao einops]

FOLDER holds a checkout of each project under that name. docs/benchmarks.md gives the commits and what they need.
"""

import collections
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).resolve().parent
KORNIA = [f"tests/{name}" for name in ("filters", "color", "enhance", "losses")]
SUITES = {
    "kornia": [*KORNIA, "-k", "dynamo or compile"],
    "tensordict": ["test/compile/test_compile.py"],
    "ao": ["test/test_low_bit_optim.py", "-k", "compile and cpu"],
    "einops": ["einops/tests/test_ops.py", "einops/tests/test_other.py", "-k", "torch_compile"],
}
VARIABLES = {"KORNIA_TEST_OPTIMIZER": "inductor", "EINOPS_TEST_BACKENDS": "torch,numpy"}
WAYS = {"installed": [], "`auto`": ["--gpudebug=auto"], "`memory`": ["--gpudebug=memory"]}
# Each with the tests that it is planted under.
AO, EINOPS = SUITES["ao"], ["einops/tests/test_other.py", "-k", "torch_compile_for_layers"]
FAULTS = [
    ("kornia", "relu", ["tests/losses", "-k", "dynamo and hinge"]),
    ("kornia", "log1p", ["tests/losses", "-k", "dynamo and (cauchy or Binary)"]),
    ("kornia", "decomposition:sqrt", ["tests/losses", "tests/filters", "-k", "dynamo and (charbonnier or TestSobel)"]),
    ("kornia", "pass:exp", ["tests/losses", "-k", "dynamo and (welsch or smooth or TestFocal)"]),
    ("tensordict", "pass:add", ["test/compile/test_compile.py::TestTD", "-k", "None"]),
    ("ao", "pass:index", AO),
    ("ao", "decomposition:sub", [*AO[:2], "4bit and compile and cpu"]),
    ("einops", "pass:amin", EINOPS),
]


def run(project, args, **variables):
    """Each test's outcome, the seconds, and the record if there is one."""
    # tensordict's source tree lacks the compiled part that its wheel has.
    path = [str(HERE), *[str(project)] * (project.name != "tensordict"), os.environ.get("PYTHONPATH", "")]
    environ = {**os.environ, **VARIABLES, **variables, "PYTHONPATH": os.pathsep.join(filter(None, path))}
    with tempfile.TemporaryDirectory() as folder:
        junit, report = Path(folder, "junit.xml"), Path(folder, "report", "report.json")
        ours = [f"--gpudebug-dir={report.parent}"] * ("no:gpudebug" not in args)
        command = [Path(sys.executable).with_name("pytest"), f"--junitxml={junit}", *ours, *args]
        began = time.monotonic()
        subprocess.run(command, cwd=project, env=environ, check=False, capture_output=True)
        outcomes = {
            (test.get("classname"), test.get("name")): [
                each.tag for each in test if each.tag in ("failure", "error", "skipped")
            ]
            for test in ElementTree.parse(junit).iter("testcase")
        }
        return outcomes, time.monotonic() - began, json.loads(report.read_text()) if report.exists() else None


def outcomes(projects):
    ways = {f"{name}{', `-n 2`' * bool(n)}": [*args, *n] for n in ([], ["-n2"]) for name, args in WAYS.items()}
    print(f"| Suite | Plain pytest | {' | '.join(ways)} |\n{'|---' * (len(ways) + 2)}|")
    for project in projects:
        plain, _, _ = run(project, [*SUITES[project.name], "-p", "no:gpudebug"])
        counts = collections.Counter(" ".join(each) or "passed" for each in plain.values())
        cells = [project.name, ", ".join(f"{count} {name}" for name, count in counts.items())]
        for args in ways.values():
            found, seconds, _ = run(project, [*SUITES[project.name], *args])
            others = [name for _, name in plain.keys() | found.keys() if plain.get((_, name)) != found.get((_, name))]
            cells.append(f"{', '.join(others) or 'same'}, {seconds:.0f} s")
        print(f"| {' | '.join(cells)} |", flush=True)


def faults(projects):
    print("| Suite | Fault | Failures | Groups | Cause | Op | Lines | Diagnosis, s |\n" + "|---" * 8 + "|")
    for project in projects:
        for _, plant, args in (each for each in FAULTS if each[0] == project.name):
            _, _, record = run(project, [*args, "-p", "planted", "--gpudebug=auto"], PLANT=plant)
            tests = record["tests"]
            causes, ops = {each["cause"] for each in tests}, {str(each["culprit"]["op"]) for each in tests}
            lines = {f"{Path(each['culprit']['file'] or '').name}:{each['culprit']['line']}" for each in tests}
            found = (", ".join(sorted(each)) for each in (causes, ops, lines))
            cells = [project.name, plant, len(tests), len(record["groups"]), *found, record["run"]["diagnosis_seconds"]]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main(folder, *words):
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    projects = [Path(folder, name).resolve() for name in [name for name in SUITES if name in words] or SUITES]
    for part in [part for part in (outcomes, faults) if part.__name__ in words] or (outcomes, faults):
        part(projects)
        print()


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
