"""Drawn residual and branching networks lose whole units, and compute the same without them."""

import copy

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from regrow.stateful import load_shrunk, shrink, sparsify
from tests.unit_networks import as_if_trained

ACTIVATIONS = (nn.ReLU, nn.Sigmoid, nn.Softplus, nn.Identity)
KINDS = ("convolution", "depthwise", "grouped", "residual", "sum", "concatenation", "gate", "normalized")
STEPS = st.tuples(st.sampled_from(KINDS), st.integers(0, 99), st.sampled_from([4, 6, 8]), st.sampled_from(ACTIVATIONS))


class Graph(nn.Module):
    """Each step makes a new tensor of the latest one, and may join it with any earlier one, the input included."""

    def __init__(self, steps, flattens):
        super().__init__()
        self.steps, self.layers, self.flattens, widths = [], nn.ModuleList(), flattens, [2]
        for kind, earlier, width, activation in [("convolution", 0, 8, nn.ReLU), *steps]:
            earlier %= len(widths)
            width = {"depthwise": widths[-1], "residual": widths[earlier], "gate": widths[earlier]}.get(kind, width)
            groups = {"depthwise": width, "grouped": 2}.get(kind, 1)
            norm = (
                nn.GroupNorm(width // 2 if earlier else 1, width)
                if kind == "normalized"
                else nn.BatchNorm2d(width, affine=width != 6)
            )
            layers = [nn.Sequential(nn.Conv2d(widths[-1], width, 3, padding=1, groups=groups), norm, activation())]
            self.layers.append(nn.ModuleList(layers + [nn.Conv2d(widths[earlier], width, 1)] * (kind == "sum")))
            self.steps.append((kind, earlier))
            widths.append(width + widths[earlier] * (kind == "concatenation"))
        self.hidden, self.head = nn.Linear(widths[-1] * (9 if flattens else 1), 6), nn.Linear(6, 3)

    def forward(self, x):
        tensors = [x]
        for (kind, earlier), layers in zip(self.steps, self.layers, strict=True):
            new, old = layers[0](tensors[-1]), tensors[earlier]
            if kind == "concatenation":
                new = torch.cat([old, new], 1)
            elif kind == "gate":
                new = old * new.mean((2, 3), keepdim=True)
            elif kind in ("residual", "sum"):
                new = new + (old if kind == "residual" else layers[1](old))
            tensors.append(new)
        return self.head(self.hidden(tensors[-1].flatten(1) if self.flattens else tensors[-1].mean((2, 3))).tanh())


@settings(max_examples=settings().max_examples // 2)
@given(
    steps=st.lists(STEPS, min_size=1, max_size=5),
    flattens=st.booleans(),
    sparsity=st.sampled_from([0.25, 0.5, 0.7]),
    distribution=st.sampled_from(["uniform", "global"]),
    max_sparsity=st.sampled_from([None, 0.75]),
    multiple_of=st.sampled_from([1, 1, 2, 4]),
)
def test_masked_and_shrunk_agree(steps, flattens, **budget):
    torch.manual_seed(0)
    model, x = as_if_trained(Graph(steps, flattens)).double(), torch.randn(1, 2, 3, 3).double()
    fresh = copy.deepcopy(model)
    config = {**budget, "pattern": "units", "example": x}
    report = sparsify(model, torch.optim.SGD(model.parameters()), config).report()
    small = shrink(model, x)

    assert sum(param.numel() for param in small.parameters()) == report.model.kept
    assert not [why for why in report.staying.values() if "code depends" in why or "not the same" in why]
    assert "hidden" in report.units
    for _, before, after in report.units.values():
        assert after >= max(1, before * (1 - (budget["max_sparsity"] or 1)))
    if {kind for kind, *_ in steps} <= {"convolution", "depthwise", "sum"}:
        assert list(report.staying) == ["head.weight"]
        assert all(after == before or after % budget["multiple_of"] == 0 for _, before, after in report.units.values())
    x = torch.randn(4, 2, 3, 3).double()
    loaded = load_shrunk(fresh, small.state_dict())
    for training in (False, True):
        expected = model.train(training)(x)
        torch.testing.assert_close((small.train(training)(x), loaded.train(training)(x)), (expected, expected))
