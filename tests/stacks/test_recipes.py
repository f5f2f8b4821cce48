"""The recipes of docs/guides/stacks.md that need no other library."""

from pathlib import Path

import pytest
import torch
from torch.nn.utils import prune

from tests.helpers import assert_same
from tests.stacks.recipes import RECIPES, recipe
from tests.stacks.runs import ALGORITHMS, FINAL_SPARSITY, assert_sparse, batch, config_of, net, outcome, train


def test_every_recipe_is_run_by_some_test():
    sources = "".join(path.read_text(encoding="utf-8") for path in Path(__file__).parent.glob("test_*.py"))
    with_code = [heading for heading, code in RECIPES.items() if code]
    assert [heading for heading in with_code[1:] if f'recipe("{heading}"' not in sources] == []


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_plain_loop_counts_only_steps_that_were_taken(algorithm):
    batches = [batch(number, torch.float32) for number in range(30)]
    batches[8][1].fill_(torch.inf)
    run = recipe("A plain loop", model=net(dtype=torch.float32), batches=batches, config=config_of(algorithm))
    result = outcome(run.model, run.optimizer)
    assert result["step"] == result["state"]["0.weight"]["step"] < 15
    assert result["groups"]["0"]["updates"] >= 4
    assert_sparse(result, FINAL_SPARSITY[algorithm])


def test_the_config_of_the_page():
    batches = [batch(number, torch.float32) for number in range(2)] * 105
    run = recipe("A plain loop", model=net(dtype=torch.float32), batches=batches)
    assert run.optimizer.sparsity_optimizer.updates == 1
    assert_sparse(outcome(run.model, run.optimizer), 0.9)


def test_adopted_masks_hold():
    model = net()
    masks = {f"{i}.weight": prune.random_unstructured(model[i], "weight", 0.75).weight_mask.bool() for i in (0, 2)}
    run = recipe("From torch.nn.utils.prune", model=model)
    train(model, run.optimizer)
    assert_same(run.optimizer.masks(), masks)
    assert_sparse(outcome(model, run.optimizer), 0.75)
