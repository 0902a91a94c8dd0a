"""torch warns once in a process, so the first test hides the second one's fault: pytest examples/test_switches.py"""

import pytest
import torch


@pytest.mark.filterwarnings("ignore")
def test_real_part():
    assert torch.tensor(1 + 2j).float() == 1


def spectrum(signal):
    return torch.fft.rfft(signal).to(signal.dtype)


@pytest.mark.gpudebug(warn_always=True)
@pytest.mark.filterwarnings("error")
def test_spectrum_keeps_its_phase():
    assert spectrum(torch.arange(8.0)).shape == (5,)
