"""Without the mode, this error is raised lines after the kernel that caused it: pytest examples/test_blocking.py"""

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_unknown_token(cuda_launch_blocking):
    table = torch.randn(100, 8, device="cuda")
    tokens = torch.tensor([3, 100], device="cuda")
    vectors = table[tokens]
    scores = vectors.softmax(-1)
    assert scores.sum().item() == pytest.approx(2)


def test_the_gpu_still_works():
    assert torch.ones(2, device="cuda").sum() == 2
