import torch


def classify(x, w_body, w_head):
    x = x - x.mean(dim=1, keepdim=True)
    features = torch.tanh(x @ w_body)
    pooled = features * torch.sigmoid(features)
    score = (pooled @ w_head).logsumexp(dim=1).sum()
    return score, features


def saliency(fn):
    torch.manual_seed(21)
    x, w_body, w_head = torch.randn(3, 6), torch.randn(6, 8, requires_grad=True), torch.randn(8, 4)
    score, features = fn(x, w_body, w_head)
    (grad,) = torch.autograd.grad(score, features)
    return (grad * features).relu()


def test_saliency():
    torch.testing.assert_close(saliency(torch.compile(classify)), saliency(classify))
