"""The `gpudebug` fixture, and what a failed `assert_close` leaves."""

import struct
import zlib

import pytest
import torch

SUITE = """
    import dataclasses, random, pytest, torch
    from torch.testing import assert_close

    def test_attach(gpudebug, tmp_path):
        (tmp_path / "log.json").write_text("{}")
        x = torch.arange(6.0, requires_grad=True)
        gpudebug.attach("../../words", "first")
        gpudebug.attach("Words", "second")
        gpudebug.attach("failure.txt", "mine")
        gpudebug.attach("log", tmp_path / "log.json")
        gpudebug.attach("layer.0", {"x": x[:2], "step": 3, "odd": object()})
        gpudebug.attach("huge", torch.zeros(2**22))
        x.data.zero_()
        with pytest.raises(TypeError, match="not object"):
            gpudebug.attach("thing", object())
        assert 0

    def test_passes(gpudebug): gpudebug.attach("words", "unwanted")

    def test_kept(gpudebug):
        gpudebug.attach("words", "wanted")
        gpudebug.keep()

    def test_tail():
        wrong = torch.ones(4, 40)
        wrong[:, 32:] = 1.5
        wrong[2, 35] = 3
        assert_close({"a": torch.ones(1), "b": wrong}, {"a": torch.ones(1), "b": torch.ones(4, 40)})

    def test_stride():
        wrong = torch.arange(64)
        wrong[1::4] += 1
        assert_close(wrong, torch.arange(64), msg="its own words")

    def test_large():
        wrong = torch.zeros(2000, 2000, dtype=torch.bfloat16)
        wrong[1900, 7] = float("nan")
        assert_close(wrong, torch.zeros_like(wrong))

    def test_scalar(): assert_close(torch.tensor(1j), torch.tensor(2j))
    def test_shapes(): assert_close(torch.ones(2), torch.ones(3))

    class Skewed(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(x, weight)
            return x * weight
        @staticmethod
        def backward(context, gradient):
            x, weight = context.saved_tensors
            return gradient * weight * 1.01, gradient * x * torch.tensor([1, 1, 2])

    def product(x, weight): return Skewed.apply(x, weight)
    def ones(): return torch.ones(3, requires_grad=True)

    def test_gradcheck(gpudebug): gpudebug.gradcheck(product, ones(), ones())

    def test_gradcheck_passes(gpudebug):
        gpudebug.gradcheck(torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout(), torch.nn.Tanh()), ones())
        with pytest.raises(ValueError, match="requires_grad"):
            gpudebug.gradcheck(torch.sin, torch.ones(2))

    def wrong_gradient(gm, inputs):
        return lambda x: [y.detach() + 1.1 * (y - y.detach()) for y in gm(x)]

    def test_compare(gpudebug):
        x = torch.arange(3.0, requires_grad=True)
        gpudebug.compare(torch.compile(lambda x: x.softmax(0), backend=wrong_gradient), x)

    def test_compare_passes(gpudebug):
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.GELU())
        x = torch.randn(16, 8, requires_grad=True)
        results = gpudebug.compare(torch.compile(model, backend="aot_eager"), x)
        assert {"output", "the gradient of input", "the gradient of 0.weight"} <= {each.name for each in results}
        assert x.grad is None and model[0].weight.grad is None and model[1].num_batches_tracked == 0

    @dataclasses.dataclass
    class Out:
        value: torch.Tensor

    def doubling(gm, inputs): return lambda *args: [2 * each for each in gm(*args)]

    def forgetful(gm, inputs):
        return lambda *args: gm(*(each.clone() if torch.is_tensor(each) else each for each in args))

    def test_compare_misses_nothing(gpudebug):
        with pytest.raises(AssertionError, match=r"output\\[1\\].value"):
            gpudebug.compare(torch.compile(lambda x: (x, Out(x + 1)), backend=doubling), torch.ones(2))
        with pytest.raises(AssertionError, match="running_mean afterwards"):
            gpudebug.compare(torch.compile(torch.nn.BatchNorm1d(2), backend=forgetful), torch.rand(4, 2))

    @pytest.mark.filterwarnings("ignore")
    def test_awkward_but_right_code_passes(gpudebug):
        layer, x = torch.nn.utils.weight_norm(torch.nn.Linear(3, 3)), torch.randn(3, requires_grad=True)
        for function in (
            layer,
            lambda x: layer(x),
            lambda x: x.mul_(2).relu_(),
            lambda x: x * x.float().square().mean().rsqrt(),
            lambda x: x.masked_fill(torch.arange(3) == 1, -torch.inf).log_softmax(0),
        ):
            gpudebug.gradcheck(function, x)
        gpudebug.gradcheck(torch.sin, x.expand(2, 3))
        gpudebug.compare(torch.compile(layer, backend="eager"), x)
        gpudebug.compare(torch.compile(torch.nn.Embedding(4, 2, sparse=True), backend="eager"), torch.tensor([1]))

    def test_compare_accepts_random_ops(gpudebug):
        generator, x = torch.Generator(), torch.randn(8, 16, requires_grad=True)
        def add_noise(x):
            return x.tanh() * torch.randn_like(x) + torch.rand(16, generator=generator) * random.random()
        def get_states():
            return torch.get_rng_state().tolist(), generator.get_state().tolist(), random.getstate()
        states = get_states()
        for function in (torch.compile(torch.nn.Dropout(0.3)), torch.compile(add_noise, backend="aot_eager")):
            results = gpudebug.compare(function, x)
            assert len(results) == 2 and all(0 < each.eager_error < 1e-5 for each in results)
        assert get_states() == states and not torch._inductor.config.fallback_random

    def with_own_rng(scale):
        def backend(gm, inputs):
            return lambda *args: (torch.rand(1), [scale * each for each in gm(*args)])[1]
        return backend

    def test_compare_rejects_wrong_random_results(gpudebug):
        def drop(x): return torch.nn.functional.dropout(x, 0.5)
        x = torch.rand(8, 16, requires_grad=True)
        for backend, message in (
            (doubling, "output: compiled is off"),
            (wrong_gradient, "rounding\\nthe gradient of x: compiled is off"),
            (with_own_rng(1.5), "root mean square differs"),
            (lambda gm, inputs: lambda x: [x + 0], "constant in the compiled code"),
        ):
            with pytest.raises(AssertionError, match=message):
                gpudebug.compare(torch.compile(drop, backend=backend), x)
        gpudebug.compare(torch.compile(drop, backend=with_own_rng(1)), x)

    def test_compare_leaves_no_code_with_its_config(gpudebug):
        def backend(gm, inputs):
            settings.append(torch._inductor.config.fallback_random)
            return gm
        settings, compiled = [], torch.compile(lambda x: x + torch.rand(2), backend=backend)
        gpudebug.compare(compiled, torch.ones(2)), compiled(torch.ones(2)), gpudebug.compare(compiled, torch.ones(2))
        assert settings == [True, False]

    def test_rounding_passes(gpudebug):
        scale = torch.randn(64).bfloat16()
        [result] = gpudebug.compare(lambda x: (x * x.sigmoid() + scale) * x - x * x, torch.randn(64, 64).bfloat16())
        assert 0 < result.compiled_error < result.eager_error
"""


@pytest.fixture(scope="module")
def run(run_suite):
    return run_suite(SUITE, "-n1", "--gpudebug=switches")[1]


def test_only_wrong_results_fail_and_only_failures_and_kept_tests_leave_evidence(run):
    assert run.outcomes == {"failed": 8, "passed": 10}
    assert [entry["nodeid"] for entry in run.record["tests"] if entry["outcome"] == "passed"] == [
        "test_a.py::test_kept"
    ]
    assert "could not" not in run.output


def test_text_files_and_tensors_are_attached_as_they_were(run):
    names = ("words.txt", "Words-2.txt", "attached-failure.txt", "log.json")
    assert [run.evidence("test_attach", name).read_text() for name in names] == ["first", "second", "mine", "{}"]
    saved = torch.load(run.evidence("test_attach", "layer.0.pt"), weights_only=True)
    assert (saved["x"].tolist(), saved["step"]) == ([0, 1], 3)
    assert "[4194304]" in run.evidence("test_attach", "huge.txt").read_text()


def test_a_mismatch_is_placed_and_sized(run):
    assert (
        "['b']: 32 of 160 values differ, all in [:, 32:40]; worst at [2, 35]: 3, expected 1"
        in run["test_tail"]["notes"]
    )
    assert run["test_stride"]["facts"]["mismatches"][0]["where"] == "[1:62:4]"
    assert run["test_scalar"]["facts"]["mismatches"][0]["largest"] == 1
    assert run["test_shapes"]["facts"] == {}
    assert torch.load(run.evidence("test_tail", "mismatch.pt"), weights_only=True)["actual"][2, 35] == 3


def test_the_picture_shows_the_pattern(run):
    assert "." * 32 + "xxxXxxxx" in run.evidence("test_tail", "mismatch.txt").read_text().splitlines()
    png = run.evidence("test_tail", "mismatch.png").read_bytes()
    width, height = struct.unpack(">II", png[16:24])
    pixels = zlib.decompressobj().decompress(png[png.index(b"IDAT") + 4 :])
    assert len(pixels) == (width + 1) * height
    assert [pixel != 0 for pixel in pixels[1 : width + 1 : width // 40]] == [False] * 32 + [True] * 8


def test_of_large_tensors_the_part_around_the_worst_value_is_kept(run):
    file = run.evidence("test_large", "mismatch.pt")
    saved = torch.load(file, weights_only=True)
    assert file.stat().st_size < 9 * 2**20
    assert saved["actual"][1900 - saved["offset"][0], 7 - saved["offset"][1]].isnan()
    assert run.evidence("test_large", "mismatch.txt").read_text().count("!") == 2


def test_gradcheck_names_the_worst_input_and_not_the_first(run):
    assert (
        "the gradient of weight is wrong, worst at [2] for output[2]: autograd gives 2"
        in run["test_gradcheck"]["failure"]
    )


def test_compare_finds_a_wrong_gradient_that_a_plain_sum_hides(run):
    assert "the gradient of x: compiled is off by" in run.output
    assert "output: compiled is off" not in run.output
