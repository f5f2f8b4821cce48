"""What a Transformers config can describe, so that ``from_pretrained`` loads the smaller model."""

import pytest
import torch

from regrow.pure.masks.structure.units import allowed_counts, best_units, kept_indices, unit_mask
from regrow.stateful.model.stacks import removable_blocks, without_blocks
from regrow.stateful.model.transformers.portable import describable_blocks, describable_widths
from regrow.stateful.model.units.finding import find_units
from regrow.stateful.pruning.shrinking import finished, shrunk
from tests.pruning.families import assert_same, family
from tests.unit_networks import make


def groups_and_settings(model, example, multiple_of=4):
    groups, _ = find_units(model, example, lambda group: None)
    counts = {group.name: allowed_counts(group, multiple_of)[:: 1 + group.size // 24] for group in groups}
    return groups, describable_widths(model, groups, counts)


@torch.no_grad()
def masked(model, groups, counts):
    """Keep so many random units of the groups that ``counts`` names, and return the flags."""
    kept = {one.name: best_units(one, torch.rand(one.size), counts.get(one.name, one.size)) for one in groups}
    params = dict(model.named_parameters())
    for name, indices in kept_indices(groups, kept).items():
        if name in params:
            params[name].mul_(unit_mask(params[name], indices))
    return kept


@pytest.mark.parametrize(
    ("kind", "changed"),
    [
        ("distilbert", {"n_layers", "hidden_dim"}),
        ("gpt2", {"n_layer", "n_inner"}),
        ("llama", {"num_hidden_layers", "intermediate_size", "num_attention_heads", "num_key_value_heads"}),
        ("vit", {"num_hidden_layers", "intermediate_size", "num_attention_heads", "head_dim"}),
        ("t5", {"num_layers", "num_decoder_layers", "decoder_layers", "d_ff"}),
        ("whisper", {"encoder_layers", "decoder_layers", "encoder_ffn_dim", "decoder_ffn_dim"}),
        ("resnet", {"depths", "embedding_size", "hidden_sizes"}),
    ],
)
def test_the_narrowest_options_and_fewer_blocks_load_without_regrow(kind, changed, tmp_path):
    model, example = family(kind)
    groups, settings = groups_and_settings(model, example)
    sizes = {group.name: group.size for group in groups}
    assert all(options[0].items() <= sizes.items() for options in settings)
    kept = masked(model, groups, {name: count for options in settings for name, count in options[-1].items()})
    blocks = removable_blocks(model, example)[::2]
    assert describable_blocks(model, blocks) == blocks
    small, is_portable = finished(model, example, groups, kept, blocks)
    before = model.config.to_dict()
    assert is_portable and {key for key, value in small.config.to_dict().items() if value != before.get(key)} == changed
    assert {one.data_ptr() for one in small.parameters()}.isdisjoint(one.data_ptr() for one in model.parameters())
    small.save_pretrained(tmp_path)
    assert_same(small, type(model).from_pretrained(tmp_path), example)


def test_a_stage_never_gets_the_width_at_which_its_shortcut_would_not_be_built():
    model, example = family("resnet", depths=[1], hidden_sizes=[32])
    groups, _ = find_units(model, example, lambda group: None)
    counts = {group.name: allowed_counts(group, group.size // 8) for group in groups}
    stem, stage = (
        {max(option.values()) for option in options} for options in describable_widths(model, groups, counts)
    )
    assert len(stem) > 1 and len(stage) > 1 and stem.isdisjoint(stage)


def test_widths_that_differ_by_layer_are_not_portable_and_from_pretrained_refuses_them(tmp_path):
    model, example = family("bert")
    groups, _ = find_units(model, example, lambda group: None)
    kept = masked(model, groups, {"bert.encoder.layer.2.intermediate.dense": 8})
    small, is_portable = finished(model, example, groups, kept, ["bert.encoder.layer.1"])
    assert not is_portable and small.bert.encoder.layer[1].intermediate.dense.out_features == 8
    small.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="does not describe its present shapes"):
        groups_and_settings(small, example)


def test_a_stack_that_the_config_does_not_count_keeps_its_blocks():
    model, example = family("bert")
    model.config.num_hidden_layers = 2
    assert describable_blocks(model, ["bert.encoder.layer.1"]) == removable_blocks(model, example) == []
    model.extra = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
    with pytest.raises(ValueError, match="cannot describe 2 blocks in 'extra'"):
        without_blocks(model, ["extra.1"])


def test_only_a_finished_model_is_checked():
    model, example = family("bert")
    groups, _ = find_units(model, example, lambda group: None)
    kept = {group.name: torch.arange(group.size) < 2 for group in groups}  # of which none is masked
    assert shrunk(model, example, groups, kept).bert.encoder.layer[0].intermediate.dense.out_features == 2
    with pytest.raises(RuntimeError, match="does not compute the same"):
        finished(model, example, groups, kept, [])


def test_another_model_cannot_be_portable():
    with pytest.raises(ValueError, match="Only a model of Transformers"):
        describable_widths(make("mlp")[0], [], {})


def test_fewer_heads_are_not_taken_for_narrower_ones():
    model, example = family("t5", d_kv=4, num_heads=4)
    groups, _ = find_units(model, example, lambda group: None)
    kept = masked(model, groups, {group.name: 2 for group in groups if group.size == 4})
    small, is_portable = finished(model, example, groups, kept, [])
    assert is_portable and (small.config.num_heads, small.config.d_kv) == (2, 4)
