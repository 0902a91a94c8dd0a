import torch


class CompressGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        size = grad.abs().clamp(min=1e-12)
        exponent = torch.frexp(size).exponent
        step = torch.exp2((exponent - 4).to(grad.dtype))
        return torch.round(grad / step) * step


def loss_fn(weight, x, target):
    hidden = torch.tanh(x @ weight)
    sent = CompressGradient.apply(hidden)
    error = sent * 1.5 - target
    return error.square().mean()


def weight_gradient(fn):
    torch.manual_seed(8)
    weight = torch.randn(6, 40, dtype=torch.float64, requires_grad=True)
    x, target = torch.randn(4, 6, dtype=torch.float64), torch.randn(4, 40, dtype=torch.float64)
    fn(weight, x, target).backward()
    return weight.grad


def test_compressed_gradient():
    torch.testing.assert_close(weight_gradient(torch.compile(loss_fn)), weight_gradient(loss_fn))
