"""``prune`` on several ranks."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from regrow.pure import Solver, prune_wanda
from regrow.stateful import prune
from tests.helpers import assert_same, mlp
from tests.stacks.ranks import on_ranks, rank


def batches_of_both_ranks():
    return torch.randn(2, 2, 64, 8, generator=torch.Generator().manual_seed(0))


def fails_on_rank_1(weight, *arguments):
    if rank() == 1 and len(weight) == 4:
        raise MemoryError("no room")
    return prune_wanda(weight, *arguments)


def differs_by_rank(weight, statistics, sparsity, pattern):
    return prune_wanda(weight + rank(), statistics, sparsity, pattern)


class Branches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.branches, self.last = torch.nn.ModuleList([mlp(), mlp()]), torch.nn.Linear(4, 4)

    def forward(self, x, branch):
        return self.last(self.branches[branch](x))


def on_each_rank():
    own, results = list(batches_of_both_ranks()[rank()]), {}
    cases = {
        "together": ({"method": "sparsegpt"}, own),
        "alone": ({"method": "sparsegpt", "process_group": False}, own),
        "guided": ({}, own),
        "units": ({"pattern": "units"}, own),
        "bad batch": ({}, [*own, torch.ones(3, 8 + rank())]),
        "failing solver": ({"method": Solver(fails_on_rank_1, diagonal=True)}, own),
        "differing solver": ({"method": Solver(differs_by_rank, diagonal=True)}, own),
    }
    for name, (config, batches) in cases.items():
        model = mlp()
        try:
            prune(model, {"sparsity": 0.5, **config}, batches, progress=False)
        except Exception as error:
            results[f"{name}: error"] = str(error)
        results[name] = dict(model.state_dict())
    model = DistributedDataParallel(mlp())
    prune(model, 0.5, own[: 1 + rank()], progress=False)
    model(own[0]).sum().backward()
    results["wrapped"] = [param.grad for param in model.parameters()]
    model = Branches()
    prune(model, 0.5, [(x, rank()) for x in own], progress=False)
    return {**results, "branches": dict(model.state_dict())}


@pytest.mark.slow
def test_ranks_end_with_one_model_or_fail_together():
    def pruned_on(batches):
        model = mlp()
        prune(model, {"sparsity": 0.5, "method": "sparsegpt"}, list(batches), progress=False)
        return dict(model.state_dict())

    first, second = on_ranks(2, on_each_rank)
    for name in (
        "together",
        "guided",
        "units",
        "wrapped",
        "branches",
        "differing solver",
        "bad batch",
        "failing solver",
    ):
        assert_same(first[name], second[name])
    torch.testing.assert_close(first["together"], pruned_on(batches_of_both_ranks().flatten(0, 1)))
    torch.testing.assert_close(second["alone"], pruned_on(batches_of_both_ranks()[1]))
    for name in ("bad batch", "failing solver"):
        assert_same(first[name], dict(mlp().state_dict()))
        assert second[f"{name}: error"] in first[f"{name}: error"]
    assert "differing solver: error" not in first and "guided: error" not in first and "units: error" not in first
    assert all((value == 0).float().mean() == 0.5 for value in first["branches"].values() if value.dim() == 2)
