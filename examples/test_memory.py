"""Four ways to leak, and a request that no machine can meet: pytest examples/test_memory.py"""

import functools

import pytest
import torch

pytestmark = pytest.mark.gpudebug("memory", max_leak="64KiB")

ACTIVATIONS = []
LOSSES = []


def make_smoother():
    recent = []

    def smooth(frame):
        recent.append(frame.clone())
        return torch.stack(recent).mean(0)

    return smooth


smooth = make_smoother()


@functools.cache
def causal_mask(length):
    return torch.ones(length, length).tril()


class Rotary(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = {}

    def forward(self, x):
        if len(x) not in self.tables:
            self.tables[len(x)] = torch.rand_like(x).cos()
        return x * self.tables[len(x)]


rotary = Rotary()


def test_global_list():
    layer = torch.nn.Linear(256, 1024)
    layer.register_forward_hook(lambda module, inputs, output: ACTIVATIONS.append(output.detach()))
    assert layer(torch.randn(512, 256)).isfinite().all()


def test_closure():
    assert smooth(torch.ones(512, 512)).mean() == 1


def test_retained_graph():
    weight = torch.randn(16, 1024, requires_grad=True)
    hidden = torch.tanh(torch.randn(1024, 16) @ weight)
    LOSSES.append(hidden.mean())
    assert LOSSES[-1].abs() < 1


def test_module_cache():
    assert rotary(torch.ones(2048, 128)).max() <= 1


def test_function_cache():
    assert causal_mask(1024).sum() == 1024 * 1025 // 2


def test_huge_request():
    points = torch.randn(4_000_000, 2)
    assert (points[:, None] - points).norm(dim=-1).min() == 0


def test_leaves_nothing():
    model = torch.nn.Linear(1024, 1024)
    model(torch.randn(64, 1024)).sum().backward()
    assert model.weight.grad.shape == (1024, 1024)
