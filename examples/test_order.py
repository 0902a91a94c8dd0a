"""The last test passes alone. The verdict names the one that spoils it: pytest examples/test_order.py"""

import pytest
import torch

pytestmark = pytest.mark.gpudebug("auto")


def teardown_module():
    torch.set_default_dtype(torch.float32)


def test_precise_sum():
    torch.set_default_dtype(torch.float64)
    assert torch.full((10,), 0.1).sum() == pytest.approx(1, abs=1e-12)


def test_shape():
    assert torch.nn.Linear(4, 2).weight.shape == (2, 4)


def test_checkpoint_size():
    assert torch.nn.Linear(4, 2).weight.nbytes == 32
