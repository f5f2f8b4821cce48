"""One config: what it refuses when it is made, and that every spelling of it means the same."""

import copy
import pickle
from dataclasses import FrozenInstanceError, replace

import pytest
import torch

from regrow import SparsityConfig, prune, pure, sparsify, to_sparse_layers
from regrow.pure import Recipe, sparse_init, sparse_update
from regrow.stateful.schedules import Cycling, FreqSchedule
from tests.helpers import RAMP, assert_same, build, counts, mlp, train

RIGL = {"algorithm": "rigl", "sparsity": 0.7, "update": {"freq": 2}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "sparsity is None"),
        ({"sparsity": 90}, "sparsity is 90"),
        ({"sparsity": RAMP}, "without an algorithm"),
        ({"sparsity": 0.5, "update": {"freq": 1}}, "update is set, but the algorithm 'static'"),
        ({"sparsity": 0.5, "algorithm": "gmp", "drop_fraction": 0.3}, "drop_fraction is set, but the algorithm 'gmp'"),
        ({**RIGL, "algorithm": "rigel"}, "Did you mean 'rigl'"),
        ({**RIGL, "update": None}, "update is missing"),
        ({**RIGL, "decay": 0.1}, "latent weights"),
        ({**RIGL, "max_sparsity": 0.5}, "lets no layer pass 0.5"),
        ({**RIGL, "sparsity": None, "pattern": "1:4"}, "drops none of the 1 weights"),
        ({**RIGL, "pattern": "units"}, "brings pruned weights back"),
        ({"sparsity": 0.5, "algorithm": "acdc"}, "total_steps is missing"),
        ({"sparsity": RAMP, "algorithm": "gmp", "update": {"stop": 3}}, "last time at step 3"),
        ({"pattern": "2:4", "distribution": "erk"}, "allows only 'uniform'"),
        ({"sparsity": 0.5, "multiple_of": 8}, "only the pattern 'units'"),
        ({"sparsity": 0.5, "method": "wanda", "init_method": "random"}, "chooses the masks"),
        ({"sparsity": 0.5, "method": "wandaa"}, "Did you mean 'wanda'"),
        ({"sparsity": 0.5, "exclude": 3}, "must be a glob"),
        ({"sparsity": 0.5, "seed": 0.5}, "seed is 0.5"),
    ],
)
def test_settings_that_do_not_fit_are_refused_when_the_config_is_made(settings, message):
    with pytest.raises(ValueError, match=message):
        SparsityConfig(**settings)


def test_a_config_is_a_frozen_value():
    update = {"freq": 2}
    config = SparsityConfig(0.7, algorithm="rigl", update=update)
    assert config == SparsityConfig(**RIGL) == pickle.loads(pickle.dumps(config)) == copy.deepcopy(config)
    assert config.to_dict() == RIGL
    assert replace(config, sparsity=0.5).to_dict() == {**RIGL, "sparsity": 0.5}
    with pytest.raises(FrozenInstanceError):
        config.sparsity = 0.5
    with pytest.raises(ValueError, match="update is set"):
        replace(config, algorithm="static")
    update["freq"] = 1000  # it has been read already
    model, optimizer = build(config)
    train(model, optimizer, 4)
    assert optimizer.sparsity_optimizer.updates == 2


def test_runs_that_share_a_config_do_not_share_its_schedules():
    config = SparsityConfig(Cycling([0.5, 0.75]), algorithm="gmp")
    for _ in range(2):
        model, optimizer = build(config)
        assert counts(optimizer)["0.weight"] == 64
        train(model, optimizer, 1)
        assert counts(optimizer)["0.weight"] == 32


def test_a_config_its_dict_and_a_list_of_either_give_one_run():
    config = SparsityConfig(**RIGL, seed=1)
    runs = [build(one) for one in (config, config.to_dict(), [config], {"groups": [{**RIGL, "seed": 1}]})]
    for run in runs:
        train(*run, 3)
        assert_same(run[1].state_dict(), runs[0][1].state_dict())


def test_only_prune_takes_a_method():
    config, model = SparsityConfig(0.5, method="magnitude"), mlp()
    for call in (build, lambda config: to_sparse_layers(model, config), lambda config: Recipe(pure.SGD, config)):
        with pytest.raises(ValueError, match="method is"):
            call(config)
    kept = prune(model, config)
    assert counts(sparsify(model, torch.optim.SGD(model.parameters()), SparsityConfig(**kept)))["0.weight"] == 64


def test_a_recipe_takes_the_spellings_of_a_config():
    params = dict(mlp().state_dict())
    spelled = Recipe(pure.SGD, "ste", pattern={"0.weight": "2:4", "2.weight": {"type": "n_of_m", "n": 1, "m": 4}})
    values = Recipe(pure.SGD, pure.STE, pattern={"0.weight": pure.NOfM(2, 4), "2.weight": pure.NOfM(1, 4)})
    assert_same(sparse_init(params, spelled), sparse_init(params, values))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Recipe(pure.SGD, RIGL, "erk"), "both a config and distribution"),
        (lambda: Recipe(pure.SGD, [RIGL, RIGL]), "takes one config"),
        (lambda: Recipe(pure.SGD, {**RIGL, "packed": True}), "packed is set"),
        (lambda: Recipe(pure.SGD, pattern="units"), "needs a whole model"),
        (
            lambda: sparse_init(mlp().state_dict(), Recipe(pure.SGD, {**RIGL, "drop_fraction": Cycling([0.1, 0.2])})),
            "schedule with state",
        ),
    ],
)
def test_what_a_recipe_cannot_follow_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("update", [FreqSchedule(4, stop=10), {"freq": 4, "stop": 10}])
def test_the_functional_step_makes_gmps_last_update_too(update):
    recipe = Recipe(pure.SGD, "gmp")
    params, state = sparse_init(mlp().state_dict(), recipe, sparsity=RAMP)
    for _ in range(11):
        params, state = sparse_update(params, params, state, recipe, sparsity=RAMP, update=update)
    assert (state["updates"], state["masks"]["0.weight"].sum()) == (3, 26)


def test_a_line_that_reaches_1_stops_the_run_before_it_empties_the_layers():
    config = SparsityConfig({"type": "linear", "init": 0, "slope": 0.25}, algorithm="gmp")
    model, optimizer = build(config)
    with pytest.raises(ValueError, match="has risen to 1 at step 4"):
        train(model, optimizer, 5)
    assert counts(optimizer)["0.weight"] == 32
    recipe = Recipe(pure.SGD, config)
    run = sparse_init(mlp().state_dict(), recipe)
    with pytest.raises(ValueError, match="has risen to 1 at step 4"):
        for _ in range(5):
            run = sparse_update(run[0], run[0], run[1], recipe)
