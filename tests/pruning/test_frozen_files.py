"""Saving a frozen model, and opening it again."""

import copy
import io
from pathlib import Path

import pytest
import torch
from torch import nn

from regrow import compress, freeze, load_frozen, prune, save_compact
from regrow.stateful import FrozenLayer
from tests.helpers import mlp
from tests.pruning.families import family

pytest.importorskip("numba")
SAMPLE = Path(__file__).parent / "data" / "frozen_v1.pt"
SIZES = (256, 256, 256)


def sample_network():
    return nn.Sequential(nn.Conv2d(3, 34, 3), nn.ReLU(), nn.Conv2d(34, 5, 2), nn.Flatten(), nn.Linear(125, 70))


@pytest.fixture
def saved():
    model, x = mlp(sizes=SIZES), torch.randn(8, 256)
    prune(model, 0.9)
    return freeze(model, x), x


def test_the_stored_sample_opens_and_gives_its_outputs():
    """It was written on a processor with VNNI. It has layers in int8 with and without bits, and one in float32."""
    sample = torch.load(SAMPLE, weights_only=False)
    for model in (load_frozen(sample_network(), sample["state_dict"]), sample["model"]):
        assert [isinstance(layer, FrozenLayer) for layer in model] == [True, False, True, False, True]
        for rows in (1, 40):
            torch.testing.assert_close(model(sample["x"][:rows]), sample["outputs"][:rows], rtol=0, atol=1e-3)


@pytest.mark.parametrize("save", [lambda model, path: torch.save(model.state_dict(), path), save_compact])
def test_a_file_is_small_and_gives_the_same_outputs(saved, save, tmp_path):
    frozen, x = saved
    save(frozen, tmp_path / "file")
    assert (tmp_path / "file").stat().st_size < 0.08 * 2 * 256 * 256 * 4
    assert torch.equal(load_frozen(mlp(1, SIZES), tmp_path / "file")(x), frozen(x))


def test_copies_pickles_and_state_dicts_are_independent(saved):
    frozen, x = saved
    expected, file = frozen(x), io.BytesIO()
    torch.save(frozen, file, _use_new_zipfile_serialization=False)
    other, state = freeze(mlp(1, SIZES), x), frozen.state_dict()
    other(x)
    other.load_state_dict(state)
    for tensor in state.values():
        tensor.fill_(1)
    for model in (frozen, other, copy.deepcopy(frozen), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(model(x), expected)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.usefixtures("time_by_work")
def test_a_compressed_language_model_with_tied_weights_opens_in_the_original(kind, monkeypatch):
    monkeypatch.setattr("regrow.pure.kernels.frozen.forms.is_worth_packing", lambda *layer: True)
    model, inputs = family(kind, tie_word_embeddings=True)
    example = inputs.kwargs
    batches = [{"input_ids": ids, "use_cache": False} for ids in torch.randint(30, (4, 8, 16))]
    frozen = freeze(compress(model, batches, multiply_adds=0.8, steps=0, progress=False)[0], example)
    assert isinstance(frozen.lm_head, FrozenLayer)
    assert torch.equal(load_frozen(model, frozen.state_dict())(**example).logits, frozen(**example).logits)


def changed(key, change):
    return lambda state: state.update({key: change(state[key])})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (changed("2.frozen_bits", lambda bits: bits | 1), "values, but its bits ask for"),
        (changed("2.frozen_bits", lambda bits: bits[:-1]), "bits for 65,536 entries"),
        (changed("2.frozen_values", lambda values: values[:-1]), "values, but its bits ask for"),
        (changed("2.frozen_values", lambda values: values.masked_fill(values == 127, -128)), "below -127"),
        (changed("2.frozen_values", lambda values: values.clamp(min=1)), "padding is not zero"),
        (changed("2.frozen_values", torch.Tensor.half), "int8 or float32"),
        (changed("2.frozen_values", lambda values: values[None]), "one dimension"),
        (changed("2.frozen_scales", torch.Tensor.double), "must be float32"),
        (changed("2.frozen_input_scales", lambda scales: scales[1:]), "do not fit the shape"),
        (changed("2.frozen_header", lambda header: header * torch.tensor([1, 1, 2**30, 2**30])), "its shape is"),
        (changed("2.frozen_header", lambda header: header + torch.tensor([1, 0, 0, 0])), "version 2.*Upgrade"),
        (changed("2.frozen_header", torch.Tensor.float), "no valid 'frozen_header'"),
        (lambda state: state.pop("2.frozen_bias"), "lacks the tensor 'frozen_bias'"),
    ],
)
def test_damage_is_found_before_a_kernel_reads_it(saved, damage, message):
    frozen, x = saved
    state, model, expected = frozen.state_dict(), mlp(1, SIZES), frozen(x)
    damage(state)
    with pytest.raises(ValueError, match=f"'2'.*{message}"):
        load_frozen(model, state)
    assert torch.equal(model(x), mlp(1, SIZES)(x))
    with pytest.raises(RuntimeError, match=message):
        frozen.load_state_dict(state)
    assert torch.equal(frozen(x), expected)
    pickled = copy.deepcopy(frozen[2])
    pickled._entries = {name[2:]: tensor for name, tensor in state.items() if name.startswith("2.")}
    with pytest.raises(ValueError, match=message):
        pickled(x)


def test_a_strided_tensor_in_a_file_is_read_in_its_order(saved):
    frozen, x = saved
    state = {name: torch.stack([tensor, tensor + 1], 1)[:, 0] for name, tensor in frozen.state_dict().items()}
    assert torch.equal(load_frozen(mlp(1, SIZES), state)(x), frozen(x))


def test_a_model_in_which_no_layer_gained_loads_too():
    x = torch.randn(2, 4)
    with pytest.warns(UserWarning, match="No layer gains"):
        frozen = freeze(nn.Linear(4, 4), x)
    with pytest.warns(UserWarning, match="has no frozen layer"):
        assert torch.equal(load_frozen(nn.Linear(4, 4), frozen.state_dict())(x), frozen(x))


def test_a_model_or_a_file_of_another_kind_is_refused(saved):
    frozen, _ = saved
    for model, state, message in [
        (mlp(sizes=SIZES[:2]), frozen.state_dict(), "frozen layer '2', but the model has no such module"),
        (frozen, frozen.state_dict(), "with ordinary layers"),
        (mlp(sizes=(128,) * 3), frozen.state_dict(), "0.weight"),
        (nn.Sequential(nn.Conv1d(256, 256, 1), nn.Tanh(), nn.Linear(256, 256)), frozen.state_dict(), "does not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_frozen(model, state)
