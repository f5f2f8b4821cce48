"""``freeze``: which layers it packs, what the copy computes, and what it refuses."""

import copy

import pytest
import torch
from torch import nn

from regrow import SparseLinear, SparsityWarning, freeze, prune, sparsify, to_sparse_layers
from regrow.pure.kernels.frozen import forms
from regrow.pure.kernels.frozen.definition import in_float32, in_int8
from regrow.stateful import FrozenLayer
from tests.helpers import CONFIGS, mlp
from tests.pruning.families import family
from tests.unit_networks import Net

pytest.importorskip("numba")
SIZES = (128, 256, 128)


@pytest.fixture(autouse=True)
def small_layers_gain(monkeypatch):
    monkeypatch.setattr(forms, "_FEWEST_PRODUCTS", 1000)
    monkeypatch.setattr(forms, "_ACTIVATION", 0)


def pruned(model, sparsity=0.8):
    prune(model, sparsity)
    return model


def forms_of(model):
    layers = {name: one for name, one in model.named_modules() if isinstance(one, FrozenLayer)}
    return {name: "int8" if ", int8," in repr(one) else "float32" for name, one in layers.items()}


def error(found, expected):
    return float((found - expected).detach().float().norm() / expected.detach().float().norm())


@pytest.mark.parametrize(("dtype", "limit"), [(torch.int8, 0.03), (torch.float32, 1e-6)])
def test_the_copy_computes_what_the_model_does_for_any_rows_and_the_model_stays(dtype, limit):
    model = pruned(mlp(sizes=SIZES))
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    frozen = freeze(model, torch.ones(8, 128), dtype=dtype)
    assert torch.equal(torch.get_rng_state(), state) and model.training and not frozen.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(param.requires_grad for param in model.parameters()) and not list(frozen.parameters())
    assert forms_of(frozen) == dict.fromkeys("02", str(dtype).removeprefix("torch."))
    for shape in [(128,), (1, 128), (2, 3, 128), (70, 128)]:
        x = torch.randn(shape)
        assert frozen(x).shape == model(x).shape and error(frozen(x), model(x)) < limit
    assert frozen(torch.empty(2, 0, 128)).shape == (2, 0, 128)
    strided, negated = torch.randn(128, 5).T, torch.randn(5, 128, dtype=torch.complex64).conj().imag
    for x in (strided, negated, torch._neg_view(torch.randn(5, 128)), torch._efficientzerotensor(5, 128)):
        assert torch.equal(frozen(x), frozen(x.clone(memory_format=torch.contiguous_format)))


def test_dense_layers_are_packed_in_int8_but_not_in_float32_and_tiny_ones_in_neither():
    model, x = mlp(sizes=(128, 256, 1)), torch.randn(1, 128)
    assert forms_of(freeze(model, x)) == {"0": "int8"}
    with pytest.warns(SparsityWarning, match="No layer gains"):
        assert torch.equal(freeze(model, x, dtype=torch.float32)(x), model(x))


def test_narrow_layers_gain_nothing_and_float32_needs_more_zeros_for_many_rows(monkeypatch):
    monkeypatch.undo()
    narrow = [(64, 64), (2, 768), (32, 3, 3, 3), (96, 16, 1, 1)]
    wide = [(128, 128), (768, 768), (64, 3, 7, 7), (16, 16, 3, 3)]
    worth = [forms.is_worth_packing(shape, torch.Size(shape).numel(), 1024, True) for shape in narrow + wide]
    assert worth == [False] * 4 + [True] * 4
    assert [forms.is_worth_packing((768, 768), 768 * 384, rows, False) for rows in (1, 128)] == [True, False]


@pytest.mark.parametrize(
    ("has_avx512", "sparsity", "takes_few"), [(True, 0.8, True), (False, 0.8, False), (False, 0.5, True)]
)
def test_without_avx512_a_sparse_layer_leaves_the_kernel_for_few_rows_sooner(has_avx512, sparsity, takes_few):
    """With AVX2, at 80% the two kernels are equally fast for about 20 rows, and at 50% for about 60."""
    weight = torch.randn(64, 64) * (torch.rand(64, 64) >= sparsity)
    assert (forms.most_few_rows(in_int8(weight, None, torch.ones(64)), has_avx512, has_amx=False) >= 30) == takes_few


@pytest.mark.parametrize(("sparsity", "is_int8", "in_amx"), [(0.9, True, True), (0.97, True, False), (0, False, False)])
def test_amx_takes_any_number_of_rows_in_int8_unless_few_weights_are_kept(sparsity, is_int8, in_amx):
    weight = torch.randn(64, 64) * (torch.rand(64, 64) >= sparsity)
    packed = in_int8(weight, None, torch.ones(64)) if is_int8 else in_float32(weight, None)
    assert (forms.most_few_rows(packed, has_avx512=True, has_amx=True) >= 10**6) == in_amx


def test_masked_models_sparse_layers_and_bfloat16_are_taken():
    x, masked = torch.randn(8, 128), mlp(sizes=SIZES)
    optimizer = sparsify(masked, torch.optim.AdamW(masked.parameters()), CONFIGS["rigl"])
    converted = copy.deepcopy(masked)
    to_sparse_layers(converted, force=True)
    expected = freeze(masked, x)(x)
    assert torch.equal(freeze(converted, x)(x), expected) and isinstance(converted[0], SparseLinear)
    halved = freeze(copy.deepcopy(masked).bfloat16(), x.bfloat16())
    assert len(forms_of(halved)) == 2 and halved[0].weight.dtype == halved(x.bfloat16()).dtype == torch.bfloat16
    assert error(halved(x.bfloat16()), expected) < 0.03
    masked(x).sum().backward()
    optimizer.step()


def test_a_sparse_layer_that_would_not_fit_as_a_dense_one_stays():
    model = nn.Sequential(SparseLinear.random(100_000, 100_000, 0.999999, seed=0), nn.Linear(100_000, 1))
    frozen = freeze(model, torch.randn(1, 100_000))
    assert isinstance(frozen[0], SparseLinear) and forms_of(frozen) == {"1": "int8"}


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(5, 9, (3, 2), 2, (1, 0), bias=False), (2, 5, 11, 12)),
        (lambda: nn.Conv2d(8, 9, 4, padding="same", dilation=(1, 2), padding_mode="reflect"), (8, 11, 12)),
        (lambda: nn.Conv1d(6, 9, 3, 2, 2, 2, padding_mode="circular"), (2, 6, 30)),
        (lambda: nn.Conv1d(6, 9, 3, padding="same"), (6, 30)),
    ],
)
def test_convolutions_keep_their_settings(layer, shape):
    model, x = pruned(layer()), torch.randn(shape)
    frozen = freeze(model, x, dtype=torch.float32)
    assert isinstance(frozen, FrozenLayer) and frozen.stride == model.stride
    torch.testing.assert_close(frozen(x), model(x))
    torch.testing.assert_close(frozen.weight.clone(), model.weight, rtol=0, atol=0)
    assert error(freeze(model, x)(x), model(x)) < 0.03
    with pytest.raises(ValueError, match="has 7 channels"):
        frozen(torch.randn(2, 7, *shape[1 - len(model.kernel_size) - 1 :]))


def test_images_go_on_with_their_channels_last_unless_the_model_cannot_take_that():
    x = torch.randn(2, 4, 8, 8)
    plain = freeze(nn.Conv2d(4, 8, 3), x)
    assert plain(x).is_contiguous(memory_format=torch.channels_last)
    viewing = Net(lambda m, x: m.conv(x).view(len(x), -1), conv=nn.Conv2d(4, 8, 3))
    frozen = freeze(viewing, x)
    assert forms_of(frozen) == {"conv": "int8"} and error(frozen(x), viewing(x)) < 0.03


def test_a_layer_that_int8_harms_stays_in_float32():
    model, x = pruned(mlp(sizes=(128,) * 8), 0.5), torch.randn(16, 128)
    model.insert(6, Net(lambda m, x: m.layer(x + 100), layer=pruned(nn.Linear(128, 128))))
    model[6].layer.bias.data -= 100 * model[6].layer.weight.sum(1)
    frozen = freeze(model, x)
    assert [name for name, form in forms_of(frozen).items() if form != "int8"] == ["6.layer"]
    assert len(forms_of(frozen)) == 8 and error(frozen(x), model(x)) < 0.03


def test_features_with_outliers_do_not_coarsen_the_others():
    model, x = nn.Linear(256, 64), torch.randn(64, 256)
    x[:, 5] *= 300
    model.weight.data[:, 5] /= 300
    frozen = freeze(model, x[:8])
    assert isinstance(frozen, FrozenLayer) and error(frozen(x[8:]), model(x[8:])) < 0.07  # 0.45 without smoothing


def test_few_harmful_layers_among_many_take_few_passes():
    passes = []

    def error_of(layers):
        passes.append(layers)
        return sum({40: 0.1, 200: float("inf")}.get(layer, 1e-6) for layer in layers)

    assert set(range(256)) - set(forms.harmless(range(256), error_of)) == {40, 200} and len(passes) < 40


def test_other_layers_hooks_and_shared_layers_hold():
    shared, attention = nn.Linear(64, 64), nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
    shared.register_forward_hook(lambda layer, args, output: output + 1)
    model = Net(
        lambda m, x: m.grouped(m.attention(m.again(m.shared(x)))),
        shared=shared,
        again=shared,
        attention=attention,
        grouped=nn.Conv1d(4, 4, 3, groups=2),
        unused=nn.Linear(64, 64),
    ).eval()
    x = torch.randn(2, 4, 64)
    frozen = freeze(model, x)
    assert list(forms_of(frozen)) == ["shared", "attention.linear1", "attention.linear2"]
    assert frozen.again is frozen.shared and error(frozen(x), model(x)) < 0.03
    with pytest.raises(RuntimeError, match="read-only"):
        frozen.shared.weight.zero_()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_the_fused_form_of_torchs_encoder_hides_no_layer():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), 2).eval()
    example = {"src": torch.randn(2, 4, 64), "src_key_padding_mask": torch.arange(4) > torch.tensor([[3], [1]])}
    frozen = freeze(model, example)
    assert len(forms_of(frozen)) == 4 and torch.backends.mha.get_fastpath_enabled()
    with torch.no_grad():
        assert 1e-4 < error(frozen(**example)[:, :2], model(**example)[:, :2]) < 0.03


def test_the_rounding_of_bfloat16_is_not_taken_for_harm():
    model = Net(lambda m, x: (m.layer(x) + 100) - 100, layer=nn.Linear(128, 128)).bfloat16()
    assert forms_of(freeze(model, torch.randn(8, 128).bfloat16())) == {"layer": "int8"}


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_language_models_generate_and_save_what_an_ordinary_model_loads(kind, tmp_path):
    model, inputs = family(kind)
    example = inputs.kwargs
    frozen = freeze(pruned(model, 0.7), example, dtype=torch.float32)
    settings = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (one.generate(example["input_ids"], **settings).logits for one in (frozen, model))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    rounded = freeze(model, example)
    assert "int8" in forms_of(rounded).values() and len(forms_of(frozen)) >= 4
    rounded.save_pretrained(tmp_path)
    assert error(type(model).from_pretrained(tmp_path)(**example).logits, model(**example).logits) < 0.05


def test_a_backward_pass_raises():
    frozen = freeze(mlp(sizes=SIZES), torch.randn(8, 128))
    x = torch.randn(8, 128, requires_grad=True)
    out = frozen(x).relu_()
    assert torch.equal(out, frozen(x.detach()).relu())
    for differentiate in (out.sum().backward, lambda: torch.func.jvp(frozen, (x.detach(),), (x.detach(),))):
        with pytest.raises(RuntimeError, match="no derivative"):
            differentiate()


@pytest.mark.filterwarnings("ignore")
def test_tracers_and_transforms_get_the_same_results():
    x, other = torch.randn(2, 8, 128)
    frozen = freeze(pruned(mlp(sizes=SIZES)), x)
    programs = torch.jit.trace(frozen, x), torch.export.export(frozen, (x,)).module(), torch.func.vmap(frozen)
    for program in (*programs, torch.compile(frozen, backend="eager")):
        assert error(program(other), frozen(other)) < 1e-3


def test_without_compiled_kernels_it_warns_and_computes_the_same(monkeypatch):
    model, x = mlp(sizes=SIZES), torch.randn(8, 128)
    expected = freeze(model, x)(x)
    monkeypatch.setenv("REGROW_KERNELS", "portable")
    with pytest.warns(SparsityWarning, match="slower than the original"):
        assert error(freeze(model, x)(x), expected) < 1e-3


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(2, 127), r"shape \(2, 127\), but the frozen layer has 128 inputs"),
        (torch.ones(2, 128, dtype=torch.int64), "takes floats on the CPU"),
        (torch.ones(2, 128, device="meta"), "takes floats on the CPU"),
    ],
)
def test_a_frozen_layer_refuses_what_it_cannot_read(x, message):
    with pytest.raises(ValueError, match=message):
        freeze(mlp(sizes=SIZES), torch.randn(8, 128))(x)


def test_bad_arguments_are_refused():
    model, x, calls = mlp(sizes=SIZES), torch.randn(8, 128), iter(range(999))
    for given, example, settings, message in [
        (model, x, {"dtype": torch.float16}, "must be torch.int8 or torch.float32"),
        (model, x * torch.nan, {}, "gives NaN on the example"),
        (mlp(sizes=SIZES).to("meta"), x, {}, "'0.weight' is on meta"),
        (Net(lambda m, x: m.inner(x).argmax(1), inner=model), x, {}, "no floating-point tensor"),
        (Net(lambda m, x: m.inner(x) + next(calls), inner=model), x, {}, "other outputs each time"),
    ]:
        with pytest.raises(ValueError, match=message):
            freeze(given, example, **settings)
