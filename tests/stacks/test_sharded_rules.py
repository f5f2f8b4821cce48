"""Rules with more state than moments, or that read across entries, step sharded weights as they do whole ones."""

import pytest
import torch

from regrow import stateful
from tests.helpers import assert_same
from tests.stacks.ranks import on_ranks
from tests.stacks.runs import config_of, net, outcome, shard, train

# Muon's direction is bfloat16, and a sharded product rounds in other places.
TOLERANCES = {"Adafactor": 1e-12, "Muon": 3e-4, "Rprop": 1e-12}


def outcomes(package, place):
    results = {}
    for name in TOLERANCES:
        model = place(net())
        params = [param for param in model.parameters() if param.dim() == 2 or name != "Muon"]
        optimizer = stateful.sparsify(model, getattr(package, name)(params), config_of("rigl"))
        train(model, optimizer, 2)
        optimizer.load_state_dict(optimizer.state_dict())
        train(model, optimizer, 4, start=2)
        results[name] = outcome(model, optimizer)
    return results


def sharded():
    return outcomes(stateful, shard)


@pytest.mark.slow
def test_two_ranks_match_torchs_class_in_one_process():
    expected = outcomes(torch.optim, lambda model: model)
    for name, result in on_ranks(2, sharded)[0].items():
        assert_same(result["masks"], expected[name]["masks"])
        for key in ("weights", "state"):
            torch.testing.assert_close(result[key], expected[name][key], rtol=0, atol=TOLERANCES[name])
