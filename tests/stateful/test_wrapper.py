import copy
import gc
from functools import partial

import pytest
import torch
from torch import nn

from regrow.stateful import SGD, Adagrad, Adam, AdamW, RigL, SparsityWrapperOptimizer, sparsify
from tests.helpers import (
    CONFIGS,
    assert_invariant,
    assert_same,
    build,
    count_selections,
    inputs_at,
    loss_at,
    mlp,
    snapshot,
    through_file,
    train,
)

RIGL = CONFIGS["rigl"]
KINDS = {"ours": (Adam, {}), "packed": (Adam, {"packed": True}), "torch": (torch.optim.AdamW, {})}


@pytest.fixture(params=KINDS)
def run(request):
    make, extra = KINDS[request.param]
    model, optimizer = build({**RIGL, **extra}, make)
    train(model, optimizer, 4)
    return model, optimizer


def has_dense_gradients(model):
    model.zero_grad()
    loss_at(0, model).backward()
    return bool(model[2].weight.grad.all())


def test_it_stands_in_for_the_inner_optimizer():
    model = mlp()
    inner, sparsity = torch.optim.Adam(model.parameters()), RigL(model, 0.5, {"freq": 2})
    optimizer = SparsityWrapperOptimizer(inner, sparsity)
    weight = model[0].weight
    assert (optimizer.optimizer, optimizer.sparsity_optimizer) == (inner, sparsity)
    assert optimizer.param_groups is inner.param_groups
    assert list(optimizer.state[weight]) == ["mask"]
    assert not optimizer.state
    assert optimizer.step(lambda: loss_at(0, model).backward() or "loss") == "loss"
    assert set(optimizer.state[weight]) == {"mask", "step", "exp_avg", "exp_avg_sq"}
    for key, owner in [("mask", sparsity), ("exp_avg", inner)]:
        optimizer.state[weight][key] = new = optimizer.state[weight][key].clone()
        assert owner.state[weight][key] is new
    seen = []
    optimizer.visit_state(seen.append)
    assert sum(value.dtype == torch.bool for value in seen) == 2
    assert len(seen) == 2 + 4 * 3


def test_only_an_update_step_selects(run):
    assert count_selections(train, *run, 5, 4)[1] == 0
    assert count_selections(train, *run, 6, 5)[1] > 0


def test_the_inner_optimizers_step_is_masked_too():
    model = mlp()
    inner = torch.optim.Adam(model.parameters())
    taken_before = inner.step
    optimizer = sparsify(model, inner, {**RIGL, "seed": 1})
    train(model, inner, 7)
    twin, wrapper = build({**RIGL, "seed": 1}, torch.optim.Adam)
    train(twin, wrapper, 7)
    assert_same(snapshot(model, optimizer), snapshot(twin, wrapper))
    with pytest.raises(RuntimeError, match="would bypass the masks"):
        taken_before()


def test_a_subclass_that_calls_super_counts_one_step():
    class Louder(Adam):
        def step(self, closure=None):
            return super().step(closure)

    Adam(mlp().parameters())
    model, optimizer = build(RIGL, Louder)
    train(model, optimizer, 4)
    assert optimizer.state_dict()["sparsity"]["step"] == 4
    assert_invariant(model, optimizer)


def test_remove(run):
    model, optimizer = run
    assert not has_dense_gradients(model)
    assert has_dense_gradients(copy.deepcopy(model))
    inner = optimizer.remove()
    assert not model[0].weight._post_accumulate_grad_hooks
    train(model, inner, 2)
    assert model[0].weight.all()
    with pytest.raises(RuntimeError, match="has ended this wrapper"):
        optimizer.step()


def test_hooks_go_with_the_wrapper():
    model, optimizer = build(RIGL)
    del optimizer
    gc.collect()
    assert has_dense_gradients(model)


def test_a_second_sparsify_takes_over(run):
    model, first = run
    second = sparsify(model, Adam(model.parameters()), {"sparsity": 0.0, "keep_zeros": False})
    assert has_dense_gradients(model)
    assert len(model[0].weight._post_accumulate_grad_hooks) == 1
    with pytest.raises(RuntimeError, match="later sparsify"):
        first.step()
    with pytest.raises(ValueError, match="already keeps '2.weight' sparse"):
        sparsify(model, second, {"sparsity": 0.5, "param_filter": "0.weight"})


@pytest.mark.parametrize("after_a_load", [False, True])
def test_weights_loaded_behind_its_back(after_a_load):
    model, optimizer = build(RIGL)
    if after_a_load:
        train(model, optimizer, 2)
        optimizer.load_state_dict(optimizer.state_dict())
    model.load_state_dict(mlp(seed=1).state_dict())
    before = snapshot(model, optimizer)
    with pytest.raises(RuntimeError, match=r"'0.weight'.*Load the optimizer's state.*sparsify after.*apply_masks\(\)"):
        train(model, optimizer, 1)
    assert_same(snapshot(model, optimizer), before)
    optimizer.apply_masks()
    train(model, optimizer, 1)
    assert_invariant(model, optimizer)


def test_resuming_a_layer_that_started_empty_and_has_just_grown():
    masks = {"0.weight": torch.ones(16, 8, dtype=torch.bool), "2.weight": torch.zeros(4, 16, dtype=torch.bool)}
    config = {"algorithm": "set", "sparsity": 0.5, "init_method": masks, "update": {"freq": 1}}
    model, optimizer = build(config)
    train(model, optimizer, 1)
    assert optimizer.masks()["2.weight"].any() and not model[2].weight.any()
    saved = snapshot(model, optimizer)
    resumed_model, resumed = build(config, seed=1)
    resumed_model.load_state_dict(saved["model"])
    resumed.load_state_dict(saved["optimizer"])
    train(model, optimizer, 3, 1)
    train(resumed_model, resumed, 3, 1)
    assert_same(snapshot(resumed_model, resumed), snapshot(model, optimizer))


def test_the_next_step_cleans_up_after_a_write(run):
    model, optimizer = run
    with torch.no_grad():
        model[0].weight.add_(1)
    optimizer.state[model[2].weight]["exp_avg"].fill_(1)
    train(model, optimizer, 5, start=4)
    assert_invariant(model, optimizer)


@pytest.mark.parametrize("make", [partial(Adagrad, eps=0), partial(torch.optim.Adam, eps=0), torch.optim.Adamax, SGD])
def test_pruned_weights_stay_zero_where_the_rule_or_gradient_gives_nan(make):
    model, optimizer = build(0.5, make)
    for _ in range(2):
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        model[0].weight.grad[~optimizer.masks()["0.weight"]] = torch.nan
        optimizer.step()
        assert_invariant(model, optimizer)
        assert model[0].weight.isfinite().all()


def test_an_update_with_a_gradient_that_is_not_finite_is_skipped(run):
    model, optimizer = run
    train(model, optimizer, 5, start=4)
    masks = optimizer.masks()
    model[2].weight.grad[~masks["2.weight"]] = torch.inf
    optimizer.step()
    assert_same(optimizer.masks(), masks)
    assert optimizer.state_dict()["sparsity"]["step"] == 6


def test_apply_masks_to_a_moving_average(run):
    _model, optimizer = run
    average = torch.optim.swa_utils.AveragedModel(mlp(seed=1))
    optimizer.apply_masks(average)
    assert torch.equal(average.module[0].weight != 0, optimizer.masks()["0.weight"])
    with pytest.raises(ValueError, match="no parameter '0.weight'"):
        optimizer.apply_masks(nn.Linear(2, 2))


def test_the_layout_of_the_state_dict(run):
    _model, optimizer = run
    saved = optimizer.state_dict()
    assert saved["param_groups"][0]["sparsity"] is saved["sparsity"]
    assert "sparsity" not in optimizer.param_groups[0]
    fresh = build(RIGL, type(optimizer.optimizer), seed=1)[1]
    fresh.load_state_dict(state_dict={key: through_file(saved[key]) for key in ("state", "param_groups")})
    assert_same(fresh.state_dict(), saved)


def test_a_dense_optimizers_state_is_masked_on_load(run):
    model, optimizer = run
    dense_model = mlp()
    dense = type(optimizer.optimizer)(dense_model.parameters())
    train(dense_model, dense, 2)
    before, given = optimizer.state_dict()["sparsity"], dense.state_dict()
    optimizer.load_state_dict(given)
    assert_same(optimizer.state_dict()["sparsity"], before)
    assert_invariant(model, optimizer)
    assert given["state"][0]["exp_avg"].all()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved["sparsity"].update(version=5), "version 5, newer"),
        (lambda saved: saved["sparsity"].pop("step"), "saved step is None"),
        (lambda saved: saved["sparsity"]["masks"].pop("2.weight"), "no mask for '2.weight'"),
        (lambda saved: saved["sparsity"]["masks"].update(other=torch.ones(1)), "mask for 'other'"),
        (lambda saved: saved["sparsity"]["masks"].update({"2.weight": torch.ones(2)}), r"'2.weight'.*\(2,\)"),
        (lambda saved: saved["state"][2].update(exp_avg=torch.ones(2)), r"'exp_avg'.*\(2,\)"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), r"sizes \[3\]"),
        (lambda saved: saved.pop("state"), "lacks 'state'"),
    ],
)
def test_a_dict_that_does_not_fit_changes_nothing(run, spoil, message):
    saved = snapshot(*run)["optimizer"]
    train(*run, 7, start=4)
    before = snapshot(*run)
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        run[1].load_state_dict(saved)
    assert_same(snapshot(*run), before)


def test_a_stored_version_1_state_loads():
    layer = nn.Linear(4, 1, bias=False)
    config = {"algorithm": "set", "sparsity": [0.5, 0.75, 0.25], "update": {"freq": 2}, "drop_fraction": 0}
    optimizer = sparsify(layer, SGD(layer.parameters()), config)
    sparsity = {
        "version": 1,
        "step": torch.tensor(3),
        "seed": torch.tensor(11),
        "masks": {"weight": torch.tensor([[False, False, True, False]])},
        "targets": {"weight": 0.75},
        "groups": {"0": {"updates": 1, "sparsity": {"index": torch.tensor(1)}, "drop_fraction": {}}},
    }
    optimizer.load_state_dict({**optimizer.optimizer.state_dict(), "sparsity": sparsity})
    assert_same(optimizer.state_dict()["sparsity"], sparsity)
    optimizer.apply_masks()
    optimizer.step()
    assert optimizer.masks()["weight"].sum() == 3


@pytest.mark.parametrize(("make", "limit"), [(AdamW, 0.16), (Adagrad, 0.21)])
def test_packed_state_is_small_and_matches(make, limit):
    runs = [build({**RIGL, "sparsity": 0.9, "packed": packed}, make, sizes=(300, 600, 100)) for packed in (True, False)]
    for one in runs:
        train(*one, 7)
    torch.testing.assert_close(*(snapshot(*one)["model"] for one in runs))
    assert_same(*(optimizer.masks() for _, optimizer in runs))
    packed, masked = (optimizer.report().optimizer_bytes - optimizer.report().selected.size for _, optimizer in runs)
    assert packed / masked <= limit


def test_packed_state_needs_one_of_our_optimizers():
    with pytest.raises(ValueError, match="torch.optim.adam.Adam cannot keep packed state"):
        build({"sparsity": 0.5, "packed": True}, torch.optim.Adam)


def test_the_report():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Flatten(), nn.Linear(36, 10))
    optimizer = sparsify(model, SGD(model.parameters()), {"sparsity": 0.75, "exclude": "2.*"})
    report = optimizer.report(torch.ones(1, 2, 5, 5))
    row = report["0.weight"]
    assert (row.kept, row.size, row.target, row.sparsity) == (18, 72, 0.75, 0.75)
    assert (row.bytes, row.dense_bytes) == (18 * 4 + 9, 72 * 4)
    assert (report.model.multiply_adds, report.model.dense_multiply_adds) == (18 * 9 + 360, 72 * 9 + 360)
    assert (report.model.kept, report.model.size) == (18 + 374, 72 + 374)
    assert optimizer.report().model.multiply_adds == 18 + 360
    assert str(report).splitlines()[2].split()[:6] == ["0.weight", "4x2x3x3", "18", "72", "75.00%", "75.00%"]
    assert model.training


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_compiled_model_and_step_match_eager_and_do_not_recompile(kind):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    make, extra = KINDS[kind]
    eager = build({**RIGL, **extra}, make)
    train(*eager, 10)
    model, optimizer = build({**RIGL, **extra}, make)
    forward, step = torch.compile(model), torch.compile(optimizer.step)
    for t in range(10):
        with torch.compiler.set_stance("default" if t < 2 else "fail_on_recompile"):
            optimizer.zero_grad()
            x = inputs_at(t, model)
            (forward(x) - x[:, :1].sin()).square().mean().backward()
            step()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 2
    assert_same(optimizer.masks(), eager[1].masks())
    torch.testing.assert_close(model.state_dict(), eager[0].state_dict())
