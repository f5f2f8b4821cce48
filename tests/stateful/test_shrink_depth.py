"""The work of finding units is linear in a model's depth, also where a group of each block fails its trial."""

import pytest
import torch
from torch import nn

from regrow.stateful.model.units.finding import find_units
from tests.unit_networks import Net, mask_units

FAULTS = {
    "raises": lambda m, x: x.view(-1, 8),
    "differs": lambda m, x: x / x.shape[1],
    "raises in training": lambda m, x: x.view(-1, 8) if m.training else x,
}


def stack(faults, calls):
    """Each block has two groups. The first passes through one of ``faults``."""

    def block(fault):
        def forward(m, x):
            calls.append(m.training)
            x = x + m.b(fault(m, m.a(x).tanh()))
            return x + m.d(m.c(x).tanh())

        return Net(forward, a=nn.Linear(4, 8), b=nn.Linear(8, 4), c=nn.Linear(4, 8), d=nn.Linear(8, 4))

    return nn.Sequential(*map(block, faults))


@pytest.mark.parametrize("fault", FAULTS)
def test_each_block_runs_as_often_at_any_depth(fault):
    counts = []
    for depth in (2, 6):
        calls = []
        report = mask_units(stack([FAULTS[fault]] * depth, calls), torch.randn(2, 4)).report()
        assert list(report.units) == [f"{index}.c" for index in range(depth)]
        counts.append(len(calls) / depth)
    assert counts[1] <= 1.1 * counts[0]


def test_a_block_that_looks_like_the_failing_ones_loses_its_units():
    faults = [FAULTS["raises"], lambda m, x: x, FAULTS["differs"]]
    report = mask_units(stack(faults, []), torch.randn(2, 4)).report()
    assert list(report.units) == ["0.c", "1.a", "1.c", "2.c"]
    assert "code depends" in report.staying["0.a.weight"]
    assert "the output of '2.b' changes" in report.staying["2.a.weight"]


def test_a_fault_outside_of_the_module_that_holds_a_group_is_found():
    inner = stack([FAULTS["raises"], lambda m, x: x], [])
    model = Net(lambda m, x: m.inner(x) * len(m.inner[1].a.bias), inner=inner)
    assert list(mask_units(model, torch.randn(2, 4)).report().units) == ["inner.0.c", "inner.1.c"]


def test_the_reason_does_not_depend_on_which_other_groups_are_tried():
    model, x = stack([lambda m, x: x.reshape(len(x), 8)] * 4, []), torch.randn(2, 4)
    _, all_reasons = find_units(model, x, lambda group: None)
    for name in ("1.a", "2.a", "3.a"):
        _, reasons = find_units(model, x, lambda group, name=name: None if group.name == name else "left out")
        assert reasons[f"{name}.weight"] == all_reasons[f"{name}.weight"]
