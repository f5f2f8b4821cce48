"""FSDP2: sharded masks, exact selection, memory and refusals."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from regrow import stateful
from regrow.stateful import sparsify
from tests.helpers import assert_same, mlp
from tests.stacks.gpt2 import CONTEXT, MATRICES, tiny_gpt2
from tests.stacks.ranks import on_ranks, rank
from tests.stacks.recipes import recipe
from tests.stacks.runs import (
    ALGORITHMS,
    FINAL_SPARSITY,
    alone,
    assert_changed,
    assert_matches,
    assert_sparse,
    batch,
    config_of,
    gathered,
    net,
    outcome,
    shard,
    train,
)

pytestmark = pytest.mark.slow


def trained(config, make, options):
    model = shard(net())
    if rank():
        torch.manual_seed(rank())
    optimizer = sparsify(model, make(model.parameters()), config)
    first = gathered(optimizer.masks())
    norms = train(model, optimizer, **options)
    return first, outcome(model, optimizer), norms


def assert_ranks_match_one_process(config, make=torch.optim.AdamW, size=2, **options):
    expected_first, expected, expected_norms = alone(config, make, **options)
    for first, result, norms in on_ranks(size, trained, config, make, options):
        assert_same(first, expected_first)
        assert_matches(result, expected)
        torch.testing.assert_close(norms, expected_norms)
        assert_sparse(result)
        assert_changed(first, result["masks"])


def churn_and_masks():
    model = shard(net())
    optimizer = sparsify(model, torch.optim.AdamW(model.parameters()), config_of("rigl"))
    meter, before = stateful.ChurnMeter(optimizer), gathered(optimizer.masks())
    train(model, optimizer)
    return meter.read(), before, gathered(optimizer.masks())


def test_every_rank_reads_the_churn_of_the_whole_masks():
    for churn, before, after in on_ranks(2, churn_and_masks):
        assert churn == {name: (mask & ~before[name]).sum().item() / mask.sum().item() for name, mask in after.items()}
        assert any(churn.values())


@pytest.mark.parametrize("distribution", ["uniform", "erk", "global"])
@pytest.mark.parametrize("algorithm", ["rigl", "gmp", "set"])
def test_selection_is_that_of_one_process(algorithm, distribution):
    assert_ranks_match_one_process(config_of(algorithm, distribution=distribution))


@pytest.mark.parametrize(
    "config",
    [
        config_of("rigl", pattern="2:4", sparsity=0.5, exclude="2.weight"),
        config_of("gmp", pattern="channels", exclude="4.weight"),
        config_of("rigl", pattern="1x4", distribution="global", exclude="2.weight"),
        config_of("rigl", init_method="checkerboard", rescale=True),
    ],
    ids=["2:4", "channels", "global blocks", "rescaled"],
)
def test_patterns_on_three_ranks(config):
    assert_ranks_match_one_process(config, size=3)


OPTIMIZERS = {
    "Adam": stateful.Adam,
    "Adagrad": stateful.Adagrad,
    "SGD": partial(stateful.SGD, lr=0.1, momentum=0.9),
    "Lamb": stateful.Lamb,
    "Lion": stateful.Lion,
    "RMSprop": partial(stateful.RMSprop, lr=1e-3, centered=True, momentum=0.5),
    "torch SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01, foreach=True),
    "torch fused": partial(torch.optim.AdamW, fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_kind_of_optimizer(name):
    assert_ranks_match_one_process(config_of("rigl"), OPTIMIZERS[name])


@pytest.mark.parametrize("make", [stateful.Adam, torch.optim.Adam])
def test_accumulating_and_clipping_by_the_kept_weights(make):
    assert_ranks_match_one_process(config_of("rigl"), make, passes=2, clip=0.05)


def from_the_recipe(algorithm):
    run = recipe("FSDP2", model=net(rank()), config=config_of(algorithm))
    train(run.model, run.optimizer)
    rows = {}
    for name, mask in run.optimizer.masks().items():
        weight = run.model.get_parameter(name)
        assert isinstance(mask, DTensor)
        assert (mask.dtype, mask.device_mesh, mask.placements) == (torch.bool, weight.device_mesh, weight.placements)
        assert mask.to_local().untyped_storage().nbytes() == weight.to_local().numel()
        rows[name] = len(mask.to_local())
    return rows, outcome(run.model, run.optimizer), str(run.optimizer.report())


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_masks_are_sharded_and_the_gathered_weights_have_the_target_count(algorithm):
    first, second = on_ranks(2, from_the_recipe, algorithm)
    assert first[0] == {"0.weight": 7, "2.weight": 6, "4.weight": 1}
    assert second[0] == {"0.weight": 6, "2.weight": 6, "4.weight": 0}
    assert_same(first[1], second[1])
    assert_sparse(first[1], FINAL_SPARSITY[algorithm])
    assert f"{sum(int(mask.sum()) for mask in first[1]['masks'].values())}" in first[2]


def in_mixed_precision():
    model = shard(net(dtype=torch.float32), mp_policy=MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32))
    optimizer = sparsify(model, stateful.AdamW(model.parameters()), config_of("rigl"))
    first = gathered(optimizer.masks())
    train(model, optimizer)
    return first, outcome(model, optimizer)


def test_mixed_precision():
    first, result = on_ranks(2, in_mixed_precision)[0]
    assert_sparse(result, 0.7)
    assert_changed(first, result["masks"])


def gpt2_with_evaluations(sharded):
    """The root holds the tied embedding and the last block, and leaves them gathered after an evaluation."""
    model = tiny_gpt2().double().eval()
    if sharded:
        fully_shard(model.transformer.h[0])
        fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    tokens = torch.randint(32, (2, CONTEXT))
    evaluate = torch.no_grad()(partial(model, tokens))
    evaluate()
    optimizer = sparsify(model, optimizer, config_of("rigl", distribution="erk"))
    for _ in range(4):
        evaluate()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return outcome(model, optimizer)


def test_gpt2_that_is_evaluated_before_sparsify_and_between_steps():
    result = on_ranks(2, gpt2_with_evaluations, True)[1]
    assert list(result["masks"]) == MATRICES
    assert_matches(result, gpt2_with_evaluations(False))


class PeakOfWholeTensors(TorchDispatchMode):
    """Finds the most bytes that were alive at once, in storages of tensors whose count of entries is in ``entries``."""

    def __init__(self, entries):
        super().__init__()
        self.entries, self.alive, self.peak = entries, {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # comes back as work on local tensors
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.numel() in self.entries:
                self.alive[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        self.alive = {storage: size for storage, size in self.alive.items() if not storage.expired()}
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


WIDTH = 18
LAYER_BYTES = 4 * WIDTH**2


def peaks(depth, config):
    """The peaks of the first masks, of an update, of a load and a report, and of gathering every layer."""
    model = shard(mlp(sizes=[WIDTH] * (depth + 1)))
    # Whole layers, alone or joined. A shard has a third of a layer's entries.
    meters = [PeakOfWholeTensors({count * WIDTH**2 for count in range(1, depth + 1)}) for _ in range(4)]
    with meters[0]:
        optimizer = sparsify(model, torch.optim.SGD(model.parameters()), {**config, "update": {"freq": 1}})
    model(torch.randn(4, WIDTH)).square().sum().backward()
    with meters[1]:
        optimizer.step()
    assert optimizer.sparsity_optimizer.updates == 1
    with meters[2]:
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.report()
    with meters[3]:
        torch.stack([param.full_tensor() for param in model.parameters() if param.dim() == 2])
    return [meter.peak for meter in meters]


def shallow_and_deep(config):
    return peaks(2, config), peaks(16, config)


@pytest.mark.parametrize("distribution", ["uniform", "global"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_no_rank_holds_more_than_one_whole_layer(algorithm, distribution):
    in_transit = 2 * LAYER_BYTES  # each of gloo's two threads may let go of its last buffer late
    for shallow, deep in on_ranks(3, shallow_and_deep, config_of(algorithm, distribution=distribution)):
        assert deep[3] >= 16 * LAYER_BYTES, "the meter must notice when every layer is gathered"
        for phase in range(3):
            assert 0 < deep[phase] <= shallow[phase] + in_transit


def refused(mistake):
    model = net()
    if mistake == "sparsify first":
        optimizer = sparsify(model, torch.optim.Adam(model.parameters()), 0.5)
        with pytest.raises(RuntimeError, match="after whatever replaces parameters, such as fully_shard"):
            train(shard(model), optimizer, 1)
        return None
    early = stateful.Adam(model.parameters())
    if mistake == "optimizer before one layer":
        fully_shard(model[0])
    else:
        shard(model)
    late = stateful.Adam(model.parameters())
    optimizer, config, message = {
        "optimizer first": (early, 0.5, "fully_shard first, then the optimizer, then sparsify"),
        "optimizer before one layer": (early, 0.5, "fully_shard first, then the optimizer, then sparsify"),
        "packed": (late, {"sparsity": 0.5, "packed": True}, "is sharded. Leave packed out"),
        "independent": (late, {"sparsity": 0.5, "process_group": False}, "sharded over ranks.*process_group"),
    }[mistake]
    with pytest.raises(ValueError, match=message):
        sparsify(model, optimizer, config)
    return gathered(dict(model.state_dict()))


@pytest.mark.parametrize("mistake", ["optimizer first", "optimizer before one layer", "packed", "independent"])
def test_what_cannot_work_is_refused_unpruned(mistake):
    for weights in on_ranks(2, refused, mistake):
        assert_same(weights, dict(net().state_dict()))


def test_sparsify_before_fully_shard_is_refused():
    on_ranks(2, refused, "sparsify first")


def flattened():
    model = FullyShardedDataParallel(net(), device_id=torch.device("cpu"), use_orig_params=True)
    with pytest.raises(ValueError, match="shard with fully_shard"):
        sparsify(model, torch.optim.Adam(model.parameters()), 0.5)


def test_the_older_fsdp_is_refused():
    on_ranks(2, flattened)


def half_at_random(weight, sparsity):
    return (torch.randperm(weight.numel()) < weight.numel() // 2).view(weight.shape)


def with_a_first_mask_of_each_ranks_own():
    model = shard(net())
    torch.manual_seed(rank())
    config = {"sparsity": 0.5, "init_method": half_at_random, "seed": 0}
    return gathered(sparsify(model, stateful.Adam(model.parameters()), config).masks())


def test_shards_are_cut_from_the_first_ranks_mask():
    masks = on_ranks(2, with_a_first_mask_of_each_ranks_own)[1]
    torch.manual_seed(0)
    assert_same(masks, {name: half_at_random(mask, 0.5) for name, mask in masks.items()})


def hybrid(seeds):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = shard(net(seeds[rank()]), mesh=mesh)
    optimizer = sparsify(model, torch.optim.AdamW(model.parameters()), config_of("gmp"))
    if len(set(seeds)) == 1:
        train(model, optimizer)
    else:
        with pytest.raises(RuntimeError, match="ranks disagree"):
            train(model, optimizer)
    return outcome(model, optimizer)


def test_replicas_of_shards_match_one_process():
    for result in on_ranks(4, hybrid, (0, 0, 0, 0)):
        assert_matches(result, alone(config_of("gmp"))[1])


def test_replicas_of_shards_never_hold_different_masks():
    masks = [result["masks"] for result in on_ranks(4, hybrid, (0, 0, 1, 1))]
    assert_same(masks, masks[:1] * 4)


def warming_up():
    model = shard(mlp(sizes=(8, 1), dtype=torch.float64))
    optimizer = sparsify(model, torch.optim.Adam(model.parameters(), lr=0.0), 0.5)
    train(model, optimizer, 1)
    return int(optimizer.state_dict()["sparsity"]["step"])


def test_a_first_step_without_lr_counts_on_a_rank_whose_shards_are_empty():
    assert on_ranks(2, warming_up) == [1, 1]


def with_an_overflow_in_one_shard():
    model = shard(net())
    optimizer = sparsify(model, torch.optim.SGD(model.parameters()), config_of("rigl", update={"freq": 1}))
    first = gathered(optimizer.masks())
    model(batch(0)[0]).sum().backward()
    if dist.get_rank() == 1:
        model[0].weight.grad.to_local()[0, 0] = torch.inf
    optimizer.step()
    return first, gathered(optimizer.masks())


def test_an_overflow_on_one_rank_skips_the_update_on_all():
    for first, last in on_ranks(2, with_an_overflow_in_one_shard):
        assert_same(first, last)
