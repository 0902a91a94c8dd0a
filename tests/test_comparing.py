"""Two or more reports: the baseline, diff, merge and git bisect."""

import json
import shutil
import sys
import time
from pathlib import Path

import pytest

from pytest_gpudebug import cli

RELEASED = Path(__file__).parent / "recorded/released-report"
QUICK = ("--gpudebug=auto", "--gpudebug-budget=0.001", "-pno:asyncio")
BEFORE = """
    def test_stays(): assert 0
    def test_mended(): assert 0
    def test_removed(): assert 0
    def test_breaks(): pass
"""
AFTER = """
    def test_stays(): assert 0
    def test_mended(): pass
    def test_breaks(): assert 0
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def record_in(folder):
    return json.loads((folder / "report.json").read_text())


@pytest.fixture
def command(capsys):
    def run(*args):
        capsys.readouterr()
        status = cli.main(list(map(str, args)))
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def edited(tmp_path):
    """A copy of the folder of an earlier release, with other values for some keys."""

    def make(name, **keys):
        shutil.copytree(RELEASED, tmp_path / name)
        (tmp_path / name / "report.json").write_text(json.dumps(record_in(RELEASED) | keys))
        return tmp_path / name

    return make


def entry(**keys):
    return record_in(RELEASED)["tests"][0] | keys


def passing(**facts):
    return [entry(outcome="passed", symptom=None, cause=None, facts=facts)]


def spills(**kernels):
    listed = [{"function": name, "spill_bytes": spilled} for name, spilled in kernels.items()]
    return {"cute": {"builds": [{"arch": "sm_90a", "kernels": listed}]}}


def peak(count, device="cpu"):
    return {"memory": {"device": device, "peak": count, "retained": 0, "holders": []}}


def test_a_baseline_in_the_report_folder_is_compared_with_and_left_as_it_is(project, command):
    project.write("test_a.py", BEFORE + "    def test_dies(): __import__('os').abort()")
    first = project.run(*QUICK, "--gpudebug-baseline=gpudebug-report")
    assert "no baseline: gpudebug-report has no report.json" in first.output
    assert "baseline" not in first.record
    before = contents(first.folder)
    project.write("test_a.py", AFTER)
    args = (*QUICK, "--gpudebug-baseline=gpudebug-report")
    second = project.run(*args, report="gpudebug-report/latest", TORCHINDUCTOR_MAX_AUTOTUNE="1")
    assert before.items() <= contents(first.folder).items()
    assert second.record["baseline"] == {
        "new": ["test_a.py::test_breaks"],
        "fixed": ["test_a.py::test_mended"],
        "unchanged": ["test_a.py::test_stays"],
        "gone": ["test_a.py::test_removed", "test_a.py::test_dies"],
        "growth": [],
        "changes": [{"what": "TORCHINDUCTOR_MAX_AUTOTUNE", "old": None, "new": "1"}],
        "is_regression": True,
    }
    second.lines.fnmatch_lines(
        ["since the baseline, a regression: 1 new, 1 fixed, 1 unchanged, 2 gone", "  new: *breaks"]
    )
    assert "### New: " in project.read("gpudebug-report/latest/summary.md")
    status, output = command("diff", first.folder, second.folder, "--json")
    assert (status, json.loads(output)) == (1, second.record["baseline"])
    assert command("diff", second.folder, second.folder)[0] == 0


def test_a_baseline_needs_no_mode_and_counts_failures_without_a_verdict(project, command):
    project.write("pytest.ini", "[pytest]\ngpudebug_baseline = gpudebug-report/old")
    project.write("test_a.py", "def test_a(): assert 0")
    project.write("test_b.py", "import no_such_module")
    first = project.run(
        "--continue-on-collection-errors", "--gpudebug-dir=gpudebug-report/old", report="gpudebug-report/old"
    )
    assert first.record["results"] == {"test_b.py": "error", "test_a.py::test_a": "failed"}
    assert "test_b.py failed, and has no verdict" in command("show", first.folder)[1]
    project.write("test_a.py", "def test_a(): pass")
    project.write("test_b.py", "def test_b(): pass")
    green = project.run()
    assert (green.status, record_in(first.folder)) == (0, first.record)
    green.lines.fnmatch_lines(["*no regression: 0 new, 2 fixed*", "  fixed: test_b.py", "  fixed: test_a.py::test_a"])
    assert "0 new, 2 fixed" in project.read("gpudebug-report/summary.md")


def test_a_damaged_baseline_is_named_and_changes_no_exit_status(project, edited):
    project.write("test_a.py", "def test_a(): pass")
    run = project.run(*QUICK, f"--gpudebug-baseline={edited('old', results=[])}")
    assert run.status == 0
    run.lines.fnmatch_lines(["gpudebug: error in the baseline*report.json is damaged: results has the wrong type"])


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ({"compile": {"graph_breaks": []}}, {"compile": {"graph_breaks": [{}]}}, "graph breaks: 0 -> 1"),
        ({"compile": {"recompiles": [{}]}}, {"compile": {"recompiles": [{}, {}]}}, "recompiles: 1 -> 2"),
        ({"compile": {"recompiles": [{}]}}, {"compile": {"recompiles": []}}, None),
        ({}, {"compile": {"graph_breaks": [{}]}}, None),
        (peak(2**20), peak(2**21), "peak memory on cpu: 1 MiB -> 2 MiB"),
        (peak(2**30), peak(2**30 + 2**25), None),
        (peak(100), peak(4000), None),
        (peak(2**20), peak(2**30, "cuda:0"), None),
        (spills(a=0, b=64), spills(a=8, b=0), "spills of a on sm_90a: 0 B -> 8 B"),
        (spills(a=0), spills(a=8), "spills of a on sm_90a: 0 B -> 8 B"),
        (spills(a=0), spills(renamed=8), "spills of all kernels on sm_90a: 0 B -> 8 B"),
        (spills(a=None), spills(a=8), None),
    ],
)
def test_growth_in_a_passing_test_is_a_regression_and_noise_is_not(edited, command, old, new, text):
    status, output = command("diff", edited("a", tests=passing(**old)), edited("b", tests=passing(**new)), "--json")
    assert (status, [each["text"] for each in json.loads(output)["growth"]]) == ((1, [text]) if text else (0, []))


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ({"cause": "dynamo"}, "new"),
        ({"culprit": entry()["culprit"] | {"op": "aten.sin"}}, "new"),
        ({"culprit": entry()["culprit"] | {"line": 99}}, "unchanged"),
        ({"cause": "inconclusive"}, "unchanged"),
        ({"cause": "dynamo", "basis": "matched"}, "unchanged"),
        ({"cause": None, "symptom": None, "outcome": "skipped"}, "gone"),
    ],
)
def test_a_failure_is_new_if_its_tested_cause_is(edited, command, keys, kind):
    status, output = command("diff", RELEASED, edited("new", tests=[entry(**keys)]))
    assert status == (kind == "new")
    assert f"  {kind}: {entry()['nodeid']}" in output


def test_only_what_both_runs_recorded_can_have_changed(edited, command):
    now = record_in(RELEASED)["environment"] | {"python": "3.13.0", "torch": "2.13.0", "hardware": {"gpus": ["H100"]}}
    newer = edited("a", environment=now)
    assert command("diff", RELEASED, newer)[1].split("  changed: ")[1:] == ["python: 3.11.7 -> 3.13.0\n"]
    other = edited("b", environment=now | {"hardware": {"gpus": ["B200", "B200"]}})
    assert command("diff", newer, other)[1].split("  changed: ")[1:] == ["gpus: H100 -> B200, B200\n"]


def test_merging_keeps_both_verdicts_of_a_test_and_can_be_repeated(edited, command, tmp_path):
    nodeid, out = entry()["nodeid"], tmp_path / "out"
    first = edited("h100/report", results={nodeid: "failed", "t.py::a": "passed", "t.py::b": "skipped"})
    second = edited(
        "b200/report", tests=[entry(cause="dynamo", summary="another verdict")], results={"t.py::b": "passed"}
    )
    (second / entry()["evidence"] / "failure.txt").write_text("its own")
    before = contents(first) | contents(second)
    assert command("merge", first, second, first, "-o", out)[0] == 0
    assert before == contents(first) | contents(second)
    shutil.rmtree(second)
    merged = record_in(out)
    assert [shard["name"] for shard in merged["shards"]] == ["h100", "b200"]
    assert (merged["run"]["counts"], merged["results"]["t.py::b"]) == ({"failed": 2, "passed": 2}, "passed")
    own = {
        each["shard"]: (out / each["evidence"] / "failure.txt").read_text()
        for each in merged["tests"]
        if each["nodeid"] == nodeid
    }
    assert own["b200"] == "its own" != own["h100"]
    for shown in (command("show", out)[1], (out / "summary.md").read_text(), (out / "index.html").read_text()):
        assert "another verdict" in shown
        assert entry()["summary"] in shown
    assert command("merge", out, edited("h100-again/h100"), "-o", tmp_path / "all")[0] == 0
    again = record_in(tmp_path / "all")
    assert [shard["name"] for shard in again["shards"]] == ["h100", "b200", "h100-2"]
    assert sorted(len(group["nodeids"]) for group in again["groups"]) == [1, 2, 2]
    assert [command("diff", *pair)[0] for pair in ((out, tmp_path / "all"), (RELEASED, out))] == [0, 1]


def test_merging_joins_the_shards_comparisons(edited, command, tmp_path):
    one, two = (each["nodeid"] for each in record_in(RELEASED)["tests"])
    nothing = {"new": [], "fixed": [], "unchanged": [], "growth": [], "changes": [], "is_regression": False}
    first = edited("a", tests=[entry()], baseline=nothing | {"unchanged": [one], "gone": [two, "lost"]})
    second = edited("b", tests=[], results={two: "passed"}, baseline=nothing | {"fixed": [two], "gone": [one, "lost"]})
    command("merge", first, second, "-o", tmp_path / "out")
    assert record_in(tmp_path / "out")["baseline"] == nothing | {"unchanged": [one], "fixed": [two], "gone": ["lost"]}


def test_merging_never_writes_to_an_input_or_copies_from_outside_one(edited, command, tmp_path):
    home = entry()["evidence"]
    source = edited("a", tests=[entry(artifacts=[f"{home}/link.txt", f"{home}/../../../private.txt", "/etc/hostname"])])
    (tmp_path / "private.txt").write_text("private")
    (source / home / "link.txt").symlink_to(tmp_path / "private.txt")
    assert [command("merge", source, "-o", out)[0] for out in (source, source / "out", tmp_path / "out")] == [2, 2, 0]
    [merged] = record_in(tmp_path / "out")["tests"]
    assert (merged["artifacts"], merged["notes"][-1]) == ([], "evidence that the shard's folder did not have: link.txt")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"version": 2, "tests": None}, "format version 2; this release reads 1, so upgrade"),
        ({"tests": [entry(culprit=None)]}, "damaged: tests[0].culprit has the wrong type"),
        ({"tests": [entry(notes=[1])]}, "damaged: tests[0].notes[0] has the wrong type"),
        ({"tests": passing(**peak("much"))}, "damaged: tests[0].facts.memory.peak has the wrong type"),
        ({"shards": [{"name": "a"}]}, "damaged: shards[0].run is missing"),
    ],
)
def test_every_command_names_what_is_wrong_with_a_report(edited, command, tmp_path, keys, words):
    bad = edited("bad", **keys)
    calls = [("show", bad), ("diff", RELEASED, bad), ("merge", bad, "-o", tmp_path / "out"), ("recheck", bad, "x")]
    told = [command(*call) for call in calls]
    assert [(status, words in output) for status, output in told] == [(2, True)] * 3 + [(128, True)]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("limit", ["512 MiB", "8,000,000 JSON objects and arrays"])
def test_every_command_refuses_a_report_past_a_limit(edited, command, tmp_path, limit):
    large = edited("large")
    with (large / "report.json").open("wb") as file:
        if limit == "512 MiB":
            file.truncate(512 * 2**20 + 1)
        else:
            file.write(b"[" + b"{}," * 8_000_000 + b"0]")
    calls = [("show", large), ("diff", RELEASED, large), ("merge", large, "-o", tmp_path / "out")]
    results = [command(*call) for call in (*calls, ("recheck", large, "test"))]
    assert [status for status, _ in results] == [2, 2, 2, 128]
    assert all(output.endswith(f"the limit is {limit}\n") and output.count("\n") == 1 for _, output in results)


@pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit -v")
def test_report_within_the_limits_that_exhausts_memory_is_an_error(project, edited):
    path = edited("large") / "report.json"
    path.write_text(path.read_text()[:-1] + ',"extra":[' + '{"a":[1,2]},' * 2_000_000 + "0]}")
    run = project.shell(f"ulimit -v 300000; gpudebug diff {RELEASED} {path}")
    assert (run.status, run.output) == (2, f"gpudebug: {path} is too large for the available memory\n")


@pytest.mark.parametrize("depth", [5_000, 1_000_000])
def test_deeply_nested_report_is_an_error(edited, command, depth):
    path = edited("deep") / "report.json"
    path.write_text(path.read_text()[:-1] + ',"extra":' + "[" * depth + "]" * depth + "}")
    status, output = command("diff", RELEASED, path)
    assert (status, "damaged" in output, output.count("\n")) == (2, True, 1)


def test_a_released_folder_opens_whole_also_after_a_trip_through_windows(edited, command):
    old = edited("old")
    data = b"\xef\xbb\xbf" + (RELEASED / "report.json").read_bytes().replace(b"\n", b"\r\n")
    (old / "report.json").write_bytes(data)
    shown = [command("show", old, *args)[1] for args in ([], ["--markdown"], ["--rebuild"])]
    shown += [(old / name).read_text() for name in ("summary.md", "index.html")]
    assert all(each["summary"] in text for each in record_in(RELEASED)["tests"] for text in shown)
    assert (old / "report.json").read_bytes() == data


def test_ten_thousand_tests_are_merged_rendered_and_compared_in_seconds(edited, command, tmp_path):
    one = entry(artifacts=[], evidence=None)
    tests = [one | {"nodeid": f"t.py::test[{n}]", "group": str(n % 500)} for n in range(1000)]
    big = edited(
        "big", tests=tests, results={f"t.py::test[{n}]": "passed" if n >= 1000 else "failed" for n in range(10000)}
    )
    began = time.process_time()
    assert (command("merge", big, "-o", tmp_path / "out")[0], command("diff", big, tmp_path / "out")[0]) == (0, 0)
    assert time.process_time() - began < 5


def test_git_bisect_finds_the_commit_of_this_failure_and_skips_another(project):
    def commit(name, body):
        project.write("lib/model.py", "\n" * len(name) + f"# {name}\ndef value(): {body}")
        git = "git -c user.name=a -c user.email=a@example.org -c commit.gpgsign=false"
        return project.shell(f"git add lib && {git} commit -qm {name} && git rev-parse HEAD").output.strip()

    project.write("lib/pytest.ini", "[pytest]")
    project.write("lib/test_a.py", "import model\ndef test_a(): assert model.value() == 1")
    project.write(".gitignore", "__pycache__\nold\ngpudebug-report")
    project.shell("git init -q")
    good = commit("good", "return 1")
    project.shell("cd lib && pytest -pno:asyncio --gpudebug=auto --gpudebug-dir=old")
    other = commit("other", "raise KeyError")
    commit("mended", "return 1")
    guilty, bad = commit("guilty", "return 2"), commit("later-on", "return 3")
    run = project.shell("cd lib && pytest -pno:asyncio --gpudebug=auto --gpudebug-baseline=old", "lib/gpudebug-report")
    recheck = "gpudebug recheck lib/gpudebug-report test_a.py::test_a"
    assert run["test_a"]["bisect"] == f"git bisect start {bad} {good} && git bisect run {recheck}"
    assert run["test_a"]["bisect"] in project.read("lib/gpudebug-report/summary.md")
    assert run["test_a"]["bisect"] in project.shell("gpudebug diff lib/old lib/gpudebug-report").output
    assert (
        f"{guilty} is the first bad commit" in project.shell(run["test_a"]["bisect"], GITHUB_STEP_SUMMARY="step").output
    )
    skipped = project.shell(f"git checkout -q {other} && {recheck}")
    assert (skipped.status, "fails in another way: KeyError" in skipped.output) == (125, True)
    assert (record_in(run.folder), (project.path / "lib/step").exists()) == (run.record, False)


def test_recheck_wants_the_same_cause_and_starts_nothing_but_pytest(project, edited):
    project.write("test_a.py", "def test_a(): raise AssertionError('Tensor-likes are not close!')")
    tests = [
        entry(nodeid="test_a.py::test_a", rerun="pytest test_a.py::test_a -pno:asyncio"),
        entry(rerun="touch made"),
    ]
    report = edited("report", tests=tests)
    run = project.shell(["gpudebug", "recheck", str(report), "test_a.py::test_a"])
    assert (run.status, "fails with another cause: [not_compiler]" in run.output) == (125, True)
    refused = project.shell(["gpudebug", "recheck", str(report), entry()["nodeid"]])
    assert (refused.status, "no pytest command" in refused.output, (project.path / "made").exists()) == (
        128,
        True,
        False,
    )


def test_commands_expand_variables_in_paths(edited, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REPORTS", str(edited("a$b").parent))
    assert command("merge", "a$b", "$REPORTS/a$$b", "-o", "$REPORTS/merged")[0] == 0
    assert (tmp_path / "merged/report.json").is_file()
    for arguments, expected_status in ((["merge", "a$b", "-o", "$UNSET"], 2), (["recheck", "$UNSET", "test"], 128)):
        status, output = command(*arguments)
        assert (status, "the environment variable UNSET, which is not set" in output) == (expected_status, True)


def test_recheck_compares_all_of_a_recorded_message(project, edited, command, monkeypatch):
    monkeypatch.chdir(project.path)
    template = "the operands of this operation do not have the same layout and {difference}: " + "size {size}, " * 60
    project.write("test_a.py", f"def test_a(): raise ValueError({template.format(difference='dtype', size=1024)!r})")
    fields = {"nodeid": "test_a.py::test_a", "rerun": "pytest test_a.py -pno:asyncio", "symptom": "exception"}
    for difference, expected_status in (("dtype", 1), ("device", 125)):
        failure = f"ValueError: {template.format(difference=difference, size=8)[:300]}"
        report = edited(difference, tests=[entry(**fields, cause="inconclusive", failure=failure)])
        assert command("recheck", report, fields["nodeid"])[0] == expected_status
