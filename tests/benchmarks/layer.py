"""Sparse layers against the fastest dense, on one thread and two: python -m tests.benchmarks.layer [TABLE ...]

The tables are linear, row, convolution and compile.
"""

import copy
import os
import subprocess
import sys
import tempfile
from functools import partial

import torch
from torch import nn

from regrow.stateful import to_sparse_layers
from tests.benchmarks.peers import HAS_SPARSELAB, OneDnnLinear, portable, sparselab_linear
from tests.benchmarks.timing import fastest, head, medians, ms, on_threads, row, start, times

FORMATS = {"first": torch.contiguous_format, "last": torch.channels_last}
COLUMNS = ["Dense, ms", "Speed-up", "On two threads", "Two threads against one (dense)", "Portable", "SparseLab"]
FIRST_CALL = """
import time, torch
from regrow.stateful import SparseLinear
layer, x = SparseLinear.random(64, 64, 0.9), torch.randn({rows}, 64)
start = time.perf_counter()
layer(x)
print(time.perf_counter() - start)
"""


def passes(layer, x, up):
    x.grad = None
    layer.zero_grad()
    layer(x).backward(up)


def sparse(layer, x, sparsity):
    layer = copy.deepcopy(layer)
    assert to_sparse_layers(layer, sparsity, example=x, force=True).converted
    return layer


def compare(title, contenders, rounds=15, calls=1):
    """Each ratio is to the fastest dense form on as many threads. The last two columns are on one thread."""
    others = {"portable": portable(contenders[next(name for name in contenders if name.startswith("ours"))])}
    others |= {"SparseLab": contenders.pop("SparseLab")} if "SparseLab" in contenders else {}
    seconds = medians(on_threads(contenders) | on_threads(others, [1]), rounds)
    dense, ours = ([fastest(seconds, threads, name) for threads in (1, 2)] for name in ("dense", "ours"))
    rest = [times(dense[0] / seconds[1, name]) if name in others else "-" for name in ("portable", "SparseLab")]
    scaling = f"{times(ours[0] / ours[1])} ({times(dense[0] / dense[1])})"
    row(title, ms(dense[0] / calls), times(dense[0] / ours[0]), times(dense[1] / ours[1]), scaling, *rest)


def linear_layers(x, sparsity):
    dense = nn.Linear(768, 3072)
    layers = {"dense": dense, "dense, oneDNN": OneDnnLinear(768, 3072), "ours": sparse(dense, x, sparsity)}
    return layers | ({"SparseLab": sparselab_linear(768, 3072, sparsity)} if HAS_SPARSELAB else {})


def linear():
    head("768 → 3072, batch 512", *COLUMNS)
    x, up = torch.randn(512, 768, requires_grad=True), torch.randn(512, 3072)
    for sparsity in (0.8, 0.9, 0.95, 0.99):
        layers = linear_layers(x, sparsity)
        compare(f"{sparsity:.0%}", {name: partial(passes, layer, x, up) for name, layer in layers.items()})


@torch.no_grad()
def few_rows():
    def hundred(layer, x):
        for _ in range(100):
            layer(x)

    head("768 → 3072 at 90%, forward", *COLUMNS)
    for rows in (1, 4, 16):
        x = torch.randn(rows, 768)
        contenders = {name: partial(hundred, layer, x) for name, layer in linear_layers(x, 0.9).items()}
        compare(f"{rows} row{'s' * (rows > 1)}", contenders, rounds=7, calls=100)


def convolution():
    head("3 × 3 at 90%, batch 32", *COLUMNS)
    for channels, size in ((64, 32), (128, 16), (256, 8)):
        contenders = {}
        for name, form in FORMATS.items():
            x, up = (torch.randn(32, channels, size, size).contiguous(memory_format=form) for _ in range(2))
            dense = nn.Conv2d(channels, channels, 3, padding=1, bias=False).to(memory_format=form)
            for kind, layer in (("dense", dense), ("ours", sparse(dense, x, 0.9))):
                contenders[f"{kind}, channels {name}"] = partial(passes, layer, x.requires_grad_(), up)
        compare(f"{channels} channels of {size} × {size}", contenders, rounds=9)


def first_call():
    head("First call", "Seconds with an empty cache", "Afterwards")
    for title, rows in (("A batch, or a convolution", 64), ("One row", 1)):
        with tempfile.TemporaryDirectory() as cache:
            command, settings = [sys.executable, "-c", FIRST_CALL.format(rows=rows)], {"NUMBA_CACHE_DIR": cache}
            runs = [subprocess.check_output(command, env=os.environ | settings) for _ in range(2)]
        row(title, *(f"{float(seconds):.1f}" for seconds in runs))


TABLES = {"linear": linear, "row": few_rows, "convolution": convolution, "compile": first_call}

if __name__ == "__main__":
    start()
    for table in sys.argv[1:] or TABLES:
        TABLES[table]()
