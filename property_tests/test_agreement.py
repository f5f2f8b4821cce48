"""Given one SparsityConfig, the functional step and the classes give the same numbers, and select the same weights."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from property_tests.strategies import ALGORITHMS, LATENT, MIXING, OPTIMIZERS, OURS, PATTERNS, combinations, configs
from regrow import SparsityConfig, pure
from regrow.stateful import from_functional_state, prune, sensitivity, sparsify, to_functional_state, to_sparse_layers
from tests.helpers import assert_same, loss_at, mlp


def weights_of(model):
    return {name: param.detach().clone() for name, param in model.named_parameters()}


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "name"), combinations(ALGORITHMS, OURS, one_in=3))
@settings(max_examples=settings().max_examples // 10)
@given(data=st.data(), pattern=st.sampled_from(list(PATTERNS)), packed=st.booleans())
def test_sparse_update_is_the_wrappers_step(algorithm, name, data, pattern, packed):
    config = SparsityConfig(**data.draw(configs(algorithm, pattern)))
    hyperparameters = {"lr": 0.05, **({"momentum": 0.5} if name in ("SGD", "RMSprop") else {})}
    hyperparameters |= {} if name == "Rprop" else {"weight_decay": 0.1}

    def wrapped(seed, config):
        model = mlp(seed)
        if name == "Muon":  # it takes matrices only
            model[0].bias = model[2].bias = None
        weights = weights_of(model)
        return weights, model, sparsify(model, OPTIMIZERS[name](model.parameters(), **hyperparameters), config)

    weights, model, optimizer = wrapped(0, config)
    recipe = pure.Recipe(getattr(pure, name.upper()), config)
    params, state = pure.sparse_init(weights, recipe, **hyperparameters)
    handover = data.draw(st.integers(0, 7))
    for step in range(7):
        if step == handover:  # a fresh loop goes on from the functional state, perhaps with packed moments
            _, model, optimizer = wrapped(
                1, replace(config, packed=packed and algorithm not in LATENT and name not in MIXING)
            )
            model.load_state_dict(params)
            optimizer.load_state_dict(from_functional_state(state, optimizer))
        optimizer.zero_grad()
        loss_at(step, model).backward()
        grads = dict(zip(params, torch.autograd.grad(loss_at(step, model), list(model.parameters())), strict=True))
        params, state = pure.sparse_update(params, grads, state, recipe, **hyperparameters)
        optimizer.step()
        assert_same((dict(model.state_dict()), to_functional_state(optimizer.state_dict(), optimizer)), (params, state))


PARTS = {
    "embedding": lambda: nn.Embedding(5, 8),
    "conv": lambda: nn.Conv1d(8, 8, 3),
    "rnn": lambda: nn.GRU(8, 8),
    "norm": lambda: nn.LayerNorm((8, 8)),
    "attention": lambda: nn.MultiheadAttention(8, 2, add_bias_kv=True),
    "head": lambda: nn.Linear(8, 4),
    "fc": lambda: nn.Linear(8, 8),
}


@given(
    st.lists(st.sampled_from(list(PARTS)), unique=True),
    st.sampled_from([None, "channels", "2:4", "2x4"]),
    st.sampled_from([None, "first.*"]),
)
def test_every_driver_and_tool_selects_the_same_weights(parts, pattern, exclude):
    model = nn.ModuleDict({"first": nn.Linear(8, 8), "second": nn.Linear(8, 8), **{one: PARTS[one]() for one in parts}})
    model["last"] = nn.Linear(8, 8)
    config = SparsityConfig(0.5, pattern=pattern, exclude=exclude)
    twins = [copy.deepcopy(model) for _ in range(3)]
    conversion = to_sparse_layers(twins[0], config)

    names = set(sparsify(twins[1], torch.optim.SGD(twins[1].parameters()), config).masks())
    assert set(pure.sparse_init(weights_of(model), pure.Recipe(pure.SGD, config))[1]["masks"]) == names
    assert set(prune(twins[2], config)["init_method"]) == names
    assert set(sensitivity(model, lambda _: 0.0, 0.5, pattern=pattern, exclude=exclude).values) == names
    assert {*conversion.converted, *conversion.masked} == names
