"""What docs/guides/functional.md says of batch norm and dropout."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, stack_module_state, vmap
from torch.nn.functional import cross_entropy

from regrow import pure
from regrow.pure import STATE_DIMS, Recipe, sparse_init, sparse_update
from regrow.stateful import sparsify
from tests.helpers import assert_same

SPARSITIES, RATES, STEPS = [0.3, 0.6], [0.1, 0.03], 5
GENERATOR = torch.Generator().manual_seed(0)
IMAGES = torch.randn(STEPS, 8, 2, 3, 3, dtype=torch.float64, generator=GENERATOR)
LABELS = torch.randint(3, (STEPS, 8), generator=GENERATOR)


def network(seed, dropout, **norm):
    torch.manual_seed(seed)
    features = nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4, **norm), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*features, nn.Dropout(dropout), nn.Linear(16, 3)).double()


def train_together(members, randomness, seed=0, sparsities=SPARSITIES, rates=RATES, compiled=False):
    """The guide's sweep. No step may change its arguments or the model. Fixed masks are quicker to compile."""
    model, recipe = copy.deepcopy(members[0]), Recipe(pure.SGD, None if compiled else pure.RIGL)

    def init(params, sparsity):
        return sparse_init(params, recipe, sparsity=sparsity, seed=7)

    def loss(params, buffers, x, y):
        buffers = {name: buffer.clone() for name, buffer in buffers.items()}
        return cross_entropy(functional_call(model, (params, buffers), (x,)), y), buffers

    def step(params, buffers, state, x, y, lr):
        grads, buffers = grad(loss, has_aux=True)(params, buffers, x, y)
        params, state = sparse_update(params, grads, state, recipe, update=lambda t: t % 2 == 0, lr=lr)
        return params, buffers, state

    sparsities, rates = torch.tensor([sparsities, rates], dtype=torch.float64)
    params, buffers = stack_module_state(members)
    params, state = vmap(init, out_dims=(0, STATE_DIMS))({name: p.detach() for name, p in params.items()}, sparsities)
    sweep_step = vmap(step, (0, 0, STATE_DIMS, None, None, 0), (0, 0, STATE_DIMS), randomness=randomness)
    if compiled:
        torch._dynamo.reset()
        sweep_step = torch.compile(sweep_step, fullgraph=True, backend="aot_eager")
    run = params, buffers, state
    torch.manual_seed(seed)
    for index, batch in enumerate(zip(IMAGES, LABELS, strict=True)):
        given, before = run, copy.deepcopy(run)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            run = sweep_step(*given, *batch, rates)
        assert_same(given, before)
    assert_same(model.state_dict(), members[0].state_dict())
    return run


@pytest.mark.parametrize(
    ("dropout", "randomness", "compiled"), [(0, "error", False), (0.5, "same", False), (0.5, "same", True)]
)
def test_a_member_equals_its_network_trained_alone(dropout, randomness, compiled):
    members = [network(seed, dropout) for seed in (1, 2)]
    params, buffers, state = train_together(members, randomness, compiled=compiled)
    template = network(0, dropout).eval()
    outputs = vmap(lambda *tensors: functional_call(template, tensors, (IMAGES[0],)))(params, buffers)
    assert state["updates"].tolist() == [0 if compiled else 2] * 2
    algorithm = {} if compiled else {"algorithm": "rigl", "update": {"freq": 2}}

    for index, model in enumerate(members):
        config = {**algorithm, "sparsity": SPARSITIES[index], "seed": 7}
        optimizer = sparsify(model, torch.optim.SGD(model.parameters(), lr=RATES[index]), config)
        torch.manual_seed(0)
        for x, y in zip(IMAGES, LABELS, strict=True):
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            optimizer.step()
        torch.testing.assert_close({name: one[index] for name, one in (params | buffers).items()}, model.state_dict())
        assert_same({name: mask[index] for name, mask in state["masks"].items()}, optimizer.masks())
        torch.testing.assert_close(outputs[index], model.eval()(IMAGES[0]))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_between_equal_members_and_between_runs(randomness):
    def weights(seed):
        return train_together([network(1, 0.5)] * 2, randomness, seed, [0.5] * 2, [0.1] * 2)[0]["5.weight"]

    first = weights(0)
    assert torch.allclose(first[0], first[1]) == (randomness == "same")
    assert torch.equal(first, weights(0))
    assert not torch.allclose(first, weights(1))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dropout": 0.5}, "randomness error mode"), ({"dropout": 0, "momentum": None}, r"calling \.item\(\)")],
)
def test_what_vmap_refuses(options, message):
    with pytest.raises(RuntimeError, match=message):
        train_together([network(seed, **options) for seed in (1, 2)], "error")
