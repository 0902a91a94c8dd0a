"""One rank has a batch fewer than the other: pytest examples/test_distributed.py"""

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def train(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for batch in torch.arange(13.0)[rank::2]:
        dist.all_reduce(batch)
    dist.destroy_process_group()


@pytest.mark.gpudebug("distributed", timeout=60)
def test_two_ranks(tmp_path):
    mp.spawn(train, args=(tmp_path / "store",), nprocs=2)
