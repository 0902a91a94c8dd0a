from collections import deque

import torch


class Smoother:
    def __init__(self, span):
        self.recent = deque(maxlen=span)

    def push(self, frame):
        frame = frame.clamp(-2, 2)
        frame = frame - frame.mean()
        self.recent.append(frame)
        average = torch.stack(list(self.recent)).mean(dim=0)
        return torch.tanh(average)


def test_moving_average():
    torch.manual_seed(2)
    plain, fast = Smoother(2), torch.compile(Smoother(2).push)
    for frame in torch.randn(5, 6):
        torch.testing.assert_close(fast(frame), plain.push(frame))
