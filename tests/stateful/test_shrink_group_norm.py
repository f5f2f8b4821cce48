"""Before a GroupNorm, a unit is one whole group of the norm."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from regrow.stateful import compress, load_shrunk, shrink
from tests.unit_networks import Net, as_if_trained, assert_same, mask_units


def normalized(**settings):
    torch.manual_seed(0)
    return as_if_trained(nn.Sequential(nn.Conv1d(3, 12, 1), nn.GroupNorm(4, 12, **settings), nn.Conv1d(12, 2, 1)))


@pytest.mark.parametrize("affine", [True, False])
def test_the_groups_that_remain_keep_their_size(affine):
    model, x = normalized(affine=affine), torch.randn(2, 3, 5)
    assert mask_units(model, x, sparsity=0.25).report().units == {"0": ("channels", 4, 3)}
    small = load_shrunk(normalized(affine=affine), shrink(model, x).state_dict())
    assert (small[1].num_groups, small[1].num_channels) == (3, 9)
    assert_same(model, small, x)


def test_channels_before_two_norms_go_in_whole_groups_of_both():
    layers = {"first": nn.Linear(3, 24), "a": nn.GroupNorm(6, 24), "b": nn.GroupNorm(4, 24), "last": nn.Linear(24, 2)}
    model, x = as_if_trained(Net(lambda m, x: m.last(m.b(m.a(m.first(x)))), **layers)), torch.randn(5, 3)
    assert mask_units(model, x).report().units == {"first": ("neurons", 2, 1)}
    small = shrink(model, x)
    assert (small.a.num_groups, small.b.num_groups) == (3, 2)
    assert_same(model, small, x)


def test_a_group_that_spans_two_branches_stays_and_the_others_go():
    layers = {"a": nn.Linear(3, 10), "b": nn.Linear(3, 10), "norm": nn.GroupNorm(5, 20), "last": nn.Linear(20, 2)}
    model = as_if_trained(Net(lambda m, x: m.last(m.norm(torch.cat([m.a(x), m.b(x)], 1))), **layers))
    fresh, x = copy.deepcopy(model), torch.randn(5, 3)
    mask_units(model, x)
    small = load_shrunk(fresh, shrink(model, x).state_dict())
    assert (small.a.out_features, small.b.out_features, small.norm.num_groups) == (6, 6, 3)
    assert_same(model, small, x)


def test_channels_stay_if_the_code_fixes_the_number_of_groups():
    model = Net(
        lambda m, x: m.last(functional.group_norm(m.first(x), 4)), first=nn.Linear(3, 16), last=nn.Linear(16, 2)
    )
    with pytest.raises(ValueError, match="'first.weight' stay: removing some is not the same as masking them"):
        mask_units(model, torch.randn(5, 3))


def test_compress_removes_the_groups_that_repeat_others():
    model = normalized()
    for tensor in model[:2].parameters():
        tensor.data[:] = tensor.data.unflatten(0, (4, 3))[[0, 0, 1, 1]].flatten(0, 1)
    small, report = compress(model, torch.randn(64, 3, 8).split(16), multiply_adds=0.5, steps=0, progress=False)
    assert small[1].num_groups == 2 and report.agreement > 0.97


def test_a_portable_result_keeps_the_channels_of_a_norm_whose_groups_the_config_cannot_change():
    import transformers

    class Config(transformers.PretrainedConfig):
        model_type = "normalized"
        width: int = 32
        inner: int = 64

    class Model(transformers.PreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            first = nn.Linear(4, config.width), nn.GroupNorm(4, config.width)
            self.layers = nn.Sequential(*first, nn.Linear(config.width, config.inner), nn.Linear(config.inner, 3))

        def forward(self, x):
            return self.layers(x)

    torch.manual_seed(0)
    model, batches = Model(Config(width=32, inner=64)), torch.randn(512, 4).split(128)
    small, report = compress(model, batches, multiply_adds=0.6, steps=0, portable=True, progress=False)
    assert report.is_portable and (small.config.width, small.config.inner) == (32, 32)
