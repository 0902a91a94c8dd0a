"""No observing mode changes a result, or the outcome of a test that inspects torch's behaviour."""

import re

import pytest

MODES = ("memory", "nan", "profile", "compile", "distributed", "native", "auto")

CONFTEST = """
    import os, pytest

    def pytest_generate_tests(metafunc):
        combinations = os.environ["MODES"].split()
        params = [pytest.param(each, marks=pytest.mark.gpudebug(*each.split("+"))) for each in combinations]
        metafunc.parametrize("mode", params)

    @pytest.fixture(autouse=True)
    def mode(): pass
"""

# Expected values are computed at import, when no mode is active.
SUITE = """
    import concurrent.futures, copy, pickle, sys, warnings, weakref
    import pytest, torch, torch.nn.functional as F
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils.flop_counter import FlopCounterMode

    torch.manual_seed(0)
    MATRIX, BATCH, LINEAR = torch.randn(64, 64), torch.randn(6, 40, 33), torch.nn.Linear(40, 17)
    ENCODER, TOKENS = torch.nn.TransformerEncoderLayer(32, 4, batch_first=True).eval(), torch.randn(2, 8, 32)

    def compute_gradient(function):
        leaf = BATCH.clone().requires_grad_()
        return torch.autograd.grad(function(leaf).sum(), leaf)[0]

    def compute_in_thread():
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.linalg.svdvals, MATRIX).result()

    def compute_with_own_mode():
        with FlopCounterMode(display=False) as counter:
            return torch.linalg.svdvals(MATRIX @ MATRIX) * counter.get_total_flops()

    def compute_results():
        return {
            "svdvals": torch.linalg.svdvals(MATRIX),
            "eigvalsh": torch.linalg.eigvalsh(MATRIX + MATRIX.T),
            "inference": torch.inference_mode()(torch.linalg.svdvals)(MATRIX),
            "transformer": torch.no_grad()(ENCODER)(TOKENS),
            "linear": LINEAR(BATCH.mT),
            "autocast": torch.autocast("cpu")(LINEAR)(BATCH.mT),
            "max_pool1d": F.max_pool1d(BATCH, 3),
            "prod": compute_gradient(lambda x: x.prod(1)),
            "cumprod": compute_gradient(lambda x: x.cumprod(1)),
            "promotion": torch.arange(3) * 0.1 + torch.tensor(1.0).half() * 0.1,
            "transforms": torch.func.hessian(lambda x: (x**3).sum())(MATRIX[0, :4]),
            "thread": compute_in_thread(),
            "own mode": compute_with_own_mode(),
        }

    def list_profiled_ops():
        with torch.profiler.profile() as profile:
            torch.mm(MATRIX * 2, MATRIX)
        return [event.name for event in profile.events()]

    def trace_gradient():
        return make_fx(lambda x: torch.autograd.grad(x.prod(), x))(torch.ones(3, requires_grad=True)).code

    EXPECTED, EXPECTED_OPS, EXPECTED_CODE = compute_results(), list_profiled_ops(), trace_gradient()

    def test_results_are_bit_identical():
        torch.testing.assert_close(compute_results(), EXPECTED, rtol=0, atol=0)

    def test_own_profile_has_the_same_ops(): assert list_profiled_ops() == EXPECTED_OPS
    def test_tracer_gets_the_same_graph(): assert trace_gradient() == EXPECTED_CODE

    def test_gradient_accumulates_in_place():
        weight = torch.ones(4, requires_grad=True)
        weight.sum().backward()
        address = weight.grad.data_ptr()
        weight.sum().backward()
        assert weight.grad.data_ptr() == address

    def test_tensors_can_be_swapped_resized_and_released():
        first, second = torch.ones(4), torch.ones(4) * 3
        first + second
        torch.utils.swap_tensors(first, second)
        assert pickle.loads(pickle.dumps(copy.deepcopy(first)))[0] == 3
        first.untyped_storage().resize_(0)
        reference = weakref.ref(second)
        del second
        assert reference() is None

    def test_views_and_layouts():
        value = torch.tensor([1 + 2j])
        assert value.conj().is_conj() and (value.conj() * 1).imag == -2
        with torch.inference_mode():
            assert (ones := torch.ones(2, 3)).reshape(6).data_ptr() == ones.data_ptr()
        assert torch.eye(3).to_sparse().coalesce().to_dense().sum() == 3
        assert torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]).to_padded_tensor(0).sum() == 5
        assert torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8).dequantize().sum() == 3

    def test_warning_filters_match_the_calling_module():
        with pytest.warns(UserWarning):
            torch.ones(1).std().isnan()
        with warnings.catch_warnings(action="error"):
            warnings.filterwarnings("ignore", module=__name__)
            torch.ones(1).std().isnan()

    def test_trace_functions_get_their_events():
        def double(): return MATRIX * 2
        def record(frame, event, argument):
            if event == "call" and frame.f_code.co_filename == __file__: calls.append(frame.f_code.co_name)
        calls = []
        for install in (sys.settrace, sys.setprofile):
            install(record), double(), install(None)
        assert calls == ["double", "double"]

    def test_dataloader_workers():
        loader = torch.utils.data.DataLoader(torch.arange(8.0), batch_size=4, num_workers=1)
        assert sum(batch.sum() for batch in loader) == 28

    def test_only_nan_uses_a_dispatch_mode(mode):
        assert torch._C._len_torch_dispatch_stack() == ("nan" in mode)
"""
TEST_COUNT = len(re.findall(r"def test_", SUITE))


@pytest.mark.parametrize(
    ("modes", "args"),
    [([*MODES, "memory+nan+profile+compile"], []), (["memory"], ["-n1"])],
    ids=["serial", "xdist"],
)
def test_observing_modes_change_no_outcome(project, modes, args):
    project.write("conftest.py", CONFTEST)
    project.write("test_a.py", SUITE)
    # Python stacks would make the profile of the other modes' own code very large.
    run = project.run("--gpudebug-set", "stacks=false", "--tb=short", *args, MODES=" ".join(modes))
    assert run.outcomes == {"passed": TEST_COUNT * len(modes)}
    assert "could not" not in run.output
    assert run["test_results_are_bit_identical[memory]"]["facts"]["memory"]["peak"] > 0
