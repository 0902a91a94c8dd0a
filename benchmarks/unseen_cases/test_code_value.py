import torch


def decode(bits, low, high):
    depth = bits.shape[1]
    place = torch.exp2(torch.arange(depth - 1, -1, -1, dtype=torch.float64))
    level = (bits.double() * place).sum(dim=1)
    fraction = level / 2**depth
    value = low + fraction * (high - low)
    return value.float()


def test_decode_at_every_depth():
    torch.manual_seed(4)
    fast = torch.compile(decode)
    low, high = -torch.rand(5), torch.rand(5) + 1
    for depth in (8, 12, 24, 40):
        bits = torch.rand(5, depth) > 0.5
        torch.testing.assert_close(fast(bits, low, high), decode(bits, low, high))
