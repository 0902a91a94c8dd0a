"""Models whose weights are too large to copy, and whose graphs are too large to tap whole."""

import pytest

SUITE = """
    import pytest, torch, torch._inductor.config
    from torch import nn
    from torch._inductor.codegen import cpp
    class Layer(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.phase = nn.Parameter(torch.zeros(width))
        def forward(self, x):
            return x + torch.sin(self.phase * 2 + 0.1).mean()  # sin
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.rand(3000, 3000))
            self.layers = nn.Sequential(*(Layer(64 if n == 7 else 1) for n in range(20)))
        def forward(self, x):
            return self.layers(x @ self.table / 3000)
    def gradients(model, call):
        return torch.autograd.grad(call(torch.ones(1, 3000)).square().sum(), list(model.parameters()))
    def test_wrong_in_one_layer(monkeypatch):
        # Only the wide layer is vectorised.
        def cos(x): return f"{x}.sin()"
        monkeypatch.setattr(cpp.CppVecOverrides, "cos", staticmethod(cos))
        model = Model()
        fast = torch.compile(model, options={"fx_graph_cache": False})
        torch.testing.assert_close(gradients(model, fast), gradients(model, model), rtol=1e-2, atol=1e-2)
    def test_rounding():
        layer, x = nn.Linear(3000, 3000), torch.rand(1500, 1)
        def f(x): return (layer.weight[:1500] * x + layer.bias).softmax(0) / 7
        with torch.no_grad():
            torch.testing.assert_close(torch.compile(f)(x), f(x), rtol=0, atol=0)
"""


@pytest.fixture(scope="module")
def large(run_suite):
    return run_suite(SUITE, "--gpudebug=auto")


def test_the_op_line_and_module_are_named_where_one_of_many_layers_is_wrong(large):
    project, run = large
    entry = run["test_wrong_in_one_layer"]
    culprit = entry["culprit"]
    assert (entry["cause"], culprit["op"], culprit["backward"]) == ("inductor", "aten.cos", True)
    assert culprit["line"] == project.line("test_a.py", "sin")
    assert culprit["module"].endswith("layers.7")
    run.lines.fnmatch_lines(["  in the module *layers.7"])
    assert "as written" not in [trial["switches"] for trial in entry["trials"]]


def test_rounding_in_a_huge_result_is_not_a_miscompile(large):
    assert large[1]["test_rounding"]["cause"] == "precision"
