"""Small models, loops and checks that many tests share."""

import io
from itertools import pairwise

import torch
from torch import nn

from regrow.stateful import Adam, sparsify
from regrow.stateful.model.transformers.language_models import start_of_a_text

RAMP = {"type": "polynomial", "init": 0.1, "final": 0.8, "stop": 10}
CONFIGS = {
    "static": {"sparsity": 0.7},
    "gmp": {"algorithm": "gmp", "sparsity": RAMP, "update": {"freq": 3, "stop": 10}},
    "set": {"algorithm": "set", "sparsity": 0.7, "update": {"freq": 3}, "drop_fraction": [0.2, 0.5, 0.3]},
    "rigl": {
        "algorithm": "rigl",
        "sparsity": 0.7,
        "update": {"freq": 3},
        "drop_fraction": {"type": "cosine", "init": 0.5, "half_period": 40},
    },
}
LATER_CONFIGS = {
    "ste": {"algorithm": "ste", "sparsity": 0.7, "decay": 0.01},
    "movement": {"algorithm": "movement", "sparsity": RAMP, "update": {"freq": 3, "stop": 10}, "decay": 0.01},
    "granet": {"algorithm": "granet", "sparsity": RAMP, "update": {"freq": 3, "stop": 10}},
    "acdc": {"algorithm": "acdc", "sparsity": 0.7, "total_steps": 12},
}


def mlp(seed=0, sizes=(8, 16, 4), dtype=torch.float32):
    torch.manual_seed(seed)
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).to(dtype)


def build(config, make=Adam, seed=0, **model_options):
    model = mlp(seed, **model_options)
    return model, sparsify(model, make(model.parameters()), config)


def inputs_at(step, model, rows=16):
    dtype = next(model.parameters()).dtype
    return torch.randn(rows, model[0].in_features, generator=torch.Generator().manual_seed(step)).to(dtype)


def loss_at(step, model):
    x = inputs_at(step, model)
    return (model(x) - x[:, :1].sin()).square().mean()


def train(model, optimizer, stop, start=0):
    for step in range(start, stop):

        def closure(step=step):
            optimizer.zero_grad()
            loss = loss_at(step, model)
            loss.backward()
            return loss

        if isinstance(getattr(optimizer, "optimizer", optimizer), torch.optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()


def through_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_same(first, second):
    """Nested containers are equal, bit for bit."""
    if isinstance(first, torch.Tensor):
        torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    elif isinstance(first, dict):
        assert first.keys() == second.keys()
        for key in first:
            assert_same(first[key], second[key])
    elif isinstance(first, list | tuple):
        for pair in zip(first, second, strict=True):
            assert_same(*pair)
    else:
        assert first == second


def snapshot(model, optimizer):
    return through_file({"model": model.state_dict(), "optimizer": optimizer.state_dict()})


def counts(optimizer):
    return {name: int(mask.sum()) for name, mask in optimizer.masks().items()}


def assert_invariant(model, optimizer):
    """Each pruned weight, and its moments, are exactly zero."""
    saved = optimizer.state_dict()["state"]
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for name, mask in optimizer.masks().items():
        param = model.get_parameter(name)
        assert mask.dtype == torch.bool
        assert not param[~mask].any(), name
        position = next(index for index, other in enumerate(params) if other is param)
        for key, value in saved.get(position, {}).items():
            if torch.is_tensor(value) and value.shape == mask.shape and key not in ("step_size", "row_var", "col_var"):
                assert not value[~mask].any(), (name, key)


def count_selections(function, *arguments):
    """Return the result, and how often the selection kernel ran."""
    with torch.profiler.profile() as profile:
        result = function(*arguments)
    return result, sum(event.name == "regrow::keep_best" for event in profile.events())


def token_rows(tokenizer, text, context):
    """Cut ``text`` into as many whole rows of ``context`` tokens as it gives, each of which starts as a text does."""
    start = start_of_a_text(tokenizer, text.strip()[:100], context)
    length = context - len(start)
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], dtype=torch.int64)
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    return torch.cat([rows.new_tensor(start).expand(len(rows), -1), rows], 1)
