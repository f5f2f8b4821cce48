import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from regrow import pure
from regrow.stateful import Adam, SparseLinear, dense_state_dict, sparsify, to_dense_layers, to_sparse_layers
from tests.helpers import CONFIGS, assert_same, build, inputs_at, loss_at, mlp, snapshot, train

TRAINABLE = {name: {**CONFIGS[name], "seed": 5, "distribution": "erk"} for name in ("static", "set", "rigl")}
every_algorithm = pytest.mark.parametrize("config", TRAINABLE.values(), ids=TRAINABLE)


def converted(config, make=Adam, seed=0, **options):
    model = mlp(seed, **options)
    to_sparse_layers(model, config, force=True)
    return model, sparsify(model, make(model.parameters()), config)


@pytest.mark.parametrize("leading", [(), (0,), (1,), (3, 5), (300,)])
@pytest.mark.parametrize("density", [0, 0.2, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_forward_and_backward_match_dense(leading, density, dtype):
    dense = nn.Linear(37, 70, dtype=dtype)
    mask = torch.rand(70, 37) < density
    dense.weight.data *= mask
    sparse = SparseLinear(dense.weight, mask, dense.bias)
    x, up = torch.randn(*leading, 37, dtype=dtype, requires_grad=True), torch.randn(*leading, 70, dtype=dtype)
    close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
    close(sparse(x), dense(x))
    x_grad, weight_grad, bias_grad = torch.autograd.grad(dense(x), [x, dense.weight, dense.bias], up)
    close(torch.autograd.grad(sparse(x), [x, sparse.values, sparse.bias], up), (x_grad, weight_grad[mask], bias_grad))


def test_under_autocast_it_gives_bfloat16_and_trains_float32_weights_as_the_masked_layer_does():
    runs = [make(TRAINABLE["rigl"], sizes=(70, 50, 4)) for make in (converted, build)]
    for model, optimizer in runs:
        for step in range(3):  # the last updates the masks
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                out = model(inputs_at(step, model, rows=40))
            out.float().square().mean().backward()
            optimizer.step()
        assert out.dtype == torch.bfloat16 and {param.grad.dtype for param in model.parameters()} == {torch.float32}
    first = converted(TRAINABLE["rigl"], sizes=(70, 50, 4))[1].masks()["0.weight"]
    sparse, masked = (optimizer.masks()["0.weight"] for _, optimizer in runs)
    assert (sparse != masked).sum() < 0.1 * (sparse != first).sum()
    with torch.autocast("cpu", torch.float16):
        assert runs[0][0](torch.ones(70)).dtype == torch.float32
    with torch.autocast("cpu"):
        assert runs[0][0].double()(torch.ones(70)).dtype == torch.float64


@pytest.mark.parametrize(("instructions", "count"), [({"avx512_bf16": False}, 2), ({"amx_bf16": True}, 0)])
def test_the_choice_of_layers_knows_how_fast_dense_bfloat16_is(instructions, count, monkeypatch):
    def converts(**settings):
        model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
        config = {"sparsity": 0.1, "distribution": {"1.weight": 0.7}}
        return len(to_sparse_layers(model, config, batch_size=4096, **settings).converted)

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: instructions)
    assert (converts(), converts(autocast=torch.bfloat16)) == (1, count)
    with torch.autocast("cpu"):
        assert (converts(autocast=torch.float32), converts()) == (1, count)
    with pytest.raises(ValueError, match="autocast is True"):
        converts(autocast=True)


@pytest.mark.slow
def test_the_kernel_trains_under_compile():
    layout = pure.sparse_layout(torch.tensor([0, 5, 6, 11]), 3, 4)
    inputs = [torch.randn(2, 4, requires_grad=True), torch.randn(4, requires_grad=True)]

    def loss(x, values):
        return pure.sparse_linear(x, values, layout).square().sum()

    compiled = torch.compile(loss, fullgraph=True)
    torch.testing.assert_close(
        torch.autograd.grad(compiled(*inputs), inputs), torch.autograd.grad(loss(*inputs), inputs)
    )


@every_algorithm
@pytest.mark.parametrize("make", [Adam, partial(torch.optim.SGD, lr=0.1, momentum=0.9)])
def test_it_trains_as_the_masked_layer_does(config, make):
    options = {"sizes": (700, 500, 4), "dtype": torch.float64}  # more than one tile
    sparse, masked = converted(config, make, **options), build(config, make, **options)
    for run in (sparse, masked):
        train(*run, 7)
    assert_same(sparse[1].masks(), masked[1].masks())
    torch.testing.assert_close(dense_state_dict(sparse[0]), masked[0].state_dict())
    assert sparse[1].report().model == masked[1].report().model


def test_rigl_sums_accumulated_passes_and_forgets_abandoned_ones():
    runs = [make(TRAINABLE["rigl"], dtype=torch.float64) for make in (converted, build)]
    for model, optimizer in runs:
        model[1] = nn.ReLU(inplace=True)
        for step in range(6):
            (100 * loss_at(50, model)).backward()
            model.zero_grad()
            (loss_at(step, model) + loss_at(step + 10, model)).backward()
            loss_at(step + 20, model).backward()
            optimizer.step()
    assert_same(runs[0][1].masks(), runs[1][1].masks())


def test_a_compiled_model_grows_as_an_eager_one():
    torch._dynamo.reset()
    eager, (model, optimizer) = converted(TRAINABLE["rigl"]), converted(TRAINABLE["rigl"])
    train(*eager, 7)
    forward = torch.compile(model, backend="aot_eager")
    for step in range(7):
        optimizer.zero_grad()
        x = inputs_at(step, model)
        (forward(x) - x[:, :1].sin()).square().mean().backward()
        optimizer.step()
    assert_same(optimizer.masks(), eager[1].masks())


class Largest(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        sizes = [tensor.numel() for tensor in tensors if not (tensor.is_meta or tensor.is_sparse)]
        self.entries = max(self.entries, *sizes, 0)
        return result


@every_algorithm
def test_no_dense_weight_or_gradient_ever_exists(config):
    run = converted({**config, "sparsity": 0.95}, sizes=(1024, 1024, 4))
    with Largest() as largest:
        train(*run, 4)
    assert 0 < largest.entries <= 1024 * 1024 // 4


@every_algorithm
@pytest.mark.parametrize("order", [("model", "optimizer"), ("optimizer", "model")])
def test_resume_and_copy(config, order):
    model, optimizer = converted(config)
    train(model, optimizer, 5)
    saved, twin = snapshot(model, optimizer), copy.deepcopy((model, optimizer))
    fresh = converted({**config, "seed": 6}, seed=1)
    for key in order:
        fresh[key == "optimizer"].load_state_dict(saved[key])
    for run in ((model, optimizer), fresh, twin):
        train(*run, 10, start=5)
        assert_same(snapshot(*run), snapshot(model, optimizer))


def test_the_optimizers_state_without_its_weights_is_caught():
    saved = snapshot(*converted(TRAINABLE["rigl"]))
    model, optimizer = converted(TRAINABLE["rigl"], seed=1)
    optimizer.load_state_dict(saved["optimizer"])
    with pytest.raises(RuntimeError, match="'0.weight'"):
        train(model, optimizer, 1)


def test_indices_out_of_range_are_refused():
    model, _ = converted(0.5)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="0.columns do not fit a layer of 64 weights"):
        model.load_state_dict({**before, "0.columns": before["0.columns"] + 100})
    assert_same(model.state_dict(), before)


def test_the_conversion_says_what_it_chose_and_goes_back():
    model = nn.ModuleDict(
        {
            "large": nn.Linear(1024, 1024),
            "small": nn.Linear(8, 8),
            "half_": nn.Linear(8, 8).bfloat16(),
            "conv": nn.Conv1d(4, 4, 3),
            "attention": nn.MultiheadAttention(8, 2),
            "one": nn.Linear(8, 8),
            "other": nn.Linear(8, 8),
        }
    )
    model.other.weight = model.one.weight
    keys = list(model.state_dict())
    chosen = to_sparse_layers(model, 0.95)
    assert chosen.converted == ("large.weight",)
    for name, reason in [("small", "faster"), ("half_", "bfloat16"), ("conv", "Conv1d"), ("one", "tied")]:
        assert reason in chosen.masked[f"{name}.weight"]
    assert "small.weight: stays masked" in str(chosen)
    dense = dense_state_dict(model)
    to_dense_layers(model)
    assert type(model.large) is nn.Linear
    assert list(model.state_dict()) == list(dense) == keys
    assert_same(model.state_dict(), dense)


@pytest.mark.parametrize("steps", [1, 2])
def test_a_wrapper_outlasts_the_way_back_to_dense_layers(steps):
    model, optimizer = converted(TRAINABLE["rigl"])
    train(model, optimizer, steps)
    to_dense_layers(model)
    with pytest.raises(RuntimeError, match="make it after converting"):
        train(model, optimizer, 1)
    optimizer.remove()
    assert vars(model[0]).keys() == vars(mlp()[0]).keys()


def test_gmp_trains_masked_and_converts_afterwards():
    model = mlp()
    assert "as SET and RigL do" in to_sparse_layers(model, CONFIGS["gmp"], force=True).masked["0.weight"]
    train(model, sparsify(model, Adam(model.parameters()), CONFIGS["gmp"]), 10)
    expected = model(inputs_at(0, model))
    assert to_sparse_layers(model, force=True).converted == ("0.weight", "2.weight")
    torch.testing.assert_close(model(inputs_at(0, model)), expected)


def test_what_cannot_work_is_refused():
    model = mlp()
    early = Adam(model.parameters())
    to_sparse_layers(model, 0.7, force=True)
    for optimizer, config, message in [
        (early, 0.7, "make it after converting"),
        (Adam(model.parameters()), 0.9, "of 38 weights, but the sparsity asks for 13"),
        (Adam(model.parameters()), CONFIGS["gmp"], "to_dense_layers"),
        (Adam(model.parameters()), {**CONFIGS["rigl"], "distribution": "global"}, "global budget"),
    ]:
        with pytest.raises(ValueError, match=message):
            sparsify(model, optimizer, config)
    with torch.autocast("cpu"):
        assert loss_at(0, model).isfinite()
    with pytest.raises(ValueError, match="to_dense_layers"):
        loss_at(0, model.bfloat16())
