"""pytest examples/test_docc.py --gpudebug=auto -n 2    (needs the extra docc, and no GPU)

Without clang++-21, set DOCC_BACKEND_COMPILER=g++. Both failures are real behaviour of docc 0.8.1.
"""

import docc.torch  # noqa: F401  (registers the backend)
import pytest
import torch


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def calibrate(readings, gain):
    """A missing reading is NaN, and has to stay so."""
    centred = readings - 0.5
    scaled = centred * gain
    clipped = torch.relu(scaled)
    level = torch.tanh(clipped)
    return level + 1.0


def test_missing_readings_stay_missing():
    readings, gain = torch.tensor([0.2, float("nan"), 0.9, 1.4]), torch.full((4,), 2.0)
    compiled = torch.compile(calibrate, backend="docc", options={"target": "openmp"})
    torch.testing.assert_close(compiled(readings, gain), calibrate(readings, gain), equal_nan=True)


def positions(speed, step):
    damped = torch.tanh(speed) * 0.9
    moves = damped * step
    travelled = torch.cumsum(moves, 0)
    return travelled + 3.0


def test_positions():
    speed, step = torch.randn(8), torch.rand(8)
    torch.testing.assert_close(torch.compile(positions, backend="docc")(speed, step), positions(speed, step))


@pytest.mark.gpudebug(target=["none", "sequential", "openmp"])
def test_perceptron():
    """Runs once for each target, though its code names none."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))
    x = torch.randn(2, 8)
    torch.testing.assert_close(torch.compile(model, backend="docc")(x), model(x))
