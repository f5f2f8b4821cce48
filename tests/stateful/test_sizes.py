"""A step takes another route for large, small, thin and strided tensors. Each must give the pure step's numbers."""

from functools import partial

import pytest
import torch
from torch import nn

from regrow import pure, stateful
from regrow.stateful import sparsify
from regrow.stateful.inplace.tensors import SMALL, TILE
from tests.helpers import assert_invariant, assert_same

SHAPES = {
    "many tiles": [(TILE // 256 + 3, 700)],
    "many small": [(24, 40)] * 150 + [(SMALL // 64, 65), (3, 5)],
    "channels last": [(SMALL // 256, 32, 3, 3), (4, 4, 3, 3), (4, 2, 3, 3)],
}
TORCH = {
    "Adagrad": torch.optim.Adagrad,
    "AdamW": torch.optim.AdamW,
    "Adam, decay": partial(torch.optim.Adam, weight_decay=0.1),
    "Adam, amsgrad": partial(torch.optim.Adam, amsgrad=True),
    "RMSprop": partial(torch.optim.RMSprop, centered=True, momentum=0.5),
}


@pytest.fixture(autouse=True, params=["default", "portable"])
def kernels(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setenv("REGROW_KERNELS", "portable")


def weights(shapes):
    torch.manual_seed(0)
    return nn.ParameterList(map(torch.randn, shapes)).to(memory_format=torch.channels_last)


def give_gradients(model, step):
    generator = torch.Generator().manual_seed(step)
    for param in model:
        param.grad = torch.empty_like(param).copy_(torch.randn(param.shape, generator=generator))


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("sparsity", [0.5, 0.85])
@pytest.mark.parametrize("packed", [False, True])
def test_our_optimizer_matches_the_pure_step(shapes, sparsity, packed):
    model = weights(SHAPES[shapes])
    recipe = pure.Recipe(pure.ADAMW, pure.RIGL)
    params = {name: param.detach().clone() for name, param in model.named_parameters()}
    params, state = pure.sparse_init(params, recipe, sparsity=sparsity, seed=1)
    config = {"algorithm": "rigl", "sparsity": sparsity, "update": {"freq": 2}, "seed": 1, "packed": packed}
    optimizer = sparsify(model, stateful.AdamW(model.parameters()), config)
    for step in range(3):
        give_gradients(model, step)
        grads = {name: param.grad.clone() for name, param in model.named_parameters()}
        params, state = pure.sparse_update(params, grads, state, recipe, sparsity=sparsity, update=lambda t: t == 2)
        optimizer.step()
    assert_same(optimizer.masks(), state["masks"])
    torch.testing.assert_close(dict(model.named_parameters()), params, rtol=1e-6, atol=1e-7)
    assert_invariant(model, optimizer)


@pytest.mark.parametrize("name", TORCH)
def test_a_large_tensor_steps_in_torchs_optimizer_as_with_a_masked_gradient(name):
    model, twin = weights(SHAPES["many tiles"]), weights(SHAPES["many tiles"])
    optimizer, plain = sparsify(model, TORCH[name](model.parameters()), 0.9), TORCH[name](twin.parameters())
    twin.load_state_dict(model.state_dict())
    for step in range(3):
        give_gradients(model, step)
        twin[0].grad = pure.apply_mask(model[0].grad, optimizer.masks()["0"])
        optimizer.step()
        plain.step()
    assert_same(model[0], twin[0])
    assert_same(optimizer.state_dict()["state"], plain.state_dict()["state"])


def test_a_step_that_fails_leaves_the_moments_as_they_were():
    model = weights(SHAPES["many tiles"])
    optimizer = sparsify(model, torch.optim.Adagrad(model.parameters()), 0.9)
    optimizer.optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    give_gradients(model, 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert not optimizer.state[model[0]]["sum"].any()


@pytest.mark.parametrize("value", [2.0, float("nan")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sparsity", [0.5, 0.875, 1.0])
def test_a_write_through_data_is_cleaned_up(value, dtype, sparsity):
    model = weights([(1024, 1024)]).to(dtype)
    optimizer = sparsify(model, stateful.SGD(model.parameters()), sparsity)
    give_gradients(model, 0)
    optimizer.step()
    model[0].data.fill_(value)
    optimizer.step()
    assert_invariant(model, optimizer)


@pytest.mark.parametrize("packed", [False, True])
def test_small_tensors_that_sit_steps_out(packed):
    """Which tensors are stepped together changes from step to step, and each must go as it would alone."""
    shapes = [(6, 7), (5, 9), (6, 7), (40, 30)]
    model, twin = weights(shapes), weights(shapes)
    config = {"sparsity": 0.6, "init_method": "topk", "packed": packed}
    optimizers = [sparsify(model, stateful.SGD(model.parameters(), lr=0.1, momentum=0.9), config)]
    optimizers += [sparsify(twin, stateful.SGD([param], lr=0.1, momentum=0.9), config) for param in twin]
    for step, idle in enumerate([3, 3, 0, 1, 3, 2]):
        for each in (model, twin):
            give_gradients(each, step)
            each[idle].grad = None
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(list(model), list(twin))
