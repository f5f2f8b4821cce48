"""Networks, optimizers and configs, drawn together so that they fit."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch import nn

from property_tests.strategies import ALGORITHMS, LATENT, MIXING, OPTIMIZERS, OURS, PATTERNS, configs
from regrow.stateful import sparsify, to_sparse_layers

OPTIONS = {
    "SGD": [{}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}],
    "Adagrad": [{"eps": 1e-6}, {"eps": 1e-6, "initial_accumulator_value": 0.1, "lr_decay": 0.1}],
    "Adam": [{}, {"amsgrad": True}],
    "RMSprop": [{}, {"momentum": 0.5, "centered": True}],
    "NAdam": [{}, {"decoupled_weight_decay": True}],
    "RAdam": [{}, {"betas": (0.5, 0.9), "decoupled_weight_decay": True}],
    "ASGD": [{}, {"t0": 1, "lambd": 0.1}],
    "LBFGS": [{"max_iter": 2}],
}
WITHOUT_WEIGHT_DECAY = ("torch.LBFGS", "torch.Rprop", "Rprop")


@dataclass(frozen=True)
class Setup:
    """A run, but for its seed. The first layer may have a config and an optimizer group of its own."""

    convolution: bool
    channels_last: bool
    frozen: bool
    storage: str
    optimizer: str
    options: dict
    two_learning_rates: bool
    entries: list

    def network(self, seed=0):
        torch.manual_seed(seed)
        first = [nn.Conv2d(4, 4, 3), nn.Flatten()] if self.convolution else [nn.Flatten(), nn.Linear(64, 16)]
        model = nn.Sequential()
        model.add_module("first", nn.Sequential(*first, nn.Tanh()))
        model.add_module("rest", nn.Sequential(nn.Linear(16, 40), nn.Tanh(), nn.Linear(40, 4)))
        model.rest[2].requires_grad_(not self.frozen)
        return model.double().to(memory_format=torch.channels_last if self.channels_last else torch.preserve_format)

    def make_optimizer(self, model, cls):
        parts = [model.first, model.rest] if self.two_learning_rates else [model]
        groups = [[p for p in part.parameters() if p.dim() == 2 or "Muon" not in self.optimizer] for part in parts]
        return cls([{"params": params, "lr": 0.02 / (1 + 3 * n)} for n, params in enumerate(groups)], **self.options)

    def start(self, seed=0, packed=None):
        """Return a model and its wrapped optimizer. Another ``seed`` gives other weights and other first masks."""
        packed = self.storage == "packed" if packed is None else packed
        config = [{**entry, "seed": entry["seed"] + seed} for entry in self.entries]
        config = [{**entry, "packed": packed and entry["algorithm"] not in LATENT} for entry in config]
        model = self.network(seed)
        if self.storage == "sparse layers":
            to_sparse_layers(model, config, force=True)
        return model, sparsify(model, self.make_optimizer(model, OPTIMIZERS[self.optimizer]), config)


def loss_at(step, model):
    x = torch.randn(12, 4, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
    return (model(x) - x[:, 0, 0].sin()).square().mean()


def train(model, optimizer, stop, start=0, after_backward=None):
    for step in range(start, stop):

        def closure(step=step):
            optimizer.zero_grad()
            loss = loss_at(step, model)
            loss.backward()
            if after_backward:
                after_backward()
            return loss

        if isinstance(optimizer.optimizer, torch.optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()


def storages(optimizer):
    if optimizer.removeprefix("torch.") in ("Muon", "Adafactor"):  # they need a matrix
        return ["masked"]
    return ["masked", "sparse layers", *(["packed"] if optimizer in OURS and optimizer not in MIXING else [])]


@st.composite
def setups(draw, optimizer, algorithm=None, pattern=None, storage=None):
    """``pattern`` is a strategy. What is ``None`` is drawn."""
    storage = storage or draw(st.sampled_from(storages(optimizer)))
    # Half of all runs with sparse layers are such that they do convert.
    converts = storage == "sparse layers" and (pattern is None or draw(st.booleans()))
    pattern = st.sampled_from(list(PATTERNS)) if pattern is None else pattern

    def entry():
        name = algorithm or draw(st.sampled_from(list(ALGORITHMS)))
        return draw(configs(name, "unstructured" if converts else draw(pattern), constant=converts))

    entries = [entry()]
    if draw(st.booleans()):
        entries = [{**entry(), "param_filter": "first.*.weight", "seed": entries[0]["seed"]}, *entries]
    options = draw(st.sampled_from(OPTIONS.get(optimizer.removeprefix("torch."), [{}])))
    if optimizer not in WITHOUT_WEIGHT_DECAY:
        options = {**options, "weight_decay": draw(st.sampled_from([0, 0.1]))}
    convolution = "Muon" not in optimizer and draw(st.booleans())
    plain = optimizer == "torch.LBFGS"  # it takes one group, of contiguous tensors
    channels_last, two_learning_rates = (not plain and draw(st.booleans()) for _ in range(2))
    frozen = draw(st.integers(0, 3)) == 3
    return Setup(convolution, channels_last, frozen, storage, optimizer, options, two_learning_rates, entries)
