"""A size that a module stores, and that the example never reads, is right after shrinking, or its units stay."""

import copy

import pytest
import torch
from torch import nn

from regrow.stateful import load_shrunk, shrink
from tests.unit_networks import assert_same, mask_units


class Halves(nn.Module):
    """``right`` has the width of a half, but no sum ties its outputs to the halves."""

    def __init__(self, way):
        super().__init__()
        self.way, self.exporting, self.width, self.widths, self.gain = way, False, 8, (8, 8), 8
        self.first, self.right, self.last = nn.Linear(3, 16), nn.Linear(8, 8), nn.Linear(16, 2)

    def forward(self, x):
        x = self.first(x)
        left, right = getattr(self, self.way)(x) if self.exporting else x.chunk(2, 1)
        return self.last(torch.cat([left, self.right(right).tanh()], 1))

    def by_tuple(self, x):
        return torch.split(x, self.widths, 1)

    def by_slices(self, x):
        middle = self.width
        return x[:, :middle], x[:, middle:]

    def by_view(self, x):
        return torch.reshape(x * self.gain / 8, (-1, 2, self.width)).unbind(1)


@pytest.mark.parametrize("way", ["by_tuple", "by_slices", "by_view"])
def test_a_stored_size_follows_its_layers(way):
    model, x = Halves(way), torch.randn(5, 3)
    fresh = copy.deepcopy(model)
    mask_units(model, x, distribution={"first.*": 0.25, "right.*": 0.25})
    shrunk = shrink(model, x)
    for small in (shrunk, load_shrunk(fresh, shrunk.state_dict())):
        small.exporting = True
        assert (small.width, small.widths, small.gain) == (6, (6, 6), 8)
        assert_same(model, small, x)
    assert model.width == 8


def test_the_layers_that_a_size_may_describe_lose_the_same_units():
    assert mask_units(Halves("by_view"), torch.randn(5, 3)).report().units == {"first": ("neurons", 8, 4)}


class Swap(nn.Module):
    def __init__(self):
        super().__init__()
        self.exporting, self.width = False, 4

    def forward(self, x):
        left, right = x.split(self.width, 1) if self.exporting else x.chunk(2, 1)
        return torch.cat([right, left], 1)


def test_units_stay_if_no_layer_of_the_module_shows_the_size():
    model = nn.Sequential(nn.Linear(3, 6), nn.Linear(6, 8), Swap(), nn.Linear(8, 2))
    report = mask_units(model, torch.randn(5, 3)).report()
    assert list(report.units) == ["0"]
    assert report.staying["1.weight"] == "'2.width' may be their number, and the example does not read it"


class Rows(nn.Module):
    def __init__(self, only_in_training):
        super().__init__()
        self.only_in_training, self.rows = only_in_training, 8
        self.first, self.last = nn.Linear(3, 8), nn.Linear(8, 2)

    def forward(self, x):
        if self.training or not self.only_in_training:
            x = x.view(-1, self.rows, 3)
        return self.last(self.first(x).tanh())


@pytest.mark.parametrize("only_in_training", [False, True])
def test_a_size_that_is_read_and_equals_a_width_by_chance_is_left_alone(only_in_training):
    model, x = Rows(only_in_training), torch.randn(2, 8, 3)
    mask_units(model, x)
    small = shrink(model, x)
    assert (small.rows, small.first.out_features) == (8, 4)
