"""One-shot pruning on a device gives what it gives on the CPU."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

from regrow.pure import Solver, prune_wanda
from regrow.pure.one_shot.solvers import SOLVERS
from regrow.stateful import prune
from tests.helpers import assert_same, mlp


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


@pytest.mark.parametrize("method", SOLVERS)
def test_a_model_that_stays_on_the_cpu_is_pruned_on_the_device(device, method):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))

    model, expected, batches, seen = make(), make(), list(torch.randn(4, 32, 8)), set()
    config, params = {"sparsity": 0.6, "distribution": "global", "method": method}, list(model.parameters())
    model[3].register_forward_pre_hook(lambda layer, inputs: seen.update({layer.weight.device, inputs[0].device}))
    masks = prune(model, config, batches, device=device)["init_method"]
    assert {one.type for one in seen} == {device.type}
    assert all(new is old and new.is_cpu for new, old in zip(model.parameters(), params, strict=True))
    torch.testing.assert_close(masks, prune(expected, config, batches)["init_method"])
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-4)


def test_a_failure_on_the_device_leaves_the_model_on_the_cpu_as_it_was(device):
    def fail_on_the_second_layer(weight, *arguments):
        if weight.shape == model[2].weight.shape:
            raise RuntimeError("out of memory")
        return prune_wanda(weight, *arguments)

    model, config = mlp(), {"sparsity": 0.5, "method": Solver(fail_on_the_second_layer, diagonal=True)}
    with pytest.raises(RuntimeError, match="out of memory"):
        prune(model, config, torch.randn(64, 8), device=device)
    assert_same(model.state_dict(), mlp().state_dict())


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
