"""Optimizers that are not torch's, and models that change after ``sparsify``."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn

from regrow import pure
from regrow.stateful import Adam, sparsify, to_sparse_layers
from tests.helpers import CONFIGS, assert_invariant, assert_same, build, counts, loss_at, mlp, snapshot, train

RIGL = {**CONFIGS["rigl"], "seed": 0}


class SharpnessAware(torch.optim.Optimizer):
    """Steps another optimizer from ``second_step``, so that a loop never calls its own ``step``."""

    def __init__(self, params, make):
        super().__init__(params, {})
        self.base_optimizer = make(self.param_groups, lr=0.01)

    @torch.no_grad()
    def first_step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param]["before"] = param.clone()
            param.add_(param.grad, alpha=0.05)
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for param in self.param_groups[0]["params"]:
            param.copy_(self.state[param]["before"])
        self.base_optimizer.step()

    def step(self, closure):
        self.first_step()
        closure()
        self.second_step()


@pytest.mark.parametrize("make", [torch.optim.Adam, Adam])
def test_an_optimizer_that_steps_another_from_its_own_methods(make):
    runs = [build(RIGL, partial(SharpnessAware, make=make)) for _ in range(2)]
    first = runs[0][1].masks()
    for (model, optimizer), in_two_calls in zip(runs, (True, False), strict=True):
        for step in range(7):
            model.zero_grad()
            loss_at(step, model).backward()
            if in_two_calls:
                optimizer.optimizer.first_step()
                loss_at(step, model).backward()
                optimizer.optimizer.second_step()
            else:
                optimizer.step(lambda model=model, step=step: loss_at(step, model).backward())
            assert_invariant(model, optimizer)
            moment = optimizer.optimizer.base_optimizer.state[model[0].weight]["exp_avg"]
            assert not moment[~optimizer.masks()["0.weight"]].any()
        assert (optimizer.state_dict()["sparsity"]["step"], optimizer.sparsity_optimizer.updates) == (7, 2)
    assert_same(runs[0][0].state_dict(), runs[1][0].state_dict())
    model, optimizer = runs[0]
    assert not torch.equal(first["0.weight"], optimizer.masks()["0.weight"])
    train(model, optimizer.remove().base_optimizer, 2)
    assert model[0].weight.all()


class EightBit(torch.optim.Optimizer):
    """Momentum as bytes in the weight's shape, where 128 stands for zero and 0 for the most negative value."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            momentum = param.grad + (0.9 * (state["codes"].float() - 128) * state["scale"] if state else 0)
            state["scale"] = momentum.abs().max().reshape(1) / 127 + 1e-12
            state["codes"] = (momentum / state["scale"] + 128).round().byte()
            param.sub_(0.05 * momentum)

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        for state in self.state.values():
            state["codes"] = state["codes"].byte()


class OwnLayout(torch.optim.Adam):
    def state_dict(self):
        return {"version": 3, "payload": super().state_dict()}

    def load_state_dict(self, state_dict):
        assert state_dict.keys() == {"version", "payload"}
        super().load_state_dict(state_dict["payload"])


class ListLayout(torch.optim.Adam):
    def state_dict(self):
        return list(super().state_dict().items())

    def load_state_dict(self, state_dict):
        super().load_state_dict(dict(state_dict))


class Delegating(torch.optim.Optimizer):
    """Never calls ``Optimizer.__init__``, so it takes no hooks."""

    def __init__(self, params):
        self.inside = torch.optim.Adam(params)
        self.defaults = self.inside.defaults

    state = property(lambda self: self.inside.state)
    param_groups = property(lambda self: self.inside.param_groups)

    def step(self, closure=None):
        return self.inside.step(closure)

    def zero_grad(self, set_to_none=True):
        self.inside.zero_grad(set_to_none)

    def state_dict(self):
        return self.inside.state_dict()

    def load_state_dict(self, state_dict):
        self.inside.load_state_dict(state_dict)


@pytest.mark.parametrize("sparse_layers", [False, True])
@pytest.mark.parametrize("make", [EightBit, OwnLayout, ListLayout, Delegating])
def test_any_optimizer_works_through_a_save_and_a_load(make, sparse_layers):
    def start(seed):
        model = mlp(seed)
        if sparse_layers:
            to_sparse_layers(model, RIGL, force=True)
        return model, sparsify(model, make(model.parameters()), RIGL)

    run, resumed = start(0), start(1)
    train(*run, 4)
    saved = snapshot(*run)
    resumed[0].load_state_dict(saved["model"])
    resumed[1].load_state_dict(saved["optimizer"])
    for model, optimizer in (run, resumed):
        train(model, optimizer, 8, start=4)
        assert (
            35 < model[0].weight.count_nonzero() <= counts(optimizer)["0.weight"] == 38
        )  # 8 bits may round a step to 0
    assert_same(snapshot(*resumed), snapshot(*run))


def test_quantized_state_is_not_set_to_a_code_of_zero():
    model, optimizer = build(0.5, EightBit)
    twin = copy.deepcopy(model)
    plain = EightBit(twin.parameters())
    for step in range(3):
        train(model, optimizer, step + 1, step)
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            theirs.grad = ours.grad
        plain.step()
    assert_same(model.state_dict(), twin.state_dict())


def test_an_optimizer_without_state_is_refused_before_pruning():
    class Opaque(torch.optim.Optimizer):
        def __init__(self, params):
            self.param_groups, self.defaults = [{"params": list(params)}], {}

    model = mlp()
    with pytest.raises(ValueError, match="Opaque, which has no 'state'"):
        sparsify(model, Opaque(model.parameters()), 0.5)
    assert model[0].weight.all()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("sparse_layers", [False, True])
def test_a_layer_that_is_replaced_is_named_once(sparse_layers, set_to_none):
    model = mlp()
    if sparse_layers:
        to_sparse_layers(model, 0.5, force=True)
    optimizer = sparsify(model, Adam(model.parameters()), 0.5)
    train(model, optimizer, 1)
    model[2] = nn.Linear(16, 3)
    with pytest.warns(pure.SparsityWarning, match="no longer holds '2.weight', and.*call sparsify") as caught:
        for step in range(3):
            optimizer.zero_grad(set_to_none)
            loss_at(step, model).backward()
            optimizer.step()
    assert len(caught) == 1


def test_a_layer_that_is_only_moved_or_frozen_is_not():
    model, optimizer = build(0.5)
    model[2] = nn.Sequential(model[2].requires_grad_(False))
    with warnings.catch_warnings(action="error"):
        train(model, optimizer, 2)
    assert counts(optimizer)["2.weight"] == 32
