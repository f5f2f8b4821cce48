"""``max_sparsity``, competitions without a gradient, and sparsities that cannot be meant."""

import pytest
import torch
from torch import nn

from regrow import pure
from regrow.stateful import Adam, sparsify, to_sparse_layers
from tests.helpers import CONFIGS, assert_same, build, counts, mlp, train

SIZES = (64, 256, 1024, 10)
GLOBAL = {"sparsity": 0.8, "distribution": "global", "init_method": "topk"}


@pytest.mark.parametrize(("cap", "head"), [(None, 204), (0.95, 512), (1.0, 1)])
def test_a_head_of_small_weights_keeps_a_tenth_of_the_density_or_what_max_sparsity_says(cap, head):
    kept = counts(build({**GLOBAL, "max_sparsity": cap}, sizes=SIZES)[1])
    assert (kept["4.weight"], sum(kept.values())) == (head, 57754)


def test_no_update_empties_a_layer():
    model, optimizer = build({**GLOBAL, "algorithm": "gmp", "sparsity": [0, 0.8, 0.85]}, sizes=SIZES)
    train(model, optimizer, 2)
    assert counts(optimizer)["4.weight"] == 153


@pytest.mark.parametrize("distribution", ["uniform", "erk", "lamp", {"*": 0.99}])
@pytest.mark.parametrize(("pattern", "kept"), [(None, 1), ("2x2", 4), ("output_groups", 2)])
def test_a_count_that_rounds_to_none_keeps_one_unit(distribution, pattern, kept):
    config = {"sparsity": 0.99, "distribution": distribution, "pattern": pattern, "param_filter": "2.weight"}
    assert counts(build(config, sizes=(4, 4, 2))[1])["2.weight"] == kept


def test_only_a_sparsity_of_one_empties_a_layer():
    assert counts(build({"distribution": {"2.*": 1.0}})[1]) == {"0.weight": 128, "2.weight": 0}
    with pytest.raises(ValueError, match="'2.weight' keeps no weight"):
        build({"init_method": {"2.weight": torch.zeros(4, 16)}, "param_filter": "2.weight"})


def test_a_layer_at_the_cap_is_still_rewired():
    config = {**CONFIGS["rigl"], **GLOBAL, "max_sparsity": 0.95}
    model, optimizer = build(config, sizes=SIZES)
    before = optimizer.masks()["4.weight"]
    train(model, optimizer, 3)
    assert (before & ~optimizer.masks()["4.weight"]).any()
    assert counts(optimizer)["4.weight"] >= 512


def test_erk_under_a_cap():
    kept = counts(build({"sparsity": 0.9, "distribution": "erk", "max_sparsity": 0.91}, sizes=(784, 300, 100, 10))[1])
    assert kept == {"0.weight": 21168, "2.weight": 4452, "4.weight": 1000}


def test_a_schedule_without_an_end_stops_at_the_cap():
    endless = {"type": "linear", "init": 0, "slope": 0.1}
    model, optimizer = build({**CONFIGS["gmp"], "sparsity": endless, "max_sparsity": 0.5})
    train(model, optimizer, 10)
    assert counts(optimizer) == {"0.weight": 64, "2.weight": 32}
    assert optimizer.report().selected.target == 0.5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sparsity": 0.9, "max_sparsity": 0.8}, "sparsity is 0.9, but max_sparsity"),
        ({"sparsity": 0.5, "max_sparsity": 95}, r"max_sparsity is 95, but must be a number in \[0, 1\]"),
        ({"sparsity": {"type": "polynomial", "init": 0, "final": 90, "stop": 10}}, "sparsity schedule's final is 90"),
        ({"sparsity": {"type": "exp", "init": 0, "gamma": -0.1, "final": 90}}, "sparsity schedule's final is 90"),
        ({"sparsity": {"type": "sequential", "schedules": [0.5, 90], "milestones": [5]}}, "schedule's value is 90"),
        ({"sparsity": {"type": "sequential", "schedules": [0.5, [0, 9]], "milestones": [5]}}, "schedule's value is 9"),
        ({"drop_fraction": {"type": "cosine", "init": 0.3, "minimum": 5, "half_period": 9}}, "schedule's minimum is 5"),
    ],
)
def test_what_cannot_be_meant_is_refused(settings, message):
    model = mlp()
    with pytest.raises(ValueError, match=message):
        sparsify(model, Adam(model.parameters()), {**CONFIGS["rigl"], **settings})
    assert_same(model.state_dict(), mlp().state_dict())


@pytest.mark.parametrize("pattern", ["output_groups", "2:4"])
def test_rows_of_an_embedding_outside_the_batch_rest(pattern):
    model = nn.Embedding(50, 16)
    config = {"algorithm": "rigl", "sparsity": 0.5, "pattern": pattern, "update": {"freq": 1}, "param_filter": "*"}
    optimizer = sparsify(model, Adam(model.parameters()), config)
    before = optimizer.masks()["weight"]
    (model(torch.arange(10)) * torch.randn(10, 16)).sum().backward()
    optimizer.step()
    changed = (optimizer.masks()["weight"] != before).any(1)
    assert changed[:10].any() and not changed[10:].any()


@pytest.mark.parametrize("storage", ["uniform", "global", "sparse layers"])
def test_a_layer_whose_gradient_is_all_zero_rests(storage):
    model, config = mlp(), {**CONFIGS["rigl"], "distribution": "global" if storage == "global" else "uniform"}
    if storage == "sparse layers":
        to_sparse_layers(model, config, force=True)
    optimizer = sparsify(model, Adam(model.parameters()), config)
    before = optimizer.masks()
    for _ in range(3):
        optimizer.zero_grad()
        (0 * model(torch.ones(8)).sum()).backward()
        optimizer.step()
    assert optimizer.sparsity_optimizer.updates == 1
    assert_same(optimizer.masks(), before)


def test_erk_counts_a_stack_as_that_many_layers():
    stacked, apart = nn.Module(), nn.ParameterList(torch.randn(shape) for shape in [(16, 32)] * 4 + [(8, 24)])
    stacked.experts, stacked.other = nn.Parameter(torch.randn(4, 16, 32)), nn.Parameter(torch.randn(8, 24))
    stacked.sparsity_axes = {"experts": pure.Axes(stack=0, outputs=1, inputs=2)}
    config = {"sparsity": 0.8, "distribution": "erk"}
    ours, theirs = (counts(sparsify(model, Adam(model.parameters()), config)) for model in (stacked, apart))
    assert ours == {"experts": 4 * theirs["0"], "other": theirs["4"]} == {"experts": 384, "other": 64}


def test_regrown_channels_get_a_warning():
    with pytest.warns(pure.SparsityWarning, match="'channels' is regrown.*GMP"):
        build({**CONFIGS["set"], "pattern": "channels"})
