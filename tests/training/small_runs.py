"""One small SET run, with any of its layers sparse. The samples in ``data`` are of it, so it must stay as it is."""

import torch
from torch import nn

from regrow.stateful import SparseLinear, sparsify
from regrow.stateful.training import OptimizerCallback, Trainer

CONFIG = {"algorithm": "set", "init_method": "from_zeros", "update": {"freq": 3}, "seed": 4}
INPUTS = torch.arange(96, dtype=torch.float64).view(12, 8).square().sin()
BATCHES = [(INPUTS, INPUTS[:, :4].cos())]


def layer(inputs, outputs, form, shift):
    """``form`` is ``m`` for masked, ``c`` for converted, and ``s`` for made from a sparse tensor."""
    index = torch.arange(outputs * inputs).view(outputs, inputs) + shift
    weight, bias = (index + 0.5).double().cos() * (index % 4 == 0), torch.zeros(outputs, dtype=torch.float64)
    if form != "m":
        return SparseLinear(weight.to_sparse() if form == "s" else weight, bias=bias)
    dense = nn.Linear(inputs, outputs, dtype=torch.float64)
    dense.load_state_dict({"weight": weight, "bias": bias})
    return dense


def make_trainer(forms, make=torch.optim.Adam, shift=0, callbacks=()):
    """Another ``shift`` gives other weights and positions."""
    model = nn.Sequential(layer(8, 6, forms[0], shift), nn.Tanh(), layer(6, 4, forms[1], shift))
    optimizer = sparsify(model, make(model.parameters(), lr=0.01), CONFIG)
    return Trainer(model, nn.functional.mse_loss, [OptimizerCallback(optimizer), *callbacks])


def trained(steps, *arguments, **options):
    trainer = make_trainer(*arguments, **options)
    trainer.fit(BATCHES, steps=steps)
    return trainer
