"""A run is never left half changed, and the invariant holds whatever happens between steps."""

import copy
import gc
import signal
import threading
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from regrow import stateful
from regrow.stateful import Adam, AdamW, RigL, SparsityWrapperOptimizer, dense_state_dict, sparsify, to_sparse_layers
from regrow.stateful.inplace.writes import commit
from tests.helpers import (
    CONFIGS,
    assert_invariant,
    assert_same,
    build,
    counts,
    inputs_at,
    loss_at,
    mlp,
    snapshot,
    train,
)
from tests.interrupts import interrupted

RIGL = {**CONFIGS["rigl"], "seed": 1}
STORAGES = ["masked", "packed", "sparse layers", "torch", "sparse layers, torch"]


def start(storage, config=RIGL, **options):
    model, config = mlp(**options), {**config, "packed": storage == "packed"}
    if "sparse layers" in storage:
        to_sparse_layers(model, config, force=True)
    return model, sparsify(model, (torch.optim.Adam if "torch" in storage else Adam)(model.parameters()), config)


def about_to_update(storage, config=RIGL):
    model, optimizer = start(storage, config)
    train(model, optimizer, 2)
    optimizer.zero_grad()
    loss_at(2, model).backward()
    return model, optimizer


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES)
def test_an_interrupted_update_happened_or_did_not(storage):
    config = {**RIGL, "drop_fraction": [0.2, 0.5]}
    done, skipped = about_to_update(storage, config), about_to_update(storage, config)
    places = interrupted(done[1].step)
    with mock.patch("regrow.stateful.sparsity.run.update_masks"):
        skipped[1].step()
    outcomes = [snapshot(*skipped), snapshot(*done)]
    seen = set()
    for place in [*range(1, places - 250, 41), *range(places - 250, places, 3)]:  # the writes come last
        model, optimizer = about_to_update(storage, config)
        interrupted(optimizer.step, at=place)
        saved = snapshot(model, optimizer)
        if saved["optimizer"]["sparsity"]["step"] == 3:
            seen.add(updates := optimizer.sparsity_optimizer.updates)
            assert_same(saved, outcomes[updates])
        optimizer.load_state_dict(saved["optimizer"])
        train(model, optimizer, 4, start=3)
        assert optimizer.sparsity_optimizer.updates == 1  # at its own step, or at the next
    assert seen == {0, 1}


@pytest.mark.slow
def test_an_interrupted_step_loses_no_weight_of_a_large_tensor():
    def ready():
        model, optimizer = start("masked", {"sparsity": 0.9, "seed": 0}, sizes=(300, 300))
        loss_at(0, model).backward()
        return model, optimizer

    for place in range(1, interrupted(ready()[1].step), 3):
        model, optimizer = ready()
        interrupted(optimizer.step, at=place)
        assert torch.equal(model[0].weight != 0, optimizer.masks()["0.weight"])


@pytest.mark.slow
def test_an_interrupted_sparsify_prunes_every_layer_or_none():
    def prune(model):
        stateful.Static(model, 0.5, rescale=True, seed=0)

    dense, pruned = mlp(), mlp()
    places, seen = interrupted(partial(prune, pruned)), set()
    for place in range(1, places, 5):
        model = mlp()
        interrupted(partial(prune, model), at=place)
        seen.add(untouched := bool(model[0].weight.all()))
        assert_same(model.state_dict(), (dense if untouched else pruned).state_dict())
    assert seen == {False, True}


@pytest.mark.parametrize("storage", ["packed", "torch"])
def test_an_interrupted_load_happened_or_did_not(storage):
    model, optimizer = start(storage)
    saves = []
    for stop in (2, 4):
        train(model, optimizer, stop, stop - 2)
        saves.append(snapshot(model, optimizer)["optimizer"])
    seen = set()
    for place in range(1, interrupted(partial(optimizer.load_state_dict, saves[1])), 7):
        optimizer.load_state_dict(saves[0])
        interrupted(partial(optimizer.load_state_dict, saves[1]), at=place)
        seen.add(updates := optimizer.sparsity_optimizer.updates)
        assert_same(optimizer.state_dict(), saves[updates])
    assert seen == {0, 1}


def test_a_real_ctrl_c_waits_for_the_last_write():
    made = []

    def second():
        if 2 not in made:
            made.append(2)
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        commit([partial(made.append, 1), second, partial(made.append, 3)])
    assert made == [1, 2, 3]
    with pytest.raises(ZeroDivisionError):
        commit([lambda: 1 / 0])


def test_a_score_that_fails_leaves_masks_and_schedules_as_they_were():
    def score(layer):
        return layer.weight.abs() if layer.step == 0 or layer.name == "0.weight" else 1 / 0

    model, optimizer = build({"algorithm": "gmp", "sparsity": [0.25, 0.5], "score": score})
    before = optimizer.state_dict()["sparsity"]
    with pytest.raises(ZeroDivisionError):
        train(model, optimizer, 1)
    overdue = {"version": 4, "step": torch.tensor(1), "groups": {"0": {**before["groups"]["0"], "updates": (0, True)}}}
    assert_same(optimizer.state_dict()["sparsity"], {**before, **overdue})
    assert_invariant(model, optimizer)


@pytest.mark.parametrize("sizes", [(8, 16, 4), (300, 300, 4)], ids=["small", "large"])
@pytest.mark.parametrize("sparsity", [0.5, 0.9])
@pytest.mark.parametrize("name", ["AdamW", "SGD", "Lion", "Lamb"])
def test_a_write_to_our_moments_through_data(name, sparsity, sizes):
    make = partial(getattr(stateful, name), **({"momentum": 0.9} if name == "SGD" else {}))
    model, optimizer = build(sparsity, make, sizes=sizes)
    train(model, optimizer, 1)
    optimizer.state[model[0].weight]["momentum_buffer" if name == "SGD" else "exp_avg"].data.fill_(1)
    train(model, optimizer, 2, start=1)
    assert_invariant(model, optimizer)


def test_a_write_to_a_large_moment_of_torchs_through_data_reaches_no_weight():
    model, optimizer = build(RIGL, torch.optim.AdamW, sizes=(300, 300, 4))
    train(model, optimizer, 1)
    before, moment = optimizer.masks()["0.weight"], optimizer.state[model[0].weight]["exp_avg"]
    moment.data.fill_(1)
    train(model, optimizer, 2, start=1)
    assert not model[0].weight[~before].any()
    train(model, optimizer, 3, start=2)
    assert not moment[~before].any()  # so the weights that have just grown start at zero


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("storage", ["masked", "packed", "torch"])
def test_a_write_to_the_weights_through_data(storage, frozen):
    model, optimizer = start(storage)
    train(model, optimizer, 1)
    model[0].weight.requires_grad_(not frozen).data.fill_(1)
    train(model, optimizer, 2, start=1)
    assert_invariant(model, optimizer)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("storage", ["masked", "packed", "torch"])
def test_an_edited_mask_is_in_force_at_the_next_step(storage, in_place):
    model, optimizer = start(storage, {"sparsity": 0.9}, sizes=(300, 300, 4))
    train(model, optimizer, 2)
    state = optimizer.state[model[0].weight]
    new = state["mask"].roll(1)
    state["mask"] = state["mask"].copy_(new) if in_place else new
    train(model, optimizer, 3, start=2)
    assert torch.equal(optimizer.masks()["0.weight"], new)
    assert model[0].weight[new & ~new.roll(-1)].any()
    assert_invariant(model, optimizer)


def input_gradient_first(model, step):
    x = inputs_at(step + 50, model).requires_grad_()
    torch.autograd.grad(100 * model(x).square().sum(), x)
    loss_at(step, model).backward()


def weight_gradients_for_logging(model, step):
    loss_at(step, model).backward()
    torch.autograd.grad(100 * loss_at(step + 50, model), list(model.parameters()))
    loss_at(step + 9, model).backward()


def biases_alone(model, step):
    (100 * loss_at(step + 50, model)).backward(inputs=[model[0].bias])
    loss_at(step, model).backward()


def assigned_by_hand(model, step):
    params = list(model.parameters())
    first, _, second = (torch.autograd.grad(loss_at(step + offset, model), params) for offset in (0, 50, 9))
    for param, one, other in zip(params, first, second, strict=True):
        param.grad = one - 3 * other


def zeroed_in_place(model, step):
    (100 * loss_at(step + 50, model)).backward()
    model.zero_grad(set_to_none=False)
    loss_at(step, model).backward()


def scaled_between_passes(model, step):
    for offset in (50, 0):
        loss_at(step + offset, model).backward()
        for param in model.parameters():
            param.grad.mul_(0.1)


def one_input_buffer(model, step):
    x = torch.empty_like(inputs_at(0, model))
    for offset in (0, 9):
        model(x.copy_(inputs_at(step + offset, model))).square().mean().backward()


def twice_through_one_graph(model, step):
    out = model(inputs_at(step, model))
    out[:, 0].square().mean().backward(retain_graph=True)
    out[:, 1].sin().mean().backward()


def with_a_penalty(model, step):
    (loss_at(step, model) + 0.1 * sum(param.square().sum() for param in model.parameters())).backward()


def through_the_weight(model, step):
    (loss_at(step, model) + 0.02 * (model[2].weight @ model[0].weight - 1).square().sum()).backward()


def recomputed(model, step):
    for reentrant in (False, True):
        x = inputs_at(step + reentrant, model).requires_grad_()
        checkpoint(model, x, use_reentrant=reentrant).square().mean().backward()


@pytest.mark.parametrize(
    "backward",
    [
        input_gradient_first,
        weight_gradients_for_logging,
        biases_alone,
        assigned_by_hand,
        zeroed_in_place,
        scaled_between_passes,
        one_input_buffer,
        twice_through_one_graph,
        with_a_penalty,
        through_the_weight,
        recomputed,
    ],
)
def test_a_sparse_layer_grows_by_the_gradient_that_a_masked_one_sees(backward):
    runs = [start(storage, sizes=(20, 30, 10), dtype=torch.float64) for storage in ("sparse layers", "masked")]
    first = runs[0][1].masks()
    for model, optimizer in runs:
        for step in range(6):
            model.zero_grad()
            backward(model, step)
            optimizer.step()
    assert_same(runs[0][1].masks(), runs[1][1].masks())
    assert not torch.equal(first["0.weight"], runs[0][1].masks()["0.weight"])


def test_gradients_that_are_never_zeroed():
    runs = [start(storage, sizes=(20, 30, 10), dtype=torch.float64) for storage in ("sparse layers", "masked")]
    for model, optimizer in runs:
        for step in range(3):
            loss_at(step, model).backward()
            optimizer.step()
    assert_same(runs[0][1].masks(), runs[1][1].masks())


def live_batches(model, rows):
    """How many tensors of ``rows`` rows are alive after some passes with as many."""
    for step in range(3):
        model(inputs_at(step, model, rows)).sum().backward()
    gc.collect()
    return sum(type(one) is torch.Tensor and one.shape[:1] == (rows,) for one in gc.get_objects())


@pytest.mark.parametrize("end", ["collected", "removed", "replaced", "bypassed"])
def test_a_wrapper_that_has_ended_leaves_no_batch_behind(end):
    model, optimizer = start("sparse layers")
    train(model, optimizer, 2)
    assert live_batches(model, 137) > 0
    if end == "collected":
        del optimizer
        gc.collect()
    elif end == "removed":
        optimizer.remove()
    elif end == "replaced":
        _later = sparsify(model, Adam(model.parameters()), 0.7)
    else:
        torch.optim.SGD(model.parameters()).step()
    assert live_batches(model, 137) == 0


def test_sparsify_in_one_thread_and_steps_in_another():
    errors, done = [], threading.Event()

    def step_on():
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        try:
            while not done.is_set():
                optimizer.step()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=step_on)
    thread.start()
    try:
        runs = [start(storage) for storage in STORAGES * 8]
        for _, optimizer in runs[::2]:
            optimizer.remove()
    finally:
        done.set()
        thread.join()
    assert errors == []


def test_the_work_of_a_step_does_not_grow_with_unrelated_wrappers():
    model, optimizer = start("torch", {"sparsity": 0.5})
    plain = torch.optim.SGD(mlp().parameters())
    train(model, optimizer, 2)
    gc.collect()
    before = interrupted(optimizer.step), interrupted(plain.step)
    others = [start("masked") for _ in range(10)]
    assert (interrupted(optimizer.step), interrupted(plain.step)) == before
    assert len(others) == 10


@pytest.mark.parametrize("final", [0.5, 0.0])
@pytest.mark.parametrize("algorithm", ["gmp", "set", "rigl"])
def test_resuming_a_run_whose_sparsity_falls_from_one(algorithm, final):
    config = {"algorithm": algorithm, "sparsity": [1.0, final], "update": {"freq": 2}}
    model, optimizer = build(config)
    train(model, optimizer, 2)
    assert optimizer.masks()["0.weight"].any() and not model[0].weight.any()
    saved = snapshot(model, optimizer)
    resumed = build(config, seed=1)
    resumed[0].load_state_dict(saved["model"])
    resumed[1].load_state_dict(saved["optimizer"])
    for run in ((model, optimizer), resumed):
        train(*run, 3, start=2)
    assert_same(snapshot(*resumed), snapshot(model, optimizer))


@pytest.mark.parametrize("duplicate", [lambda run: run, copy.deepcopy])
def test_weights_that_the_first_masks_took_are_still_missed(duplicate):
    config = {"algorithm": "set", "sparsity": [0.75, 0.25], "update": {"freq": 2}, "init_method": "topk"}
    model, optimizer = build(config)
    train(model, optimizer, 3)
    saved, model = snapshot(model, optimizer), mlp(seed=1)
    model.load_state_dict(saved["model"])
    optimizer = sparsify(model, Adam(model.parameters()), config)
    optimizer.load_state_dict(saved["optimizer"])
    with pytest.raises(RuntimeError, match="denser than step 0"):
        train(*duplicate((model, optimizer)), 1)


def test_settings_edited_in_the_live_group_take_effect():
    model, optimizer = build({"algorithm": "gmp", "sparsity": 0.25, "update": {"freq": 100}})
    group = optimizer.sparsity_optimizer.param_groups[0]
    train(model, optimizer, 1)
    group.update(sparsity=0.5, update={"freq": 1}, pattern="2:4", packed=True, note="mine")
    train(model, optimizer, 2, start=1)
    assert (optimizer.masks()["0.weight"].reshape(-1, 4).sum(1) == 2).all()
    assert optimizer.state[model[0].weight]["exp_avg"].shape == (64,)
    group.update(sparsity=0.75, algorithm=None, packed=False)
    train(model, optimizer, 3, start=2)
    assert counts(optimizer)["0.weight"] == 64
    assert optimizer.state[model[0].weight]["exp_avg"].shape == (16, 8)
    before, group["pattern"] = snapshot(model, optimizer)["model"], "3x3"
    with pytest.raises(ValueError, match="does not fit '0.weight'"):
        train(model, optimizer, 4, start=3)
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("make", [AdamW, torch.optim.AdamW])
@pytest.mark.parametrize("own_step", [False, True])
def test_the_sparsity_optimizers_hooks_and_own_step_are_part_of_the_wrappers(make, own_step):
    calls = []

    class Counting(RigL):
        def step(self):
            calls.append("own")
            super().step()

    model, config = mlp(), {"sparsity": 0.7, "update": {"freq": 2}, "seed": 0}
    sparsity = (Counting if own_step else RigL)(model, **config)
    optimizer = SparsityWrapperOptimizer(make(model.parameters()), sparsity)
    sparsity.register_step_post_hook(lambda *_: calls.append(sparsity.updates))
    train(model, optimizer, 4)
    expected = build({"algorithm": "rigl", **config}, make)
    train(*expected, 4)
    assert_same(dense_state_dict(model), expected[0].state_dict())
    assert (calls.count("own"), calls[-1]) == (4 * own_step, 2)
