"""Latent weights, state and moments, beyond what the properties hold to the oracle."""

import copy
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from regrow import pure
from regrow.stateful import SGD, Adam, SparsityOptimizer, SparsityWrapperOptimizer, prune, sparsify, to_sparse_layers
from tests.helpers import CONFIGS, LATER_CONFIGS, assert_same, build, counts, loss_at, mlp, snapshot, train

STE, MOVEMENT = LATER_CONFIGS["ste"], LATER_CONFIGS["movement"]
# MOVEMENT with Adam, after four steps; then the masks and weights after step 10.
SAMPLE = Path(__file__).parent / "data" / "optimizer_state_v3.pt"


def state_of(optimizer, name="0.weight"):
    return optimizer.state_dict()["sparsity"]["state"][name]


def one_layer(weights, config, make=torch.optim.SGD):
    layer = nn.Linear(len(weights), 1, bias=False)
    layer.weight.data = torch.tensor([weights])
    return layer, sparsify(layer, make(layer.parameters(), lr=1.0), config)


def step_by(layer, optimizer, grad):
    optimizer.zero_grad()
    layer(torch.tensor(grad)).sum().backward()
    optimizer.step()
    return layer.weight[0].tolist()


@pytest.mark.parametrize("make", [torch.optim.SGD, SGD])
def test_a_pruned_weight_learns_and_comes_back_with_its_value(make):
    layer, optimizer = one_layer([4.0, 3.0, 2.0, 1.0], {"algorithm": "ste", "sparsity": 0.5}, make)
    assert step_by(layer, optimizer, [0.0, 0.0, 0.0, -1.5]) == [4, 3, 0, 0]
    assert step_by(layer, optimizer, [0.0, 0.0, 0.0, -1.5]) == [4, 0, 0, 4]
    assert state_of(optimizer, "weight")["latent"].tolist() == [[4, 3, 2, 4]]


def test_decay_shrinks_only_the_pruned_weights():
    layer, optimizer = one_layer([4.0, 3.0, 2.0, 1.0], {"algorithm": "ste", "sparsity": 0.5, "decay": 0.25})
    step_by(layer, optimizer, [0.0] * 4)
    assert state_of(optimizer, "weight")["latent"].tolist() == [[4, 3, 1.5, 0.75]]


def test_movement_keeps_the_weights_that_move_away_from_zero():
    layer, optimizer = one_layer([4.0, -3.0, 2.0, -1.0], {"algorithm": "movement", "sparsity": 0.5})
    assert layer.weight.tolist() == [[4, -3, 0, 0]]
    assert step_by(layer, optimizer, [0.5, -0.5, -0.5, 0.5]) == [0, 0, 2.5, -1.5]
    assert state_of(optimizer, "weight")["movement"].tolist() == [[-2, -1.5, 1, 0.5]]


def test_granet_moves_weights_between_layers_only_by_pruning():
    config = {**LATER_CONFIGS["granet"], "distribution": "global", "sparsity": 0.7}
    (model, granet), (twin, rigl) = build(config), build({**config, "algorithm": "rigl", "init_method": "topk"})
    first, before = granet.masks(), counts(granet)
    train(model, granet, 9)
    train(twin, rigl, 9)
    assert counts(granet) == before != counts(rigl)
    assert not torch.equal(granet.masks()["0.weight"], first["0.weight"])


def test_the_phases_of_acdc():
    model, optimizer = build({"algorithm": "acdc", "pattern": "2:4", "total_steps": 40})
    kept = []
    for step in range(44):
        kept.append(counts(optimizer)["0.weight"])
        train(model, optimizer, step + 1, step)
    assert kept == [128] * 4 + ([64] * 2 + [128] * 2) * 7 + [128] * 2 + [64] * 10
    assert optimizer.sparsity_optimizer.updates == 15


@pytest.mark.parametrize("make", [torch.optim.AdamW, Adam])
def test_a_closure_sees_the_masked_model_and_changes_no_number(make):
    (model, optimizer), (twin, plain) = build({**MOVEMENT, "seed": 0}, make), build({**MOVEMENT, "seed": 0}, make)

    def closure(step):
        assert not model[0].weight[~optimizer.masks()["0.weight"]].any()
        optimizer.zero_grad()
        loss_at(step, model).backward()

    for step in range(7):
        optimizer.step(partial(closure, step))
    train(twin, plain, 7)
    assert_same(snapshot(model, optimizer), snapshot(twin, plain))


def test_a_step_that_fails_leaves_zeros_and_the_state():
    model, optimizer = build(MOVEMENT)
    train(model, optimizer, 2)
    before = snapshot(model, optimizer)
    optimizer.optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(model, optimizer, 1)
    assert_same(snapshot(model, optimizer), before)


def test_an_edit_of_a_kept_weight_counts():
    layer, optimizer = one_layer([4.0, 3.0, 2.0, 1.0], {"algorithm": "ste", "sparsity": 0.5})
    step_by(layer, optimizer, [0.0] * 4)
    layer.weight.data.clamp_(max=3.5)
    assert step_by(layer, optimizer, [0.0] * 4) == [3.5, 3, 0, 0]


def test_state_follows_the_model_to_another_dtype_and_sums_in_float32():
    model, optimizer = build(MOVEMENT)
    train(model, optimizer, 2)
    train(model.bfloat16(), optimizer, 4, 2)
    assert [value.dtype for value in state_of(optimizer).values()] == [torch.bfloat16, torch.float32]


def test_latent_weights_under_a_weight_normalization_rank_as_the_layer_computes_them():
    layer = weight_norm(nn.Linear(2, 2, bias=False))
    layer.parametrizations.weight.original0.data = torch.tensor([[1.0], [10.0]])
    layer.parametrizations.weight.original1.data = torch.tensor([[40.0, 30.0], [4.0, 3.0]])
    optimizer = sparsify(layer, SGD(layer.parameters(), lr=0.0), {"algorithm": "ste", "sparsity": 0.5})
    layer.parametrizations.weight.original0.data = torch.tensor([[10.0], [1.0]])
    assert (layer.weight != 0).tolist() == [[False, False], [True, True]]
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    assert (layer.weight != 0).tolist() == [[True, True], [False, False]]


def test_conversion_leaves_the_weights_that_become_latent():
    model, config = mlp(), [{**STE, "param_filter": "0.weight"}, CONFIGS["static"]]
    assert to_sparse_layers(model, config, force=True).converted == ("2.weight",)
    assert_same(state_of(sparsify(model, Adam(model.parameters()), config))["latent"], mlp()[0].weight.detach())


def test_prune_corrects_the_weights_whatever_algorithm_is_to_follow():
    models, batches = [mlp(), mlp()], [torch.randn(64, 8)]
    for model, config in zip(models, (0.7, STE), strict=True):
        prune(model, config, batches, progress=False)
    assert_same(*(model.state_dict() for model in models))


def average_gradient(layer):
    return layer.state["average"].lerp(layer.grad, 0.5)


def by_average(layer):
    return layer.state["average"].abs()


SPARSE_MOMENTUM = pure.Algorithm(grow=by_average, state={"average": average_gradient})


@pytest.mark.parametrize("make", [torch.optim.SGD, SGD])
def test_state_sees_the_dense_gradient_of_every_step(make):
    config = {"algorithm": SPARSE_MOMENTUM, "sparsity": 0.5, "init_method": "topk", "update": {"freq": 2}}
    layer, optimizer = one_layer([4.0, 3.0, 2.0, 1.0], {**config, "drop_fraction": 0.5}, make)
    step_by(layer, optimizer, [0.0, 0.0, 0.0, 8.0])
    step_by(layer, optimizer, [0.0, 0.0, 1.0, 0.0])  # by this gradient alone, the third weight would grow
    assert state_of(optimizer, "weight")["average"].tolist() == [[0, 0, 0.5, 2]]
    assert optimizer.masks()["weight"].tolist() == [[True, False, False, True]]
    step_by(layer, optimizer, [0.0, 0.0, torch.nan, 0.0])
    assert state_of(optimizer, "weight")["average"].tolist() == [[0, 0, 0.5, 1]]


def test_state_moves_on_once_a_step_whoever_steps():
    class Own(SparsityOptimizer):
        def step(self, closure=None):
            return super().step(closure)

    states = []
    for cls, wrapped in ((SparsityOptimizer, True), (Own, True), (SparsityOptimizer, False)):
        model = mlp()
        sparsity = cls(model, 0.5, SPARSE_MOMENTUM, {"freq": 9}, seed=0, init_method="random")
        inner = SGD(model.parameters(), lr=0.0)
        optimizers = [SparsityWrapperOptimizer(inner, sparsity)] if wrapped else [inner, sparsity]
        for step in range(3):
            model.zero_grad()
            loss_at(step, model).backward()
            for optimizer in optimizers:
                optimizer.step()
        states.append(sparsity.state_dict()["state"])
    assert states[0]["0.weight"]["average"].all()
    assert_same(states[1:], states[:1] * 2)


def by_second_moment(layer):
    return layer.moments["exp_avg_sq"]


@pytest.mark.parametrize(("make", "packed"), [(torch.optim.Adam, False), (Adam, False), (Adam, True)])
def test_a_score_reads_the_moments(make, packed):
    config = {"algorithm": "gmp", "score": by_second_moment, "sparsity": [0, 0.25, 0.5], "packed": packed}
    layer, optimizer = one_layer([4.0, 3.0, 2.0, 1.0], config, make)
    step_by(layer, optimizer, [2.0, 1.0, 3.0, 4.0])
    step_by(layer, optimizer, [0.0, 9.0, 0.0, 0.0])
    assert optimizer.masks()["weight"].tolist() == [[False, False, True, True]]


def test_a_moment_that_the_optimizer_lacks_is_named():
    config = {"algorithm": "gmp", "score": by_second_moment, "sparsity": [0, 0.5]}
    layer, optimizer = one_layer([4.0, 3.0], config, partial(torch.optim.SGD, momentum=0.9))
    with pytest.raises(KeyError, match="moments of 'weight' have no 'exp_avg_sq'. There are: momentum_buffer"):
        step_by(layer, optimizer, [1.0, 1.0])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({**STE, "packed": True}, "packed is True, but this algorithm trains dense latent"),
        ({**STE, "rescale": True}, "rescale is True"),
        ({**STE, "decay": -1}, "decay is -1"),
        ({**STE, "drop_fraction": 0.1}, "drop_fraction is set, but the algorithm 'ste'"),
        ({**CONFIGS["gmp"], "decay": 0.1}, "only an algorithm with latent weights"),
        ({"algorithm": pure.GMP, "sparsity": 0.5, "decay": 0.1}, "only an algorithm with latent weights"),
        ({"algorithm": pure.GMP, "sparsity": 0.5, "total_steps": 9}, "only an algorithm with phases"),
        ({"algorithm": "granet", "sparsity": 0.5}, "update is missing"),
        ({"algorithm": "acdc", "sparsity": 0.5}, "total_steps is missing"),
        ({"algorithm": "acdc", "sparsity": 0.5, "total_steps": 0}, "total_steps is 0"),
        (
            {"algorithm": pure.ACDC, "sparsity": 0.5, "total_steps": 9, "update": {"freq": 2}},
            "update is set, but this algorithm",
        ),
        ({"algorithm": "acdc", "init_method": "from_zeros", "total_steps": 9}, "sparsity is missing"),
    ],
)
def test_bad_settings_change_nothing(config, message):
    model = mlp()
    with pytest.raises(ValueError, match=message):
        sparsify(model, Adam(model.parameters()), config)
    assert_same(model.state_dict(), mlp().state_dict())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"state": by_average}, "must be a dict of functions"),
        ({"state": {"latent": by_average}}, "choose another"),
        ({"latent": True, "grow": by_average}, "leave grow out"),
    ],
)
def test_a_bad_algorithm(fields, message):
    with pytest.raises(ValueError, match=message):
        pure.Algorithm(**fields)


def test_state_of_another_shape_is_refused_before_the_step():
    algorithm = pure.Algorithm(state={"norm": lambda layer: layer.grad.norm()})
    layer, optimizer = one_layer([4.0, 3.0], {"algorithm": algorithm, "sparsity": 0.5})
    with pytest.raises(ValueError, match=r"The state 'norm' of 'weight' has shape \(\), but must have shape \(1, 2\)"):
        step_by(layer, optimizer, [1.0, 1.0])
    assert layer.weight.tolist() == [[4, 0]]


def test_latent_weights_need_the_wrapper():
    with pytest.raises(RuntimeError, match="need the wrapper"):
        SparsityOptimizer(mlp(), 0.5, "ste").step()


def test_a_live_group_keeps_its_kind_of_state():
    model, optimizer = build(STE)
    group = optimizer.sparsity_optimizer.param_groups[0]
    group["algorithm"] = "gmp"
    group["decay"] = 0
    with pytest.raises(ValueError, match="keeps other state"):
        train(model, optimizer, 1)
    group["algorithm"] = "ste"
    train(model, optimizer, 1)


def test_only_a_run_with_state_saves_version_3():
    versions = {name: build(config)[1].state_dict()["sparsity"]["version"] for name, config in LATER_CONFIGS.items()}
    assert versions == {"ste": 3, "movement": 3, "granet": 1, "acdc": 1}


def test_a_stored_run_of_version_3_goes_on():
    sample = torch.load(SAMPLE, weights_only=True)
    model, optimizer = build(MOVEMENT, seed=5)
    model.load_state_dict(sample["model"])
    optimizer.load_state_dict(sample["optimizer"])
    train(model, optimizer, 10, 4)
    assert_same(optimizer.masks(), sample["masks"])
    torch.testing.assert_close(dict(model.state_dict()), sample["weights"], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved.pop("state"), "no 'latent' for '0.weight', so another algorithm saved it"),
        (lambda saved: saved.update(state=[]), "'state' is damaged"),
        (lambda saved: saved["state"]["2.weight"].update(movement=torch.ones(3)), "'movement' of '2.weight' is no"),
    ],
)
def test_a_load_without_the_state_changes_nothing(damage, message):
    model, optimizer = build(MOVEMENT)
    before, saved = snapshot(model, optimizer), torch.load(SAMPLE, weights_only=True)["optimizer"]
    damage(saved["sparsity"])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(model, optimizer), before)


def test_a_latent_run_goes_on_under_fixed_masks():
    sample = torch.load(SAMPLE, weights_only=True)
    model, optimizer = build({"sparsity": 0.0})
    model.load_state_dict(sample["model"])
    optimizer.load_state_dict(sample["optimizer"])
    train(model, optimizer, 2)
    assert_same(optimizer.masks(), sample["optimizer"]["sparsity"]["masks"])
    assert not optimizer.state[model[0].weight]["exp_avg"][~optimizer.masks()["0.weight"]].any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_has_state_of_its_own(duplicate):
    run = build(MOVEMENT)
    train(*run, 2)
    before = snapshot(*run)
    train(*duplicate(run), 2)
    assert_same(snapshot(*run), before)


def test_the_report_counts_the_state():
    sizes = [build(config)[1].report().optimizer_bytes for config in (CONFIGS["gmp"], STE, MOVEMENT)]
    assert [size - sizes[0] for size in sizes] == [0, 4 * 192, 8 * 192]


def test_movement_pruning_with_rare_updates_gets_a_warning(recwarn):
    for algorithm, freq in (("movement", 1), ("ste", 10)):
        build({"algorithm": algorithm, "sparsity": 0.5, "update": {"freq": freq}})
    assert not recwarn
    with pytest.warns(pure.SparsityWarning, match="every 10 steps"):
        build({"algorithm": "movement", "sparsity": 0.5, "update": {"freq": 10}})
