"""The default first mask keeps what a model has learned, and a layer that comes pruned is never made denser."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.func import vmap

from regrow import pure
from regrow.stateful import SGD, Adam, RigL, from_functional_state, prune, sparsify, to_sparse_layers
from tests.helpers import CONFIGS, LATER_CONFIGS, assert_same, build, counts, mlp, snapshot, train

FROM_DENSE = {"algorithm": "gmp", "sparsity": {"type": "polynomial", "init": 0, "final": 0.9, "stop": 10}}
SIZES = (8, 64, 256, 4)  # whose fresh weights differ in scale by a factor of five


def weights_of(model):
    return {name: param.detach().clone() for name, param in model.named_parameters()}


def nonzero(model):
    return {name: int(param.count_nonzero()) for name, param in model.named_parameters() if param.dim() > 1}


def pruned(config=0.75, **options):
    model = mlp(**options)
    prune(model, config)
    return model


def by_sparsify(model, config):
    sparsify(model, Adam(model.parameters()), config)


def by_a_class(model, config):
    RigL(model, update={"freq": 10}, **config)


def by_sparse_init(model, config):
    recipe = pure.Recipe(pure.SGD, pure.SET, config["distribution"], init_method=config.get("init_method"))
    model.load_state_dict(pure.sparse_init(weights_of(model), recipe, sparsity=config["sparsity"], seed=3)[0])


def by_conversion(model, config):
    to_sparse_layers(model, config, batch_size=1 << 20)


@pytest.mark.parametrize("distribution", ["uniform", "erk", "global", "lamp"])
@pytest.mark.parametrize("start", [by_sparsify, by_a_class, by_sparse_init, by_conversion])
def test_each_layer_keeps_its_largest_weights_and_the_count_of_a_random_mask(start, distribution):
    dense, model, at_random = (mlp(sizes=SIZES) for _ in range(3))
    config = {"sparsity": 0.6, "distribution": distribution, "seed": 3}
    start(model, config)
    start(at_random, {**config, "init_method": "random"})
    for index in (0, 2, 4):
        kept, sizes = model[index].weight.clone() != 0, dense[index].weight.abs()
        assert kept.sum() == at_random[index].weight.clone().count_nonzero()
        assert kept.all() or sizes[kept].min() >= sizes[~kept].max()


@pytest.mark.parametrize("value", [0.0, 1e-30, 3.0])
@pytest.mark.parametrize("config", [{}, {"distribution": "global"}, {"algorithm": "gmp"}, {"init_method": "random"}])
def test_a_constant_layer_is_pruned_by_the_seed(value, config):
    def mask(seed):
        model = mlp(sizes=(32, 32, 32))
        nn.init.constant_(model[2].weight, value)
        return sparsify(model, SGD(model.parameters()), {"sparsity": 0.5, "seed": seed, **config}).masks()["2.weight"]

    assert mask(0).any(0).all() and mask(0).any(1).all() and abs(mask(0).sum() - 512) < 50
    assert torch.equal(mask(0), mask(0)) and not torch.equal(mask(0), mask(1))


def test_a_sweep_over_seeds_differs_or_is_refused():
    def masks(params, init_method, in_dim):
        recipe = pure.Recipe(pure.SGD, pure.RIGL, init_method=init_method)

        def init(params, seed):
            return pure.sparse_init(params, recipe, sparsity=0.5, seed=seed)[1]["masks"]["w"]

        return vmap(init, (in_dim, 0))({"w": params}, torch.arange(2))

    assert not torch.equal(*masks(torch.randn(2, 8, 8), None, 0))
    assert not torch.equal(*masks(torch.randn(8, 8), "random", None))
    with pytest.raises(ValueError, match="seeds of their own, but start from the same weights.*'random'"):
        masks(torch.randn(8, 8), None, None)


@pytest.mark.parametrize(
    "config",
    [
        0.5,
        FROM_DENSE,
        {**FROM_DENSE, "init_method": "from_zeros"},
        {**CONFIGS["set"], "sparsity": [0.75, 0.2]},
        {**CONFIGS["rigl"], "distribution": "global", "sparsity": 0.75},
        {**CONFIGS["rigl"], "distribution": "erk", "init_method": "random"},
        *LATER_CONFIGS.values(),
    ],
)
def test_a_pruned_layer_never_gets_denser(config):
    model = pruned()
    before, limits = weights_of(model), nonzero(model)
    optimizer = sparsify(model, Adam(model.parameters(), lr=0.1), config)
    if not isinstance(config, dict) or config.get("distribution") != "erk":
        assert_same(weights_of(model), before)
    for step in range(12):
        train(model, optimizer, step + 1, step)
        assert all(counts(optimizer)[name] <= limits[name] for name in limits)


def test_the_schedule_takes_over_once_it_passes_the_floor_and_regrowth_moves_zeros():
    model = pruned()
    optimizer = sparsify(model, Adam(model.parameters()), FROM_DENSE)
    assert optimizer.report().selected.target == 0.75
    train(model, optimizer, 10)
    assert counts(optimizer) == {"0.weight": 13, "2.weight": 6}
    model = pruned()
    optimizer = sparsify(model, Adam(model.parameters()), {**CONFIGS["set"], "sparsity": 0.5})
    before = optimizer.masks()["0.weight"]
    train(model, optimizer, 3)
    assert (optimizer.masks()["0.weight"] & ~before).any() and counts(optimizer)["0.weight"] == 32


def test_keep_zeros_false_lets_the_config_decide():
    model = pruned()
    optimizer = sparsify(model, Adam(model.parameters()), {"sparsity": 0.5, "keep_zeros": False})
    assert counts(optimizer)["0.weight"] == 64


def test_a_few_zeros_by_chance_are_no_pruning():
    model = mlp(sizes=(64, 64, 4))
    model[0].weight.data[0, :40] = 0
    assert sparsify(model, Adam(model.parameters()), FROM_DENSE).masks()["0.weight"].all()


def test_a_new_layer_of_zeros_stays_dense_beside_pruned_ones():
    model = pruned({"pattern": "2:4"})
    nn.init.zeros_(model[2].weight)
    optimizer = sparsify(model, Adam(model.parameters()), {"init_method": "from_zeros", "pattern": "2:4"})
    train(model, optimizer, 2)
    assert nonzero(model) == {"0.weight": 64, "2.weight": 64}


def test_sparse_layers_keep_the_zeros_of_a_sparser_model():
    model, config = pruned(), {**CONFIGS["rigl"], "sparsity": 0.5}
    to_sparse_layers(model, config, force=True)
    assert counts(sparsify(model, Adam(model.parameters()), config)) == {"0.weight": 32, "2.weight": 16}


@pytest.mark.parametrize("way", ["state_dict", "pickle", "functional"])
def test_the_floor_is_saved(way):
    model = pruned()
    if way == "functional":
        params, state = pure.sparse_init(weights_of(model), pure.Recipe(pure.SGD, pure.GMP), sparsity=0)
        model, optimizer = build(FROM_DENSE, SGD, seed=1)
        model.load_state_dict(params)
        optimizer.load_state_dict(from_functional_state(state, optimizer))
    elif way == "pickle":
        model, optimizer = pickle.loads(pickle.dumps((model, sparsify(model, SGD(model.parameters()), FROM_DENSE))))
    else:
        saved = snapshot(model, sparsify(model, SGD(model.parameters()), FROM_DENSE))
        model, optimizer = build(FROM_DENSE, SGD, seed=1)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    train(model, optimizer, 2)
    assert counts(optimizer) == {"0.weight": 32, "2.weight": 16}


def test_a_resumed_run_takes_no_floor_from_its_own_zeros():
    config = {"algorithm": "acdc", "sparsity": 0.75, "total_steps": 20}
    model, optimizer = build(config)
    train(model, optimizer, 2)
    resumed_model = copy.deepcopy(model)
    resumed = sparsify(resumed_model, Adam(resumed_model.parameters()), config)
    resumed.load_state_dict(optimizer.state_dict())
    train(resumed_model, resumed, 3, 2)
    assert resumed.masks()["0.weight"].all()


@pytest.mark.parametrize("pattern", ["2x4", "2:4", "channels"])
def test_a_pattern_that_would_fill_in_zeros_is_refused(pattern):
    model = pruned(sizes=(32, 32, 32))
    before, config = weights_of(model), {"sparsity": 0.5, "pattern": pattern, "param_filter": "0.weight"}
    with pytest.raises(ValueError, match="'0.weight' is pruned to 75.0%.*only 50.0%.*keep_zeros"):
        sparsify(model, Adam(model.parameters()), config)
    assert_same(weights_of(model), before)
    with pytest.raises(ValueError, match="'0.weight' is pruned to 75.0%"):
        pure.sparse_init(before, pure.Recipe(pure.SGD, pattern=pure.Blocks(2, 4)), sparsity=0.5)


@pytest.mark.parametrize("config", [FROM_DENSE, {"init_method": "from_zeros"}])
def test_pruned_weights_that_are_loaded_after_sparsify_are_not_filled_in(config):
    model, optimizer = build(config)
    model.load_state_dict(pruned().state_dict())
    with pytest.raises(RuntimeError, match="'0.weight' is pruned to 75.0%.*before sparsify"):
        train(model, optimizer, 1)
    assert_same(model.state_dict(), pruned().state_dict())


def test_units_that_came_pruned_stay_pruned():
    example = torch.randn(2, 8)
    model = pruned({"sparsity": 0.75, "pattern": "units", "example": example, "method": "magnitude"})
    optimizer = sparsify(model, Adam(model.parameters()), {**FROM_DENSE, "pattern": "units", "example": example})
    train(model, optimizer, 2)
    assert counts(optimizer)["0.bias"] == 4


@pytest.mark.parametrize("wrapped", [True, False])
def test_earlier_weights_are_not_pruned_to_later_masks(wrapped):
    model = mlp()
    inner = Adam(model.parameters())
    steppers = [sparsify(model, inner, CONFIGS["rigl"])] if wrapped else [inner, RigL(model, 0.7, {"freq": 3})]

    def step():
        model(torch.randn(4, 8)).square().sum().backward()
        for stepper in steppers:
            stepper.step()

    step()
    best = copy.deepcopy(model.state_dict())
    for _ in range(3):
        step()
    model.load_state_dict(model.state_dict())
    step()
    model.load_state_dict(best)
    with pytest.raises(RuntimeError, match="'0.weight' has weights that are not zero.*apply_masks"):
        step()
    if wrapped:
        assert_same(model.state_dict(), best)
    steppers[-1].apply_masks()
    step()
