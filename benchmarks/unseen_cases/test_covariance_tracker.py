import torch


def refresh(cov, batch):
    centred = batch - batch.mean(dim=0)
    variance = centred.square().mean(dim=0) + 1e-3
    updated = torch.diagonal_scatter(cov, variance)
    cov.copy_(updated)
    return updated


def track(fn):
    torch.manual_seed(9)
    cov = torch.full((4, 4), 0.05)
    history = [fn(cov, torch.randn(16, 4) * spread) for spread in (1.0, 2.0, 3.0)]
    return torch.stack(history)


def test_history_of_estimates():
    torch.testing.assert_close(track(torch.compile(refresh)), track(refresh))
