"""A ResNet on Fashion-MNIST with RigL at 90%, masked and with sparse layers: python -m tests.benchmarks.resnet_accuracy

Both runs start from the same weights and masks, and see the same batches. Every layer that can is converted, whether
or not it gains, and the head and the first convolution stay dense.
"""

import argparse
import time

import torch

from regrow.stateful import SGD, sparsify, to_sparse_layers
from regrow.stateful.training.models import resnet
from tests.benchmarks import fashion
from tests.benchmarks.timing import head, row, start

CHANNELS, EPOCHS = (16, 32, 64), 2


def run(sparse_layers, seed, train, test):
    torch.manual_seed(seed)
    steps = EPOCHS * (len(train[0]) // fashion.BATCH)
    model = resnet((1, 28, 28), 10, channels=CHANNELS, blocks=1).to(memory_format=torch.channels_last)
    config = {**fashion.config("rigl", 0.9, steps), "seed": seed, "exclude": ["stem.*", "head.*"]}
    converted = ()
    if sparse_layers:
        converted = to_sparse_layers(model, config, example=train[0][: fashion.BATCH], force=True).converted
    optimizer = sparsify(model, SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4), config)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    generator, began = torch.Generator().manual_seed(seed), time.perf_counter()
    for _ in range(EPOCHS):
        fashion.epoch(model, optimizer, scheduler, train, generator)
    seconds = time.perf_counter() - began
    scores = [fashion.accuracy(model.eval(), part) for part in zip(*(one.chunk(20) for one in test), strict=True)]
    return len(converted), sum(scores) / len(scores), seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--images", type=int, help="train on only so many, for a quick look")
    options = parser.parse_args()
    start()
    train, test = ([images.view(-1, 1, 28, 28), labels] for images, labels in fashion.load())
    train = [tensor[: options.images] for tensor in train]
    head("Run", "Sparse layers", "Test accuracy", "Seconds")
    for name, sparse_layers in (("masked", False), ("sparse layers", True)):
        count, accuracy, seconds = run(sparse_layers, options.seed, train, test)
        row(name, str(count), f"{accuracy:.2f}", f"{seconds:.0f}")
