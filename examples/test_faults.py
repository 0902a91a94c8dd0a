"""A crash and a hang, each one failure: pytest examples/test_faults.py --gpudebug=auto --gpudebug-timeout=2

Add the mode `native` for core dumps, or `isolate` for a process to each test.
"""

import threading

import numpy as np
import torch


def test_windows_past_the_end():
    signal = np.ones(16, dtype=np.float32)
    windows = np.lib.stride_tricks.as_strided(signal, shape=(1024, 4), strides=(2**32, 4))
    assert torch.from_numpy(windows).sum() > 0


def test_cache_refills_itself():
    lock = threading.Lock()
    with lock:
        lock.acquire()


def test_still_runs():
    assert torch.ones(2).sum() == 2
