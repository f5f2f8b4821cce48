"""What an ordinary training loop does to an optimizer."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from regrow.stateful import Adam, sparsify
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

pytestmark = pytest.mark.parametrize("config", [CONFIGS["rigl"], CONFIGS["gmp"]], ids=["rigl", "gmp"])
both_libraries = pytest.mark.parametrize("make", [Adam, torch.optim.Adam], ids=["ours", "torch"])


def plain(config, make=Adam, steps=7):
    model, optimizer = build(config, make)
    train(model, optimizer, steps)
    return model, optimizer


def assert_like(run, expected):
    assert_same(run[1].masks(), expected[1].masks())
    torch.testing.assert_close(run[0].state_dict(), expected[0].state_dict())
    assert_invariant(*run)


@both_libraries
@pytest.mark.parametrize("before", [True, False])
def test_a_scheduler_made_before_or_after_wrapping(config, make, before):
    model = mlp()
    inner = make(model.parameters(), lr=1.0)
    with warnings.catch_warnings(action="error"):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.5) if before else None
        optimizer = sparsify(model, inner, config)
        scheduler = scheduler or torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(4):
            train(model, optimizer, step + 1, step)
            scheduler.step()
        assert inner.param_groups[0]["lr"] == 1 / 16
        assert_invariant(model, optimizer)
        train(model, optimizer.remove(), 1)
        scheduler.step()


@pytest.mark.parametrize("make", [Adam, partial(torch.optim.AdamW, fused=True)], ids=["ours", "fused"])
def test_everything_at_once_resumes_bit_for_bit(config, make):
    """Autocast, a scaler that overflows once, accumulation, clipping and a scheduler."""

    def run(start, stop, saved=None):
        model, optimizer = build(config, make)
        scaler = torch.amp.GradScaler("cpu")
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=12)
        parts = {"model": model, "optimizer": optimizer, "scaler": scaler, "scheduler": scheduler}
        for key in saved or ():
            parts[key].load_state_dict(saved[key])
        for step in range(start, stop):
            optimizer.zero_grad()
            for half in (0, 1):
                with torch.autocast("cpu", torch.float16):
                    loss = loss_at(2 * step + half, model) * (1e9 if step == 2 else 0.1)
                scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            assert_invariant(model, optimizer)
        return {**snapshot(model, optimizer), "scaler": scaler.state_dict(), "scheduler": scheduler.state_dict()}

    middle, end = run(0, 5), run(0, 11)
    assert_same(run(5, 11, middle), end)
    assert end["optimizer"]["sparsity"]["step"] == 10
    assert all(weight.isfinite().all() for weight in end["model"].values())
    assert not torch.equal(*(saved["optimizer"]["sparsity"]["masks"]["0.weight"] for saved in (middle, end)))


def test_clipping_sees_the_kept_weights_except_where_rigl_updates(config):
    model, optimizer = build(config)
    for step in range(4):
        dense = dict(
            zip(model.state_dict(), torch.autograd.grad(loss_at(step, model), [*model.parameters()]), strict=True)
        )
        masks = {} if (config["algorithm"], step) == ("rigl", 2) else optimizer.masks()
        expected = torch.cat([(grad * masks.get(name, 1)).flatten() for name, grad in dense.items()]).norm()
        optimizer.zero_grad()
        loss_at(step, model).backward()
        torch.testing.assert_close(nn.utils.clip_grad_norm_(model.parameters(), 1.0), expected)
        optimizer.step()


@pytest.mark.parametrize("reentrant", [False, True])
def test_accumulation_with_activation_checkpointing(config, reentrant):
    model, optimizer = build(config)
    for step in range(7):
        model.zero_grad()
        for x in inputs_at(step, model).chunk(2):
            out = checkpoint(model, x.clone().requires_grad_(), use_reentrant=reentrant)
            ((out - x[:, :1].sin()).square().mean() / 2).backward()
        optimizer.step()
    assert_like((model, optimizer), plain(config))


@pytest.mark.parametrize("flag", ["foreach", "fused"])
@pytest.mark.parametrize("make", [partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True), torch.optim.AdamW])
def test_fused_and_foreach(config, make, flag):
    assert_like(plain(config, partial(make, **{flag: True})), plain(config, make))


@both_libraries
def test_gradients_that_come_from_the_closure(config, make):
    model, optimizer = build(config, make)
    for step in range(7):
        optimizer.zero_grad()
        optimizer.step(closure=lambda step=step: loss_at(step, model).backward())
    assert_like((model, optimizer), plain(config, make))


def test_lbfgs_evaluates_only_sparse_weights(config):
    model, optimizer = build(config, partial(torch.optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe"))
    first = optimizer.masks()

    def closure():
        assert not model[0].weight[~optimizer.masks()["0.weight"]].any()
        optimizer.zero_grad()
        loss = loss_at(0, model)
        loss.backward()
        return loss

    losses = [optimizer.step(closure).item() for _ in range(8)]
    assert losses[-1] < losses[0] / 2
    assert not torch.equal(first["0.weight"], optimizer.masks()["0.weight"])


def test_step_hooks(config):
    model, optimizer = build(config)
    calls = []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.optimizer.register_step_post_hook(lambda *_: calls.append("inner"))
    optimizer.register_step_post_hook(lambda *_: calls.append(assert_invariant(model, optimizer) or "after"))
    train(model, optimizer, 3)
    assert calls == ["before", "inner", "after"] * 3


@both_libraries
@pytest.mark.parametrize("through", [lambda wrapper: wrapper, lambda wrapper: wrapper.optimizer])
def test_a_group_added_later_is_sparse_too(config, make, through):
    model = mlp()
    optimizer = sparsify(model, make(model[0].parameters()), config)
    train(model, optimizer, 4)
    through(optimizer).add_param_group({"params": model[2].parameters(), "lr": 0.01})
    train(model, optimizer, 10, start=4)
    assert counts(optimizer)["2.weight"] == {"rigl": 19, "gmp": 13}[config["algorithm"]]
    assert_invariant(model, optimizer)


def test_a_group_that_does_not_fit_is_not_added(config):
    model, optimizer = build({**config, "pattern": "2x2"})
    with pytest.raises(ValueError, match=r"shape is \(3, 3\)"):
        optimizer.add_param_group({"params": nn.Linear(3, 3).parameters()})
    assert len(optimizer.param_groups) == 1
    train(model, optimizer, 4)
    assert_invariant(model, optimizer)


@both_libraries
@pytest.mark.parametrize("distribution", ["uniform", "global"])
def test_frozen_and_unused_parameters(config, make, distribution):
    model = mlp()
    model[1].unused = nn.Linear(8, 8)
    model[0].weight.requires_grad_(False)
    optimizer = sparsify(model, make(model.parameters()), {**config, "sparsity": 0.7, "distribution": distribution})
    frozen, unused = model[0].weight.clone(), model[1].unused.weight.clone()
    train(model, optimizer, 7)
    if (config["algorithm"], distribution) != ("gmp", "global"):  # there they compete with weights that have grown
        assert_same((model[0].weight, model[1].unused.weight), (frozen, unused))
    assert sum(counts(optimizer).values()) == {"uniform": 76, "global": 77}[distribution]
    model[0].weight.requires_grad_(True)
    loss_at(0, model).backward()
    assert model[0].weight.grad.any()
    assert not model[0].weight.grad[~optimizer.masks()["0.weight"]].any()


@pytest.mark.parametrize(("make", "packed"), [(Adam, False), (Adam, True), (torch.optim.Adam, False)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_moving_the_model_to_another_dtype(config, make, packed, dtype):
    model, optimizer = plain({**config, "packed": packed}, make, steps=4)
    model.to(dtype)
    train(model, optimizer, 8, start=4)
    assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {dtype}
    assert_invariant(model, optimizer)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a second device")
@both_libraries
def test_moving_the_model_to_another_device(config, make):
    model, optimizer = plain(config, make, steps=4)
    model.cuda()
    for step in range(4):
        optimizer.zero_grad()
        model(inputs_at(step, model).cuda()).square().mean().backward()
        optimizer.step()
    assert optimizer.masks()["0.weight"].is_cuda
    assert_invariant(model, optimizer)
