"""DistributedDataParallel on two ranks, each with a seed of its own."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from regrow.stateful import Adam, SparseLinear, sparsify, to_sparse_layers
from tests.helpers import assert_same, snapshot
from tests.stacks.ranks import join_group, on_ranks, rank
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
    net,
    outcome,
    train,
)

pytestmark = pytest.mark.slow

ORDERS = ("after the wrap", "before the wrap", "before the group")


def replicated(order, config, make=torch.optim.AdamW, **wrap_options):
    if order != "before the group":
        join_group()
    model = net(rank())
    if order == "after the wrap":
        model = DistributedDataParallel(model, **wrap_options)
    optimizer = sparsify(model, make(model.parameters()), config)
    if order == "before the group":
        join_group()
    return model if order == "after the wrap" else DistributedDataParallel(model, **wrap_options), optimizer


def trained(order, config, make, wrap_options, options):
    model, optimizer = replicated(order, config, make, **wrap_options)
    norms = train(model, optimizer, **options)
    return outcome(model, optimizer), norms


def assert_ranks_match_one_process(order, config, make=torch.optim.AdamW, wrap_options=None, **options):
    results = on_ranks(2, trained, order, config, make, wrap_options or {}, options, joined=False)
    first, expected, norms = alone(config, make, **options)
    assert_same(*results)
    assert_matches(results[0][0], expected)
    torch.testing.assert_close(results[0][1], norms)
    assert_sparse(results[0][0], FINAL_SPARSITY[config["algorithm"]])
    assert_changed(first, expected["masks"])


@pytest.mark.parametrize("init_method", ["random", "topk"])
@pytest.mark.parametrize("algorithm", ["rigl", "gmp", "set"])
@pytest.mark.parametrize("order", ORDERS)
def test_two_ranks_match_one_process_on_the_joined_batch(order, algorithm, init_method):
    assert_ranks_match_one_process(order, config_of(algorithm, init_method=init_method))


@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_accumulating_without_sync_and_clipping(order, views):
    wrap_options = {"gradient_as_bucket_view": views}
    assert_ranks_match_one_process(order, config_of("rigl"), wrap_options=wrap_options, passes=3, clip=0.05)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_our_optimizer(order, packed):
    assert_ranks_match_one_process(order, config_of("rigl", packed=packed), Adam)


def stepped_without_zero_grad():
    model, optimizer = replicated("before the group", config_of("rigl"))
    x, y = batch(0)
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    return outcome(model, optimizer)


def test_ranks_agree_in_a_first_step_that_no_zero_grad_precedes():
    for result in on_ranks(2, stepped_without_zero_grad, joined=False):
        assert_matches(result, alone(config_of("rigl"), stop=1)[1])


def unbroken_and_resumed(algorithm, folder):
    checkpoints = recipe("Distributed checkpoints")
    runs = [recipe("DistributedDataParallel", model=net(rank() + n), config=config_of(algorithm)) for n in (0, 5, 9)]
    unbroken, from_file, from_folder = [(run.model, run.optimizer) for run in runs]
    train(*unbroken, 4)
    saved = snapshot(*unbroken)
    checkpoints.save(*unbroken, folder, 4)
    train(*unbroken, start=4)
    from_file[0].load_state_dict(saved["model"])
    from_file[1].load_state_dict(saved["optimizer"])
    train(*from_file, start=4)
    train(*from_folder, start=checkpoints.resume(*from_folder, folder))
    return [outcome(*run) for run in (unbroken, from_file, from_folder)]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_resumed_run_is_bit_identical(algorithm, tmp_path):
    for unbroken, *resumed in on_ranks(2, unbroken_and_resumed, algorithm, tmp_path):
        assert_sparse(unbroken, FINAL_SPARSITY[algorithm])
        assert_same(resumed, [unbroken] * 2)


def compact_and_resumed(convert, folder):
    checkpoints, config, runs = recipe("Distributed checkpoints"), config_of("rigl", packed=not convert), []
    for seed in (rank(), 7):
        model = net(seed)
        if convert:
            to_sparse_layers(model, config, force=True)
        model = DistributedDataParallel(model)
        runs.append((model, sparsify(model, Adam(model.parameters()), config)))
    train(*runs[0], 4)
    checkpoints.save(*runs[0], folder, 4)
    train(*runs[0], start=4)
    train(*runs[1], start=checkpoints.resume(*runs[1], folder))
    return [outcome(*run) for run in runs]


@pytest.mark.parametrize("convert", [False, True], ids=["packed", "SparseLinear"])
def test_compact_state_resumes_from_a_distributed_checkpoint(convert, tmp_path):
    for unbroken, resumed in on_ranks(2, compact_and_resumed, convert, tmp_path):
        assert_same(resumed, unbroken)


def with_sparse_layers(order, algorithm, passes):
    if order == "in the group":
        join_group()
    model = net(0 if order == "alone" else rank())
    to_sparse_layers(model, config_of(algorithm), force=True)
    assert isinstance(model[0], SparseLinear)
    optimizer = sparsify(model, Adam(model.parameters()), config_of(algorithm))
    first = optimizer.masks()
    if order == "before the group":
        join_group()
    model = model if order == "alone" else DistributedDataParallel(model)
    train(model, optimizer, passes=passes)
    assert_changed(first, optimizer.masks())
    return outcome(model, optimizer)


@pytest.mark.parametrize(("algorithm", "passes"), [("rigl", 1), ("rigl", 2), ("set", 1)])
@pytest.mark.parametrize("order", ["in the group", "before the group"])
def test_sparse_layers_grow_as_in_one_process(order, algorithm, passes):
    results = on_ranks(2, with_sparse_layers, order, algorithm, passes, joined=False)
    assert_same(*results)
    assert_matches(results[0], with_sparse_layers("alone", algorithm, passes))


def with_convolutions():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3)).double()
    images = torch.randn(4, 2, 6, 6, dtype=torch.float64)
    images = images.chunk(2)[rank()] if dist.is_initialized() else images
    assert len(to_sparse_layers(model, config_of("rigl"), example=images, force=True).convolutions) == 2
    optimizer = sparsify(model, Adam(model.parameters()), config_of("rigl"))
    first, replica = optimizer.masks(), DistributedDataParallel(model) if dist.is_initialized() else model
    for _ in range(7):
        optimizer.zero_grad()
        replica(images).square().mean().backward()
        optimizer.step()
    assert_changed(first, optimizer.masks())
    return optimizer.masks()


def with_convolutions_and_other_examples():
    return with_convolutions(), to_sparse_layers(Branches(), example=next(net(0).parameters()), force=True).converted


def test_convolutions_grow_as_in_one_process_and_a_layer_converts_on_all_ranks_or_none():
    for masks, converted in on_ranks(2, with_convolutions_and_other_examples):
        assert_same(masks, with_convolutions())
        assert converted == ()  # each rank's example reaches only its own branch


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList([net(0), net(1)])

    def forward(self, x):
        if dist.is_initialized():
            return self.branches[rank()](x)
        return torch.cat([branch(rows) for branch, rows in zip(self.branches, x.chunk(2), strict=True)])


def with_a_branch_for_each_rank(convert):
    model = Branches()
    if convert:
        to_sparse_layers(model, config_of("rigl"), force=True)
    optimizer = sparsify(model, Adam(model.parameters()), config_of("rigl"))
    if dist.is_initialized():
        model = DistributedDataParallel(model, find_unused_parameters=True)
    train(model, optimizer)
    return outcome(model, optimizer)


@pytest.mark.parametrize("convert", [False, True])
def test_a_layer_that_only_one_rank_uses(convert):
    for result in on_ranks(2, with_a_branch_for_each_rank, convert):
        assert_matches(result, with_a_branch_for_each_rank(convert))


def with_positions_that_are_never_shared():
    model = net(rank())
    to_sparse_layers(model, 0.7, force=True)
    optimizer = sparsify(model, Adam(model.parameters()), 0.7)
    join_group()
    with pytest.raises(RuntimeError, match="'0.weight' is a sparse layer whose positions differ"):
        train(DistributedDataParallel(model, broadcast_buffers=False), optimizer, 1)


def test_sparse_layers_with_other_positions_on_each_rank_are_refused():
    on_ranks(2, with_positions_that_are_never_shared, joined=False)


def diverging(algorithm):
    model = net(rank())
    optimizer = sparsify(model, Adam(model.parameters()), config_of(algorithm))
    first = optimizer.masks()
    with pytest.raises(RuntimeError, match="ranks disagree.*DistributedDataParallel.*process_group=False"):
        train(model, optimizer)
    return first, optimizer.masks()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_diverging_ranks_raise_and_keep_their_masks(algorithm):
    (first, last), other = on_ranks(2, diverging, algorithm)
    assert_same([last, *other], [first] * 3)


def with_other_parameters():
    model = net()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    with pytest.raises(RuntimeError, match="different parameters"):
        sparsify(model, Adam(model.parameters()), {"sparsity": 0.5, "param_filter": f"{2 * rank()}.weight"})
    return before, dict(model.state_dict())


def test_ranks_that_sparsify_different_parameters_are_refused_unpruned():
    for before, after in on_ranks(2, with_other_parameters):
        assert_same(before, after)


def independent():
    model = net(rank())
    optimizer = sparsify(model, torch.optim.AdamW(model.parameters()), config_of("rigl", process_group=False))
    train(model, optimizer, 11 - 4 * rank(), shared=False)
    return outcome(model, optimizer)


def test_independent_runs_need_not_agree_or_keep_pace():
    first, second = on_ranks(2, independent)
    assert_same(first, alone(config_of("rigl"))[1])
    assert_changed(first["masks"], second["masks"])
    assert_sparse(second, 0.7)


def in_a_subgroup():
    group = dist.new_group([1, 2])
    if rank() == 0:
        return None
    model = DistributedDataParallel(net(rank() - 1), process_group=group)
    config = config_of("rigl", process_group=group, init_method="topk")
    optimizer = sparsify(model, torch.optim.AdamW(model.parameters()), config)
    train(model, optimizer, shared=False)
    return outcome(model, optimizer)


def test_a_process_group_leaves_the_other_ranks_out():
    for result in on_ranks(3, in_a_subgroup)[1:]:
        assert_matches(result, alone(config_of("rigl", init_method="topk"))[1])


def with_zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(net())
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer.*fully_shard"):
        sparsify(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam), 0.5)
    return all(bool(param.all()) for param in model.parameters())


def test_zero_redundancy_is_refused_unpruned():
    assert on_ranks(2, with_zero_redundancy) == [True, True]
