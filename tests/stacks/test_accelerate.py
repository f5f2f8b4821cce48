"""Accelerate, which wraps the wrapper."""

import pytest
import torch
from accelerate import Accelerator

from regrow import stateful
from regrow.stateful import sparsify
from tests.helpers import assert_same
from tests.stacks.ranks import on_ranks, rank
from tests.stacks.recipes import recipe
from tests.stacks.runs import (
    ALGORITHMS,
    STEPS,
    alone,
    assert_changed,
    assert_matches,
    assert_resumes,
    assert_sparse,
    batch,
    config_of,
    net,
    outcome,
)

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


def broken_and_unbroken(algorithm, folder, seed=0):
    batches = [batch(number) for number in range(2 * STEPS)]
    run = recipe("Accelerate", model=net(seed), config=config_of(algorithm))
    run.train(batches[:8])
    run.accelerator.save_state(folder)
    run.accelerator.wait_for_everyone()
    middle = outcome(run.model, run.sparse)
    run.train(batches[8:])
    fresh = recipe("Accelerate", model=net(seed + 7), config=config_of(algorithm))
    fresh.accelerator.load_state(folder)
    fresh.train(batches[8:])
    return middle, outcome(fresh.model, fresh.sparse), outcome(run.model, run.sparse)


def assert_resumes_and_matches_the_plain_loop(results, algorithm):
    assert_resumes(results, algorithm)
    assert_matches(results[-1], alone(config_of(algorithm), passes=2)[1])


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "set"])
def test_it_steps_masks_saves_and_loads(algorithm, tmp_path):
    assert_resumes_and_matches_the_plain_loop(broken_and_unbroken(algorithm, tmp_path), algorithm)


def on_two_ranks(algorithm, folder):
    assert Accelerator(cpu=True).num_processes == 2
    return broken_and_unbroken(algorithm, folder, rank())


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_two_ranks(algorithm, tmp_path):
    first, second = on_ranks(2, on_two_ranks, algorithm, tmp_path)
    assert_same(first, second)
    assert_resumes_and_matches_the_plain_loop(first, algorithm)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("packed", [False, True])
def test_mixed_precision_clipping_and_a_scheduler(packed):
    accelerator, model = Accelerator(mixed_precision="bf16", cpu=True), net(dtype=torch.float32)
    sparse = sparsify(model, stateful.Adam(model.parameters(), lr=1.0), config_of("rigl", packed=packed))
    first, scheduler = sparse.masks(), torch.optim.lr_scheduler.ExponentialLR(sparse, 0.5)
    model, optimizer, scheduler = accelerator.prepare(model, sparse, scheduler)
    for step in range(4):
        x, y = batch(step, torch.float32)
        accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
        accelerator.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert sparse.optimizer.param_groups[0]["lr"] == 0.5**4
    assert_sparse(outcome(model, sparse), 0.7)
    assert_changed(first, sparse.masks())


def test_prepare_leaves_weights_that_were_loaded_after_sparsify():
    model = net()
    sparse = sparsify(model, torch.optim.Adam(model.parameters()), 0.7)
    model.load_state_dict(net(7).state_dict())
    model, optimizer = Accelerator(cpu=True).prepare(model, sparse)
    with pytest.raises(RuntimeError, match="not zero where its mask prunes"):
        optimizer.step()
    assert_same(dict(model.state_dict()), dict(net(7).state_dict()))


@pytest.mark.parametrize("already_sparse", [False, True])
def test_a_prepared_optimizer_is_refused_unpruned(already_sparse):
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    optimizer = sparsify(model, optimizer, 0.0) if already_sparse else optimizer
    model, optimizer = Accelerator(cpu=True).prepare(model, optimizer)
    with pytest.raises(ValueError, match="sparsify first, then prepare"):
        sparsify(model, optimizer, 0.7)
    assert_same(dict(model.state_dict()), dict(net().state_dict()))
