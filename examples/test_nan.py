"""Tests that fail on a NaN far from the op that made it. The marker needs no flag."""

import pytest
import torch

pytestmark = pytest.mark.gpudebug("nan")


def attend(query, keys, lengths):
    padding = torch.arange(keys.shape[1]) >= lengths[:, None]
    scores = (keys @ query).masked_fill(padding, -torch.inf)
    weights = scores.softmax(-1)
    return (weights[..., None] * keys).sum(1)


def test_a_batch_with_an_empty_sequence():
    pooled = attend(torch.ones(4), torch.ones(3, 5, 4), lengths=torch.tensor([5, 0, 2]))
    assert torch.isfinite(pooled).all()


def spread(points):
    squares = (points[:, None] - points[None]).square().sum(-1)
    distances = squares.sqrt()
    return distances.mean()


def test_points_move_apart():
    points = torch.nn.Parameter(torch.eye(3))
    optimizer = torch.optim.SGD([points], lr=0.1, maximize=True)
    before = spread(points).item()
    spread(points).backward()
    optimizer.step()
    assert spread(points).item() > before


def test_a_gate_with_a_residual():
    x = torch.ones(4, requires_grad=True)
    gate = x.sigmoid()
    gate += x
    gate.sum().backward()
