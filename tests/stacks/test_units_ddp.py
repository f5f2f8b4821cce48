"""Units under DistributedDataParallel, and the refusal of a sharded model."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from regrow.stateful import shrink, sparsify
from tests.stacks.ranks import on_ranks, rank
from tests.unit_networks import make, mask_units


def shrunk_after_training():
    model, _ = make("cnn")
    torch.manual_seed(rank())
    replica, x = DistributedDataParallel(model), torch.randn(2 + rank(), 3, 8, 8)
    sparsity = {"type": "polynomial", "init": 0, "final": 0.5, "stop": 4}
    config = {"algorithm": "gmp", "sparsity": sparsity, "pattern": "units", "example": x}
    optimizer = sparsify(replica, torch.optim.Adam(replica.parameters(), lr=0.05), config)
    for _ in range(5):
        optimizer.zero_grad()
        replica(x).square().mean().backward()
        optimizer.step()
    with pytest.raises(ValueError, match="'conv1.weight' is sharded"):
        mask_units(fully_shard(make("cnn")[0]), x)
    return shrink(replica, x).state_dict()


@pytest.mark.slow
def test_all_ranks_end_with_the_same_smaller_model():
    first, second = on_ranks(2, shrunk_after_training)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["conv2.weight"].shape == (4, 3, 3, 3)
