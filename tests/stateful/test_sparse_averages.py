"""A running average of sparse layers is right, or is refused. Other copies are left alone."""

import copy
import pickle

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from regrow.stateful import dense_state_dict, to_dense_layers
from tests.helpers import assert_same, loss_at, train
from tests.stateful.test_sparse_linear import converted

CONFIG = {"algorithm": "set", "sparsity": 0.6, "update": {"freq": 3, "stop": 7}, "seed": 0}  # updates at 3 and 6
REFUSAL = "average would mix different weights"


def by_torch(model):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    return average.module, lambda: average.update_parameters(model)


def by_parameters(model):
    twin = copy.deepcopy(model).requires_grad_(False)
    pairs = list(zip(twin.parameters(), model.parameters(), strict=True))
    return twin, lambda: [own.data.lerp_(new.data, 0.5) for own, new in pairs]


def by_state_dicts(model):
    twin = copy.deepcopy(model)

    def update():
        for own, new in zip(twin.state_dict().values(), model.state_dict().values(), strict=True):
            own.copy_((own + new) / 2 if own.is_floating_point() else new)

    return twin, update


@pytest.mark.parametrize("averaging", [by_torch, by_parameters, by_state_dicts])
def test_a_mask_update_is_refused_while_the_average_is_still_right(averaging):
    model, optimizer = converted(CONFIG)
    twin, update = averaging(model)
    train(model, optimizer, 2)
    update()
    before = dense_state_dict(twin), optimizer.masks()
    with pytest.raises(RuntimeError, match=REFUSAL):
        train(model, optimizer, 3, start=2)
    assert_same((dense_state_dict(twin), optimizer.masks()), before)
    to_dense_layers(twin)
    train(model, optimizer, 7, start=3)


def test_an_average_whose_first_update_changes_no_value_is_noticed():
    model, optimizer = converted(CONFIG)
    twin, update = by_torch(model)
    update()
    assert_same(twin.state_dict(), model.state_dict())
    with pytest.raises(RuntimeError, match=REFUSAL):
        train(model, optimizer, 3)


@pytest.mark.parametrize("use", [lambda twin: loss_at(0, twin), dense_state_dict, to_dense_layers, pickle.dumps])
def test_a_copy_that_took_values_without_their_positions_is_refused(use):
    model, optimizer = converted(CONFIG)
    twin, update = by_parameters(model)
    train(model, optimizer, 7)
    update()
    with pytest.raises(RuntimeError, match=REFUSAL):
        use(twin)


@pytest.mark.parametrize(("config", "start"), [(CONFIG, 7), (0.6, 0)])
def test_an_average_over_fixed_positions_is_that_of_the_dense_weights(config, start):
    model, optimizer = converted(config)
    twin, update = by_torch(model)
    train(model, optimizer, start)
    weights = []
    for step in (start, start + 1):
        train(model, optimizer, step + 1, start=step)
        update()
        weights.append(model[0].weight)
    torch.testing.assert_close(twin[0].weight, (weights[0] + weights[1]) / 2)


def test_copies_may_be_kept_loaded_and_trained_beside_the_run():
    model, optimizer = converted(CONFIG)
    kept, loaded, trained = (copy.deepcopy(model) for _ in range(3))
    first, own = copy.deepcopy(dense_state_dict(model)), torch.optim.SGD(trained.parameters(), lr=0.1)
    for step in range(7):
        train(model, optimizer, step + 1, start=step)
        train(trained, own, step + 1, start=step)
        loaded.load_state_dict(model.state_dict())
    assert_same(dense_state_dict(kept.double().float()), first)
    assert_same(loaded.state_dict(), model.state_dict())
    assert_same(trained[0].mask, kept[0].mask)
