"""A loop that keeps many objects stalls now and then: pytest examples/gc_mode

Install the mode first: pip install ./examples/gc_mode
"""

import pytest

pytest.importorskip("gpudebug_gc")


@pytest.mark.gpudebug("gc", max_gc_pause=1)
def test_steps_are_even():
    history = []
    for step in range(300_000):
        history.append({"step": step, "losses": [0.0]})
    assert len(history) == 300_000
