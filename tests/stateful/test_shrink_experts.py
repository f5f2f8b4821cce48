"""Stacked experts lose neurons, each expert its own."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from regrow.stateful import compress, load_shrunk, shrink
from tests.unit_networks import Net, assert_same, mask_units, transformer


def all_at_once(m, x):
    hidden = torch.baddbmm(m.bias[:, None], x.expand(3, -1, -1), m.up).tanh()
    return (hidden @ m.down).mean(0)


def one_by_one(m, x):
    """The last expert gets no token."""
    out = torch.zeros_like(x)
    for expert, rows in enumerate((slice(0, None, 2), slice(1, None, 2), slice(0, 0))):
        out[rows] = (x[rows] @ m.up[expert] + m.bias[expert]).tanh() @ m.down[expert]
    return out


def gathered(m, x):
    chosen = x[:, :3].argmax(1)
    hidden = torch.bmm(m.up[chosen].mT, x[..., None])[..., 0] + m.bias[chosen]
    return torch.bmm(hidden.tanh()[:, None], m.down[chosen])[:, 0]


def mixture(forward, width=6, **others):
    torch.manual_seed(0)
    shapes = {"up": (3, 4, width), "bias": (3, width), "down": (3, width, 4)}
    stacks = {name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
    return Net(forward, **stacks, **others, num_experts=3), torch.randn(5, 4)


@pytest.mark.parametrize("forward", [all_at_once, one_by_one, gathered])
def test_each_expert_keeps_its_own_best_neurons(forward):
    model, x = mixture(forward)
    best = torch.tensor([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1], [1, 0, 1, 0, 1, 0]]).bool()
    model.down.data[best] *= 100
    assert mask_units(model, x).report().units == {"up": ("neurons", 18, 9)}
    small = load_shrunk(mixture(forward)[0], shrink(model, x).state_dict())
    assert torch.equal(small.bias, model.bias[best].view(3, 3)) and small.bias.all()
    torch.testing.assert_close(small(x), model(x), rtol=1e-4, atol=1e-3)


def test_experts_that_share_a_gain_lose_the_same_neurons():
    model, x = mixture(lambda m, x: ((x @ m.up * m.gain).tanh() @ m.down + m.bias.sum()).mean(0))
    model.gain = nn.Parameter(torch.rand(6))
    assert mask_units(model, x).report().units == {"up": ("neurons", 6, 3)}
    assert_same(model, shrink(model, x), x)


def test_experts_whose_hidden_neurons_are_summed_lose_the_same():
    model, x = mixture(lambda m, x: ((x @ m.up).tanh().sum(0) @ m.down + m.bias.sum()).mean(0))
    assert mask_units(model, x).report().units == {"up": ("neurons", 6, 3)}
    assert_same(model, shrink(model, x), x)


def test_multiple_of_holds_for_each_expert():
    model, x = mixture(all_at_once, width=12)
    mask_units(model, x, sparsity=0.7, multiple_of=6)
    assert shrink(model, x).up.shape == (3, 4, 6)


def test_experts_too_narrow_for_grouped_mm_stay():
    def forward(m, x):
        ends = torch.tensor([1, 2, len(x)], dtype=torch.int32)
        hidden = functional.grouped_mm(x, m.up, offs=ends).tanh()
        return functional.grouped_mm(hidden, m.down, offs=ends) + m.bias.sum()

    with pytest.raises(ValueError, match="'up' stay: grouped_mm needs a multiple of 8 of them"):
        mask_units(*mixture(forward, width=8))


class Stack(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.in_features, self.out_features = inputs, outputs
        self.weight = nn.Parameter(torch.randn(3, outputs, inputs))

    def forward(self, rows):
        return torch.stack([functional.linear(x, weight) for x, weight in zip(rows, self.weight, strict=True)])


def test_a_layer_of_experts_gets_its_new_sizes():
    model, x = nn.Sequential(Stack(4, 10), nn.Tanh(), Stack(10, 2)), torch.randn(3, 5, 4)
    fresh = copy.deepcopy(model)
    mask_units(model, x)
    small = load_shrunk(fresh, shrink(model, x).state_dict())
    assert (small[0].in_features, small[0].out_features, small[2].in_features, small[2].out_features) == (4, 5, 5, 2)
    assert_same(model, small, x)


@pytest.mark.parametrize(("kind", "implementation"), [("mixtral", "eager"), ("gpt_oss", "grouped_mm")])
def test_experts_of_transformers_shrink_to_what_every_implementation_runs(kind, implementation, tmp_path):
    torch.manual_seed(0)
    model, x = transformer(kind, experts_implementation=implementation).eval(), torch.randint(3, 50, (2, 9))
    report = mask_units(model, x[:1, :2], sparsity=0.25, param_filter="*experts*").report()
    assert list(report.units.values()) == [("neurons", 3 * 24, 3 * 16)]
    shrink(model, x[:1, :2]).save_pretrained(tmp_path)
    for other in ("eager", "grouped_mm", "batched_mm"):
        assert_same(model, type(model).from_pretrained(tmp_path, experts_implementation=other), x)


def test_compress_removes_the_neurons_that_others_of_the_same_expert_repeat():
    model, _ = mixture(lambda m, x: (torch.bmm(x.expand(3, -1, -1), m.up).tanh() @ m.down).mean(0) + m.bias.mean())
    for up, columns in zip(model.up.data, ([0, 0, 1, 1, 2, 2], [0, 1, 2, 0, 1, 2], [0, 0, 0, 0, 1, 2]), strict=True):
        up[:] = up[:, columns]
    small, report = compress(model, torch.randn(1024, 4).split(256), multiply_adds=0.5, steps=0, progress=False)
    assert small.up.shape == (3, 4, 3) and report.agreement > 0.99
