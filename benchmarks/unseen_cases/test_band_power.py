import numpy as np
import torch


@torch.library.custom_op("audiolib::magnitudes", mutates_args=())
def magnitudes(signal: torch.Tensor) -> torch.Tensor:
    spectrum = np.fft.rfft(signal.numpy(), axis=-1)
    return torch.from_numpy(np.abs(spectrum).astype(np.float32))


@magnitudes.register_fake
def _(signal):
    return signal.new_empty(signal.shape[0], signal.shape[1] // 2)


def band_power(signal, window):
    signal = signal - signal.mean(dim=1, keepdim=True)
    bins = magnitudes(signal * window)
    power = bins.square().sum(dim=1) / bins.shape[1]
    return 10 * torch.log10(power + 1e-8)


def test_band_power():
    torch.manual_seed(10)
    args = torch.randn(3, 32), torch.hann_window(32)
    torch.testing.assert_close(torch.compile(band_power)(*args), band_power(*args), atol=1e-4, rtol=1e-4)
