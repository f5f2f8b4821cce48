"""Gradients that are not placed like their weights, and shards that are kept off their mesh's device."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.utils._pytree import tree_map_only

from regrow import stateful
from regrow.stateful import sparsify
from tests.helpers import assert_invariant, assert_same, mlp
from tests.stacks.ranks import on_ranks, rank

pytestmark = pytest.mark.slow

RIGL = {"algorithm": "rigl", "sparsity": 0.6, "update": {"freq": 2}, "seed": 0}


def sequence_parallel(make, config):
    """Each rank has half of the sequence, so it has a partial sum of each replicated weight's gradient."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6)).double()
    batches = torch.randn(5, 8, 6, dtype=torch.float64)
    if dist.is_initialized():
        parallelize_module(model, init_device_mesh("cpu", (2,)), {"*": SequenceParallel(sequence_dim=0)})
        batches = batches.chunk(2, dim=1)[rank()]
    optimizer = make(model.parameters(), lr=0.05)
    optimizer = sparsify(model, optimizer, config) if config else optimizer
    for x in batches:
        optimizer.zero_grad()
        out = model(x)
        (out.to_local() if dist.is_initialized() else out).sin().sum().backward()
        assert not dist.is_initialized() or model[1].weight.grad.placements[0].is_partial()
        optimizer.step()
    return tree_map_only(DTensor, DTensor.to_local, dict(model.state_dict()))


@pytest.mark.parametrize(
    ("name", "config"), [("AdamW", None), ("Lamb", None), ("AdamW", RIGL), ("AdamW", {**RIGL, "algorithm": "set"})]
)
def test_partial_gradients(name, config):
    first, second = on_ranks(2, sequence_parallel, getattr(stateful, name), config)
    assert_same(first, second)
    torch.testing.assert_close(first, sequence_parallel(getattr(torch.optim, name, stateful.Lamb), config))


def test_partial_gradients_around_torchs_optimizer():
    for weights in on_ranks(2, sequence_parallel, torch.optim.AdamW, RIGL):
        torch.testing.assert_close(weights, sequence_parallel(torch.optim.AdamW, RIGL))


def offloaded(make, config, place):
    """Shards on a mesh of simulated devices. With ``CPUOffloadPolicy``, FSDP2 keeps them on the CPU like this."""
    sharded = dist.is_initialized()
    if sharded:
        from tests.device import simulated

        mesh = DeviceMesh.from_group(dist.group.WORLD, simulated.DEVICE.type)

    def put(tensor):
        return distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None).to(place) if sharded else tensor

    def whole(tensor):
        return tensor.to(mesh.device_type).full_tensor().cpu()

    def start(seed):
        model = nn.ParameterList(nn.Parameter(put(param.detach())) for param in mlp(seed).parameters())
        return model, sparsify(model, make(model.parameters()), config)

    def step(model, optimizer, numbers):
        for number in numbers:
            torch.manual_seed(number)
            for param in model:
                param.grad = put(torch.randn(param.shape))
                for hook in (param._post_accumulate_grad_hooks or {}).values():  # FSDP2 calls them itself
                    hook(param)
            optimizer.step()

    model, optimizer = start(0)
    step(model, optimizer, range(3))
    saved = tree_map_only(torch.Tensor, torch.Tensor.cpu, (model.state_dict(), optimizer.state_dict()))
    model, optimizer = start(1)
    with torch.no_grad():
        for param, weight in zip(model, saved[0].values(), strict=True):
            param.copy_(weight.to(param.device))
    optimizer.load_state_dict(saved[1])  # as a dict made with cpu_offload=True
    step(model, optimizer, range(3, 6))
    assert {mask.device for mask in optimizer.masks().values()} == {model[0].device}
    assert torch._C._distributed_c10d._get_work_registry_size() == 0, "a collective was never waited for"
    return tree_map_only(DTensor, whole, (optimizer.masks(), dict(model.state_dict()))), optimizer.report().selected


@pytest.mark.parametrize("place", ["cpu", "simulated"])
@pytest.mark.parametrize(
    ("make", "config"),
    [
        (stateful.AdamW, {**RIGL, "rescale": True}),
        (partial(torch.optim.SGD, momentum=0.9), {**RIGL, "distribution": "global", "max_sparsity": 0.65}),
    ],
)
def test_offloaded_shards_and_an_offloaded_checkpoint(make, config, place):
    (masks, weights), row = offloaded(make, config, place)
    for result in on_ranks(2, offloaded, make, config, place):
        assert_same((result[0][0], result[1]), (masks, row))
        torch.testing.assert_close(result[0][1], weights)


def gloo_workers():
    groups = dist.group.WORLD, dist.new_group([0, 1])
    return [group._get_backend(torch.device("cpu")).options._threads for group in groups]


def test_gloo_has_no_second_worker_that_could_corrupt_the_heap():
    assert on_ranks(2, gloo_workers) == [[1, 1], [1, 1]]


def with_power_sgd():
    model = nn.parallel.DistributedDataParallel(mlp(sizes=(32, 32, 4)))
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = sparsify(model, torch.optim.AdamW(model.parameters()), 0.6)
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(8, 32)).square().mean().backward()
        leaked = bool(model.module[0].weight.grad[~optimizer.masks()["0.weight"]].any())
        optimizer.step()
        assert_invariant(model.module, optimizer)
    return leaked


def test_power_sgd_fills_pruned_gradients_but_no_pruned_weight():
    assert on_ranks(2, with_power_sgd, workers=2) == [True, True]  # its callbacks wait for all-reduces
