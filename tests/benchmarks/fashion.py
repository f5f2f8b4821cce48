"""Fashion-MNIST, from the folder in ``FASHION_MNIST`` or where Debian's dataset-fashion-mnist puts it."""

import os
from functools import cache
from itertools import pairwise

import torch
from torch import nn

from regrow.stateful.training.datasets import idx

BATCH = 128


def load():
    sets = idx(path=os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    return [(dataset.tensors[0].flatten(1), dataset.tensors[1]) for dataset in sets]


def hold_out(data):
    """The training data without its last 10,000 images, and those."""
    return [tensor[:-10000] for tensor in data], [tensor[-10000:] for tensor in data]


def best_rate(score, rate):
    """From a rate that does not diverge, double while that raises the accuracy ``score(rate)``; then halve likewise."""
    score = cache(score)
    while score(rate) < 50:
        rate /= 2
    for factor in (2, 0.5):
        while score(rate * factor) > score(rate):
            rate *= factor
    return rate


def network(*sizes):
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def config(algorithm, sparsity, steps, first_mask="random"):
    """ERK, with an update every 100 steps until 75% of the run. ``first_mask`` is that of Static, SET and RigL."""
    stop = steps * 3 // 4
    settings = {"algorithm": algorithm, "sparsity": sparsity, "distribution": "erk"}
    if algorithm in ("static", "set", "rigl"):
        settings["init_method"] = first_mask
    if algorithm != "static":
        settings["update"] = {"freq": 100, "stop": stop}
    if algorithm == "gmp":
        settings["sparsity"] = {"type": "polynomial", "init": 0, "final": sparsity, "stop": stop}
    if algorithm in ("set", "rigl"):
        settings["drop_fraction"] = {"type": "cosine", "init": 0.3, "half_period": stop}
    return settings


def shuffled(data, generator):
    order = torch.randperm(len(data[0]), generator=generator)
    return order[: len(order) // BATCH * BATCH].view(-1, BATCH)


def epoch(model, optimizer, scheduler, data, generator):
    train(model, optimizer, scheduler, data, shuffled(data, generator))


def train(model, optimizer, scheduler, data, batches):
    images, labels = data
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        scheduler.step()


@torch.no_grad()
def accuracy(model, data):
    return 100 * (model(data[0]).argmax(1) == data[1]).float().mean().item()
