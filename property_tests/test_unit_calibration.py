"""On drawn networks the refit never does harm, and a unit that others can stand in for goes first and for nothing."""

import copy

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from regrow.stateful import prune

READERS = {
    "linear": lambda width, bias: nn.Sequential(nn.Flatten(), nn.Linear(4 * width, 6, bias)),
    "pointwise": lambda width, bias: nn.Conv1d(width, 6, 1, bias=bias),
    "wide": lambda width, bias: nn.Conv1d(width, 6, 3, padding=1, bias=bias),
    "transposed": lambda width, bias: nn.ConvTranspose1d(width, 6, 2, stride=2, bias=bias),
    "grouped": lambda width, bias: nn.Conv1d(width, 6, 3, groups=2, bias=bias),
}
FEWER = settings(max_examples=settings().max_examples // 2)


class Network(nn.Module):
    """One layer whose units one or more others read. The output is theirs, without a gradient if ``detached``."""

    def __init__(self, width, activation, readers, detached=False):
        super().__init__()
        self.first, self.activation, self.detached = nn.Conv1d(16, width, 1), activation(), detached
        self.readers = nn.ModuleList(READERS[kind](width, bias) for kind, bias in readers)

    def forward(self, x):
        hidden = self.activation(self.first(x))
        return [reader(hidden).detach() if self.detached else reader(hidden) for reader in self.readers]


@torch.no_grad()
def errors(model, dense, x):
    return [(found - expected).norm() / expected.norm() for found, expected in zip(model(x), dense(x), strict=True)]


def readers(*kinds):
    return st.lists(st.tuples(st.sampled_from(kinds), st.booleans()), min_size=1, max_size=3)


@FEWER
@given(
    width=st.sampled_from([4, 8, 14]),
    activation=st.sampled_from([nn.ReLU, nn.Sigmoid, nn.Identity]),
    readers=readers(*READERS),
    samples=st.sampled_from([64, 300]),
    sparsity=st.sampled_from([0.25, 0.5, 0.9]),
    zeros=st.sampled_from([0, 0.6]),
    seed=st.integers(0, 99),
)
def test_the_refit_never_raises_a_layers_error(width, activation, readers, samples, sparsity, zeros, seed):
    torch.manual_seed(seed)
    dense = Network(width, activation, readers, detached=True)  # so all samples count alike
    x = torch.randn(samples, 16, 4) * torch.randn(16, 1).exp()
    for weight in dense.readers.parameters():
        weight.data *= torch.rand_like(weight) >= zeros
    model, only_masked = copy.deepcopy(dense), copy.deepcopy(dense)
    masks = prune(model, {"sparsity": sparsity, "pattern": "units"}, x, progress=False)["init_method"]
    for name, mask in masks.items():
        only_masked.get_parameter(name).data *= mask
    for refitted, masked in zip(errors(model, dense, x), errors(only_masked, dense, x), strict=True):
        assert refitted <= masked + 1e-5


@FEWER
@given(
    width=st.sampled_from([4, 8, 12]),
    readers=readers("linear", "pointwise", "wide", "transposed"),
    seed=st.integers(0, 99),
)
def test_a_linear_mix_of_other_units_goes_first_and_costs_nothing(width, readers, seed):
    torch.manual_seed(seed)
    dense = Network(width, nn.Identity, readers)
    mix, *parts = torch.randperm(width)[:3].tolist()
    factors = (torch.rand(2) + 0.5) * (torch.randint(2, (2,)) * 2 - 1)
    for tensor in (dense.first.weight.data[..., 0], dense.first.bias.data):
        tensor[mix] = factors @ tensor[parts]
    model = copy.deepcopy(dense)
    prune(model, {"sparsity": 1 / width, "pattern": "units"}, torch.randn(512, 16, 4), progress=False)
    (gone,) = (~model.first.weight.flatten(1).any(1)).nonzero()[:, 0].tolist()
    assert gone in (mix, *parts)  # each of the three is a mix of the other two
    assert max(errors(model, dense, torch.randn(64, 16, 4))) < 1e-3
