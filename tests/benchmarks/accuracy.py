"""Test accuracy of 784-300-100-10 on Fashion-MNIST, the mean of three seeds: python -m tests.benchmarks.accuracy"""

import statistics
from functools import partial

import torch

from regrow.stateful import SGD, sparsify
from tests.benchmarks import fashion
from tests.benchmarks.timing import head, row, start

EPOCHS = 10
ALGORITHMS = ("static", "set", "rigl", "gmp")


def run(config_for, seed, train, test):
    """``config_for(steps)`` is the sparsity config, or ``None`` for a dense run."""
    torch.manual_seed(seed)
    steps = EPOCHS * (len(train[0]) // fashion.BATCH)
    model = fashion.network(784, 300, 100, 10)
    optimizer = SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
    if config_for:
        optimizer = sparsify(model, optimizer, config_for(steps))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(EPOCHS):
        fashion.epoch(model, optimizer, scheduler, train, generator)
    return fashion.accuracy(model, test)


if __name__ == "__main__":
    start()
    data = fashion.load()

    def mean(algorithm, sparsity, first_mask=None):
        config_for = algorithm and partial(fashion.config, algorithm, sparsity, first_mask=first_mask)
        return f"{statistics.mean(run(config_for, seed, *data) for seed in range(3)):.2f}"

    print("Dense:", mean(None, 0))
    head("Sparsity", "First mask", "Static", "SET", "RigL", "GMP")
    for sparsity in (0.9, 0.98):
        row(f"{sparsity:.0%}", "default", *(mean(algorithm, sparsity) for algorithm in ALGORITHMS))
        row(f"{sparsity:.0%}", "random", *(mean(algorithm, sparsity, "random") for algorithm in ALGORITHMS[:3]), "")
