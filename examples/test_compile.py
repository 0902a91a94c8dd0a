"""Tests whose numbers are right, and whose code gets little from torch.compile. The markers need no flag."""

import pytest
import torch


def clip_by_norm(gradient, most):
    norm = gradient.norm()
    if norm > most:  # branches on a tensor's value
        gradient = gradient * (most / norm)
    return gradient


@pytest.mark.gpudebug("compile", max_graph_breaks=0)
def test_update_is_one_graph():
    def update(weight, gradient):
        return weight - 0.1 * clip_by_norm(gradient, 1.0)

    weight, gradient = torch.zeros(4), torch.ones(4)
    compiled = torch.compile(update, backend="aot_eager")
    torch.testing.assert_close(compiled(weight, gradient), update(weight, gradient))


class WarmUp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.step = 0

    def forward(self, x):  # is compiled for one value of self.step
        self.step += 1
        return x * (self.step / 100)


@pytest.mark.gpudebug("compile", max_recompiles=1)
def test_training_loop_stays_compiled():
    model, x = torch.compile(WarmUp(), backend="aot_eager"), torch.ones(4)
    for step in range(1, 13):
        torch.testing.assert_close(model(x), x * step / 100)
