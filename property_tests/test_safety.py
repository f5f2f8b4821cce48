"""What holds for any config that is accepted, in both drivers, and what a refusal leaves."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from property_tests.strategies import ALGORITHMS, seeds
from regrow import pure
from regrow.stateful import SGD, dense_state_dict, make_hyperparam_schedule, prune, sparsify, to_sparse_layers
from tests.helpers import assert_same, mlp

STEPS = 10
ramps = st.fixed_dictionaries(
    {
        "type": st.just("polynomial"),
        "init": st.sampled_from([0, 0.3]),
        "final": st.floats(0.3, 0.99),
        "stop": st.integers(1, 7),
        "power": st.sampled_from([1, 3]),
    }
)


@st.composite
def networks(draw):
    """Layers of any small size, whose weights differ widely in scale. Some come pruned, and some are all zero."""
    model = mlp(draw(seeds), [4 * draw(st.integers(1, 5)) for _ in range(draw(st.integers(2, 4)))])
    for layer in model[::2]:
        layer.weight.data *= draw(st.sampled_from([1, 1, 1e-3, 1e3, 0]))
        if draw(st.booleans()):
            layer.weight.data *= pure.make_mask_gmp(layer.weight, draw(st.floats(0.1, 0.9)))
    return model


@st.composite
def any_configs(draw):
    """Settings that need not fit each other. Updates come often enough to follow a schedule within ``STEPS``."""
    algorithm = draw(st.sampled_from(list(ALGORITHMS)))
    config = {
        "algorithm": algorithm,
        "sparsity": draw(st.floats(0.1, 0.99) | ramps),
        "distribution": draw(st.sampled_from(["uniform", "erk", "global", "lamp"])),
        "pattern": draw(st.sampled_from([None, None, None, pure.Blocks(2, 2), pure.OutputGroups()])),
        "init_method": draw(st.sampled_from([None, None, "random", "topk", "from_zeros"])),
        "max_sparsity": draw(st.sampled_from([None, None, None, 0.9, 1.0])),
        "param_filter": ["0.weight", "2.weight", "4.weight"],
        "seed": 0,
    }
    if algorithm == "acdc":
        config["total_steps"] = draw(st.integers(4, 9))
    elif algorithm != "static":
        config["update"] = {"freq": draw(st.integers(1, 2)), "stop": draw(st.sampled_from([None, None, 3, 8]))}
    return config


def gradients(model, step, is_spoilt):
    generator = torch.Generator().manual_seed(step)
    grads = {name: torch.randn(param.shape, generator=generator) for name, param in model.named_parameters()}
    return {name: grad * torch.inf for name, grad in grads.items()} if is_spoilt else grads


def through_the_wrapper(model, config, spoilt):
    """Yield the masks at the start and after each step. Rprop goes by signs, so it survives an infinite gradient."""
    optimizer = sparsify(model, torch.optim.Rprop(model.parameters(), lr=1e-4), config)
    yield optimizer.masks()
    for step in range(1, STEPS + 1):
        for name, grad in gradients(model, step, step in spoilt).items():
            model.get_parameter(name).grad = grad
        optimizer.step()
        yield optimizer.masks()


def through_the_function(model, config, spoilt):
    recipe = pure.Recipe(pure.RPROP, config)
    params, state = pure.sparse_init({name: param.detach() for name, param in model.named_parameters()}, recipe)
    yield state["masks"]
    for step in range(1, STEPS + 1):
        params, state = pure.sparse_update(params, gradients(model, step, step in spoilt), state, recipe, lr=1e-4)
        yield state["masks"]


def accepted(driver, model, config, spoilt):
    """All masks of the run. A refusal comes before or at the first step."""
    run = driver(model, config, spoilt)
    try:
        masks = [next(run), next(run)]
    except (ValueError, RuntimeError) as error:
        assert type(error) is ValueError or "fill in zeros" in str(error)
        assume(False)
    return [*masks, *run]


@pytest.mark.parametrize("driver", [through_the_wrapper, through_the_function])
@settings(max_examples=settings().max_examples * 2)
@given(networks(), any_configs(), st.sets(st.integers(1, STEPS - 1)))
def test_an_accepted_run_reaches_its_sparsity_and_neither_empties_nor_refills_a_layer(driver, model, config, spoilt):
    weights = {name: param.detach().clone() for name, param in model.named_parameters() if param.dim() > 1}
    history = accepted(driver, model, config, spoilt)
    for name, weight in weights.items():
        nonzero, size = int(weight.count_nonzero()), weight.numel()
        most = nonzero + 0.01 * size if 0 < nonzero < size else size
        assert all(0 < masks[name].sum() <= most for masks in history)

    is_adopted = config["algorithm"] == "static" and config["init_method"] == "from_zeros"
    counted = [name for name, weight in weights.items() if weight.any() or not is_adopted]
    size, kept = sum(weights[name].numel() for name in counted), sum(history[-1][name].sum() for name in counted)
    rounding = {None: lambda _: 1, pure.Blocks(2, 2): lambda _: 4, pure.OutputGroups(): len}[config["pattern"]]
    slack = sum(rounding(weights[name]) for name in counted) + (0.01 if is_adopted else 5e-4) * size
    assert kept <= (1 - float(make_hyperparam_schedule(config["sparsity"])(1000))) * size + slack


def by_sparsify(model, config):
    sparsify(model, SGD(model.parameters()), config)


@pytest.mark.parametrize("call", [by_sparsify, prune, partial(to_sparse_layers, force=True)])
@given(networks(), any_configs(), any_configs(), st.sampled_from([None, "2:4", "3x4", "channels"]))
def test_a_call_that_raises_has_changed_nothing(call, model, first, rest, pattern):
    before = copy.deepcopy(model)
    try:
        call(model, [{**first, "param_filter": "0.weight"}, {**rest, "pattern": pattern}])
    except ValueError:
        assert_same(dict(model.state_dict()), dict(before.state_dict()))
        assert not any(param._post_accumulate_grad_hooks for param in model.parameters())
    else:
        assert all(weight.any() == before.get_parameter(name).any() for name, weight in dense_state_dict(model).items())
