import torch
import torch.nn.functional as F


def strongest_peak(frames, window, band_gain):
    energy = (frames * window).square()
    energy = F.avg_pool1d(energy, 2)
    if energy.max() < 1e-6:
        return None
    level = torch.log1p(energy)
    by_band = level.t() * band_gain
    peak = by_band.argmax()
    if peak < 0:
        return None
    count = frames.shape[0]
    return torch.stack([peak // count, peak % count])


def test_finds_band_and_frame():
    torch.manual_seed(11)
    frames = torch.randn(5, 80) * 0.1
    frames[3, 20:22] = 4.0
    args = frames, torch.rand(80) + 0.5, torch.tensor(1.5)
    assert torch.compile(strongest_peak)(*args).tolist() == [10, 3]
