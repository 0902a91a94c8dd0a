"""The profile names the op that makes a loop quadratic: pytest examples/test_profile.py"""

import timeit

import pytest
import torch


def collect(frames):
    clip = frames[0][None]
    for frame in frames[1:]:
        clip = torch.cat([clip, frame[None]])
    return clip


@pytest.mark.gpudebug("profile")
def test_collecting_is_cheap():
    frames = [torch.ones(64, 64)] * 600
    one_copy = min(timeit.repeat(torch.ones(600, 64, 64).clone, number=1, repeat=3))
    assert timeit.timeit(lambda: collect(frames), number=1) < 3 * one_copy
