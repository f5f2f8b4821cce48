"""Masking a unit and removing it compute the same function, or the units stay and the report says why."""

import copy
import pickle
import re
import threading
import warnings
from types import MethodType

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

from regrow.pure import SparsityWarning
from regrow.stateful import SparseLinear, load_compact, load_shrunk, save_compact, shrink
from tests.unit_networks import KINDS, LANGUAGE, Net, as_if_trained, assert_same, example_for, make, mask_units

UNDESCRIBED = "ignore:The model.s Transformers config cannot describe"


def size(model):
    return sum(param.numel() for param in model.parameters())


def conv(inputs, outputs, **settings):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **settings)


@pytest.mark.filterwarnings(UNDESCRIBED)
@pytest.mark.parametrize("distribution", ["uniform", "global"])
@pytest.mark.parametrize("kind", [*KINDS, "llama eager"])
def test_masked_and_shrunk_agree_on_other_inputs_and_load_again(kind, distribution):
    kind, *attention = kind.split()
    settings = {"attn_implementation": "eager"} if attention else {}
    model, x = make(kind, **settings)
    report = mask_units(model, x, distribution=distribution).report()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    small = shrink(model, x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert not {one.data_ptr() for one in before.values()} & {one.data_ptr() for one in small.state_dict().values()}
    assert type(small) is type(model) and size(small) == report.model.kept < 0.8 * size(model)
    if kind in LANGUAGE:
        assert [counts[0] for counts in report.units.values()][:4] == ["heads", "neurons"] * 2
    else:
        assert list(report.staying.values()) == ["they are outputs of the model"]
    loaded = load_shrunk(make(kind, **settings)[0], small.state_dict())
    assert repr(loaded) == repr(small)
    for other in (small, loaded):
        assert_same(model, other, example_for(kind, batch=3))


def between(function, inputs=8, outputs=8, **layers):
    """``function`` lies between ``first`` and ``last``. The units of ``before`` can always go."""

    def forward(m, x):
        return m.last(function(m, m.first(m.before(x))))

    return Net(forward, before=conv(3, 4), first=conv(4, inputs), last=nn.Conv2d(outputs, 2, 1), **layers)


def shuffled(m, x):
    both = torch.cat([x, m.other(x)], 1)
    return both.view(len(x), 2, -1, 8, 8).transpose(1, 2).flatten(1, 2)


def written_in_place(m, x):
    out = torch.zeros_like(x)
    out += x
    return out.mul_(m.other(x)).relu_()


class FrozenNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.register_buffer("scale", torch.rand(channels))

    def forward(self, x):
        return x * self.scale.reshape(1, -1, 1, 1) + 1


FOLLOWED = {
    "not zero at zero, then padded": lambda: between(
        lambda m, x: m.other(functional.softplus(x)).cos(), other=conv(8, 8)
    ),
    "norms without gains": lambda: between(
        lambda m, x: m.b(m.a(x)), a=nn.InstanceNorm2d(8), b=nn.BatchNorm2d(8, affine=False)
    ),
    "prelu": lambda: between(lambda m, x: m.b(m.a(x)), a=nn.PReLU(8), b=nn.PReLU()),
    "a gain and a buffer": lambda: between(
        lambda m, x: m.norm(x) * m.gain, gain=nn.Parameter(torch.rand(8, 1, 1)), norm=FrozenNorm(8)
    ),
    "glu": lambda: between(lambda m, x: functional.glu(x, 1), outputs=4),
    "chunks that multiply": lambda: between(lambda m, x: torch.mul(*x.chunk(2, 1)), outputs=4),
    "chunks that part": lambda: between(
        lambda m, x: torch.cat([m.other(x.chunk(2, 1)[1]), *x.chunk(2, 1)], -3), outputs=14, other=conv(4, 6)
    ),
    "twice in a concatenation": lambda: between(
        lambda m, x: m.norm(torch.cat([x, x.neg()], 1)), outputs=16, norm=nn.BatchNorm2d(16)
    ),
    "concatenated along the width": lambda: between(lambda m, x: torch.cat([x, m.other(x)], -1), other=conv(8, 8)),
    "a shared layer": lambda: between(lambda m, x: m.other(m.other(x).relu()), other=conv(8, 8)),
    "a channel shuffle": lambda: between(shuffled, outputs=16, other=conv(8, 8)),
    "a pixel shuffle": lambda: between(lambda m, x: functional.pixel_shuffle(x, 2), inputs=16, outputs=4),
    "depthwise with a multiplier": lambda: between(lambda m, x: m.other(x), outputs=16, other=conv(8, 16, groups=8)),
    "transposed and grouped": lambda: between(
        lambda m, x: m.other(x), outputs=12, other=nn.ConvTranspose2d(8, 12, 2, groups=2)
    ),
    "transposed and depthwise": lambda: between(lambda m, x: m.other(x), other=nn.ConvTranspose2d(8, 8, 2, groups=8)),
    "a gate over the image": lambda: between(lambda m, x: x * m.other(x).sigmoid(), other=conv(8, 1)),
    "linear, with the channels last": lambda: between(
        lambda m, x: m.other(x.permute(0, 2, 3, 1)).movedim(-1, 1), other=nn.Linear(8, 8)
    ),
    "a bare matrix": lambda: between(
        lambda m, x: (x.mT.transpose(1, 3) @ m.w.T).transpose(1, 3), w=nn.Parameter(torch.rand(8, 8))
    ),
    "cropped, padded and resized": lambda: between(
        lambda m, x: functional.interpolate(
            functional.pad(x[..., 1:, ::2], (1, 1, 0, 2), "reflect"), 5, mode="bilinear"
        )
    ),
    "in place": lambda: between(written_in_place, other=conv(8, 8)),
    "stacked": lambda: between(lambda m, x: torch.stack([x, m.other(x)]).amax(0), other=conv(8, 8)),
}


@pytest.mark.parametrize("case", FOLLOWED)
def test_what_can_be_followed(case):
    torch.manual_seed(0)
    model, x = as_if_trained(FOLLOWED[case]()), torch.randn(2, 3, 8, 8)
    with warnings.catch_warnings(action="error"):
        mask_units(model, x)
        small = shrink(model, x)
    assert 2 * small.first.out_channels == model.first.out_channels
    assert 2 * small.last.in_channels == model.last.in_channels
    assert_same(model, load_shrunk(FOLLOWED[case]().eval(), small.state_dict()), torch.randn(3, 3, 8, 8))


def with_weight_norm(old):
    with warnings.catch_warnings(action="ignore"):
        return (torch.nn.utils.weight_norm if old else parametrizations.weight_norm)(conv(8, 8))


def written_by_slices(m, x):
    out = x.new_zeros(len(x), 8, 8, 8)
    out[:, :4], out[:, 4:] = x[:, 4:], x[:, :4]
    return out


STAYING = {
    "group_norm in 'norm' works across": lambda: between(lambda m, x: m.norm(x), norm=nn.GroupNorm(1, 8)),
    "layer_norm in the model works across": lambda: between(lambda m, x: functional.layer_norm(x, x.shape[1:])),
    "softmax in the model works across": lambda: between(lambda m, x: x.softmax(1)),
    "mean in the model works across": lambda: between(lambda m, x: x - x.mean(1, keepdim=True)),
    "norm in the model works across": lambda: between(lambda m, x: functional.normalize(x)),
    "pad in the model works across": lambda: between(lambda m, x: functional.pad(x, (0, 0, 0, 0, 1, 1)), outputs=10),
    "slice in the model works across": lambda: between(lambda m, x: x[:, 2:], outputs=6),
    "copy in the model joins them with a tensor of fixed size": lambda: between(written_by_slices),
    "split_with_sizes in the model works across": lambda: between(lambda m, x: x.split([3, 5], 1)[0], outputs=3),
    "flip in the model works across": lambda: between(lambda m, x: x.flip(1)),
    "joins them with a tensor of fixed size": lambda: between(lambda m, x: x + torch.arange(8.0).view(8, 1, 1)),
    "fft.* cannot be followed": lambda: between(lambda m, x: torch.fft.fft(x, dim=1).real),
    "code depends on their number .RuntimeError": lambda: between(lambda m, x: x.view(len(x), 8, 8, 8)),
    "not the same as masking them": lambda: between(lambda m, x: x / x.shape[1]),
    "the output of 'last' is not finite": lambda: between(lambda m, x: x / x.abs().amax((2, 3), keepdim=True)),
    "the weight of .*'other' is computed": lambda: between(lambda m, x: m.other(x), other=with_weight_norm(False)),
    "is computed, as under a param": lambda: between(lambda m, x: m.other(x), other=with_weight_norm(True)),
    "square in the model uses the weight itself": lambda: between(
        lambda m, x: m.other(x) * m.other.weight.square().mean(), other=conv(8, 8)
    ),
    "would become unequal": lambda: between(
        lambda m, x: m.b(torch.cat([x, m.a(x)], 1)), a=conv(8, 8), b=conv(16, 8, groups=2)
    ),
    "cannot be followed": lambda: between(lambda m, x: m.other(x.mT), other=SparseLinear.random(8, 8, 0.5)),
    "outputs of the model": lambda: Net(
        lambda m, x: {"features": [m.first(m.before(x))]}, before=conv(3, 4), first=conv(4, 8)
    ),
}


@pytest.mark.parametrize("reason", STAYING)
def test_what_cannot_be_followed_keeps_its_units_and_is_named(reason):
    torch.manual_seed(0)
    model, x = as_if_trained(STAYING[reason]()), torch.randn(2, 3, 8, 8)
    report = mask_units(model, x).report()
    assert re.search(reason, report.staying["first.weight"])
    assert "'first.weight'" in str(report).partition("The units of")[2]
    assert model.first.weight.flatten(1).any(1).all() and shrink(model, x).first.out_channels == 8


def test_a_gain_that_starts_at_zero_hides_nothing():
    model = between(lambda m, x: m.gain * x / x.shape[1], gain=nn.Parameter(torch.zeros(())))
    assert "first.weight" in mask_units(model, torch.randn(2, 3, 8, 8)).report().staying


def test_a_head_that_only_training_uses_is_shrunk_too():
    def forward(m, x):
        features = m.body(x)
        return m.head(features) + (m.auxiliary(features) if m.training else 0)

    body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
    model, x = Net(forward, body=body, head=nn.Linear(8, 2), auxiliary=nn.Linear(8, 2)), torch.randn(1, 4)
    mask_units(model, x)
    small = shrink(model, x)
    assert small.training and model.training and small.auxiliary.in_features == 4
    assert_same(model, small, torch.randn(5, 4))


def test_torchs_transformer_layer_loses_neurons_and_keeps_its_heads():
    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 5, 8)
    report = mask_units(model, x).report()
    assert report.units == {"linear1": ("neurons", 16, 8)}
    assert "MultiheadAttention, whose sizes are fixed" in report.staying["self_attn.in_proj_weight"]
    assert_same(model, shrink(model, x), torch.randn(3, 4, 8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_dtype_layout_and_frozen_weights_are_kept_and_wrappers_are_not(dtype):
    model, x = make("resnet")
    model, x = model.to(dtype, memory_format=torch.channels_last), x.to(dtype)
    model.stem.requires_grad_(False)
    mask_units(model, x)
    with torch.inference_mode():
        small = shrink(nn.DataParallel(model), x)
    weight = small.stage1[0].conv1.weight
    assert weight.dtype == dtype and weight.is_contiguous(memory_format=torch.channels_last)
    small(x).sum().backward()
    assert weight.grad is not None and small.stem.weight.grad is None


def test_a_shrunk_model_is_ordinary_and_shrinks_again(tmp_path):
    model, x = make("grouped")
    mask_units(model, x)
    small = shrink(model, x)
    assert b"regrow" not in pickle.dumps(small)
    mask_units(small, x)
    save_compact(shrink(small, x), tmp_path / "small.safetensors")
    loaded = load_shrunk(make("grouped")[0], load_compact(tmp_path / "small.safetensors"))
    assert loaded[1][0].weight.shape == (8, 1, 3, 3) and loaded[1][0].groups == 4
    assert_same(small, loaded, x)


def test_rounding_that_a_model_amplifies_is_no_difference():
    torch.manual_seed(0)
    model = Net(lambda m, x: m.last(m.first(x)).sin(), first=nn.Linear(4, 512), last=nn.Linear(512, 8))
    x = torch.randn(16, 4)
    model.last.weight.data *= 1e6
    mask_units(model, x)
    small = shrink(model, x)
    assert small.first.out_features == 256
    torch.testing.assert_close(small.double()(x.double()), model.double()(x.double()), rtol=0, atol=1e-6)


def test_a_model_whose_outputs_differ_is_never_returned():
    model, x = between(lambda m, x: x), torch.randn(2, 3, 8, 8)
    mask_units(model, x)
    model.last.bias.data[0] = 77
    model.register_forward_hook(lambda m, _, out: out * m.first.out_channels if m.last.bias.tolist()[0] == 77 else out)
    with pytest.raises(RuntimeError, match="does not compute the same on example: the output changes by 0.5 of"):
        shrink(model, x)


def test_a_model_that_cannot_be_copied_is_refused_and_stays_as_it_was():
    model, x = make("mobile")
    model.train().function = lambda _, x: model.stem(x)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="calls the original 'stem', as through a lambda"):
        shrink(model, x)
    model.lock = threading.Lock()
    with pytest.raises(ValueError, match="deepcopy fails"):
        mask_units(model, x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_is_no_whole_model_is_refused():
    x = torch.ones(1, 2)
    with pytest.raises(TypeError, match="model is a dict"):
        shrink({}, x)
    with pytest.raises(ValueError, match="'weight' has no shape yet"):
        shrink(nn.LazyLinear(2), x)
    with pytest.raises(ValueError, match="is TorchScript"):
        shrink(torch.jit.script(nn.Linear(2, 2)), x)
    with pytest.raises(ValueError, match="returns no tensor"):
        shrink(Net(lambda m, x: m.fc(x).tolist(), fc=nn.Linear(2, 2)), x)


def test_a_model_may_take_one_dict_and_write_to_its_input():
    layers = {"first": nn.Linear(4, 8), "last": nn.Linear(8, 2)}
    model = Net(lambda m, batch: m.last(m.first(batch["image"].add_(1))), **layers)
    example = {"image": torch.zeros(1, 4)}
    mask_units(model, example)
    assert shrink(model, example).first.out_features == 4 and not example["image"].any()
    model.forward = MethodType(lambda m, batch=None, **options: m.function(m, batch), model)
    assert shrink(model, example).first.out_features == 4


def test_attention_from_one_layer_loses_heads():
    def forward(m, x):
        q, k, v = m.qkv(x).view(*x.shape[:2], 3, m.num_heads, 4).permute(2, 0, 3, 1, 4).unbind(0)
        scores = torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1)
        return x + m.out((scores @ v).transpose(1, 2).flatten(2))

    model, x = Net(forward, qkv=nn.Linear(16, 48), out=nn.Linear(16, 16), num_heads=4), torch.randn(2, 5, 16)
    assert mask_units(model, x).report().units == {"qkv": ("heads", 4, 2)}
    assert_same(model, shrink(model, x), torch.randn(3, 7, 16))


def test_shrink_says_when_it_removes_nothing():
    model, x = make("mlp")
    with pytest.warns(SparsityWarning, match="No unit is masked"):
        assert size(shrink(model, x)) == size(model)
    model, x = between(lambda m, x: x), torch.randn(2, 3, 8, 8)
    mask_units(model, x)
    model.function = STAYING["not the same as masking them"]().function
    with pytest.warns(SparsityWarning, match="masked, but cannot be removed. The units of 'first.weight' stay"):
        small = shrink(model, x)
    assert (small.first.in_channels, small.first.out_channels) == (2, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fc9.weight": torch.ones(1)}, "has 'fc9.weight', which the model has no place for"),
        ({"head.bias": None}, "lacks 'head.bias'"),
        ({"head.bias": 3}, "'head.bias' is not a tensor"),
        ({"head.weight": torch.ones(5, 99)}, r"'head.weight' has the shape \(5, 99\)"),
        ({"conv2.weight": torch.ones(4, 3, 1, 1)}, "'conv2.weight' has the shape"),
        ({"conv2.bias": torch.ones(3)}, "'conv2.bias' has 3 entries, but its layer has 4 outputs"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(change, message):
    model, x = make("cnn")
    mask_units(model, x)
    saved = {name: value for name, value in (shrink(model, x).state_dict() | change).items() if value is not None}
    before, text = copy.deepcopy(model.state_dict()), repr(model)
    with pytest.raises(ValueError, match=message):
        load_shrunk(model, saved)
    torch.testing.assert_close(model.state_dict(), before)
    assert repr(model) == text


@pytest.mark.parametrize(
    ("kind", "settings", "sizes"),
    [
        ("llama", {}, {"intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}),
        ("gpt2", {"param_filter": "*mlp*"}, {"n_inner": 64, "n_head": 4}),
        ("bert", {"param_filter": "*intermediate*"}, {"intermediate_size": 24}),
        ("basic", {}, {"embedding_size": 4, "hidden_sizes": [4, 8]}),
        ("bottleneck", {}, {"embedding_size": 4, "hidden_sizes": [8, 16]}),
    ],
)
def test_a_config_that_can_describe_the_result_loads_without_regrow(kind, settings, sizes, tmp_path):
    model, x = make(kind)
    example, before = {model.main_input_name: x}, model.config.to_dict()
    mask_units(model, example, **settings)
    with warnings.catch_warnings(action="error", category=SparsityWarning):
        small = shrink(model, example)
    assert {key: getattr(small.config, key) for key in sizes} == sizes and model.config.to_dict() == before
    assert load_shrunk(make(kind)[0], small.state_dict()).config.to_dict() == small.config.to_dict()
    small.save_pretrained(tmp_path)
    assert_same(model, type(model).from_pretrained(tmp_path), example_for(kind, batch=3))


@pytest.mark.parametrize(("kind", "settings"), [("gpt2", {}), ("llama", {"distribution": {"*.0.mlp.*": 0.25}})])
def test_another_result_is_warned_of_and_generates_all_the_same(kind, settings, tmp_path):
    from safetensors.torch import load_file

    model, x = make(kind)
    mask_units(model, x, **settings)
    with pytest.warns(SparsityWarning, match="cannot describe the new shapes of .*load_shrunk"):
        small = shrink(model, x)
    assert small.config.to_dict() == model.config.to_dict()
    small.save_pretrained(tmp_path)
    loaded = load_shrunk(make(kind)[0], load_file(tmp_path / "model.safetensors"))
    padding = torch.tensor([[0, 0, 1, 1, 1], [1] * 5])
    options = {"attention_mask": padding, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    torch.testing.assert_close(loaded.generate(x, **options).logits, model.generate(x, **options).logits)
