"""``scale_lr`` and ``sensitivity`` on sharded weights."""

import pytest
import torch

from regrow.stateful import sensitivity, sparsify
from tests.stacks.ranks import on_ranks
from tests.stacks.runs import alone, assert_matches, batch, config_of, net, outcome, shard, train

CONFIG = config_of("gmp", distribution="global", max_sparsity=0.9, scale_lr=True)


def measured(model):
    x, y = batch(0, shared=False)
    return sensitivity(model, lambda model: torch.nn.functional.mse_loss(model(x), y), [0.5, 0.9]).values


def measured_and_trained():
    model = shard(net())
    values = measured(model)
    optimizer = sparsify(model, torch.optim.AdamW(model.parameters()), CONFIG)
    train(model, optimizer)
    return values, outcome(model, optimizer)


@pytest.mark.slow
def test_ranks_match_one_process():
    expected_values, expected = measured(net()), alone(CONFIG)[1]
    for values, result in on_ranks(2, measured_and_trained):
        assert values == {name: pytest.approx(row) for name, row in expected_values.items()}
        assert_matches(result, expected)
