"""Algorithms with state, and budgets that read the weights, on several ranks. One start of the ranks runs them all."""

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from regrow import pure
from regrow.stateful import Adam, sparsify
from tests.helpers import CONFIGS, LATER_CONFIGS, assert_same
from tests.stacks.ranks import join_group, on_ranks, rank
from tests.stacks.recipes import recipe
from tests.stacks.runs import assert_changed, net, outcome, shard, train


def relative_average(layer):
    return layer.state["average"].lerp(layer.grad.abs() / layer.grad.norm(), 0.5)


def by_moment(layer):
    return layer.moments["exp_avg_sq"] * layer.weight.square()


def by_size_of_the_weights(weights, sparsity):
    return {name: sparsity / (1 + weight.abs().max()) for name, weight in weights.items()}


OWN = pure.Algorithm(by_moment, lambda layer: layer.state["average"], state={"average": relative_average})
RUNS = {
    **LATER_CONFIGS,
    "ste 2:4": {"algorithm": "ste", "pattern": "2:4", "exclude": "2.weight"},
    "movement, global": {**LATER_CONFIGS["movement"], "distribution": "global"},
    "granet, global": {**LATER_CONFIGS["granet"], "distribution": "global", "max_sparsity": 0.85},
    "ste, lamp": {**LATER_CONFIGS["ste"], "distribution": "lamp"},
    "function": {**CONFIGS["gmp"], "distribution": by_size_of_the_weights},
    "own": {**CONFIGS["rigl"], "algorithm": OWN},
}


def start(name, model):
    make = Adam if list(RUNS).index(name) % 2 else torch.optim.AdamW
    return model, sparsify(model, make(model.parameters(), lr=0.02), {**RUNS[name], "seed": 0})


def replicated(name, seed):
    model, optimizer = start(name, net(seed + rank()))
    return DistributedDataParallel(model), optimizer


def sharded(name, seed):
    model, optimizer = start(name, shard(net(seed)))
    for own in optimizer.state_dict()["sparsity"].get("state", {}).values():
        assert all(isinstance(value, DTensor) for value in own.values())
    return model, optimizer


def unbroken_and_resumed(make, folder):
    checkpoints, results = recipe("Distributed checkpoints"), {}
    for index, name in enumerate(RUNS):
        unbroken, resumed = make(name, 0), make(name, 7)
        train(*unbroken, 4)
        checkpoints.save(*unbroken, folder / str(index), 4)
        train(*unbroken, start=4)
        train(*resumed, start=checkpoints.resume(*resumed, folder / str(index)))
        results[name] = outcome(*unbroken), outcome(*resumed)
    return results


def assert_like_one_process(result, name):
    run = start(name, net())
    first = run[1].masks()
    train(*run)
    expected = outcome(*run)
    assert_changed(first, expected["masks"])
    assert_same([result[key] for key in ("masks", "groups")], [expected[key] for key in ("masks", "groups")])
    for key in ("weights", "state", "algorithm"):
        torch.testing.assert_close(result[key], expected[key], rtol=1e-7, atol=1e-10)
    assert not any(result["weights"][key][~mask].any() for key, mask in result["masks"].items())


@pytest.fixture(scope="module", params=[replicated, sharded])
def results(request, tmp_path_factory):
    return on_ranks(2, unbroken_and_resumed, request.param, tmp_path_factory.mktemp("checkpoints"))


@pytest.mark.slow
def test_two_ranks_match_one_process_and_resume_bit_for_bit(results):
    assert_same(*results)
    for name, (unbroken, resumed) in results[0].items():
        assert_same(resumed, unbroken)
        assert_like_one_process(unbroken, name)


def before_the_group():
    model, optimizer = start("movement", net(rank()))
    join_group()
    model = DistributedDataParallel(model)
    train(model, optimizer)
    return outcome(model, optimizer)


@pytest.mark.slow
def test_ranks_that_meet_after_sparsify_take_the_first_ones_latent_weights():
    for result in on_ranks(2, before_the_group, joined=False):
        assert_like_one_process(result, "movement")
