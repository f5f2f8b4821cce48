"""A whole training step with sparse layers, against the fastest dense: python -m tests.benchmarks.networks [NETWORK]

The networks are resnet and transformer. RigL's update is timed apart, and counts as one step in 100.
"""

import sys
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from regrow import stateful
from regrow.stateful.training.models import resnet
from tests.benchmarks.layer import FORMATS
from tests.benchmarks.peers import HAS_SPARSELAB, OneDnnLinear, sparselab_linear
from tests.benchmarks.timing import fastest, head, medians, ms, on_threads, row, start, times

SPARSITIES = (0.9, 0.95)


class Block(nn.Module):
    def __init__(self, linear, width=768, heads=12):
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = linear(width, 3 * width), linear(width, width)
        self.up, self.down = linear(width, 4 * width), linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


def step(model, optimizer, x, loss):
    optimizer.zero_grad()
    loss(model(x)).backward()
    optimizer.step()


def dense_step(model, name, options, x, loss):
    return partial(step, model, getattr(torch.optim, name)(model.parameters(), fused=True, **options), x, loss)


def sparse_steps(label, make, name, options, x, loss):
    """For each sparsity, a run that never comes to an update, and one that updates at every step."""
    steps = {}
    for sparsity in SPARSITIES:
        for kind, freq in (("ours", 10**6), ("update", 1)):
            model, config = make(), {"algorithm": "rigl", "sparsity": sparsity, "update": {"freq": freq}}
            stateful.to_sparse_layers(model, config, example=x)
            optimizer = stateful.sparsify(model, getattr(stateful, name)(model.parameters(), **options), config)
            steps[f"{kind} {sparsity} {label}"] = partial(step, model, optimizer, x, loss)
    return steps


def resnet_steps():
    def make(form):
        return resnet((3, 32, 32), 10, channels=(64, 128, 256), blocks=2).to(memory_format=form)

    steps, loss = {}, partial(functional.cross_entropy, target=torch.randint(10, (32,)))
    for label, form in FORMATS.items():
        x = torch.randn(32, 3, 32, 32).contiguous(memory_format=form)
        training = ("SGD", {"lr": 0.01, "momentum": 0.9}, x, loss)
        steps[f"dense {label}"] = dense_step(make(form), *training)
        steps |= sparse_steps(label, partial(make, form), *training)
    return steps


def transformer_steps():
    def make(linear=nn.Linear):
        return nn.Sequential(Block(linear), Block(linear))

    training = ("AdamW", {"lr": 1e-4}, torch.randn(4, 128, 768, requires_grad=True), lambda out: out.square().mean())
    steps = {"dense": dense_step(make(), *training), "dense, oneDNN": dense_step(make(OneDnnLinear), *training)}
    for sparsity in SPARSITIES if HAS_SPARSELAB else ():
        steps[f"SparseLab {sparsity}"] = dense_step(make(partial(sparselab_linear, sparsity=sparsity)), *training)
    return steps | sparse_steps("", make, *training)


def compare(network, rounds=7):
    seconds = medians(on_threads(NETWORKS[network]()), rounds)
    for threads, name in list(seconds):
        if name.startswith("ours"):
            seconds[threads, name] = 0.99 * seconds[threads, name] + 0.01 * seconds[threads, f"update{name[4:]}"]
    for sparsity in SPARSITIES:
        dense, ours = ([fastest(seconds, n, name) for n in (1, 2)] for name in ("dense", f"ours {sparsity} "))
        peer, update = seconds.get((1, f"SparseLab {sparsity}")), fastest(seconds, 1, f"update {sparsity} ")
        speed_ups = [times(dense[0] / ours[0]), times(dense[1] / ours[1])]
        row(f"{network}, {sparsity:.0%}", ms(dense[0]), *speed_ups, ms(update), times(dense[0] / peer) if peer else "-")


NETWORKS = {"resnet": resnet_steps, "transformer": transformer_steps}

if __name__ == "__main__":
    start()
    head("A training step", "Dense, ms", "Speed-up", "On two threads", "With an update, ms", "SparseLab, fixed masks")
    for name in sys.argv[1:] or NETWORKS:
        compare(name)
