"""``load_shrunk`` takes files and folders, and results with fewer blocks."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from regrow import load_shrunk
from regrow.pure.masks.structure.units import best_units
from regrow.stateful import save_compact
from regrow.stateful.model.inputs import Inputs
from regrow.stateful.model.stacks import removable_blocks, without_blocks
from regrow.stateful.model.units.finding import find_units
from regrow.stateful.pruning.shrinking import shrunk
from tests.pruning.families import assert_same, family
from tests.pruning.test_blocks import Residual, X, looped
from tests.unit_networks import Net


def widening():
    return nn.Sequential(nn.Linear(8, 8), Residual(3), Residual(4), Residual(5), nn.Linear(8, 2))


def smaller(model, example):
    """Without the first removable block, and with every other group halved."""
    groups = find_units(model, example, lambda group: None)[0][::2]
    kept = {group.name: best_units(group, torch.rand(group.size), group.size // 2) for group in groups}
    return without_blocks(shrunk(model, example, groups, kept), removable_blocks(model, example)[:1])


def blank(model):
    model = copy.deepcopy(model)
    for name, param in model.named_parameters():
        if "embed_positions" not in name:  # Marian computes these, and does not save them
            param.data.zero_()
    return model


def assert_refused(model, source, message, error=ValueError):
    before, text = copy.deepcopy(model.state_dict()), repr(model)
    with pytest.raises(error, match=message):
        load_shrunk(model, source)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert repr(model) == text


@pytest.mark.parametrize("kind", ["llama", "mixtral", "vit", "resnet", "t5", "marian"])
def test_a_folder_of_shards_loads_with_fewer_blocks_and_units(kind, tmp_path):
    model, example = family(kind)
    small = smaller(model, example)
    small.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    loaded = load_shrunk(blank(model), tmp_path)
    assert repr(loaded) == repr(small) != repr(model)
    assert_same(small, loaded, example)
    if model.can_generate():
        inputs = {model.main_input_name: example.kwargs[model.main_input_name]}
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        expected = small.generate(**inputs, use_cache=False, **options).logits
        torch.testing.assert_close(loaded.generate(**inputs, **options).logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "save"), [("a.pt", torch.save), ("a.safetensors", save_file), ("a.compact.safetensors", save_compact)]
)
def test_a_file_loads_although_a_wider_block_has_moved_up(name, save, tmp_path):
    small = without_blocks(widening(), ["2"])
    save(small.state_dict(), tmp_path / name)
    loaded = load_shrunk(widening(), str(tmp_path / name))
    assert repr(loaded) == repr(small)
    assert_same(small, loaded, X)


def test_a_model_inside_a_wrapper_loses_blocks():
    small = without_blocks(widening(), ["2"])
    for saved in (small, nn.DataParallel(small)):
        assert_same(small, load_shrunk(nn.DataParallel(widening()), saved.state_dict()).module, X)


def test_a_model_whose_input_cannot_be_made_up_needs_an_example_to_lose_blocks():
    def build():
        return Net(lambda m, x: m.body(x.get("a")), body=widening())

    small, x = without_blocks(build(), ["body.2"]), {"a": torch.randn(3, 8)}
    assert_refused(build(), small.state_dict(), "lacks 'body.3'.*pass example")
    assert_same(small, load_shrunk(build(), small.state_dict(), (x,)), Inputs((x,)))


@pytest.mark.parametrize(
    ("build", "lost"),
    [
        (widening, ("2.",)),
        (widening, ("3.body.2.",)),
        (widening, ("1.", "2.", "3.")),
        (widening, ("3.", "4.")),
        (lambda: nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), ("2.",)),
        (lambda: looped(lambda blocks, index, x: blocks[index](x, gate=1 / len(blocks))), ("blocks.3.",)),
        (lambda: family("resnet")[0], ("resnet.encoder.stages.1.",)),
        (lambda: family("bert")[0], ("bert.encoder.layer.1.",)),
    ],
    ids=["a gap", "half a block", "all blocks", "the head", "no shortcut", "scaled by depth", "a stage", "BERT"],
)
def test_an_incomplete_state_dict_is_refused(build, lost):
    state = {name: value for name, value in build().state_dict().items() if not name.startswith(lost)}
    assert_refused(build(), state, "The state_dict lacks")


def test_weights_of_another_model_and_bad_paths_are_refused(tmp_path):
    model, _ = family("vit")
    assert_refused(model, tmp_path, "holds no weights")
    assert_refused(model, tmp_path / "none.pt", "none.pt", FileNotFoundError)
    assert_refused(model, model, "must be a dict of tensors by name, or a path", TypeError)
    family("bert")[0].save_pretrained(tmp_path)
    assert_refused(model, tmp_path, "has no place for")
    family("vit", num_hidden_layers=2, intermediate_size=64)[0].save_pretrained(tmp_path)
    assert_refused(model, tmp_path, "which shrinking cannot make")
