"""Two faults that show only now and then, and under this mode every time: pytest examples/test_deterministic.py"""

import pytest
import torch

pytestmark = pytest.mark.gpudebug("deterministic")


def latest_reading(sensors, values, count):
    # Where a sensor comes twice, any of its values may be the one that is kept.
    return torch.zeros(count).put_(sensors, values)


def test_last_write_wins():
    readings = latest_reading(torch.tensor([0, 1, 0]), torch.tensor([1.0, 2.0, 3.0]), 2)
    assert readings.tolist() == [3.0, 2.0]


def pad(rows, width):
    # New memory is often zero, and then this seems to work.
    batch = torch.empty(len(rows), width)
    for index, row in enumerate(rows):
        batch[index, : len(row)] = row
    return batch


def test_padding_is_zero():
    batch = pad([torch.ones(2), torch.ones(2)], 4)
    torch.testing.assert_close(batch, torch.tensor([[1.0, 1.0, 0.0, 0.0]] * 2))
