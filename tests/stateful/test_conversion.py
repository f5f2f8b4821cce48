"""What ``to_sparse_layers`` learns from an example, and what a model may do with a sparse layer's ``weight``."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn

from regrow.stateful import SGD, SparseConv2d, SparseLinear, dense_state_dict, to_dense_layers, to_sparse_layers
from tests.helpers import assert_same, inputs_at, mlp, through_file, train
from tests.interrupts import interrupted
from tests.stateful.test_sparse_linear import TRAINABLE, Largest, converted


class Habits(nn.Module):
    """Each layer is used in another way."""

    def __init__(self):
        super().__init__()
        for name in ("called", "asked", "read", "both", "unused", "keyword", "hooked"):
            setattr(self, name, nn.Linear(4, 4))
        self.hooked.register_forward_hook(lambda layer, _, output: (output @ layer.weight, None))
        self.conv, self.grouped = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1, groups=2)
        self.subclass = type("Own", (nn.Conv2d,), {})(2, 2, 1)
        self.norm = nn.BatchNorm2d(2)

    def forward(self, x, scale):
        x = self.norm(self.subclass(self.grouped(self.conv(x)))) * scale * torch.rand(()) * random.random()
        x = self.asked(self.called(x).to(self.asked.weight.dtype).view(-1, self.asked.weight.size(1)))
        x = self.both(nn.functional.linear(x, weight=self.read.weight)) @ torch.cat([self.both.weight])
        return self.hooked(self.keyword(input=x))[0]


def state_of(model):
    modules = [(one.training, len(one._forward_hooks), len(one._forward_pre_hooks)) for one in model.modules()]
    return copy.deepcopy(model.state_dict()), modules, torch.get_rng_state(), random.getstate()


def test_the_example_shows_which_layers_can_convert():
    model, example = Habits(), (torch.randn(3, 2, 4, 4), 2.0)
    model.called.eval()
    weights, *before = state_of(model)
    chosen = to_sparse_layers(model, {"sparsity": 0.5, "seed": 0}, example=example, force=True)
    assert chosen.converted == ("called.weight", "asked.weight", "conv.weight")
    assert "asked.weight: SparseLinear\nconv.weight: SparseConv2d\n" in str(chosen)
    reasons = dict.fromkeys(["read", "both", "hooked"], "reads the weight itself")
    reasons |= {"unused": "never reaches", "keyword": "by keyword", "grouped": "2 groups", "subclass": "in an Own"}
    assert len(chosen.masked) == len(reasons)
    for name, reason in reasons.items():
        assert reason in chosen.masked[f"{name}.weight"]
    assert_same(state_of(model)[1:], before)
    assert_same(model.norm.state_dict(), {key[5:]: value for key, value in weights.items() if key.startswith("norm.")})
    assert to_sparse_layers(model, example=example) == to_sparse_layers(model, example=example, force=True) == chosen


def test_a_failing_example_changes_nothing():
    model = Habits()
    before = state_of(model)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        to_sparse_layers(model, 0.5, example=(torch.ones(3, 2, 5, 5), 2.0))
    assert_same(state_of(model), before)


def test_an_unknown_kind_of_kernels_is_refused_before_pruning(monkeypatch):
    monkeypatch.setenv("REGROW_KERNELS", "fast")
    model = mlp()
    with pytest.raises(ValueError, match="REGROW_KERNELS"):
        to_sparse_layers(model, 0.5)
    assert_same(model.state_dict(), mlp().state_dict())


def test_an_interrupted_conversion_is_whole_or_not_begun():
    def convert(model):
        return lambda: to_sparse_layers(model, {"sparsity": 0.5, "seed": 0}, force=True)

    convert(mlp())()  # the first call of a process passes more places
    places = interrupted(convert(whole := mlp()))
    outcomes = set()
    for at in range(1, places, places // 40):
        interrupted(convert(model := mlp()), at)
        outcomes.add(is_converted := isinstance(model[0], SparseLinear))
        assert_same(model.state_dict(), (whole if is_converted else mlp()).state_dict())
    assert outcomes == {False, True}


def test_a_layer_with_additions_that_a_sparse_layer_cannot_hold_stays_masked():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    model[1].rows = 4
    model[2].register_buffer("mask", torch.ones(4))
    del model[3].bias
    model[3].bias = torch.ones(4)
    chosen = to_sparse_layers(model, 0.5, force=True)
    assert chosen.converted == ("0.weight",)
    assert all(
        word in reason for word, reason in zip(["'rows'", "'mask'", "bias"], chosen.masked.values(), strict=True)
    )


@pytest.mark.parametrize("make", [torch.optim.Adam, SGD])
def test_an_optimizer_from_before_a_conversion_refuses_to_step(make):
    model = mlp()
    for convert in (lambda: to_sparse_layers(model, 0.5, force=True), lambda: to_dense_layers(model)):
        early = make(model.parameters())
        train(model, early, 1)
        convert()
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(RuntimeError, match="make it after converting"):
            early.step()
        assert_same(model.state_dict(), before)
    train(model, make(model.parameters()), 1)


def test_an_optimizer_from_before_may_hold_frozen_weights():
    model = mlp()
    model[0].weight.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    to_sparse_layers(model[0], 0.5, force=True)
    train(model, optimizer, 1)
    assert not torch.equal(model[2].weight, mlp()[2].weight)


def test_a_convolution_needs_an_example_and_must_gain():
    model = nn.Sequential(nn.Conv2d(256, 256, 3), nn.Conv2d(256, 256, 3))
    config = [{"sparsity": 0.98, "param_filter": "0.*"}, {"sparsity": 0.1}]
    assert "only with an example" in to_sparse_layers(model, config, force=True).masked["0.weight"]
    assert "dense is faster" in to_sparse_layers(model, example=torch.ones(2, 256, 12, 12)).masked["1.weight"]
    assert [type(layer) for layer in model] == [SparseConv2d, nn.Conv2d]


def test_torchs_encoder_calls_its_sparse_layers_in_evaluation_too():
    model, x = nn.TransformerEncoderLayer(16, 2, 256, batch_first=True).eval(), torch.randn(1, 3, 16)
    expected = model(x)
    assert to_sparse_layers(model, example=x, force=True).converted == ("linear1.weight", "linear2.weight")
    calls = []
    model.linear1._product = lambda *args: calls.append(1) or SparseLinear._product(model.linear1, *args)
    with torch.no_grad():
        torch.testing.assert_close(model(x), expected)
    assert calls == [1]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_asking_about_the_weight_builds_nothing(mode):
    layer = SparseLinear.random(3000, 2000, 0.999, seed=0)
    with mode(), Largest() as largest:
        weight = layer.weight
        assert isinstance(weight, torch.Tensor)
        assert (weight.shape, weight.size(1), weight.dim(), weight.numel()) == ((2000, 3000), 3000, 2, 6_000_000)
        assert (weight.dtype, weight.device.type, weight.is_cuda) == (torch.float32, "cpu", False)
        assert (weight.is_cpu, weight.is_meta, weight.get_device()) == (True, False, -1)
        assert weight.requires_grad == torch.is_grad_enabled()
    assert largest.entries == 6000


def test_nor_does_it_on_the_step_that_rigl_records():
    model, optimizer = converted({**TRAINABLE["rigl"], "sparsity": 0.95}, sizes=(256, 256, 4))
    train(model, optimizer, 2)
    assert model[0].gradient_record is not None
    with Largest() as largest:
        assert model[0].weight.shape == (256, 256)
    assert largest.entries < 256 * 256 // 10


def test_t5_converts_and_builds_no_dense_weight():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=8, d_model=32, d_kv=4, d_ff=256, num_layers=1, num_heads=2)
    model, ids = transformers.T5ForConditionalGeneration(config), torch.ones(1, 2, dtype=torch.long)
    assert not to_sparse_layers(model, 0.9, example=(ids, None, ids), force=True).masked
    with Largest() as largest:
        model(ids, decoder_input_ids=ids).logits.sum().backward()
    assert largest.entries < 32 * 256


def assigned(weight):
    param = nn.Parameter(torch.empty(0))
    param.data = weight.clone()
    return param


def compared(weight):
    torch.testing.assert_close(torch.zeros(4, 5), weight, rtol=0, atol=1)
    return weight


def as_parameter(weight):
    dense = nn.Linear(1, 1)
    dense.weight = nn.Parameter(weight)
    nn.init.ones_(dense.weight[0])
    return dict(dense.named_parameters())["weight"]


class Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight.square()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


USES = {
    "product": lambda weight: nn.functional.linear(weight.T.T, weight=weight),
    "in a list": lambda weight: torch.cat([weight, weight]),
    "index": lambda weight: weight[1:, 0],
    "a clone in place": lambda weight: weight.clone().mul_(2),
    "a product in place": lambda weight: (weight * 2).T.add_(weight.T),
    "deep copy": lambda weight: copy.deepcopy(weight.detach()).add_(1),
    "data": lambda weight: weight.data,
    "numpy": lambda weight: torch.tensor(weight.detach().numpy()),
    "list": lambda weight: torch.tensor(weight.tolist()),
    "text": lambda weight: torch.tensor(list(repr(weight).encode()[:40])),
    "pickle": lambda weight: pickle.loads(pickle.dumps(weight)),
    "file": through_file,
    "compared": compared,
    "as_tensor": lambda weight: torch.as_tensor(weight, dtype=torch.float64),
    "assigned": assigned,
    "parameter": as_parameter,
    "function": Saving.apply,
    "vmap over it": torch.func.vmap(torch.sin),
    "inside grad": lambda weight: torch.func.grad(lambda x: (weight @ x).square().sum())(torch.ones(5)),
    "compiled": torch.compile(lambda weight: weight.sin(), backend="aot_eager"),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_the_weight_works_as_an_ordinary_tensor(use, mode):
    layer = SparseLinear.random(5, 4, 0.5, seed=0)
    with mode():
        found, expected = use(layer.weight), use(torch.zeros(4, 5).masked_scatter(layer.mask, layer.values))
    assert_same(found, expected)
    assert found.requires_grad == expected.requires_grad
    if expected.grad_fn is not None:
        assert_same(*(torch.autograd.grad(one.square().sum(), layer.values) for one in (found, expected)))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_weight_that_is_not_built_yet_cannot_become_the_data_of_another_tensor(mode):
    param = nn.Parameter(torch.ones(4, 5))
    with mode(), pytest.raises(RuntimeError, match="incompatible tensor type"):
        param.data = SparseLinear.random(5, 4, 0.5, seed=0).weight
    assert param.sum() == 20


def test_a_weight_that_is_built_can_be_compared_with_one_that_is_not():
    layer = SparseLinear.random(5, 4, 0.5, seed=0)
    torch.testing.assert_close(layer.weight.detach(), layer.weight)
    torch.testing.assert_close(layer.weight * layer.mask, layer.weight)


def test_reading_the_weight_changes_nothing_for_other_tensors():
    layer = SparseLinear.random(5, 4, 0.5, seed=0)
    assert not isinstance(torch.ones(1), (type(layer.weight), type(layer.mask)))
    assert "PythonTLSSnapshot" not in torch._C._dispatch_dump("aten::_has_compatible_shallow_copy_type")


WRITES = {
    "init": lambda layer: nn.init.kaiming_normal_(layer.weight),
    "data in place": lambda layer: layer.weight.data.clamp_(-1, 1),
    "data assigned": lambda layer: setattr(layer.weight, "data", torch.ones(4, 5)),
    "item": lambda layer: layer.weight.detach().__setitem__(0, 1),
    "view of a view": lambda layer: layer.weight.data.T.unbind()[1][:2].zero_(),
    "out": lambda layer: torch.mul(torch.ones(4, 5), 2, out=layer.weight.detach()),
    "list": lambda layer: torch._foreach_mul_([layer.weight.data], 2),
    "numpy": lambda layer: layer.weight.detach().numpy().fill(0),
    "frozen": lambda layer: layer.weight.requires_grad_(False),
    "frozen by assignment": lambda layer: setattr(layer.weight, "requires_grad", False),
    "mask": lambda layer: layer.mask[0].fill_(False),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_write_to_the_weight_or_mask_is_refused(write, mode):
    layer = SparseLinear.random(5, 4, 0.5, seed=0)
    with mode(), pytest.raises((RuntimeError, ValueError), match="read-only"):
        write(layer)


def test_dense_weights_that_are_handed_out_can_be_written_to():
    layer = SparseLinear.random(5, 4, 0.5, seed=0)
    saved = dense_state_dict(layer)["weight"]
    to_dense_layers(layer)
    assert (type(saved), type(layer.weight)) == (torch.Tensor, nn.Parameter)


def test_the_weight_is_a_copy_from_when_it_was_read():
    model, optimizer = converted(TRAINABLE["set"])
    unbuilt, built = model[0].weight, model[0].weight.clone()
    train(model, optimizer, 4)
    with torch.inference_mode():
        assert torch.equal(unbuilt, built)
    assert unbuilt.requires_grad
    assert not unbuilt.is_inference()
    assert not torch.equal(model[0].weight != 0, built != 0)


def test_the_weight_can_be_read_under_transforms():
    class Reads(nn.Sequential):
        def forward(self, x):
            return (x @ self[0].weight.T).sum()

    model = Reads(converted(0.5)[0][0])
    x, params = inputs_at(0, model), dict(model.named_parameters())
    (expected,) = torch.autograd.grad(model(x), model[0].values)
    grads = torch.func.grad(lambda params: torch.func.functional_call(model, params, x))(params)
    torch.testing.assert_close(grads["0.values"], expected)
    torch.testing.assert_close(torch.func.vmap(model)(x).sum(), model(x))
    torch.testing.assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))
