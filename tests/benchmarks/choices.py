"""Hold the cost model of ``to_sparse_layers`` against the clock, and fit it anew: python -m tests.benchmarks.choices"""

import math
import random
from functools import partial

import numpy as np
import torch
from scipy.optimize import nnls
from torch import nn

from regrow.pure.kernels.cost import Terms, Use, is_faster_than_dense, terms_of
from tests.benchmarks.layer import FORMATS, passes, sparse
from tests.benchmarks.peers import OneDnnLinear, portable
from tests.benchmarks.timing import head, medians, row, start, times

LAYERS, MOST_PRODUCTS = 240, 4e8


def draw(choice):
    """Dense forms of one layer, each with an input."""
    if choice([True, False]):
        inputs, outputs = choice([32, 64, 128, 300, 784, 2048]), choice([10, 64, 128, 256, 1024, 2048])
        x = torch.randn(choice([1, 8, 32, 128, 512, 2048]), inputs)
        return [(kind(inputs, outputs), x) for kind in (nn.Linear, OneDnnLinear)]
    inputs, outputs, kernel = choice([3, 16, 32, 64, 128, 256]), choice([16, 32, 64, 128, 256]), choice([1, 3, 3])
    kernel = 3 if inputs == 3 else kernel  # oneDNN crashes on a strided 1 × 1 kernel over so few channels, if last
    stride, size = choice([1, 1, 2]), choice([4, 7, 14, 32, 56])
    x = torch.randn(choice([1, 8, 32, 128]), inputs, size, size)
    layers = [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2).to(memory_format=one) for one in FORMATS.values()]
    return [(layer, x.contiguous(memory_format=one)) for layer, one in zip(layers, FORMATS.values(), strict=True)]


def measure():
    choice, found = random.Random(0).choice, []
    while len(found) < LAYERS:
        forms = draw(choice)
        layer, x = forms[0]
        size, shape = layer.weight.numel(), layer(x[:1]).shape
        use = Use(tuple(x.shape), (len(x), *shape[1:]))
        if terms_of(size, size, use).products > MOST_PRODUCTS or x.numel() > 4e6 or math.prod(use.output) > 4e6:
            continue
        forms.append((sparse(layer, x, choice([0.5, 0.7, 0.8, 0.9, 0.95, 0.99])), x))
        runs = [partial(passes, one, x.requires_grad_(), torch.randn_like(one(x))) for one, x in forms]
        *dense, compiled, plain = medians(dict(enumerate([*runs, portable(runs[-1])])), rounds=3).values()
        seconds = {"dense": min(dense), "compiled": compiled, "portable": plain}
        found.append((size, len(forms[-1][0].values), use, seconds))
    return found


def fit(found, kernels):
    """The prices with the least relative error."""
    rows = [
        np.array(terms_of(size, size if kernels == "dense" else kept, use)) / (seconds[kernels] * 1e9)
        for size, kept, use, seconds in found
    ]
    return nnls(np.array(rows), np.ones(len(rows)))[0]


if __name__ == "__main__":
    start()
    found = measure()
    head("Kernels", "Converted", "Chosen right, or within a fifth", "Worst conversion", "Greatest gain missed")
    for kernels, decide in (("compiled", is_faster_than_dense), ("portable", portable(is_faster_than_dense))):
        gains = {True: [], False: []}
        for size, kept, use, seconds in found:
            gains[decide(size, kept, [use])].append(seconds["dense"] / seconds[kernels])
        right = sum(gain > 1 / 1.2 for gain in gains[True]) + sum(gain < 1.2 for gain in gains[False])
        row(kernels, len(gains[True]), f"{right} of {LAYERS}", times(min(gains[True])), times(max(gains[False])))
    head("Nanoseconds", *Terms._fields)
    for kernels in ("dense", "compiled", "portable"):
        row(kernels, *(f"{price:.2g}" for price in fit(found, kernels)))
