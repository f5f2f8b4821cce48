"""Accuracy against training time, for dense and sparse transformers: python -m tests.benchmarks.frontier TEXT

Each network has two blocks, and learns to predict the next byte of TEXT. First a step of each is timed, in turns on one
thread. A run then gets as many steps as fit into its seconds, so the rest needs no idle machine. Each network's rate is
tuned on validation text in the shortest runs. The chart of the docs is drawn anew.
"""

import argparse
import math
from functools import cache, partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn import functional

import regrow
from tests.benchmarks import timing
from tests.benchmarks.networks import Block

NETWORKS = [(64, 0), (128, 0), (256, 0), (256, 0.9), (512, 0.95)]  # the width and the sparsity
CONTEXT, BATCH, UPDATE_EVERY = 64, 16, 50
FIRST_RATE = 0.008
CHART = Path(__file__).parents[2] / "docs" / "frontier.png"


class Network(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(nn.Linear, width, width // 32) for _ in range(2)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)
        for embedding in (self.bytes, self.places):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, text):
        return self.head(self.norm(self.blocks(self.bytes(text) + self.places.weight)))


def bits_a_byte(model, rows):
    return functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten()) / math.log(2)


def stepper(text, width, sparsity, rate, steps):
    """A model, and a function that takes one step. The rate rises for a tenth of the steps, and then falls to 0."""
    torch.manual_seed(0)
    model, windows = Network(width), text.unfold(0, CONTEXT + 1, 1)
    if sparsity:
        stop = steps * 3 // 4
        config = {"algorithm": "rigl", "sparsity": sparsity, "exclude": "head.*", "rescale": True, "scale_lr": True}
        config["update"] = {"freq": min(UPDATE_EVERY, stop), "stop": stop}
        config["drop_fraction"] = {"type": "cosine", "init": 0.3, "half_period": stop}
        regrow.to_sparse_layers(model, config, example=windows[:BATCH, :-1])
        optimizer = regrow.sparsify(model, regrow.AdamW(model.parameters(), rate, betas=(0.9, 0.99)), config)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.99), fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(10 * (n + 1) / steps, (1 - n / steps) / 0.9))
    generator = torch.Generator().manual_seed(0)

    def step():
        optimizer.zero_grad()
        bits_a_byte(model, windows[torch.randint(len(windows), (BATCH,), generator=generator)]).backward()
        optimizer.step()
        scheduler.step()

    return model, step


def milliseconds_a_step(text):
    """The mean of as many steps as hold one mask update."""
    steps = {network: stepper(text, *network, 1e-3, 10**4)[1] for network in NETWORKS}
    two_steps = {network: lambda step=step: (step(), step()) for network, step in steps.items()}
    totals = dict.fromkeys(NETWORKS, 0.0)
    for turn in range(UPDATE_EVERY // 2 + 2):  # the first two pay for compiling
        for network, seconds in timing.once(two_steps).items():
            totals[network] += seconds * (turn >= 2)
    return [round(1000 * total / UPDATE_EVERY, 1) for total in totals.values()]


def tuned(loss):
    """Double the rate while that lowers ``loss(rate)``, or else halve it."""
    rate = FIRST_RATE
    for factor in (0.5, 2):
        while loss(rate * factor) < loss(rate):
            rate *= factor
    return rate


def label(width, sparsity):
    return f"Width {width}, {sparsity:.0%} sparse" if sparsity else f"Width {width}, dense"


def draw(seconds, losses):
    figure = Figure(figsize=(7.5, 3.6), dpi=200, layout="constrained")
    axes, greys, greens = figure.subplots(), iter(["0.1", "0.4", "0.65"]), iter(["tab:green", "tab:olive"])
    for network, own in losses.items():
        axes.plot(seconds, own, marker="o", color=next(greens if network[1] else greys), label=label(*network))
    width, sparsity = min(losses, key=lambda network: losses[network][-1])
    kind = "sparse" if sparsity else "dense"
    figure.suptitle(f"In {seconds[-1]:g} seconds, a {kind} transformer of width {width} learns most", x=0.01, ha="left")
    axes.set(xlabel="Seconds of training on one CPU thread", ylabel="Bits a byte (lower is better)", xscale="log")
    axes.set_xticks(seconds, map("{:g}".format, seconds))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(CHART, metadata={"Software": None})


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seconds", nargs="*", type=float, default=[25, 100], help="with none, steps are only timed")
    parser.add_argument("--milliseconds", nargs=len(NETWORKS), type=float, help="of a step, as timed before")
    options = parser.parse_args(argv)
    timing.start()
    text = torch.tensor(list(options.text.read_bytes()))
    train, *held_out = text.tensor_split([len(text) * 90 // 100, len(text) * 95 // 100])
    validation, test = (part.unfold(0, CONTEXT + 1, CONTEXT) for part in held_out)
    milliseconds = options.milliseconds or milliseconds_a_step(train)
    print("--milliseconds", *milliseconds)
    if not options.seconds:
        return

    @cache
    def trained(network, steps, rate):
        model, step = stepper(train, *network, rate, steps)
        for _ in range(steps):
            step()
        return model

    def loss(rows, *run):
        model = trained(*run).requires_grad_(False)
        return sum(float(bits_a_byte(model, part)) * len(part) for part in rows.split(64)) / len(rows)

    timing.head("Network", "Parameters", "A step, ms", "Rate", *(f"{one:g} s" for one in options.seconds))
    losses = {}
    for network, step_time in zip(NETWORKS, milliseconds, strict=True):
        steps = [round(1000 * seconds / step_time) for seconds in options.seconds]
        rate = tuned(cache(partial(loss, validation, network, steps[0])))
        losses[network] = [loss(test, network, count, rate) for count in steps]
        kept = sum(map(torch.numel, trained(network, steps[0], rate).parameters()))
        timing.row(label(*network), f"{kept:,}", step_time, f"{rate:g}", *(f"{one:.3f}" for one in losses[network]))
    draw(options.seconds, losses)


if __name__ == "__main__":
    main()
