"""Each expert of a stack is calibrated on the tokens that reach it."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from regrow import pure
from regrow.pure import Axes, Solver
from regrow.stateful import prune

pytestmark = pytest.mark.filterwarnings("error::regrow.pure.SparsityWarning")


def in_a_loop(weight, x):
    return torch.cat([functional.linear(rows, weight[expert]) for expert, rows in zip(torch.arange(3), x, strict=True)])


def transposed_in_a_loop(weight, x):
    return torch.cat([rows @ weight[expert].T for expert, rows in enumerate(x)])


def grouped(weight, x):
    ends = torch.tensor([len(rows) for rows in x]).cumsum(0).int()
    return functional.grouped_mm(torch.cat(x), weight.transpose(-2, -1), offs=ends)


def batched(weight, x):
    return torch.bmm(torch.stack(x), weight.mT)


class Experts(nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.weight, self.multiply = nn.Parameter(torch.randn(3, 4, 8)), multiply
        self.sparsity_axes = {"weight": Axes(stack=0, outputs=1, inputs=2)}

    def forward(self, *x):
        return self.multiply(self.weight, x)


@pytest.mark.parametrize("multiply", [in_a_loop, transposed_in_a_loop, grouped, batched])
def test_each_expert_has_the_statistics_of_its_own_tokens(multiply):
    found, batches = [], [tuple(torch.randn(3, 12, 8)) for _ in range(2)]
    solver = Solver(
        lambda weight, statistics, *rest: found.append(statistics) or pure.prune_admm(weight, statistics, *rest)
    )
    prune(Experts(multiply), {"sparsity": 0.5, "method": solver}, batches)
    expected = [pure.input_statistics(torch.cat(tokens)) for tokens in zip(*batches, strict=True)]
    torch.testing.assert_close(found, [torch.stack(expected)])


@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "admm", "guided"])
@pytest.mark.parametrize("multiply", [in_a_loop, grouped])
def test_an_expert_without_tokens_keeps_its_largest_weights(multiply, method):
    model = Experts(multiply)
    unreached = model.weight[1].detach().clone()
    prune(model, {"sparsity": 0.5, "method": method}, [(torch.randn(40, 8), torch.randn(0, 8), torch.randn(2, 8))])
    kept = model.weight[1] != 0
    assert kept.sum() >= 10 and (model.weight[2] != 0).sum() >= 10
    torch.testing.assert_close(model.weight[1], unreached * kept, atol=1e-2, rtol=1e-2)
    assert unreached[kept].abs().mean() > 2 * unreached[~kept].abs().mean()
