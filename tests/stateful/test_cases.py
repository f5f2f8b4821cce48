"""Common recipes, and faults that users of other pruning libraries have met, for every algorithm they apply to."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from regrow.stateful import SGD, Adam, sparsify
from tests.helpers import (
    CONFIGS,
    RAMP,
    assert_invariant,
    assert_same,
    build,
    counts,
    loss_at,
    mlp,
    snapshot,
    through_file,
    train,
)

every_algorithm = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
both_libraries = pytest.mark.parametrize("make", [Adam, torch.optim.Adam], ids=["ours", "torch"])


def unbroken(config, make=Adam, steps=14):
    model, optimizer = build(config, make)
    train(model, optimizer, steps)
    return snapshot(model, optimizer)


def stopped(config, make=Adam):
    return unbroken(config, make, steps=5)


@every_algorithm
@both_libraries
@pytest.mark.parametrize("order", [("model", "optimizer"), ("optimizer", "model")])
def test_resume_in_the_middle_of_a_schedule(config, make, order):
    saved = stopped(config, make)
    model, optimizer = build(config, make, seed=99)
    for key in order:
        {"model": model, "optimizer": optimizer}[key].load_state_dict(saved[key])
    train(model, optimizer, 14, start=5)
    assert_same(snapshot(model, optimizer), unbroken(config, make))
    assert_same(saved, stopped(config, make))


@pytest.mark.slow
def test_resume_in_a_fresh_process(tmp_path):
    torch.save({name: stopped(config) for name, config in CONFIGS.items()}, tmp_path / "runs.pt")
    script = """
import sys, torch
from tests.helpers import CONFIGS, build, snapshot, train
runs = torch.load(sys.argv[1], weights_only=True)
for name, saved in runs.items():
    model, optimizer = build({**CONFIGS[name], "seed": 5}, seed=7)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    train(model, optimizer, 14, start=5)
    runs[name] = snapshot(model, optimizer)
torch.save(runs, sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "runs.pt"], check=True, cwd=Path(__file__).parents[2])
    assert_same(torch.load(tmp_path / "runs.pt"), {name: unbroken(config) for name, config in CONFIGS.items()})


@every_algorithm
def test_bfloat16_at_step_1001(config):
    config = {**config, "update": {"freq": 250}} if "update" in config else config
    model, optimizer = build(config, dtype=torch.bfloat16)
    loss_at(0, model).backward()
    for _ in range(1001):
        optimizer.step()
    _, fresh = build(config, dtype=torch.bfloat16)
    fresh.load_state_dict(through_file(optimizer.state_dict()))
    saved = fresh.state_dict()
    assert {mask.dtype for mask in fresh.masks().values()} == {torch.bool}
    assert {int(state["step"]) for state in (saved["sparsity"], *saved["state"].values())} == {1001}


@every_algorithm
def test_saving_changes_nothing(config):
    model, optimizer = build(config)
    for step in range(14):
        snapshot(model, optimizer)
        train(model, optimizer, step + 1, start=step)
    assert_same(snapshot(model, optimizer), unbroken(config))


@every_algorithm
@both_libraries
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_trains_alone_and_equally(config, make, duplicate):
    model, optimizer = build(config, make)
    train(model, optimizer, 5)
    twin, twins_optimizer = duplicate((model, optimizer))
    train(twin, twins_optimizer, 14, start=5)
    assert_same(snapshot(model, optimizer), stopped(config, make))
    train(model, optimizer, 14, start=5)
    assert_same(snapshot(twin, twins_optimizer), snapshot(model, optimizer))


@every_algorithm
def test_multihead_attention(config):
    model = nn.MultiheadAttention(8, 2)
    optimizer = sparsify(model, Adam(model.parameters()), config)
    before = model.out_proj.weight.detach().clone()
    x = torch.randn(5, 3, 8)
    for _ in range(4):
        optimizer.zero_grad()
        model(x, x, x)[0].square().sum().backward()
        optimizer.step()
    kept = optimizer.masks()["out_proj.weight"]
    assert set(optimizer.masks()) == {"in_proj_weight", "out_proj.weight"}
    assert (model.out_proj.weight != before)[kept].float().mean() > 0.8
    assert_invariant(model, optimizer)


@every_algorithm
def test_rewinding_keeps_the_masks(config):
    model, optimizer = build(config)
    train(model, optimizer, 7)
    first = mlp().state_dict()
    model.load_state_dict(first)
    optimizer.apply_masks()
    for name, mask in optimizer.masks().items():
        assert torch.equal(model.get_parameter(name), first[name] * mask)


@every_algorithm
@pytest.mark.parametrize("extra", [{}, {"distribution": "erk"}, {"distribution": "global"}, {"rescale": True}])
def test_load_weights_then_sparsify_then_load_the_optimizer(config, extra):
    config = {**config, **extra}
    saved, model = stopped(config), mlp(seed=99)
    model.load_state_dict(saved["model"])
    optimizer = sparsify(model, Adam(model.parameters()), config)
    optimizer.load_state_dict(saved["optimizer"])
    train(model, optimizer, 14, start=5)
    assert_same(snapshot(model, optimizer), unbroken(config))


def test_lottery_ticket_rounds():
    model = mlp()
    first = copy.deepcopy(model.state_dict())
    masks = {name: torch.ones_like(param, dtype=torch.bool) for name, param in first.items() if param.dim() > 1}
    for round_ in range(1, 5):
        model.load_state_dict(first)
        optimizer = sparsify(model, Adam(model.parameters(), lr=0.05), {"init_method": through_file(masks)})
        train(model, optimizer, 5)
        pruned = sparsify(model, optimizer, {"sparsity": 1 - 0.8**round_, "init_method": "topk"}).masks()
        assert not any((pruned[name] & ~masks[name]).any() for name in masks)
        masks = pruned
    assert int(masks["0.weight"].sum()) == 52


@every_algorithm
@pytest.mark.parametrize("let_go", [False, True])
def test_a_new_plain_optimizer_trains_the_pruned_weights(config, let_go):
    model, optimizer = build(config)
    train(model, optimizer, 12)
    if let_go:
        optimizer.remove()
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), 3)
    assert model[0].weight.all()


@every_algorithm
def test_two_optimizers_share_a_model(config):
    model = mlp()
    first = sparsify(model, Adam(model[0].parameters()), config)
    second = sparsify(model, SGD(model[2].parameters(), lr=0.1), config)
    assert (list(first.masks()), list(second.masks())) == (["0.weight"], ["2.weight"])
    for step in range(7):
        model.zero_grad()
        loss_at(step, model).backward()
        first.step()
        second.step()
    assert_invariant(model, first)
    assert_invariant(model, second)


@every_algorithm
def test_someone_elses_pruned_checkpoint(config):
    model = mlp()
    model[0].weight.data[:, ::2] = 0
    before = copy.deepcopy(model.state_dict())
    optimizer = sparsify(model, Adam(model.parameters()), {**config, "sparsity": None, "init_method": "from_zeros"})
    assert_same(model.state_dict(), before)
    train(model, optimizer, 7)
    assert counts(optimizer) == {"0.weight": 64, "2.weight": 64}
    assert_invariant(model, optimizer)


@every_algorithm
def test_erk_with_a_layer_that_fills_up(config):
    model, optimizer = build({**config, "sparsity": 0.9, "distribution": "erk"}, sizes=(784, 300, 100, 10))
    train(model, optimizer, 3)
    assert counts(optimizer) == {"0.weight": 18714, "2.weight": 6906, "4.weight": 1000}


@every_algorithm
def test_a_gradient_of_zeros_keeps_the_count(config):
    model, optimizer = build({**config, "sparsity": 0.75})
    for _ in range(7):
        for param in model.parameters():
            param.grad = torch.zeros_like(param)
        optimizer.step()
    assert counts(optimizer) == {"0.weight": 32, "2.weight": 16}


@every_algorithm
def test_half_twice_is_half(config):
    model, optimizer = build({**config, "sparsity": 0.5})
    sparsify(model, optimizer, {**config, "sparsity": 0.5})
    assert int(model[0].weight.count_nonzero()) == 64


@pytest.mark.parametrize("algorithm", ["set", "rigl"])
def test_the_report_counts_a_grown_weight(algorithm):
    model, optimizer = build(CONFIGS[algorithm])
    train(model, optimizer, 3)
    assert model[0].weight.count_nonzero() < optimizer.report()["0.weight"].kept == 38


def test_gmp_ends_between_two_update_steps():
    model, optimizer = build({"algorithm": "gmp", "sparsity": RAMP, "update": {"freq": 6, "stop": 10}})
    train(model, optimizer, 9)
    assert counts(optimizer)["0.weight"] == 31
    train(model, optimizer, 10, start=9)
    assert counts(optimizer)["0.weight"] == 26


@every_algorithm
def test_a_filter_that_leaves_nothing(config):
    with pytest.raises(ValueError, match="0.weight, 0.bias, 2.weight, 2.bias"):
        build({**config, "param_filter": "fc*"})


@every_algorithm
@both_libraries
def test_a_new_learning_rate_after_a_load(config, make):
    model, optimizer = build(config, make)
    train(model, optimizer, 3)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["lr"] = 0.0
    before = copy.deepcopy(model.state_dict())
    train(model, optimizer, 4, start=3)
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("distribution", ["erk", "global"])
def test_gmp_with_budgets(distribution):
    model, optimizer = build({**CONFIGS["gmp"], "distribution": distribution})
    train(model, optimizer, 10)
    assert sum(counts(optimizer).values()) == 38
    assert counts(optimizer) != {"0.weight": 26, "2.weight": 13}


@both_libraries
def test_a_weight_dropped_and_grown_at_once_keeps_its_value(make):
    model = nn.Linear(4, 1, bias=False)
    model.weight.data = torch.tensor([[4.0, 1.0, 0.0, 0.0]])
    config = {"algorithm": "rigl", "init_method": "from_zeros", "update": {"freq": 1}, "drop_fraction": 0.5}
    optimizer = sparsify(model, make(model.parameters(), lr=0.25), config)
    model.weight.grad = torch.tensor([[0.0, 9.0, 1.0, 1.0]])
    optimizer.step()
    assert model.weight.tolist() == [pytest.approx([4, 0.75, 0, 0])]
    assert optimizer.state[model.weight]["exp_avg"].tolist() == [pytest.approx([0, 0.9, 0, 0])]
