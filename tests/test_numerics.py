"""The line between rounding and a wrong result."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_gpudebug.stacks.torch import numerics, tensors

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)
dtypes = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


def eager(x):
    return (x * x.sigmoid() + x) * x - x.sum(-1, keepdim=True) / 7


def is_rounding(value, x, function=eager):
    eps = torch.finfo(x.dtype).eps
    nudged = [numerics.nudge(x, eps, seed) for seed in range(4)]
    samples = [numerics.error_of(function(each), function(each.double())) for each in nudged]
    return numerics.judge(value, function(x), function(x.double()), eps, lambda: samples).rounding


def draw(seed, size, dtype):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)).to(dtype)


@quick
@given(st.integers(0, 999), st.integers(1, 500), dtypes)
def test_wider_intermediates_are_rounding(seed, size, dtype):
    x = draw(seed, size, dtype)
    assert is_rounding(eager(x.double()).to(dtype), x)


@quick
@given(st.integers(0, 999), st.integers(8, 500), dtypes, st.sampled_from([float("nan"), float("inf"), 99.0]))
def test_one_bad_element_is_not(seed, size, dtype, bad):
    x = draw(seed, size, dtype)
    value = eager(x)
    value[seed % size] = bad
    assert not is_rounding(value, x)


def test_a_steady_error_of_two_percent_is_not_bfloat16_rounding():
    x = draw(0, 500, torch.bfloat16)
    assert not is_rounding((x.double().tanh() * 1.02).bfloat16(), x, torch.tanh)


def test_large_values_do_not_excuse_wrong_small_ones():
    x = torch.cat([draw(0, 40, torch.float32) * 1e4, draw(1, 60, torch.float32) * 1e-2])
    value = x.square()
    value[40:] *= 2
    assert not is_rounding(value, x, torch.square)


def test_agreeing_with_a_float64_that_computes_something_else_is_no_excuse():
    def depends_on_dtype(x):
        return x + x.element_size()

    x = draw(0, 50, torch.float32)
    assert not is_rounding(x + 8, x, depends_on_dtype)


@pytest.mark.parametrize("copy", [tensors.copies, numerics.widen])
def test_copies_keep_overlaps_and_leave_the_originals(copy):
    line = torch.arange(9.0)
    left, right = copy((line[:6], line[3::2]))
    left += 100
    assert (right.tolist(), right.stride()) == ([103, 105, 7], (2,))
    assert line.tolist() == list(range(9))
