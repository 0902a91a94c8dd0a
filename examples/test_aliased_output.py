"""A real Inductor bug in torch 2.16, which needs no GPU. Run it with --gpudebug=auto.

Inductor removes the multiplication by 1.0, so the output aliases the input, and clamping one overwrites the other.
"""

import torch


def process_track(samples, gain):
    power = samples.square().mean(1)
    level = 10 * torch.log10(power + 1e-6)
    amplified = samples * gain
    peak = samples.abs().amax(1)
    return amplified, level, peak


def test_limiter_preserves_recording():
    torch.manual_seed(0)
    recording = torch.randn(2, 32)
    expected = recording.clone()
    amplified, _, _ = torch.compile(process_track)(recording, 1.0)
    amplified.clamp_(-0.5, 0.5)
    torch.testing.assert_close(recording, expected)
