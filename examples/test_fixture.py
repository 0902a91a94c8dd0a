"""The `gpudebug` fixture names the input whose gradient is wrong: pytest examples/test_fixture.py"""

import torch


class Leaky(torch.autograd.Function):
    @staticmethod
    def forward(context, x, alpha):
        context.save_for_backward(x, alpha)
        return torch.where(x > 0, x, alpha * x)

    @staticmethod
    def backward(context, gradient):
        x, alpha = context.saved_tensors
        # alpha acts only where x is negative.
        return gradient * torch.where(x > 0, 1, alpha), (gradient * x).sum()


def leaky(x, alpha):
    return Leaky.apply(x, alpha)


def test_leaky_gradient(gpudebug):
    x = torch.tensor([-1.0, 0.5, 2.0], requires_grad=True)
    gpudebug.attach("x", x)
    gpudebug.gradcheck(leaky, x, torch.tensor(0.1, requires_grad=True))
