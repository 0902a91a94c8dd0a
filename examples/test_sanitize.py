"""A kernel with no mask writes past its tensor, unseen without the mode: pytest examples/test_sanitize.py"""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@triton.jit
def fill(out, block: tl.constexpr):
    tl.store(out + tl.arange(0, block), 1.0)


@pytest.mark.gpudebug("sanitize")
def test_fill():
    out = torch.zeros(100, device="cuda")
    fill[(1,)](out, 128)
    assert out.sum() == 100
