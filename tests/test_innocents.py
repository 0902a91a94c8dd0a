"""Failures under torch.compile for which the compiler must not be blamed."""

import pytest

SUITE = """
    import os, unittest
    import numpy as np
    import pytest
    import torch
    import torch._inductor.config
    from torch import nn
    from torch._dynamo.testing import CompileCounter
    from torch.testing import assert_close

    DECOMPOSED = "aot_eager_decomp_partition"

    @pytest.fixture(autouse=True)
    def fresh():
        torch.compiler.reset()

    def values(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(0))

    def test_bfloat16():
        def f(x):
            return (x * x.sigmoid() + x) * x - x * x
        x = values(16, 64).bfloat16()
        assert_close(torch.compile(f)(x), f(x))

    def test_rounding_in_a_decomposition():
        norm, x = nn.LayerNorm(300), values(20, 300)
        assert torch.equal(torch.compile(norm, backend=DECOMPOSED)(x), norm(x))

    def test_rounding_in_dynamos_graph():
        def f(x):
            return x / 3 * 7 if torch.compiler.is_compiling() else x * 7 / 3
        assert_close(torch.compile(f)(values(99)), f(values(99)), atol=0, rtol=0)

    def test_own_comparison():
        f, x = (lambda x: nn.functional.layer_norm(x, (300,))), values(20, 300)
        assert (torch.compile(f, backend=DECOMPOSED)(x) - f(x)).abs().max() < 1e-9

    def test_autocast_gradients():
        torch.manual_seed(0)
        layer, x = nn.Linear(32, 32), values(16, 32)
        def loss():
            with torch.autocast("cpu", torch.bfloat16):
                y = layer(x)
                return (y * y.sigmoid() + y).float().square().mean()
        assert_close(*(torch.autograd.grad(f(), layer.weight) for f in (torch.compile(loss), loss)))

    def test_eager_overflows():
        f, x = (lambda x: x * x / x), torch.full((8,), 300.0).half()
        assert_close(torch.compile(f)(x), f(x))

    def test_a_real_bug_in_bfloat16():
        f, x = (lambda x: (x * x.sigmoid()).abs().log1p()), values(16, 64).bfloat16()
        assert_close(torch.compile(f, options={"cpp.inject_log1p_bug_TESTING_ONLY": "accuracy"})(x), f(x))

    def test_rounding_blown_up():
        step, results = (lambda x: nn.functional.layer_norm(x * x * 9, (300,)).sin()), []
        for f in (torch.compile(step, backend=DECOMPOSED), step):
            x = values(300)
            for _ in range(12):
                x = f(x)
            results.append(x)
        assert_close(*results)

    def test_a_real_bug_that_only_shows_later():
        def reuses_its_output(gm, inputs):
            buffer = torch.empty(99)
            return lambda *args: [buffer.copy_(gm(*[arg.double() for arg in args])[0])]
        f = lambda x: x.sin().cos() * x
        fast = torch.compile(f, backend=reuses_its_output)
        first, second = fast(values(99)), fast(values(99) + 1)
        assert_close(first, f(values(99)))

    def same_seed(f, backend):
        results = []
        for each in (f, torch.compile(f, backend=backend)):
            torch.manual_seed(1), np.random.seed(1)
            results.append(each(values(200)))
        assert_close(*results)

    def noisy(x):
        y = x.sin()
        return y + torch.randn_like(y)  # randn

    def dropped(x):
        return nn.functional.dropout(x.sin(), 0.3)  # dropout

    def numpy_noise(x):
        y = x * 2
        return y + torch.from_numpy(np.random.rand(200))  # numpy

    def test_rng_inductor(): same_seed(noisy, "inductor")
    def test_rng_decomposition(): same_seed(dropped, DECOMPOSED)
    def test_rng_dynamo(): same_seed(numpy_noise, "eager")

    def test_a_real_bug_in_a_random_op():
        def uniform_for_normal(gm, inputs):
            for node in gm.graph.find_nodes(op="call_function", target=torch.randn_like):
                node.target = lambda y: torch.rand_like(y) * 9
            return torch.fx.Interpreter(gm).run
        same_seed(noisy, uniform_for_normal)

    @torch.library.custom_op("mine::pad", mutates_args=())
    def pad(x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, x[:1]])
    pad.register_fake(torch.empty_like)

    def test_wrong_fake_stops_dynamo():
        def f(x):
            y = pad(x)  # pad
            return y + torch.ones(5)
        torch.compile(f, fullgraph=True)(values(4))

    @torch.library.custom_op("mine::clear", mutates_args=())
    def clear(x: torch.Tensor) -> torch.Tensor:
        x.numpy()[:] = 0
        return torch.zeros(())
    clear.register_fake(lambda x: x.new_empty(()))

    def test_undeclared_mutation():
        def f(x):
            y = x + 1
            clear(y)  # clear
            return y
        assert_close(torch.compile(f, backend="aot_eager")(values(4)), f(values(4)))

    @torch.library.custom_op("mine::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2
    double.register_fake(torch.empty_like)

    def test_a_real_bug_beside_a_sound_custom_op():
        f = lambda x: double(x).abs().log1p()
        fast = torch.compile(f, options={"cpp.inject_log1p_bug_TESTING_ONLY": "accuracy"})
        assert_close(fast(values(9)), f(values(9)))

    def test_wrong_formula():
        x = values(9)
        assert_close(torch.compile(lambda x: x.var())(x), x.var(correction=0))

    def test_wrong_shape():
        def f(x):
            return x @ torch.ones(3, 3)  # shapes
        torch.compile(f)(values(2))

    def test_compiles_nothing():
        assert_close(values(3), values(3) + 1)

    def test_counts_graphs():
        counter = CompileCounter()
        f = torch.compile(lambda x: x + 1, backend=counter, dynamic=False)
        f(values(2)), f(values(3))
        assert counter.frame_count == 1

    def test_limits_graphs():
        counter = CompileCounter()
        f = torch.compile(lambda x: x * 5, backend=counter, dynamic=False)
        f(values(2)), f(values(3))
        assert counter.frame_count <= 1

    def test_expects_a_graph_break():
        with pytest.raises(torch._dynamo.exc.Unsupported):
            torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)(values(2))

    def test_expects_a_warning():
        with unittest.TestCase().assertWarns(ResourceWarning):
            torch.compile(lambda x: x + 2, backend="eager")(values(2))

    def test_expects_a_pattern():
        torch.compile(lambda x: x + 3, backend="eager")(values(2))
        fired = torch._dynamo.utils.counters["inductor"]["my_pattern"]
        assert fired == 1

    def test_flaky():
        with open("runs", "a") as runs:
            runs.write("x")
        torch.compile(lambda x: x + 1, backend="aot_eager")(values(2))
        assert os.path.getsize("runs") % 3 == 0

    def test_leaves_a_bad_seed():
        torch.manual_seed(0)

    def test_unseeded():
        assert torch.compile(torch.sin, backend="eager")(torch.rand(())) < 0.4

    def test_leaves_float64():
        torch.set_default_dtype(torch.float64)

    def test_passes_alone():
        assert torch.compile(torch.sin, backend="eager")(torch.ones(2)).dtype == torch.float32
"""


@pytest.fixture(scope="module")
def innocents(new_project):
    project = new_project()
    project.write("test_all.py", SUITE)
    return project, project.run("--gpudebug=auto", "--tb=short", "--gpudebug-writable=runs")


@pytest.mark.parametrize(
    "name",
    [
        "test_bfloat16",
        "test_rounding_in_a_decomposition",
        "test_rounding_in_dynamos_graph",
        "test_own_comparison",
        "test_autocast_gradients",
    ],
)
def test_rounding_is_precision_with_both_errors_and_a_tolerance(innocents, name):
    entry = innocents[1][name]
    assert entry["cause"] == "precision", entry["trials"]
    figures = entry["precision"]
    assert 0 < figures["compiled_error"] < 4 * figures["eager_error"]
    assert 0 < figures["atol"] < 10 * figures["eager_error"]
    assert name == "test_own_comparison" or entry["confirmed"].startswith(
        f"the test passes with atol={figures['atol']:g}"
    )


def test_a_gap_far_beyond_rounding_is_precision_only_if_noise_grows_as_much(innocents):
    assert innocents[1]["test_rounding_blown_up"]["cause"] == "precision"
    assert innocents[1]["test_rounding_blown_up"]["precision"]["atol"] > 1e-4
    assert innocents[1]["test_a_real_bug_that_only_shows_later"]["cause"] == "backend"


def test_an_overflow_that_only_eager_has_is_precision(innocents):
    entry = innocents[1]["test_eager_overflows"]
    assert (entry["cause"], entry["precision"]) == (
        "precision",
        {"compiled_error": 0, "eager_error": None, "atol": None},
    )


@pytest.mark.parametrize(
    ("name", "cause", "marker"),
    [
        ("test_rng_inductor", "rng", "randn"),
        ("test_rng_decomposition", "rng", "dropout"),
        ("test_rng_dynamo", "rng", "numpy"),
        ("test_wrong_fake_stops_dynamo", "custom_op", "pad"),
        ("test_undeclared_mutation", "custom_op", "clear"),
        ("test_wrong_shape", "not_compiler", "shapes"),
        ("test_wrong_formula", "not_compiler", None),
        ("test_compiles_nothing", "not_compiler", None),
        ("test_flaky", "flaky", None),
        ("test_unseeded", "flaky", None),
        ("test_passes_alone", "order", None),
        ("test_counts_graphs", "inconclusive", None),
        ("test_limits_graphs", "inconclusive", None),
        ("test_expects_a_graph_break", "inconclusive", None),
        ("test_expects_a_warning", "inconclusive", None),
        ("test_expects_a_pattern", "inconclusive", None),
    ],
)
def test_other_causes_are_told_apart(innocents, name, cause, marker):
    project, run = innocents
    expected = (cause, marker and project.line("test_all.py", marker))
    assert (run[name]["cause"], run[name]["culprit"]["line"]) == expected, run[name]["trials"]


def test_the_kind_of_each_fault_is_named(innocents):
    run = innocents[1]
    kinds = [
        run[name]["culprit"]["subsystem"]
        for name in ("test_wrong_fake_stops_dynamo", "test_undeclared_mutation", "test_unseeded")
    ]
    assert kinds == ["fake", "schema", "seed"]
    assert "passes alone" in run["test_passes_alone"]["summary"]
    assert "compiles nothing" in run["test_compiles_nothing"]["summary"]


@pytest.mark.parametrize(
    ("name", "cause", "op"),
    [
        ("test_a_real_bug_in_bfloat16", "inductor", "aten.log1p"),
        ("test_a_real_bug_beside_a_sound_custom_op", "inductor", "aten.log1p"),
        ("test_a_real_bug_in_a_random_op", "backend", "aten.randn_like"),
    ],
)
def test_an_innocent_look_does_not_excuse_a_real_bug(innocents, name, cause, op):
    assert (innocents[1][name]["cause"], innocents[1][name]["culprit"]["op"]) == (cause, op)
