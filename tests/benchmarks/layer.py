"""``SparseLinear``, forward and backward, against its peers: python -m tests.benchmarks.layer [--choices]

SparseLab joins in if it is installed: pip install --no-deps sparselab==0.2.2
"""

import copy
import importlib.util
import sys
from functools import partial

import torch
from torch import nn

from regrow.stateful import to_sparse_layers
from tests.benchmarks.timing import head, medians, ms, row, start, times

KEPT_ALIVE = []  # SparseLab caches transposes by id(), and would take a new layer for one that has gone


def passes(layer, x, up):
    x.grad = None
    layer.zero_grad()
    layer(x).backward(up)


def onednn_passes(layer, x, up):
    x = x.detach().to_mkldnn().requires_grad_()
    layer.zero_grad()
    layer(x).to_dense().backward(up)


def compare(inputs, outputs, batch, sparsity, peers=False):
    dense = nn.Linear(inputs, outputs)
    ours = copy.deepcopy(dense)
    to_sparse_layers(ours, sparsity, force=True)
    x, up = torch.randn(batch, inputs, requires_grad=True), torch.randn(batch, outputs)
    functions = {"dense": partial(passes, dense, x, up), "ours": partial(passes, ours, x, up)}
    if peers and torch.backends.mkldnn.is_available():
        functions["oneDNN"] = partial(onednn_passes, dense, x, up)
    if peers and importlib.util.find_spec("sparselab"):
        import sparselab

        KEPT_ALIVE.append(sparselab.SparseLinear(inputs, outputs, sparsity=sparsity))
        functions["SparseLab"] = partial(passes, KEPT_ALIVE[-1], x, up)
    return medians(functions)


def against_peers():
    head("768 → 3072, batch 512", "`nn.Linear`, ms", "regrow, ms", "over `nn.Linear`", "over oneDNN", "over SparseLab")
    for sparsity in (0.8, 0.9, 0.95, 0.99):
        seconds = compare(768, 3072, 512, sparsity, peers=True)
        ratios = [
            times(seconds[key] / seconds["ours"]) if key in seconds else "-" for key in ("dense", "oneDNN", "SparseLab")
        ]
        row(f"{sparsity:.0%}", ms(seconds["dense"]), ms(seconds["ours"]), *ratios)


def choices():
    """Hold the conversion's cost model against the clock; a star marks what it converts."""
    sparsities = (0.5, 0.7, 0.8, 0.9, 0.98)
    head("Layer, batch", *(f"{sparsity:.0%}" for sparsity in sparsities))
    for inputs, outputs in [(64, 256), (300, 100), (2048, 10), (256, 256), (784, 300), (1024, 1024), (2048, 2048)]:
        for batch in (8, 128, 1024):
            cells = []
            for sparsity in sparsities:
                seconds = compare(inputs, outputs, batch, sparsity)
                chosen = to_sparse_layers(nn.Linear(inputs, outputs), sparsity, batch_size=batch).converted
                cells.append(times(seconds["dense"] / seconds["ours"]) + "*" * len(chosen))
            row(f"{inputs} → {outputs}, {batch}", *cells)


if __name__ == "__main__":
    start()
    choices() if "--choices" in sys.argv else against_peers()
