"""Many failures, few causes: groups, and which of their members were tested."""

import shutil
import sys
import sysconfig
import venv

import pytest

# The backend builds nothing, so that hundreds of tests stay quick.
LIBRARY = """
    import torch
    def faulty(gm, inputs):
        for node in gm.graph.nodes:
            size = getattr(node.meta.get("example_value"), "shape", [0])[0]
            if node.target is torch.log1p or (node.target, size) in ((torch.erf, 4), (torch.atan, 5)):
                node.target = torch.sin
            elif node.target is torch.cumprod:
                node.target = torch.cumsum
        gm.recompile()
        return gm
    def other(gm, inputs): return faulty(gm, inputs)
    def check(function, size, seed=0, backend=faulty):
        x = torch.rand(size, generator=torch.Generator().manual_seed(seed)) + 1
        torch.testing.assert_close(torch.compile(function, backend=backend, dynamic=False)(x), function(x))
    def loudness(x):
        return torch.log1p(x * 2)  # loudness
    def growth(x):
        return torch.cumprod(x + 1, 0)  # growth
    def elsewhere(x):
        return torch.log1p(x.exp())  # elsewhere
    def both(x):
        y = torch.erf(x * 3)
        return y + torch.atan(x * 3)
    def lookup(name):
        return {}[name]  # lookup
"""
SUITE = """
    import pytest, torch, library
    many = pytest.mark.parametrize
    @many("seed", range(15))
    @many("name, size", [("loudness", 3), ("loudness", 6), ("growth", 3), ("growth", 6)])
    def test_model(name, size, seed): library.check(getattr(library, name), size, seed)
    @many("seed", range(10))
    def test_elsewhere(seed): library.check(library.elsewhere, 3, seed)
    @many("seed", range(4))
    def test_other_backend(seed): library.check(library.loudness, 3, seed, library.other)
    @many("size, seed", [(4, 0), (4, 1), (4, 2), (5, 0), (5, 1)])
    def test_both(size, seed): library.check(library.both, size, seed)
    @many("seed", range(10))
    def test_own_mistake(seed):
        x = torch.rand(3) + 1
        torch.testing.assert_close(torch.compile(library.loudness, backend="eager")(x), x)
    @many("name", "abcdefghij")
    def test_missing(name): library.lookup(name)
    def test_spoils():
        torch.set_default_dtype(torch.float64)
        assert 0
""" + "".join(f"    def test_victim_{n}(): assert torch.ones({n + 1}).element_size() == 4\n" for n in range(12))
# As ssh is called: options, the host, and the command as one word.
SSH = """#!/bin/sh
for last; do :; done
TMPDIR="$PWD/far" exec sh -c "$last"
"""


@pytest.fixture(scope="module")
def triaged(new_project):
    project = new_project()
    project.write("library.py", LIBRARY)
    project.write("test_a.py", SUITE)
    return project, project.run("--gpudebug=auto", "--tb=native")


def names(nodeids):
    return {nodeid.partition("::")[2] for nodeid in nodeids}


def group_of(run, name):
    [group] = [group for group in run.record["groups"] if name in names(group["nodeids"])]
    return group


def test_one_cause_is_one_group_and_a_like_message_joins_nothing(triaged):
    _, run = triaged
    sizes = {
        "test_model[loudness-3-0]": ("backend", 40),
        "test_model[growth-3-0]": ("backend", 30),
        "test_other_backend[0]": ("backend", 4),
        "test_both[4-0]": ("backend", 3),
        "test_both[5-0]": ("backend", 2),
        "test_own_mistake[0]": ("not_compiler", 10),
        "test_missing[a]": ("not_compiler", 10),
        "test_spoils": ("not_compiler", 1),
        "test_victim_0": ("order", 12),
    }
    assert {name: (group_of(run, name)["cause"], len(group_of(run, name)["nodeids"])) for name in sizes} == sizes
    assert len(run.record["groups"]) == len(sizes)


def test_one_member_is_diagnosed_some_are_confirmed_and_the_rest_say_that_they_were_not(triaged):
    _, run = triaged
    group = group_of(run, "test_model[growth-3-0]")
    assert (group["diagnosed"], len(group["confirmed"]) > 0, len(group["matched"]) > 20) == (
        group["nodeids"][:1],
        True,
        True,
    )
    confirmed, matched = (run[min(names(group[basis]))] for basis in ("confirmed", "matched"))
    assert [trial["outcome"] for trial in confirmed["trials"]] == ["fail", "pass", "pass"]
    assert (matched["trials"], matched["confirmed"], matched["like"]) == ([], None, group["nodeids"][0])
    assert matched["notes"][0].startswith("not tested: ")


def test_each_member_has_its_own_line_and_command(triaged):
    project, run = triaged
    lines = {run[f"test_elsewhere[{seed}]"]["culprit"]["line"] for seed in range(10)}
    assert lines == {project.line("library.py", "elsewhere")}
    assert run["test_model[loudness-6-7]"]["culprit"]["line"] == project.line("library.py", "loudness")
    assert "test_model[loudness-6-7]" in run["test_model[loudness-6-7]"]["rerun"]


def test_victims_are_confirmed_together_and_sit_under_the_guilty_test(triaged):
    _, run = triaged
    guilty, victims = group_of(run, "test_spoils"), group_of(run, "test_victim_0")
    groups = run.record["groups"]
    assert (victims["under"], groups.index(victims), len(victims["confirmed"])) == (
        guilty["id"],
        groups.index(guilty) + 1,
        11,
    )
    assert "::test_spoils" in run["test_victim_7"]["rerun"]


def test_the_terminal_has_a_few_lines_for_each_group(triaged):
    _, run = triaged
    summary = run.output.partition(" gpudebug ==")[2].partition("report: ")[0].splitlines()
    expected = [
        "112 failures in 9 groups",
        "test_a.py::test_model* and 39 more",
        "  [[]backend[]] *log1p at library.py:*",
    ]
    expected += [
        "    * | *torch.log1p(x * 2)*",
        "  again: pytest *",
        "  40 tests: 1 diagnosed, * confirmed, * only matched",
    ]
    pytest.LineMatcher(summary).fnmatch_lines(expected, consecutive=True)
    assert len(summary) < 10 * len(run.record["groups"])


def test_look_alikes_are_not_given_the_cause_of_their_kind(project):
    project.write("library.py", LIBRARY)
    project.write(
        "test_a.py",
        """
        import pytest, torch, library
        many = pytest.mark.parametrize("size", range(6, 16))
        @many
        def test_first(size):
            def f(x): return torch.log1p(x) * 9 + torch.cumprod(x, 0) * 0
            library.check(f, size)
        @many
        def test_second(size):
            def f(x): return torch.cumprod(x, 0) + torch.log1p(x) * 0
            library.check(f, size)
        def broken(gm, inputs): raise RuntimeError("no toolchain")
        @pytest.mark.parametrize("op", [torch.sin, torch.erf])
        def test_broken(op): library.check(lambda x: op(x), 3, backend=broken)
        """,
    )
    run = project.run("--gpudebug", "--tb=native")
    ops = [{run[name]["culprit"]["op"] for name in names(group["nodeids"])} for group in run.record["groups"]]
    assert (ops, run["test_second[9]"]["culprit"]["op"]) == ([{"aten.log1p"}, {"aten.cumprod"}, {None}], "aten.cumprod")


def test_a_test_that_kills_the_survey_costs_only_its_own_footprint(project):
    project.write(
        "test_a.py",
        """
        import os, pytest
        @pytest.mark.parametrize("n", range(2))
        def test_dies(n): os.abort()
        @pytest.mark.parametrize("n", range(10))
        def test_fails(n): assert n < 0
        """,
    )
    run = project.run("--gpudebug")
    assert [len(group["nodeids"]) for group in run.record["groups"]] == [10, 2]


def test_another_environment_says_where_the_test_passes_and_how_the_code_differs(project):
    project.write(
        "test_a.py",
        """
        import torch, torch._inductor.config
        torch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = None if "+mended" in torch.__version__ else "accuracy"
        def test_a(): torch.testing.assert_close(torch.compile(torch.relu)(torch.ones(3)), torch.ones(3))
        """,
    )
    # It has neither pytest nor this plugin.
    venv.create(other := project.path / "other")
    packages = sysconfig.get_path("purelib", vars={"base": str(other)})
    project.write(
        f"{packages}/mended.pth",
        f"{sysconfig.get_path('purelib')}\nimport torch; torch.__version__ = type(torch.__version__)('2.99+mended')",
    )
    run = project.run("test_a.py", "--gpudebug", "--gpudebug-python=other", TORCHINDUCTOR_VEC_ISA_OK="1")
    here, there = (run["test_a"]["facts"]["elsewhere"][side]["torch"] for side in ("here", "there"))
    assert (there, f"passes on torch {there}, fails on torch {here}" in run.output) == ("2.99+mended", True)
    changed = [
        line for line in run.evidence("test_a", "generated.diff").read_text().splitlines()[2:] if line[0] in "+-"
    ]
    assert any("+ decltype(tmp0)(1)" in line for line in changed)
    assert len(changed) < 10


def test_a_python_that_is_none_is_refused(project):
    run = project.run("--gpudebug", "--gpudebug-python=nowhere")
    assert (run.status, "'nowhere' is neither a program nor a virtual environment" in run.output) == (4, True)


@pytest.mark.skipif(not shutil.which("sh"), reason="needs a shell")
def test_a_worker_on_another_machine_sends_its_evidence_and_verdicts(project):
    project.write("bin/ssh", SSH)
    project.write("far/kept", "")
    (project.path / "bin/ssh").chmod(0o755)
    project.write(
        "test_a.py",
        """
        import pytest
        def test_kept(gpudebug): gpudebug.attach("note", "from afar"); assert 0
        @pytest.mark.parametrize("n", range(4))
        def test_missing(n): {}[n]  # missing
        """,
    )
    path = f"{project.path / 'bin'}:/usr/bin:/bin"
    run = project.run(
        "--gpudebug", "--dist=load", f"--tx=ssh=far//python={sys.executable}//chdir={project.path}", PATH=path
    )
    assert run.evidence("test_kept", "note.txt").read_text() == "from afar"
    assert [(group["cause"], len(group["nodeids"])) for group in run.record["groups"]] == [
        ("not_compiler", 4),
        ("not_compiler", 1),
    ]
    assert "KeyError" in run.evidence("test_missing[0]", "trial-01.txt").read_text()
    assert "evidence: gpudebug-report/tests/" in run.evidence("test_kept", "verdict.txt").read_text()
    assert not list(project.path.glob("far/gpudebug-*"))


PLANTED = """
    import pytest, torch, torch._inductor.config
    from torch._inductor import decomposition
    import torch.nn.functional as F
    aten, X = torch.ops.aten, torch.linspace(0.5, 2, 4)
    def check(function, **options):
        torch.testing.assert_close(torch.compile(function, options=options)(X), function(X))
    def doubles_erf(graph):
        for node in graph.find_nodes(op="call_function", target=aten.erf.default):
            with graph.inserting_after(node):
                doubled = graph.call_function(aten.add.Tensor, (node, node))
            node.replace_all_uses_with(doubled, lambda user: user is not doubled)
    PASS, LOG1P = {"post_grad_custom_post_pass": doubles_erf}, {"cpp.inject_log1p_bug_TESTING_ONLY": "accuracy"}
    def test_pass_at_one_line(): check(lambda x: x.erf().lgamma(), **PASS)
    def test_pass_at_another(): check(lambda x: F.gelu(x), **PASS)
    def test_lowering(): check(lambda x: x.log1p(), **LOG1P)
    def test_inside_another_op(): check(lambda x: F.logsigmoid(x), **LOG1P)
    def broken(x): raise ArithmeticError("no")
    decomposition.decompositions[aten.sinh.default] = broken
    def test_raises_in_a_pattern():
        from torch._inductor import pattern_matcher
        def traces_a_pattern(graph): pattern_matcher.fwd_only(lambda x: x.sinh(), [torch.empty(2)])
        check(lambda x: x.neg(), post_grad_custom_pre_pass=traces_a_pattern, fallback_random=True)
"""


def test_one_fault_in_inductor_is_one_group_whatever_ops_it_reaches(run_suite):
    _, run = run_suite(PLANTED, "--gpudebug=auto")
    groups = sorted([nodeid.partition("::test_")[2] for nodeid in sorted(g["nodeids"])] for g in run.record["groups"])
    assert groups == [
        ["inside_another_op", "lowering"],
        ["pass_at_another", "pass_at_one_line"],
        ["raises_in_a_pattern"],
    ]
    assert run["test_pass_at_one_line"]["summary"].startswith("A custom pass in Inductor miscompiles aten.erf at")
    inside = run["test_inside_another_op"]["culprit"]
    assert (inside["op"], inside["part"]) == ("aten.log_sigmoid_forward", "aten.log1p")
    raises = run["test_raises_in_a_pattern"]
    assert (raises["cause"], raises["culprit"]["op"]) == ("decomposition", "aten.sinh")
