"""Whole blocks of a residual stack: which can go, and that removing them is bypassing them."""

import copy

import pytest
import torch
from torch import nn

from regrow.pure.masks.structure.units import best_units
from regrow.stateful.model.inputs import Inputs
from regrow.stateful.model.stacks import bypassing, removable_blocks, without_blocks
from regrow.stateful.model.units.finding import find_units
from regrow.stateful.pruning.shrinking import shrunk
from tests.pruning.families import assert_same, family
from tests.unit_networks import Net, make

X = Inputs((torch.linspace(-1, 1, 24).view(3, 8),))


class Residual(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 8))

    def forward(self, x, gate=1):
        return x.add_(self.body(x) * gate)


def looped(step, depth=4):
    """A model that calls ``step(blocks, index, x)`` for each of its blocks."""

    def forward(m, x):
        for index in range(m.num_layers):
            x = step(m.blocks, index, x)
        return x

    return Net(forward, blocks=nn.ModuleList(Residual() for _ in range(depth)), num_layers=depth)


def numbered(stack, *indices):
    return [f"{stack}.{index}" for index in indices]


def assert_removal_is_bypassing(model, paths, example):
    shorter = without_blocks(model, paths)
    with bypassing(model, paths):
        assert_same(model, shorter, example)
    assert not torch.allclose(example.evaluate(model)[0], example.evaluate(shorter)[0], atol=1e-4)
    return shorter


@pytest.mark.parametrize(
    ("kind", "expected", "settings"),
    [
        ("bert", numbered("bert.encoder.layer", 1, 2), {"num_hidden_layers": 2}),
        ("distilbert", numbered("distilbert.transformer.layer", 1, 2), {"n_layers": 2}),
        ("gpt2", numbered("transformer.h", 1, 2), {"n_layer": 2}),
        ("qwen2", numbered("model.layers", 1, 2), {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}),
        ("mixtral", numbered("model.layers", 1, 2), {"num_hidden_layers": 2}),
        ("gemma2", ["model.layers.3"], {"num_hidden_layers": 3}),
        ("swin", ["encoder.layers.0.blocks.3"], {"depths": [3]}),
        ("resnet", numbered("resnet.encoder.stages", "0.layers.1", "0.layers.2", "1.layers.1"), {"depths": [2, 2]}),
        ("t5", numbered("encoder.block", 1, 2) + numbered("decoder.block", 1, 2), {"num_decoder_layers": 3}),
        (
            "whisper",
            numbered("model.encoder.layers", 1, 2) + numbered("model.decoder.layers", 1, 2),
            {"encoder_layers": 2},
        ),
    ],
)
def test_a_transformers_model_loses_blocks_and_its_config_follows(kind, expected, settings):
    model, example = family(kind)
    config = model.config.to_dict()
    assert removable_blocks(model, example) == expected
    shorter = assert_removal_is_bypassing(model, expected[:1], example)
    assert {key: getattr(shorter.config, key) for key in settings} == settings
    assert model.config.to_dict() == config
    assert {one.data_ptr() for one in shorter.parameters()} < {one.data_ptr() for one in model.parameters()}


@pytest.mark.parametrize(
    ("kind", "path"), [("llama", "model.layers.1"), ("gpt2", "transformer.h.1"), ("t5", "decoder.block.1")]
)
def test_blocks_of_different_widths_move_up_and_generate_with_a_cache(kind, path):
    model, example = family(kind)
    groups, _ = find_units(model, example, lambda group: None if group.name.startswith(path) else "another block")
    kept = {group.name: best_units(group, torch.rand(group.size), group.size // 2) for group in groups}
    small = shrunk(model, example, groups, kept)
    shorter = assert_removal_is_bypassing(small, [path], example)
    assert repr(shorter.get_submodule(path)) == repr(model.get_submodule(path)) != repr(small.get_submodule(path))
    tokens = example.kwargs["input_ids"]
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with bypassing(small, [path]):
        expected = small.generate(tokens, use_cache=False, **options).logits
    generated = shorter.generate(tokens, **options)
    torch.testing.assert_close(generated.logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda blocks, index, x: blocks[index](x), (1, 2, 3)),
        (lambda blocks, index, x: blocks[index](gate=torch.ones(8), x=x), (1, 2, 3)),
        (lambda blocks, index, x: blocks[index](x, gate=1 + (index == 1)), (2, 3)),
        (lambda blocks, index, x: blocks[index](x) + blocks[2].body[2].bias * 0, (3,)),
        (lambda blocks, index, x: blocks[index](x, gate=1 / len(blocks)), ()),
        (lambda blocks, index, x: blocks[index](blocks[index](x)), ()),
    ],
    ids=["plain", "keywords", "one differs", "one is indexed", "scaled by depth", "called twice"],
)
def test_only_blocks_whose_removal_is_bypassing_can_go(step, expected):
    model = looped(step)
    before = copy.deepcopy(model.state_dict())
    paths = removable_blocks(model, X)
    assert paths == numbered("blocks", *expected)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    if paths:
        assert_removal_is_bypassing(model, paths[::2], X)


def test_layers_without_a_shortcut_stay():
    layers = (nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(3))
    assert removable_blocks(nn.Sequential(*layers), X) == []


def test_a_block_within_a_removable_one_is_left_out():
    model = nn.Sequential(*(nn.Sequential(Residual(), Residual()) for _ in range(3)))
    assert removable_blocks(model, X) == ["0.1", "1", "2"]
    assert_removal_is_bypassing(model, ["0.1", "1"], X)


def test_a_stack_may_lie_between_other_layers():
    model = nn.Sequential(nn.Linear(8, 8), Residual(3), Residual(4), Residual(5), nn.Linear(8, 2))
    assert removable_blocks(model, X) == ["2", "3"]
    shorter = assert_removal_is_bypassing(model, ["2"], X)
    assert len(shorter) == 4 and shorter[2].body[0].out_features == 5


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_stacks_of_torch_and_of_regrow_lose_blocks():
    model, x = make("resnet")
    assert removable_blocks(model, Inputs((x,))) == ["stage1.1", "stage2.1"]
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 3)
    padding = torch.arange(4) >= torch.tensor([[4], [3], [2]])
    example = Inputs((torch.randn(3, 4, 8),), {"src_key_padding_mask": padding})
    assert removable_blocks(model, example) == numbered("layers", 1, 2)
    assert assert_removal_is_bypassing(model, ["layers.1"], example).num_layers == 2


def test_bypassing_ends_even_if_its_hooks_are_gone():
    model, x = nn.Sequential(Residual()), torch.ones(8)
    with torch.no_grad():
        with bypassing(model, ["0"]):
            assert model(x) is x and x.eq(1).all()
            model[0]._forward_hooks.clear()
        assert not model(x).eq(1).any() and not model[0]._forward_pre_hooks
