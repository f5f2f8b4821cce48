"""32 networks of 64-32-10 on digits, as one function and as 32 loops: python -m tests.benchmarks.sweep"""

import copy
import time

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn.utils import prune

from regrow import pure
from tests.benchmarks.timing import head, medians, ms, row, start, times

MEMBERS, STEPS = 32, 200


def loops(model, batches, sparsities, rates):
    runs = []
    for sparsity, rate in zip(sparsities.tolist(), rates.tolist(), strict=True):
        member = copy.deepcopy(model)
        for layer in member[::2]:
            prune.random_unstructured(layer, "weight", sparsity)
        runs.append((member, torch.optim.Adagrad(member.parameters(), lr=rate)))

    def train():
        for member, optimizer in runs:
            for x, y in batches:
                optimizer.zero_grad()
                nn.functional.cross_entropy(member(x), y).backward()
                optimizer.step()

    return train


def sweep(model, batches, sparsities, rates, algorithm, compiled):
    recipe = pure.Recipe(pure.ADAGRAD, algorithm, init_method="random")
    params = {name: param.detach() for name, param in model.named_parameters()}

    def loss(params, x, y):
        return nn.functional.cross_entropy(functional_call(model, params, (x,)), y)

    def step(params, state, x, y, sparsity, lr):
        grads = grad(loss)(params, x, y)
        return pure.sparse_update(params, grads, state, recipe, sparsity=sparsity, update=lambda t: t % 100 == 0, lr=lr)

    init = vmap(lambda s, seed: pure.sparse_init(params, recipe, sparsity=s, seed=seed), out_dims=(0, pure.STATE_DIMS))
    steps = vmap(step, in_dims=(0, pure.STATE_DIMS, None, None, 0, 0), out_dims=(0, pure.STATE_DIMS))
    steps = torch.compile(steps, fullgraph=True) if compiled else steps
    run = init(sparsities, torch.arange(MEMBERS))

    def train(batches=batches):
        nonlocal run
        for x, y in batches:
            run = steps(*run, x, y, sparsities, rates)

    return train


if __name__ == "__main__":
    start()
    torch.compiler.config.force_disable_caches = True
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    batches = [(images[rows].float() / 16, labels[rows]) for rows in torch.randint(len(images), (STEPS, 64))]
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    shared = model, batches, torch.linspace(0.5, 0.98, MEMBERS).double(), torch.linspace(0.02, 0.2, MEMBERS).double()
    runs, compiling = {"32 loops, `prune` and `torch.optim`": loops(*shared)}, {}
    for title, algorithm in (("fixed masks", None), ("RigL", pure.RIGL)):
        runs[f"`vmap`, {title}"] = sweep(*shared, algorithm, compiled=False)
        name = f"`compile(vmap)`, {title}"
        runs[name], began = sweep(*shared, algorithm, compiled=True), time.perf_counter()
        runs[name](batches[:1])
        compiling[name] = f"{time.perf_counter() - began:.0f}"
    seconds = medians(runs, rounds=5)
    head("32 networks", "ms a step", "Speed-up", "Seconds to compile")
    for name, taken in seconds.items():
        row(name, ms(taken / STEPS), times(next(iter(seconds.values())) / taken), compiling.get(name, "-"))
