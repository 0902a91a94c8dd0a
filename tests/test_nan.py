"""Mode `nan`. In the suite, a comment that names a test marks the line that it must be blamed on."""

import shutil
from pathlib import Path

import pytest

from pytest_gpudebug.modes.nan import is_called_for

EAGER = """
    import math, numpy as np, pytest, torch
    import torch.nn.functional as F, torch.utils.checkpoint
    from torch.testing import assert_close
    from torch.testing._internal.two_tensor import TwoTensor

    pytestmark = pytest.mark.gpudebug("nan")
    inf, nan = math.inf, math.nan

    def signed(grad=False):
        return torch.tensor([-1.0, 0.0, 4.0], requires_grad=grad)

    def finite(x):
        return bool(torch.isfinite(x).all())

    def test_after_decoys():
        torch.empty(64).fill_(nan).zero_()
        torch.full((3, 3), -inf).triu(1).softmax(-1)
        torch.tensor([0.0, 1.0]).log().softmax(0)
        y = signed().sqrt().nan_to_num() + signed().sqrt().nansum() - 3
        z = y.log()  # after_decoys
        assert_close(z * 2, torch.ones(3))

    def test_same_tensor():
        first = signed().sqrt()
        second = (first - 1).log()  # same_tensor
        assert finite(torch.where(signed() >= 0, second, 0))

    def test_rows():
        buffer = torch.zeros(2, 3)
        buffer[0] = signed().sqrt()
        buffer[1] = signed().acos()  # rows
        assert not torch.cat([buffer, buffer])[3].isnan().any()

    def test_masked_row():
        scores = torch.ones(2, 2) + torch.tensor([[1.0, 0.0], [0.0, 0.0]]).log()
        weights = scores.softmax(-1)  # masked_row
        assert torch.allclose(weights.sum(-1), torch.ones(2))

    def test_overflow():
        x = torch.full((2, 2), 300.0).half()
        scores = x @ x  # overflow
        weights = scores.masked_fill(torch.eye(2).bool(), -inf).softmax(-1)
        assert weights.sum().item() == pytest.approx(2)

    def test_zero_times_inf():
        bias = (1 - torch.tensor([1.0, 0.0])) * -inf  # zero_times_inf
        assert bias.softmax(0).tolist() == [1, 0]

    def test_expected_inf():
        assert torch.tensor([0.0, 1.0]).log().tolist() == [-inf, 5]

    def test_where_backward():
        x = signed(True)
        root = x.sqrt()  # where_backward
        torch.where(x > 0, root, 0).sum().backward()
        assert finite(x.grad)

    def test_inf_gradient():
        x = torch.zeros(2, requires_grad=True)
        y = x.sqrt()  # inf_gradient
        y.sum().backward()
        torch.nn.utils.clip_grad_norm_([x], 1, error_if_nonfinite=True)

    def test_nan_loss():
        x = signed(True)
        y = (x - 1).sqrt()  # nan_loss
        y.sum().backward()
        assert finite(x.grad)

    @pytest.fixture(scope="module")
    def table():
        return torch.from_numpy(np.array([1, nan]))

    def test_outside(table):
        y = table.float() * 2  # outside
        np.testing.assert_allclose((y + 1).numpy(), [3, 3])

    def test_optimizer():
        weight = torch.nn.Parameter(torch.ones(2))
        optimizer, losses = torch.optim.Adam([weight], eps=0, foreach=True), []
        for _ in range(3):
            optimizer.zero_grad()
            (loss := weight[0] * 2).backward()
            optimizer.step()  # optimizer
            losses.append(weight.sum().item())
        assert all(math.isfinite(each) for each in losses)

    class Head(torch.nn.Module):
        def forward(self, x):
            return x.clone().log_()  # module

    def test_module():
        model = torch.nn.Sequential(torch.nn.Identity(), Head())
        with torch.inference_mode():
            if model(signed()).to(torch.float64).isnan().any():
                raise ValueError("diverged")

    class Root(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.abs()

        @staticmethod
        def backward(context, gradient):
            [x] = context.saved_tensors
            return gradient * x / x.abs()  # function

    def test_function():
        x = signed(True)
        Root.apply(x).sum().backward()
        ok = finite(x.grad)
        assert ok

    @torch.library.custom_op("suite::root", mutates_args=())
    def root(x: torch.Tensor) -> torch.Tensor:
        return x.sqrt()

    def test_custom_op():
        y = root(signed())  # custom_op
        torch.multinomial(y, 1)

    def test_vmap():
        gradient = torch.func.grad(lambda x: x.abs().sqrt())  # vmap
        assert finite(torch.vmap(gradient)(signed()))

    def test_subclass():
        y = TwoTensor(signed(), signed()).log()  # subclass
        assert finite(y.a)

    def test_complex():
        y = torch.zeros(2, dtype=torch.complex64)
        out = torch.div(y, y, out=torch.empty_like(y))  # complex
        assert torch.equal(out, y)

    def test_list():
        values = signed().sqrt().tolist()  # list
        signed().log()
        assert values == [1, 0, 2]

    def test_checkpoint():
        def block(x):
            y = x.abs()
            y.pow_(0.5)  # checkpoint
            return y * 2

        x = signed(True)
        torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False).sum().backward()
        count = x.grad.isnan().sum().item()
        assert count == 0

    def test_view_backward():
        x = signed(True)
        y = x.abs()
        y[1:].sqrt_()  # view_backward
        torch.ones(2)
        y.sum().backward()
        assert finite(x.grad)

    def test_pooled():
        y = signed().sqrt()  # pooled
        assert finite(F.max_pool1d(y[None], 2))

    def test_profiled():
        with torch.profiler.profile():
            y = signed().sqrt()  # profiled
        assert finite(y)

    def test_other_half():
        y = signed().sqrt()
        assert y.isnan().any() and len(y) == 2

    def test_unrelated():
        y = signed().log()
        assert y.isnan().any() and math.isnan(y.sum().item())
        assert y.shape == (4,), f"{y} sums to {y.sum().item()}"

    def test_expected_nan():
        assert_close(signed().sqrt(), torch.tensor([nan, 0, 3]), equal_nan=True)

    def test_expected_nan_in_allclose():
        assert torch.allclose(signed().sqrt(), torch.tensor([nan, 0, 3]), equal_nan=True)

    def test_missing_nan():
        assert_close(signed(), torch.tensor([nan, 0, 4]), equal_nan=True)

    def test_mask_differs():
        assert_close(torch.full((2, 2), -inf).triu(1), torch.zeros(2, 2))

    def test_handled():
        y = signed().sqrt()
        if y.isnan().any():
            y = y.nan_to_num()
            assert y.sum() == 5

    def test_shape_error():
        signed().log() @ torch.ones(2)

    def test_overwritten_view():
        y = signed(True).exp()  # saved
        y.detach().clone().mul_(2)
        y[:2].mul_(2)  # overwritten_view
        y.add_(1)
        y.sum().backward()

    def test_overwritten_weight():
        weight = torch.nn.Parameter(torch.ones(3))
        loss = (weight * signed(True)).sum()
        loss.backward(retain_graph=True)
        torch.optim.SGD([weight], foreach=True).step()  # overwritten_weight
        loss.backward()

    def test_survivor():
        assert signed().sqrt().shape == (3,)

    @pytest.mark.gpudebug(fail_on_nan=True)
    def test_strict():
        signed().sqrt()  # strict

    @pytest.mark.gpudebug(fail_on_nan=True)
    def test_harmless():
        x = signed(True)
        torch.where(x > 0, x.log(), 0).sum()
        assert x.sqrt().isnan().any()
        mask = torch.tensor([1.0, 0, 1]).log()
        ((x + mask).softmax(0)[0] + (x + mask).logsumexp(0) + x.norm()).backward()
        torch.minimum(torch.full((3,), inf), x)
        q = torch.ones(1, 1, 2, 4, requires_grad=True)
        F.scaled_dot_product_attention(q, q, q, torch.full((2, 2), -inf).triu(1)).sum().backward()
        assert_close(torch.full((9,), 3e38), torch.full((9,), 3e38))

    def test_other_tensors_are_unharmed(gpudebug):
        x = torch.tensor([[nan, 0], [1, inf]])
        assert (x.to_sparse() * 2).to_dense().isnan().sum() == 1
        assert x.to(torch.float8_e5m2).float().isinf().sum() == 1
        assert (x.to("meta") + 1).is_meta
        with torch._subclasses.FakeTensorMode():
            torch.ones(2).log()
        traced = torch.fx.experimental.proxy_tensor.make_fx(lambda x: x.log())(x)
        assert len(traced.graph.nodes) == 3
        [watch] = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
        assert watch.faults == {}
"""

COMPILED = """
    import gc, sys, weakref, pytest, torch
    from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack as modes

    nan = pytest.mark.gpudebug("nan")
    graphs = []

    def counting(gm, inputs):
        graphs.append(gm)
        return lambda *args: gm(*args)

    def signed(grad=False):
        return torch.tensor([-1.0, 0.0, 4.0], requires_grad=grad)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def early(x):
        x.sub_(1)
        y = x.log()  # compiled_earlier
        return y * 2

    def test_warm_up():
        early(torch.ones(3))

    @nan
    def test_compiled_earlier():
        assert early(torch.full((3,), 0.5)).isfinite().all()

    def guarded(x):
        root = x.sqrt()  # guarded
        return torch.where(x > 0, root, 0) * 2

    @nan
    @pytest.mark.parametrize("backend", ["inductor", "eager"])
    def test_guarded(backend):
        x = signed(True)
        torch.compile(guarded, backend=backend, fullgraph=True)(x).sum().backward()
        assert x.grad.isfinite().all()

    @nan
    def test_stance():
        with torch.compiler.set_stance("force_eager"):
            assert early(signed()).isfinite().all()

    def branch(x):
        return x.log()  # cond

    @nan
    def test_cond():
        f = lambda x: torch.cond(x.sum() > 0, branch, torch.sin, [x])
        assert f(torch.ones(3)).sum() == 0
        assert torch.compile(f, backend="aot_eager", fullgraph=True)(signed()).isfinite().all()

    @nan
    def test_backend_alone():
        broken = lambda gm, inputs: lambda *args: [each / 0 for each in gm(*args)]
        y = torch.compile(lambda x: x.sin(), backend=broken)(signed())  # backend_alone
        assert y.isfinite().all()

    @nan
    def test_compiled_optimizer():
        weight = torch.nn.Parameter(torch.ones(2))
        weight.grad, optimizer = torch.zeros(2), torch.optim.Adam([weight], eps=0)
        torch.compile(optimizer.step, backend="aot_eager")()  # compiled_optimizer
        assert optimizer.state[weight]["step"] == 1
        assert weight.isfinite().all()

    def noisy(x):
        return x.add_(1).log() + torch.rand(3)

    @nan
    def test_a_replay_leaves_no_trace():
        after = []
        for f in (noisy, torch.compile(noisy, backend=counting)):
            torch.manual_seed(0)
            f(x := signed() - 1).nan_to_num()
            after.append([x.tolist(), torch.rand(()).item()])
        assert after[0] == after[1] and len(graphs) == 1

    @nan
    def test_no_tensor_is_kept():
        x = signed(True)
        y = torch.compile(guarded, backend="aot_eager")(x)
        y.sum().backward()
        held = [weakref.ref(each.untyped_storage()) for each in (x, x.grad, y)]
        assert x.grad.isnan().any()
        del x, y
        gc.collect()
        assert [each() for each in held] == [None] * 3

    class Own(TorchDispatchMode):
        seen = []

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.seen.append(op)
            return op(*args, **(kwargs or {}))

    @nan
    def test_leaves_a_mode():
        x = torch.compile(noisy, backend="aot_eager")(torch.ones(3))
        Own().__enter__()
        x.log()
        assert Own.seen == [torch.ops.aten.log.default]
        raise KeyError

    def test_all_is_restored():
        [own] = modes()
        own.__exit__(None, None, None)
        assert isinstance(own, Own)
        assert torch._dynamo.eval_frame._debug_get_cache_entry_list(noisy.__code__) == []
        callers = []
        backend = lambda gm, inputs: lambda *args: callers.append(sys._getframe(1).f_code.co_filename) or gm(*args)
        torch.compile(noisy, backend=backend)(signed())
        assert callers == [torch._dynamo.eval_frame.__file__]
"""

BLAMED = {
    "after_decoys": ("aten.log", False),
    "same_tensor": ("aten.log", False),
    "rows": ("aten.acos", False),
    "masked_row": ("aten._softmax", False),
    "overflow": ("aten.mm", False),
    "zero_times_inf": ("aten.mul", False),
    "where_backward": ("aten.sqrt", True),
    "inf_gradient": ("aten.sqrt", True),
    "nan_loss": ("aten.sqrt", False),
    "outside": ("aten.mul", False),
    "optimizer": ("aten._foreach_addcdiv_", False),
    "module": ("aten.log_", False),
    "function": ("aten.div", True),
    "custom_op": ("suite.root", False),
    "vmap": ("aten.sqrt", True),
    "subclass": ("aten.log", False),
    "complex": ("aten.div", False),
    "list": ("aten.sqrt", False),
    "checkpoint": ("aten.pow_", True),
    "view_backward": ("aten.sqrt_", True),
    "pooled": ("aten.sqrt", False),
    "profiled": ("aten.sqrt", False),
    "strict": ("aten.sqrt", False),
}
INNOCENT = (
    "unrelated other_half expected_nan expected_inf expected_nan_in_allclose "
    "missing_nan mask_differs handled shape_error"
)


@pytest.fixture(scope="module")
def suite(new_project):
    project = new_project()
    project.write("test_eager.py", EAGER)
    project.write("test_compiled.py", COMPILED)
    shutil.copy(Path(__file__).parents[1] / "examples" / "test_nan.py", project.path)
    # Inductor's own imports warn.
    # torch itself warns of Python 3.13.0.
    ignored = ("::DeprecationWarning", "::FutureWarning", ":Guards may run slower")
    return project, project.run("-Werror", *(f"-Wignore{each}" for each in ignored))


def verdict(entry):
    return entry["cause"], entry["culprit"]["op"], entry["culprit"]["backward"], entry["culprit"]["line"]


def evidence(run, name, file):
    [path] = [each for each in run[name]["artifacts"] if each.endswith(file)]
    return (run.folder / path).read_text()


@pytest.mark.parametrize("name", BLAMED)
def test_the_origin_of_the_value_that_failed_the_test_is_blamed(suite, name):
    project, run = suite
    assert verdict(run[f"test_{name}"]) == ("nan", *BLAMED[name], project.line("test_eager.py", name))


@pytest.mark.parametrize("name", INNOCENT.split())
def test_a_value_that_did_not_fail_the_test_is_not_blamed(suite, name):
    assert suite[1][f"test_{name}"]["cause"] == "inconclusive"


def test_the_verdict_says_how_the_value_came_about(suite):
    run = suite[1]
    assert "2 of 3 float32 values, from an input in [-1]" in run["test_after_decoys"]["notes"]
    assert any("becomes NaN in aten._softmax" in note for note in run["test_overflow"]["notes"])
    assert "from outside" in run["test_outside"]["summary"]
    assert run["test_module"]["culprit"]["module"] == "1"
    assert run["test_overflow"]["facts"]["nan"]["origin"]["value"] == "Inf"
    assert "could not" not in run.output


@pytest.mark.parametrize(
    ("name", "op"), [("overwritten_view", "aten.mul_"), ("overwritten_weight", "aten._foreach_add_")]
)
def test_the_op_that_overwrote_a_saved_tensor_is_blamed(suite, name, op):
    project, run = suite
    assert verdict(run[f"test_{name}"]) == ("inplace", op, False, project.line("test_eager.py", name))


def test_advice_that_no_trial_has_run_is_no_workaround(suite):
    _, run = suite
    assert any(note.startswith("write to a clone") for note in run["test_overwritten_view"]["notes"])
    assert not [entry["nodeid"] for entry in run.record["tests"] if entry["workaround"]]


def test_the_line_that_saved_the_tensor_is_noted(suite):
    project, run = suite
    saved = f"it was saved by aten.exp at test_eager.py:{project.line('test_eager.py', 'saved')}"
    assert saved in run["test_overwritten_view"]["notes"]


@pytest.mark.parametrize("name", ["where_backward", "nan_loss"])
def test_the_autograd_graph_marks_the_guilty_node(suite, name):
    project, run = suite
    [marked] = [line for line in evidence(run, f"test_{name}", "graph.txt").splitlines() if "<==" in line]
    assert f"SqrtBackward0 at test_eager.py:{project.line('test_eager.py', name)}" in marked
    assert evidence(run, f"test_{name}", "graph.dot").count("color=red") == 1


@pytest.mark.parametrize(
    ("name", "op", "backward", "marker"),
    [
        ("compiled_earlier", "aten.log", False, "compiled_earlier"),
        ("stance", "aten.log", False, "compiled_earlier"),
        ("guarded[inductor]", "aten.sqrt", True, "guarded"),
        ("guarded[eager]", "aten.sqrt", True, "guarded"),
        ("cond", "aten.log", False, "cond"),
        ("compiled_optimizer", "aten.addcdiv_", False, "compiled_optimizer"),
        ("backend_alone", None, False, "backend_alone"),
    ],
)
def test_compiled_code_is_followed_to_its_op(suite, name, op, backward, marker):
    project, run = suite
    assert verdict(run[f"test_{name}"]) == ("nan", op, backward, project.line("test_compiled.py", marker))
    assert ("alone makes" in run[f"test_{name}"]["summary"]) == (op is None)


def test_passing_tests_pass_and_only_a_survivor_is_noted(suite):
    run = suite[1]
    assert run.outcomes["passed"] == 7
    assert run["test_leaves_a_mode"]["failure"] == "KeyError"
    assert [each["nodeid"] for each in run.record["tests"] if each["outcome"] == "passed"] == [
        "test_eager.py::test_survivor"
    ]
    assert "aten.sqrt" in run["test_survivor"]["summary"]
    assert run["test_strict"]["symptom"] == "budget"


def test_the_examples_are_found(suite):
    names = ("a_batch_with_an_empty_sequence", "points_move_apart", "a_gate_with_a_residual")
    found = [
        (suite[1][f"test_{name}"]["cause"], suite[1][f"test_{name}"]["culprit"]["source"].strip()) for name in names
    ]
    assert found == [
        ("nan", "weights = scores.softmax(-1)"),
        ("nan", "distances = squares.sqrt()"),
        ("inplace", "gate += x"),
    ]


def test_the_option_works_under_xdist_and_is_off_for_the_next_test(project):
    project.write(
        "test_two.py",
        """
        import pytest, torch

        def test_on():
            assert torch.zeros(1).log().isfinite().all()

        @pytest.mark.gpudebug("off")
        def test_off():
            assert torch._C._len_torch_dispatch_stack() == 0
        """,
    )
    run = project.run("--gpudebug=nan", "-n", "1")
    assert (run.outcomes, run["test_on"]["culprit"]["op"]) == ({"failed": 1, "passed": 1}, "aten.log")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("E       Greatest absolute difference: nan at index (0,)", True),
        (">       assert torch.isfinite(y).all()\nE       assert tensor(False)", True),
        ("test_a.py:3: in test_a\n    assert not y.isnan().any()\nE   assert not tensor(True)", True),
        ("RuntimeError: one of the variables has been modified by an inplace operation", True),
        ("E       assert -inf > 0", True),
        ("E       Greatest relative difference: inf at index (0,)", False),
        ("        mask = torch.full((2,), -inf)\n>       assert n == 2\nE       assert 1 == 2", False),
        ("E       FileNotFoundError: nan/info.txt for inference in finance", False),
    ],
)
def test_a_rerun_is_called_for_only_by_signs_in_the_failure_itself(text, expected):
    assert is_called_for(text) is expected


CUDA = """
    import pytest, torch

    def guarded(x):
        root = x.sqrt()  # root
        return torch.where(x > 0, root, 0)

    @pytest.mark.parametrize("how", ["eager", "default", "reduce-overhead"])
    def test_backward(how):
        f = guarded if how == "eager" else torch.compile(guarded, mode=how)
        for values in ([1.0, 4.0], [1.0, 4.0], [1.0, 4.0], [-1.0, 4.0]):
            x = torch.tensor(values, device="cuda", requires_grad=True)
            f(x).sum().backward()
            assert x.grad.isfinite().all()

    def test_overwrite():
        y = torch.ones(2, device="cuda", requires_grad=True).exp()
        y.mul_(2)  # overwrite
        y.sum().backward()

    def test_capture():
        x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x * 2
        graph.replay()
        assert y.tolist() == [2, 2]
"""


@pytest.mark.gpu
def test_on_cuda_the_backward_thread_is_followed_and_a_capture_is_unharmed(project):
    project.write("test_cuda.py", CUDA)
    run = project.run("--gpudebug=nan")
    found = [verdict(run[f"test_backward[{how}]"]) for how in ("eager", "default", "reduce-overhead")]
    assert found == [("nan", "aten.sqrt", True, project.line("test_cuda.py", "root"))] * 3
    assert verdict(run["test_overwrite"]) == ("inplace", "aten.mul_", False, project.line("test_cuda.py", "overwrite"))
    assert run.outcomes == {"failed": 4, "passed": 1}
