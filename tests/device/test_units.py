"""Units are found, pruned and removed on a device as on the CPU."""

import pytest
import torch

from regrow.stateful import compress, load_shrunk, shrink
from tests.unit_networks import make, mask_units


@pytest.fixture(autouse=True)
def generator(device, monkeypatch):
    if device.type == "simulated":  # it has no random generator to preserve
        for name in ("get_rng_state", "set_rng_state"):
            monkeypatch.setattr(torch.simulated, name, lambda *_: None, raising=False)


def test_units_are_pruned_and_removed_as_on_the_cpu(device):
    def shrunk(where):
        model, x = (one.to(where) for one in make("mlp"))
        mask_units(model, x, distribution="global")
        small = shrink(model, x)
        loaded = load_shrunk(make("mlp")[0].to(where), {name: one.cpu() for name, one in small.state_dict().items()})
        assert small.head.weight.device == loaded.head.weight.device == x.device
        return {name: one.cpu() for name, one in loaded.state_dict().items()}

    torch.testing.assert_close(shrunk(device), shrunk("cpu"))


def test_compress_gives_the_model_that_it_gives_on_the_cpu(device):
    def compressed(where):
        model, x = make("mlp")
        batches = list(torch.randn(3, 128, *x.shape[1:], generator=torch.Generator().manual_seed(0)))
        small, _ = compress(model.to(where), batches, multiply_adds=0.6, steps=0, progress=False)
        assert {param.device.type for param in small.parameters()} == {torch.device(where).type}
        return small.cpu()(x)

    torch.testing.assert_close(compressed(device), compressed("cpu"), rtol=1e-2, atol=1e-3)
