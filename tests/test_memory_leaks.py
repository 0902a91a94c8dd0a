"""Mode `memory` on tests that pass: peaks, leaks, what is no leak, and budgets."""

import sys
import xml.etree.ElementTree as ET

import pytest

MIB = 2**20

LEAKS = """
    import collections, copy, dataclasses, functools, io, os, threading
    import pytest, torch, torch.utils.checkpoint

    def mib():
        return torch.ones(2**18)  # mib

    cache = {"k": [0, 1]}
    KEPT = collections.defaultdict(list)
    MODEL = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(512, 512, bias=False))
    OPTIMIZER = torch.optim.SGD(MODEL.parameters(), momentum=0.9)
    WORKSPACE, SHARD = torch.ones(4), torch.ones(0)
    Pair = collections.namedtuple("Pair", "left right")

    @dataclasses.dataclass(slots=True)
    class Slotted:
        value: object

    class Registry:
        entries = []

    class Hostile:
        def __getattribute__(self, name): raise SystemExit("asked for " + name)
        def __repr__(self): raise SystemExit("repr")

    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(mib())
            return x * 2

    @functools.lru_cache(maxsize=4)
    def table(n):
        return mib()

    @torch.library.custom_op("tests::hoard", mutates_args=())
    def hoard(x: torch.Tensor) -> torch.Tensor:
        KEPT["op"] = mib()
        return x.clone()

    def remember(x, seen=[]):
        seen.append(x)

    def stream():
        held = mib()
        yield

    @pytest.fixture(scope="session")
    def shared():
        return []

    def test_nested(): cache["k"].append(mib())
    def test_views():
        whole = mib()
        KEPT["views"] += [whole[:4], whole[4:8], whole.view(2, -1)]
    def test_named_tuple(): KEPT["pair"] = Pair(None, mib())
    def test_slots(): KEPT["slots"] = Slotted(mib())
    def test_class_attribute(): Registry.entries.append(mib())
    def test_hostile():
        KEPT[Hostile()] = box = Hostile()
        object.__setattr__(box, "inner", mib())
    def test_bounded_cache(): table(3)
    def test_default_argument(): remember(mib())
    def test_generator():
        KEPT["stream"] = stream()
        next(KEPT["stream"])
    def test_numpy(): KEPT["array"] = {"a": mib().numpy()}
    def test_gradient(): MODEL(torch.ones(512)).sum().backward()
    def test_optimizer(): OPTIMIZER.step()
    def test_custom_function(): KEPT["custom"] = Doubled.apply(torch.ones(0, requires_grad=True))
    def test_exception():
        def fail(big): raise ValueError
        try:
            fail(mib())
        except ValueError as error:
            KEPT["error"] = error
    def test_thread():
        thread = threading.Thread(target=lambda: KEPT["thread"].append(mib()))
        thread.start(), thread.join()
    def test_deep_copy(): KEPT["copy"] = copy.deepcopy(MODEL[1].weight.data)
    def test_loaded():
        file = io.BytesIO()
        torch.save(mib(), file), file.seek(0)
        KEPT["loaded"] = torch.load(file)
    def test_literal(): KEPT["literal"] = torch.tensor([0.0] * 2**18)
    def test_out_argument(): KEPT["out"] = torch.add(mib(), 1, out=torch.empty(0))
    def test_resized(): WORKSPACE.resize_(2**18)
    def test_storage_resized(): SHARD.untyped_storage().resize_(2**20)
    def test_custom_op(): hoard(torch.ones(0))
    def test_secret_key():
        KEPT["gpt", os.environ["HUB_TOKEN"], "Bearer " + os.environ["HUB_TOKEN"], "https://a:b@c"] = mib()
    def test_inference():
        with torch.inference_mode():
            KEPT["inference"] = MODEL[1].weight.t().contiguous()
    def test_into_a_fixture(shared): shared.append(mib())
    class TestInstance:
        def test_self(self): self.big = mib()
"""

HOLDERS = {
    "test_nested": "test_a.cache['k'][2]",
    "test_views": "test_a.KEPT['views'][0]",
    "test_named_tuple": "test_a.KEPT['pair'].right",
    "test_slots": "test_a.KEPT['slots'].value",
    "test_class_attribute": "test_a.Registry.entries[0]",
    "test_hostile": "test_a.KEPT[<Hostile>].inner",
    "test_bounded_cache": "test_a.table.<cache>",
    "test_default_argument": "test_a.remember.__defaults__[0][0]",
    "test_generator": "test_a.KEPT['stream'].<local held>",
    "test_numpy": "test_a.KEPT['array']['a'].base",
    "test_gradient": "test_a.MODEL.1.weight.grad",
    "test_optimizer": "test_a.OPTIMIZER.state[test_a.MODEL.1.weight]['momentum_buffer']",
    "test_custom_function": "test_a.KEPT['custom'].grad_fn._saved_tensors[0]",
    "test_exception": "big",
    "test_thread": "test_a.KEPT['thread'][0]",
    "test_deep_copy": "test_a.KEPT['copy']",
    "test_loaded": "test_a.KEPT['loaded']",
    "test_literal": "test_a.KEPT['literal']",
    "test_out_argument": "test_a.KEPT['out']",
    "test_resized": "test_a.WORKSPACE",
    "test_storage_resized": "test_a.SHARD",
    "test_custom_op": "test_a.KEPT['op']",
    "test_secret_key": "test_a.KEPT['gpt', <str>, <str>, <str>]",
    "test_inference": "test_a.KEPT['inference']",
    "test_into_a_fixture": "shared[0]",
    "test_self": "self.big",
}


@pytest.fixture(scope="module")
def leaks(new_project):
    project = new_project()
    project.write("test_a.py", LEAKS)
    return project, project.run("--gpudebug=memory", HUB_TOKEN="opensesame")


@pytest.mark.parametrize("name", HOLDERS)
def test_a_leak_is_counted_once_and_named_by_its_holder(leaks, name):
    entry = leaks[1][name]
    assert (entry["outcome"], entry["notes"]) == ("passed", [])
    assert entry["facts"]["memory"]["retained"] == MIB
    assert [each["name"] for each in entry["facts"]["memory"]["holders"]] == [HOLDERS[name]]


def test_a_holder_has_its_shape_line_role_and_chain(leaks):
    project, run = leaks
    nested, view, gradient, state, saved, error = (
        run[f"test_{name}"]["facts"]["memory"]["holders"][0]
        for name in ("nested", "views", "gradient", "optimizer", "custom_function", "exception")
    )
    assert (nested["shape"], nested["dtype"]) == ([2**18], "float32")
    assert (nested["file"], nested["line"]) == ("test_a.py", project.line("test_a.py", "mib"))
    assert nested["chain"] == ["test_a (module)", ".cache (dict)", "['k'] (list)", "[2] (Tensor)"]
    assert "a view of 1 MiB" in view["text"]
    assert [each["role"] for each in (gradient, state, saved)] == ["gradient", "optimizer state", "saved for backward"]
    assert error["scope"] == "local of fail, in a traceback that test_a.KEPT['error'] keeps"


def test_the_summary_lists_the_worst_and_not_every_test(leaks):
    project, run = leaks
    shown = project.shell([sys.executable, "-m", "pytest_gpudebug", "show"])
    for each in (run, shown):
        each.lines.fnmatch_lines(
            ["memory, highest peaks (26 of 26 tests):", "*MiB  cpu  test_a.py::test_*", "memory, most left behind*"]
        )
        each.lines.fnmatch_lines(["*1 MiB: test_a.cache*(float32*, global), allocated at test_a.py:5"])
        assert "test_literal" not in each.output
    assert (run.status, run.outcomes) == (0, {"passed": 26})


INNOCENT = """
    import gc, logging, unittest, weakref
    import pytest, torch

    pytestmark = pytest.mark.gpudebug(max_leak=0)
    OLD = torch.ones(2**18)
    CACHE = {}

    @pytest.fixture(scope="session")
    def model():
        return torch.nn.Linear(512, 512)

    @pytest.fixture(scope="module")
    def optimizer(model):
        return torch.optim.Adam(model.parameters())

    @pytest.fixture(scope="module")
    def late():
        return torch.ones(2**18)

    @pytest.fixture(scope="module")
    def factory():
        made = {}
        def make(n):
            return made.setdefault(n, torch.ones(n))
        return make

    @pytest.fixture
    def own():
        return torch.ones(2**18)

    @pytest.fixture
    def tidy():
        yield
        CACHE.clear()

    def test_fails():
        big = torch.ones(2**20)
        assert not big.any()

    def test_after_a_failure(): torch.ones(8)

    @pytest.mark.xfail
    def test_expected_failure():
        big = torch.ones(2**20)
        raise ValueError

    def test_skips():
        big = torch.ones(2**20)
        pytest.skip()

    def test_wider_fixture(model, optimizer):
        model(torch.ones(512)).sum().backward()
        optimizer.step()

    def test_wider_fixture_by_name(request): request.getfixturevalue("late")
    def test_factory(factory): factory(1000)
    def test_own_fixture(own): own + 1
    def test_tidied_by_a_fixture(tidy): CACHE["x"] = torch.ones(1000)
    def test_patched(monkeypatch): monkeypatch.setitem(CACHE, "x", torch.ones(1000))

    def test_cycle():
        cycle = [torch.ones(1000)]
        cycle.append(cycle)
        gc.collect()

    def test_raises():
        big = torch.ones(1000)
        with pytest.raises(ValueError) as caught:
            raise ValueError(big)

    def test_logs(): logging.warning("%s", torch.ones(3))
    def test_views_of_old_tensors(): CACHE["views"] = [OLD[:4], OLD.unsafe_chunk(2), OLD.mul_(1), OLD.detach()]
    def test_import(): import constants

    @pytest.mark.parametrize("layer", [torch.nn.Linear(8, 8)], ids=["layer"])
    def test_parameter(layer): layer(torch.ones(8)).sum().backward()

    @pytest.mark.parametrize("backend", ["inductor", "aot_eager", "eager"])
    def test_compiles(backend):
        model, scale = torch.nn.Linear(8, 8), torch.ones(8)
        def step(x):
            return model(x) * scale * torch.tensor([1.0] * 8)
        torch.compile(step, backend=backend)(torch.ones(4, 8)).sum().backward()

    class Case(unittest.TestCase):
        @classmethod
        def setUpClass(cls): cls.shared = torch.ones(1000, requires_grad=True)
        def setUp(self): self.own = torch.ones(1000)
        def test_unittest(self): (self.own + self.shared).sum().backward()

    def test_nothing_is_kept_alive(gpudebug):
        big = torch.ones(2**18)
        storage = weakref.ref(big.untyped_storage())
        gc.disable()
        try:
            assert "big" in str(gpudebug.snapshot())
            del big
            is_freed = storage() is None
            assert is_freed
        finally:
            gc.enable()
"""


def test_what_is_not_the_tests_doing_is_no_leak(new_project, workers):
    project = new_project()
    project.write("test_a.py", INNOCENT)
    project.write("constants.py", "import torch\nTABLE = torch.ones(1000)")
    project.write(
        "conftest.py",
        """
        KEPT = []
        def pytest_runtest_makereport(call):
            KEPT.append(call.excinfo)
        """,
    )
    run = project.run(*workers)
    assert run.failed == {"test_fails"}
    assert run.outcomes == {"failed": 1, "passed": 18, "skipped": 1, "xfailed": 1}
    assert {each["nodeid"]: each["facts"]["memory"]["retained"] for each in run.record["tests"]} == {
        each["nodeid"]: 0 for each in run.record["tests"]
    }
    assert len(run.record["tests"]) == 21
    assert run["test_own_fixture"]["facts"]["memory"]["peak"] == 2 * MIB
    assert run["test_wider_fixture_by_name"]["facts"]["memory"]["peak"] == 0
    assert run.evidence("test_nothing_is_kept_alive", "snapshot/memory.html").exists()


BUDGETS = """
    import pytest, torch

    KEPT = []

    @pytest.fixture(scope="module")
    def shared():
        return torch.ones(2**22)

    @pytest.mark.gpudebug("memory", limit="4MiB")
    def test_over_the_limit():
        weights = torch.ones(3 * 2**18)  # weights
        for _ in range(2):
            step = weights[: 2**19] * 2

    @pytest.mark.gpudebug(limit=" 4 mib")
    def test_at_the_limit(shared):
        for _ in range(10):
            torch.ones(2**20)

    @pytest.mark.gpudebug(max_leak="1MiB")
    def test_leaks():
        KEPT.append(torch.ones(2**18 + 1))  # leak

    @pytest.mark.gpudebug(max_leak=2**20)
    def test_leaks_as_much_as_it_may():
        KEPT.append(torch.ones(2**18))

    @pytest.mark.parametrize("strict", [False, True])
    def test_known_leak(strict, request):
        request.applymarker(pytest.mark.xfail(strict=strict, reason="known"))
        KEPT.append(torch.ones(1))
    test_known_leak = pytest.mark.gpudebug(max_leak=0)(test_known_leak)

    def test_unmarked():
        assert not torch._C._len_torch_dispatch_stack()
        KEPT.append(torch.ones(2**20))
"""


def test_a_broken_budget_fails_the_test_with_its_holders(run_suite, workers):
    project, run = run_suite(BUDGETS, "--junitxml=junit.xml", *workers)
    assert run.outcomes == {"failed": 2, "passed": 3, "xfailed": 2}
    over, leak = run["test_over_the_limit"], run["test_leaks"]
    assert [(each["outcome"], each["symptom"], each["cause"]) for each in (over, leak)] == [
        ("failed", "budget", "peak"),
        ("failed", "budget", "leak"),
    ]
    assert over["summary"] == "the test had 7 MiB at once on cpu, over limit=4 MiB"
    assert over["notes"][0].startswith("3 MiB: weights (float32[786432], local of test_over_the_limit), allocated at")
    assert leak["culprit"]["line"] == project.line("test_a.py", "leak")
    cases = ET.parse(project.path / "junit.xml").findall(".//testcase")
    assert len(cases) == 7
    assert "test_a.KEPT[0]" in cases[2].find("failure").text
    assert run.evidence("test_leaks", "memory.html").exists()


def test_a_leak_fails_a_test_that_another_plugin_repeats_or_a_clean_process_runs(run_suite):
    source = """
        import os, pytest, torch
        KEPT = []

        @pytest.mark.flaky(reruns=2)
        @pytest.mark.gpudebug(max_leak=0)
        def test_repeated(): KEPT.append(torch.ones(4))

        @pytest.mark.gpudebug(max_leak=0, allocator="Expandable_Segments: true", caching=False, device="cpu")
        def test_elsewhere():
            assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
            assert os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] == "1"
            KEPT.append(torch.ones(4))

        def test_after(): assert "PYTORCH_CUDA_ALLOC_CONF" not in os.environ
    """
    _, run = run_suite(source)
    assert run.outcomes == {"failed": 2, "passed": 1, "rerun": 2}
    assert [run[name]["cause"] for name in ("test_repeated", "test_elsewhere")] == ["leak", "leak"]


UNCHANGED = """
    import pytest, torch
    from torch._dynamo.utils import counters

    KEPT = []

    def step(x):
        y = x.sin() @ x
        torch._dynamo.graph_break()
        return torch.cond(y.sum() > 0, torch.exp, torch.neg, (y,))

    @pytest.mark.parametrize("marked", [pytest.param(1, marks=pytest.mark.gpudebug("memory")), 0])
    def test_counters(marked):
        torch.compiler.reset(), counters.clear()
        for _ in range(2):
            torch.compile(step, backend="aot_eager")(torch.ones(4, 4))
        assert (dict(counters["frames"]), counters["stats"]["unique_graphs"]) == ({"total": 2, "ok": 2}, 2)

    double = torch.compile(lambda x: (x * 2).relu(), fullgraph=True)

    def test_compiled_before(): double(torch.ones(2**18))

    @pytest.mark.gpudebug("memory")
    def test_compiled_buffers():
        with torch.compiler.set_stance("fail_on_recompile"):
            KEPT.append(double(torch.ones(2**18)))
        KEPT.append(torch.ones(2**18))

    @pytest.mark.parametrize("mode", [pytest.param(m, marks=pytest.mark.gpudebug(m)) for m in ("memory", "nan")])
    def test_conjugates(mode):
        a = torch.tensor([[1 + 2j, 3j], [2, 1 - 1j]])
        torch.testing.assert_close(torch.linalg.pinv(a) @ a, torch.eye(2, dtype=a.dtype))

    @pytest.mark.gpudebug("memory")
    def test_mocked_clock():
        import time, unittest.mock
        with unittest.mock.patch("time.time", side_effect=[1]):
            assert torch.ones(1).item() == time.time()

    @pytest.mark.parametrize("mode", [pytest.param(m, marks=pytest.mark.gpudebug(m)) for m in ("memory", "nan")])
    def test_subclass(mode):
        class Sub(torch.Tensor): pass
        assert [type(each) for each in (Sub(2, 3), Sub([1.0]), Sub(torch.ones(2)) + 1)] == [Sub] * 3
        class Own(torch.Tensor):
            def __new__(cls, x): return super().__new__(cls, x)
        is_traceable = torch.__version__ >= "2.13"
        assert torch.compile(lambda x: Own(x * 2) + 1, backend="eager", fullgraph=is_traceable)(torch.ones(1)) == 3

    @pytest.mark.parametrize("mode", [pytest.param(m, marks=pytest.mark.gpudebug(m)) for m in ("memory", "nan")])
    def test_tracers(mode):
        from torch.fx.experimental.proxy_tensor import make_fx
        x = torch.ones(2)
        assert torch.export.export(torch.nn.ReLU(), (x,)).module()(x).sum() == 2
        assert make_fx(lambda x: x + 1, tracing_mode="symbolic")(x)(x).sum() == 4
        # torch 2.16 has removed this tracer.
        if hasattr(torch.jit, "trace"):
            assert torch.jit.trace(lambda x: x * 2.5, x)(x).sum() == 5
            one = torch.ones(1, 1, 1)
            assert torch.jit.trace(lambda x: torch.conv1d(x, one).relu(), one * 2)(one * 5) == 5

    LIBRARY = torch.library.Library("tests", "DEF")
    LIBRARY.define("body(Tensor x) -> Tensor")
    LIBRARY.define("double(Tensor x) -> Tensor")
    LIBRARY.impl("double", lambda x: x * 2, "CPU")

    @torch.library.impl(LIBRARY, "body", "CPU")
    def body(x):
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            [slope] = torch.autograd.grad(leaf.square().sum(), leaf)
        return slope @ torch.func.vmap(torch.func.grad(lambda row: row.square().sum()))(x)

    @pytest.mark.parametrize("mode", [pytest.param(m, marks=pytest.mark.gpudebug(m)) for m in ("memory", "nan")])
    def test_custom_op(mode):
        with torch.autocast("cpu"):
            result = torch.ops.tests.body(torch.ones(2, 2))
        assert (result.dtype, result.tolist()) == (torch.bfloat16, [[8, 8], [8, 8]])
        x = torch.ones(2, requires_grad=True)
        (torch.ops.tests.double(x) + x).sum().backward()
        assert x.grad.tolist() == [3, 3]

    @pytest.mark.gpudebug("memory")
    def test_own_profile():
        with torch.profiler.profile() as profile:
            torch.ones(2, 2).mm(torch.ones(2, 2))
            KEPT.append(torch.ones(2**18))
        assert [each.name for each in profile.events()].count("aten::mm") == 1

    increment = torch.compile(lambda x: x + 1, backend="aot_eager", fullgraph=True)

    @pytest.mark.gpudebug("memory")
    def test_graph_results():
        KEPT.append(increment(torch.ones(2**18)))
        KEPT.append(torch.cond(torch.tensor(True), torch.sin, torch.cos, (torch.ones(2**18),)))
        with torch.compiler.set_stance("force_eager"):
            KEPT.append(increment(torch.ones(2**18)))

    def test_compiled_under_the_mode():
        with torch.compiler.set_stance("fail_on_recompile"):
            increment(torch.ones(2**18))

    @pytest.mark.gpudebug("memory")
    def test_indirect_results():
        from torch.testing._internal.two_tensor import TwoTensor
        weight = torch.ones(2**9, 2**10, requires_grad=True)
        with torch.autocast("cpu"):
            KEPT.append(torch.mm(weight, torch.ones(2**10, 1, requires_grad=True)).grad_fn._saved_self.detach())
        KEPT.append(torch.func.vmap(torch.func.grad(torch.sin))(torch.ones(2**18)))
        KEPT.append(TwoTensor(torch.ones(2**18), torch.ones(2**18)) * 2)

    @pytest.mark.gpudebug("memory")
    def test_other_kinds_of_tensor():
        nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
        quantized = torch.quantize_per_tensor(torch.ones(4), 1.0, 0, torch.qint8)
        with torch._subclasses.FakeTensorMode():
            fake = torch.ones(2**30)
        meta, graded = torch.ones(2**30, device="meta"), torch.func.vmap(torch.func.grad(torch.sin))(torch.ones(4))
        KEPT.extend([nested, quantized, fake, meta, graded, torch.eye(512).add(1).to_sparse()])

    @pytest.mark.gpudebug("memory", "nan", "profile")
    def test_with_other_modes():
        big = torch.zeros(2**18)
        assert big.log().isfinite().all()
"""


def test_the_mode_changes_neither_results_nor_what_is_compiled(run_suite):
    _, run = run_suite(UNCHANGED)
    assert run.failed == {"test_with_other_modes"}
    assert run.outcomes == {"passed": 18, "failed": 1}
    retained = {each["nodeid"].partition("::")[2]: each["facts"].get("memory", {}) for each in run.record["tests"]}
    assert [retained[f"test_{name}"]["retained"] for name in ("compiled_buffers", "own_profile")] == [2 * MIB, MIB]
    assert [retained[f"test_{name}_results"]["retained"] for name in ("graph", "indirect")] == [3 * MIB, 4 * MIB]
    assert [retained[name]["is_lower_bound"] for name in ("test_counters[1]", "test_own_profile")] == [True, False]
    assert 5 * MIB <= retained["test_other_kinds_of_tensor"]["retained"] < 5 * MIB + 1000
    assert run["test_with_other_modes"]["culprit"]["op"] == "aten.log"
    assert retained["test_with_other_modes"]["peak"] >= 2 * MIB
    assert "could not" not in run.output
