"""Tests that fail only when compiled, though the compiler is right. The marker needs no flag."""

import pytest
import torch

pytestmark = pytest.mark.compile_bisect


def test_rounding():
    def swish(x):
        return x * torch.sigmoid(1.7 * x) - x

    torch.manual_seed(0)
    x = torch.randn(32, 32).bfloat16()
    torch.testing.assert_close(torch.compile(swish)(x), swish(x))


@torch.library.custom_op("example::clip", mutates_args=())
def clip(x: torch.Tensor) -> torch.Tensor:
    return x.clamp_(-1, 1).sum()


clip.register_fake(lambda x: x.new_empty(()))


def test_custom_op():
    def condition(x):
        y = x * 3
        clip(y)
        return y + 1

    x = torch.linspace(-1, 1, 9)
    torch.testing.assert_close(torch.compile(condition)(x), condition(x))
