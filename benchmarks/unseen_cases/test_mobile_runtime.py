import torch
import torch.nn.functional as F
from torch import nn

KERNELS = {
    F.silu: lambda x: x * torch.sigmoid(x),
    F.softplus: lambda x: torch.log1p(torch.exp(x)),
    F.hardswish: lambda x: x * (x + 3).clamp(0, 6) / 6,
}


def mobile_runtime(gm, example_inputs):
    for node in gm.graph.nodes:
        if node.op == "call_function" and node.target in KERNELS:
            node.target, node.args, node.kwargs = KERNELS[node.target], node.args[:1], {}
    gm.recompile()
    return gm.forward


class RateHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(6, 10)
        self.outer = nn.Linear(10, 3)

    def forward(self, x):
        h = F.silu(self.inner(x))
        h = h + F.hardswish(h)
        raw = self.outer(h)
        rate = F.softplus(raw, beta=2.0)
        return rate / (1 + rate.sum(dim=1, keepdim=True))


def test_rate_head_on_mobile_runtime():
    torch.manual_seed(15)
    model, x = RateHead(), torch.randn(4, 6)
    torch.testing.assert_close(torch.compile(model, backend=mobile_runtime)(x), model(x))
