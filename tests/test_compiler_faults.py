"""Faults planted in the real compiler, at every stage and through every way of compiling."""

import pytest

SUITE = """
    import copy, ctypes, unittest

    import pytest
    import torch
    import torch._inductor.config
    import torch._inductor.decomposition
    from torch import nn
    from torch._inductor.pattern_matcher import CallFunction, KeywordArg, PatternMatcherPass, register_graph_pattern
    from torch.testing import assert_close

    aten = torch.ops.aten
    torch._inductor.config.cpp.inject_log1p_bug_TESTING_ONLY = "accuracy"
    torch._inductor.decomposition.decompositions[aten.hardswish_backward.default] = lambda grad, x: grad

    @pytest.fixture(autouse=True)
    def fresh():
        torch.compiler.reset()

    def block(x):
        y = x.cumsum(0).abs()
        y = torch.log1p(y)  # log1p
        return y.flip(0) * 2

    decorated = torch.compile(block, fullgraph=True)
    X = torch.arange(8.0)

    class Decorated(unittest.TestCase):
        def test_at_import(self):
            assert_close(decorated(X), block(X))

    @pytest.fixture
    def compiled():
        return torch.compile(block, mode="reduce-overhead")

    def test_in_a_fixture_with_own_stance(compiled):
        with torch.compiler.set_stance("default"):
            assert_close(compiled(X), block(X))

    class Model(nn.Module):
        def forward(self, x):
            x = x.sin()
            torch._dynamo.graph_break()
            return block(x)

    def test_module_with_two_graphs():
        model = Model()
        model.compile(dynamic=True)
        assert_close(model(X), Model()(X))

    def test_in_cond():
        def choose(x):
            return torch.cond(x.sum() > 0, block, torch.cos, (x,))
        assert_close(torch.compile(choose)(X), choose(X))

    def twice(x):
        a = torch.relu(x - 3)  # first relu
        b = a.cumsum(0) - 5
        return torch.relu(b)

    @pytest.mark.parametrize("bug", ["compile_error", "runtime_error"])
    def test_relu(bug):
        options = {"cpp.inject_relu_bug_TESTING_ONLY": bug}
        assert_close(torch.compile(twice, options=options)(X), twice(X))

    def test_only_torchs_layers():
        model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
        fast = torch.compile(model, options={"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"})
        assert_close(fast(X), model(X))  # the call

    def test_before_dropout():
        def f(x):
            return nn.functional.dropout(block(x), 0.5)
        results = []
        for each in (torch.compile(f), f):
            torch.manual_seed(0)
            results.append(each(X))
        assert_close(*results)

    def sub_to_add(graph):
        for node in graph.find_nodes(op="call_function", target=aten.sub.Tensor):
            node.target = aten.add.Tensor

    def differences(x):
        a = x.softmax(0) - torch.zeros(8).abs()
        b = a.cumsum(0) - x  # the harmful sub
        return b.tanh()

    def test_pass():
        assert_close(torch.compile(differences, options={"post_grad_custom_post_pass": sub_to_add})(X), differences(X))

    patterns = PatternMatcherPass()

    negated_erf = CallFunction(aten.neg.default, CallFunction(aten.erf.default, KeywordArg("x")))

    @register_graph_pattern(negated_erf, pass_dict=patterns)
    def drop_the_sign(match, x):
        match.replace_by_example(torch.erf, [x])

    def test_pattern():
        def f(x):
            y = x.erf()  # erf
            return (-y).cumsum(0)
        assert_close(torch.compile(f, options={"post_grad_custom_pre_pass": patterns.apply})(X), f(X))

    def test_wrong_gradient():
        def f(x):
            h = x.sin() * 3
            h = nn.functional.hardswish(h)  # hardswish
            return h.square().sum()
        x = X.clone().requires_grad_()
        assert_close(torch.autograd.grad(torch.compile(f)(x), x), torch.autograd.grad(f(x), x))

    def test_aot_autograd():
        def f(x):
            y = x.cos() + 2
            y = torch.lgamma(y)  # lgamma
            return y.cumsum(0)
        assert_close(torch.compile(f)(X), f(X))

    # Only tracing goes through the Python dispatcher, so eager keeps the right kernel.
    aten.lgamma.default.py_impl(torch._C.DispatchKey.Autograd)(lambda x: x + 1)

    def sums_to_products(gm, inputs):
        for node in gm.graph.find_nodes(op="call_method", target="logcumsumexp"):
            node.target = "cumprod"
        gm.recompile()
        return gm.forward

    def running(x):
        y = x.erfc() + 1
        y = y.logcumsumexp(0)  # running sum
        return y.flip(0)

    @pytest.mark.parametrize("dynamic", [False, True])
    def test_backend(dynamic):
        assert_close(torch.compile(running, backend=sums_to_products, dynamic=dynamic)(X), running(X))

    def test_backend_beside_cond():
        def f(x):
            return running(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
        assert_close(torch.compile(f, backend=sums_to_products)(X), f(X))

    def test_backend_over_inductor():
        def wrapper(gm, inputs):
            return torch._inductor.compile(gm, inputs)
        assert_close(torch.compile(block, backend=wrapper)(X), block(X))

    def test_backend_crashes():
        def crashes_on_flip(gm, inputs):
            if gm.graph.find_nodes(op="call_method", target="logcumsumexp"):
                return lambda *args: ctypes.string_at(0)
            return gm.forward
        torch.compile(running, backend=crashes_on_flip)(X)

    def test_dynamo_in_a_loop():
        def f(x):
            for i in range(3):
                x = x * 2
                x = x + (torch.compiler.is_compiling() and i == 1)  # parts here
                x = x.sin()
            return x
        assert_close(torch.compile(f, fullgraph=True)(X), f(X))

    SCALE = [2]

    @torch.compiler.assume_constant_result
    def scale():
        return SCALE[0]

    def test_stale_guard():
        def f(x):
            y = x.sin()
            y = y * scale()  # baked in
            return y + 1
        fast = torch.compile(f)
        fast(X)
        SCALE[0] += 1
        assert_close(fast(X), f(X))

    def test_recompile_limit():
        fast = torch.compile(lambda x: x + 1, fullgraph=True, dynamic=False, backend="eager")
        for size in range(2, 14):
            fast(torch.ones(size))  # too often

    def test_graph_break():
        def f(x):
            y = x + 1
            print(y)  # cannot be traced
            return y
        torch.compile(f, fullgraph=True)(X)
"""


@pytest.fixture(scope="module")
def faults(new_project):
    project = new_project()
    project.write("test_faults.py", SUITE)
    return project, project.run("--gpudebug=auto", "--tb=short")


@pytest.mark.parametrize(
    ("name", "cause", "subsystem", "op", "marker"),
    [
        ("test_at_import", "inductor", "lowerings", "aten.log1p", "log1p"),
        ("test_in_a_fixture_with_own_stance", "inductor", "lowerings", "aten.log1p", "log1p"),
        ("test_module_with_two_graphs", "inductor", "lowerings", "aten.log1p", "log1p"),
        ("test_before_dropout", "inductor", "lowerings", "aten.log1p", "log1p"),
        ("test_recompile_limit", "dynamo", "recompile_limit", None, "too often"),
        ("test_in_cond", "inductor", "lowerings", "aten.log1p", "log1p"),
        ("test_backend_over_inductor", "inductor", "lowerings", "aten.log1p", "log1p"),
        ("test_relu[compile_error]", "inductor", "lowerings", "aten.relu", "first relu"),
        ("test_relu[runtime_error]", "inductor", "lowerings", "aten.relu", "first relu"),
        ("test_only_torchs_layers", "inductor", "lowerings", "aten.relu", "the call"),
        ("test_pass", "inductor", "post_grad_passes", "aten.sub", "the harmful sub"),
        ("test_pattern", "inductor", "post_grad_passes", "aten.erf", "erf"),
        ("test_wrong_gradient", "decomposition", "decomposition", "aten.hardswish_backward", "hardswish"),
        ("test_aot_autograd", "aot_autograd", None, "aten.lgamma", "lgamma"),
        ("test_backend[False]", "backend", None, "aten.logcumsumexp", "running sum"),
        ("test_backend[True]", "backend", None, "aten.logcumsumexp", "running sum"),
        ("test_backend_beside_cond", "backend", None, "aten.logcumsumexp", "running sum"),
        ("test_backend_crashes", "backend", None, "aten.logcumsumexp", "running sum"),
        ("test_dynamo_in_a_loop", "dynamo", "tracing", None, "parts here"),
        ("test_stale_guard", "dynamo", "guards", None, "baked in"),
        ("test_graph_break", "dynamo", "graph_break", None, "cannot be traced"),
    ],
    ids=lambda value: value if str(value).startswith("test_") else "",
)
def test_the_cause_op_and_line_are_found_and_confirmed(faults, name, cause, subsystem, op, marker):
    project, run = faults
    entry = run[name]
    culprit = entry["culprit"]
    found = (entry["cause"], culprit["subsystem"], culprit["op"], culprit["file"], culprit["line"])
    assert found == (cause, subsystem, op, "test_faults.py", project.line("test_faults.py", marker)), entry["trials"]
    assert entry["confirmed"].startswith("the test passes")
    assert "backend=" not in entry["workaround"]
    assert entry["ladder"]["uncompiled"] == "pass"


def test_the_verdict_stands_under_the_failure_with_its_source(faults):
    faults[1].lines.fnmatch_lines(
        [
            "*_ Decorated.test_at_import _*",
            "E * AssertionError: Tensor-likes are not close!",
            "gpudebug: [[]inductor[]] Inductor miscompiles aten.log1p at test_faults.py:* (lowerings)",
            "    * |     y = torch.log1p(y)  # log1p",
            "  inductor FAIL   aot_eager_decomp_partition pass   aot_eager pass   eager pass   uncompiled pass",
            "  confirmed: the test passes when only this op falls back to eager",
            "*_ test_in_a_fixture_with_own_stance _*",
        ]
    )


def test_passes_and_patterns_are_named(faults):
    assert "post_grad_custom_post_pass (sub_to_add)" in faults[1]["test_pass"]["summary"]
    assert "pattern drop_the_sign" in faults[1]["test_pattern"]["summary"]


def test_a_wrong_gradient_is_called_one(faults):
    assert faults[1]["test_wrong_gradient"]["culprit"]["backward"] is True
    assert faults[1]["test_at_import"]["culprit"]["backward"] is False


def test_a_third_party_backend_tops_the_ladder(faults):
    assert faults[1]["test_backend[False]"]["ladder"] == {
        "sums_to_products": "fail",
        "eager": "pass",
        "uncompiled": "pass",
    }
    assert list(faults[1]["test_backend_over_inductor"]["ladder"].items())[:3] == [
        ("wrapper", "fail"),
        ("inductor", "fail"),
        ("aot_eager_decomp_partition", "pass"),
    ]


def test_failures_with_one_culprit_form_one_group(faults):
    [group] = [group for group in faults[1].record["groups"] if "log1p" in group["summary"]]
    assert len(group["nodeids"]) == 6


def test_the_evidence_holds_the_graph_and_the_generated_code(faults):
    run = faults[1]
    folder = run.folder / run["test_at_import"]["evidence"]
    assert "torch.log1p" in (folder / "graph-0.txt").read_text()
    assert "cpp_fused" in (folder / "generated-0.txt").read_text()


def test_the_workaround_works_as_printed(faults, new_project):
    project = new_project()
    project.write("test_faults.py", SUITE)
    project.write("conftest.py", faults[1]["test_at_import"]["workaround"].partition("\n")[2])
    run = project.run("-k", "test_at_import", TORCHINDUCTOR_FX_GRAPH_CACHE="0", TORCHINDUCTOR_AUTOGRAD_CACHE="0")
    assert run.outcomes["passed"] == 1


def test_no_process_is_left(faults):
    assert faults[0].survivors() == []
