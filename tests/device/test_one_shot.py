"""One-shot pruning on a device gives what it gives on the CPU."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

from regrow.stateful import prune
from tests.helpers import mlp


@pytest.fixture(autouse=True)
def generator(device, monkeypatch):
    if device.type == "simulated":  # which has none
        for name in ("get_rng_state", "set_rng_state"):
            monkeypatch.setattr(torch.simulated, name, lambda *_: None, raising=False)


@pytest.mark.parametrize("config", [{"sparsity": 0.6}, {"pattern": "2:4"}], ids=["unstructured", "2:4"])
@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "admm", "guided"])
def test_batches_follow_the_model(device, method, config):
    model, expected, batches = mlp().to(device), mlp(), list(torch.randn(2, 32, 8))
    masks = prune(model, {**config, "method": method}, batches)["init_method"]
    prune(expected, {**config, "method": method}, batches)
    assert {mask.device.type for mask in masks.values()} == {device.type}
    torch.testing.assert_close(model.cpu().state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-4)


class Packing(nn.Linear):
    def forward(self, x, lengths=None):
        if lengths is not None:  # the simulated device packs nothing itself
            x = rnn.pack_padded_sequence(x.cpu(), lengths, batch_first=True)
        return super().forward(x.data.to(self.weight.device))


def test_the_lengths_of_a_packed_sequence_stay_on_the_cpu(device):
    x, lengths = torch.randn(3, 9, 8), torch.tensor([9, 7, 4])
    model = Packing(8, 4).to(device)
    prune(model, 0.5, [(x, lengths), rnn.pack_padded_sequence(x, lengths, batch_first=True)])
    assert model.weight.cpu().count_nonzero() == 16
