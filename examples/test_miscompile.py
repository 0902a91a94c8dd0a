"""A test that fails because Inductor miscompiles one op. Run it with --gpudebug=auto.

The bug is the one that torch ships for testing its own tools, so it shows on every release and needs no GPU.
"""

import torch
import torch._inductor.config


def loudness(samples, gain):
    centred = samples - samples.mean(dim=-1, keepdim=True)
    energy = (centred * gain).square().cumsum(dim=-1)
    level = torch.log1p(energy)
    return level / level.amax(dim=-1, keepdim=True)


@torch._inductor.config.patch({"cpp.inject_log1p_bug_TESTING_ONLY": "accuracy"})
def test_loudness():
    torch.manual_seed(0)
    samples, gain = torch.randn(4, 64), torch.rand(64)
    torch.testing.assert_close(torch.compile(loudness)(samples, gain), loudness(samples, gain))
