"""``SparseConv2d`` and Transformers' ``Conv1D``, held to the masked layers that they replace."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from regrow.stateful import Adam, SparseConv2d, dense_state_dict, sparsify, to_dense_layers, to_sparse_layers
from tests.helpers import assert_same, snapshot
from tests.stateful.test_pickles import assert_names_are_public
from tests.stateful.test_sparse_linear import TRAINABLE, Largest, every_algorithm

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
WINDOWS = [
    {"kernel_size": 1},
    {"kernel_size": 3, "stride": 2, "padding": 1},
    {"kernel_size": (2, 5), "stride": (3, 1), "padding": (0, 4), "dilation": (2, 1)},
    {"kernel_size": (4, 3), "padding": "same"},
    {"kernel_size": (4, 3), "padding": "same", "padding_mode": "reflect"},
    {"kernel_size": 3, "padding": (2, 1), "padding_mode": "circular"},
    {"kernel_size": 2, "padding": "valid", "padding_mode": "replicate"},
]


def convolutions():
    first, second = nn.Conv2d(3, 6, **WINDOWS[4]), nn.Conv2d(6, 5, bias=False, **WINDOWS[2])
    return [first, nn.ReLU(inplace=True), second, nn.Tanh(), nn.Conv2d(5, 4, **WINDOWS[3])]


def transposed():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    return [conv1d(12, 7), nn.ReLU(inplace=True), conv1d(12, 12), nn.Tanh(), conv1d(3, 12)]


every_kind = pytest.mark.parametrize("layers", [convolutions, transposed])


def images(step):
    return torch.randn(4, 3, 9, 7, generator=torch.Generator().manual_seed(step), dtype=torch.float64)


def build(layers, config, convert=True, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(*layers()).double()
    if convert:
        assert not to_sparse_layers(model, config, example=images(0), force=True).masked
    return model, sparsify(model, Adam(model.parameters()), config)


def train(model, optimizer, stop, start=0, memory_format=torch.contiguous_format):
    for step in range(start, stop):
        optimizer.zero_grad()
        (model(images(step).to(memory_format=memory_format)) - 1).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("batched", [True, False])
def test_forward_backward_and_the_way_back_match_dense(window, batched):
    dense = nn.Conv2d(3, 5, **window, dtype=torch.float64)
    mask = torch.rand(dense.weight.shape) < 0.4
    dense.weight.data *= mask
    sparse = SparseConv2d(dense.weight, mask, dense.bias, **{k: v for k, v in window.items() if k != "kernel_size"})
    x = (images(0) if batched else images(0)[0]).requires_grad_()
    up = torch.randn_like(dense(x))
    torch.testing.assert_close(sparse(x), dense(x))
    x_grad, weight_grad, bias_grad = torch.autograd.grad(dense(x), [x, dense.weight, dense.bias], up)
    grads = torch.autograd.grad(sparse(x), [x, sparse.values, sparse.bias], up)
    torch.testing.assert_close(grads, (x_grad, weight_grad[mask], bias_grad))
    torch.testing.assert_close(sparse._gradient_rows(x, up)(1, 4), weight_grad.flatten(1)[1:4])
    to_dense_layers(sparse)
    assert (repr(sparse), vars(sparse).keys()) == (repr(dense), vars(dense).keys())
    assert_same(sparse(x), dense(x))


@pytest.mark.parametrize("window", WINDOWS[1:5], ids=str)
def test_a_dense_gradient_larger_than_the_images_is_made_in_rows(window):
    dense, x = nn.Conv2d(40, 50, **window).double(), torch.randn(1, 40, 4, 3, dtype=torch.float64)
    up = torch.randn_like(dense(x))
    (expected,) = torch.autograd.grad(dense(x), dense.weight, up)
    to_sparse_layers(dense, example=x, force=True)
    with Largest() as largest:
        rows = dense._gradient_rows(x, up)
        x.zero_(), up.zero_()
        tile = rows(3, 9)
    torch.testing.assert_close(tile, expected.flatten(1)[3:9])
    assert largest.entries < expected.numel() / 4


def test_the_constructor_takes_coo_and_refuses_what_torch_would():
    weight = torch.randn(4, 3, 2, 2).relu()
    layer = SparseConv2d(weight.to_sparse(), stride=2)
    assert torch.equal(layer.weight, weight)
    assert repr(layer) == f"SparseConv2d(3, 4, kernel_size=(2, 2), stride=(2, 2), kept={len(layer.values)}, bias=False)"
    for key, value in [("stride", 0), ("padding", "full"), ("padding_mode", "mirror"), ("bias", torch.ones(3))]:
        with pytest.raises(ValueError, match=key):
            SparseConv2d(weight, **{key: value})
    with pytest.raises(ValueError, match="4 dimensions"):
        SparseConv2d(weight[0])


@every_kind
@every_algorithm
def test_it_trains_as_the_masked_layer_does(layers, config):
    sparse, masked = build(layers, config), build(layers, config, convert=False)
    for run in (sparse, masked):
        train(*run, 7)
    assert_same(sparse[1].masks(), masked[1].masks())
    torch.testing.assert_close(dense_state_dict(sparse[0]), masked[0].state_dict())
    for example in (None, images(0)):
        assert sparse[1].report(example).layers == masked[1].report(example).layers
    to_dense_layers(sparse[0])
    assert [(type(one), vars(one).keys()) for one in sparse[0]] == [(type(one), vars(one).keys()) for one in masked[0]]
    torch.testing.assert_close(sparse[0](images(0)), masked[0](images(0)))


def test_channels_last_changes_nothing_but_the_outputs_format():
    (model, optimizer), plain = (build(convolutions, TRAINABLE["rigl"]) for _ in range(2))
    model.to(memory_format=torch.channels_last)
    train(model, optimizer, 4, memory_format=torch.channels_last)
    train(*plain, 4)
    torch.testing.assert_close(model.state_dict(), plain[0].state_dict())
    assert model(images(0).to(memory_format=torch.channels_last)).is_contiguous(memory_format=torch.channels_last)
    dense = nn.Conv2d(3, 4, 3).double().to(memory_format=torch.channels_last)
    expected = dense(images(0))
    assert to_sparse_layers(dense, example=images(0), force=True).convolutions == ("weight",)
    torch.testing.assert_close(dense(images(0)), expected)


@every_kind
def test_resume_copy_and_pickle(layers):
    model, optimizer = build(layers, TRAINABLE["rigl"])
    train(model, optimizer, 2)
    saved, fresh = snapshot(model, optimizer), build(layers, {**TRAINABLE["rigl"], "seed": 6}, seed=1)
    assert saved["model"]["0.dense_shape"].tolist() == list(model[0].weight.shape)
    fresh[0].load_state_dict(saved["model"])
    fresh[1].load_state_dict(saved["optimizer"])
    assert_names_are_public(model)
    for run in ((model, optimizer), fresh, copy.deepcopy((model, optimizer)), pickle.loads(pickle.dumps(fresh))):
        train(*run, 5, start=2)
        assert_same(snapshot(*run), snapshot(model, optimizer))


@every_kind
def test_save_pretrained_gets_dense_weights_that_load_again(layers):
    model, fresh = (build(layers, 0.5, seed=seed)[0] for seed in (0, 1))

    def save_pretrained():
        return model.state_dict()

    assert_same(save_pretrained(), dense_state_dict(model))
    fresh.load_state_dict(save_pretrained())
    assert_same(fresh.state_dict(), model.state_dict())


@every_kind
def test_it_compiles_whole_and_runs_under_autocast(layers):
    torch._dynamo.reset()
    model, x = build(layers, 0.5)[0].float(), images(0).float()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    grads = [torch.autograd.grad(forward(x).sum(), model[0].values) for forward in (compiled, model)]
    torch.testing.assert_close(*grads)
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(x.bfloat16()), model(x), rtol=0.05, atol=0.05)


DAMAGE = {
    "out of range": lambda indices: indices + 1000,
    "out of order": lambda indices: indices.flip(0),
    "short": lambda indices: indices[:-1],
    "float": torch.Tensor.float,
    "matrix": lambda indices: indices[None],
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_layout_is_neither_loaded_nor_used_after_unpickling(damage):
    layer = build(convolutions, {"sparsity": 0.5, "init_method": "random"})[0][0]
    before = copy.deepcopy(layer.state_dict())
    for name, indices in layer.named_buffers():
        if name in before:
            with pytest.raises(ValueError, match="columns do not fit a layer of 108 weights"):
                layer.load_state_dict({**before, "values": before["values"] + 1, name: damage(indices)})
            assert_same(layer.state_dict(), before)
        damaged = copy.deepcopy(layer)
        setattr(damaged, name, damage(indices))
        if name == "dense_shape":  # which an unpickled layer works out again
            assert_same(pickle.loads(pickle.dumps(damaged)).state_dict(), before)
            continue
        for use in (lambda one: one(images(0)), lambda one: one.weight, lambda one: one.mask, dense_state_dict):
            unpickled = pickle.loads(pickle.dumps(damaged))
            with pytest.raises(ValueError, match="corrupt|columns do not fit|but the layout"):
                use(unpickled)


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")
def test_int64_indices_are_assigned_as_int32_and_torchs_old_file_format_opens():
    layer = build(convolutions, 0.5)[0][0]
    expected, saved = layer(images(0)), layer.state_dict()
    layer.load_state_dict({**saved, "columns": saved["columns"].long()}, assign=True)
    assert layer.columns.dtype == torch.int32
    torch.save(layer, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(images(0)), expected)
