"""Train 32 networks at once, over sparsity, learning rate and seed, and draw accuracy against sparsity."""

import argparse
import itertools

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn
from torch.func import functional_call, grad, vmap

from regrow.pure import ADAGRAD, RIGL, STATE_DIMS, Recipe, is_freq_update_step, sparse_init, sparse_update

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("picture", nargs="?", default="sweep.png")
picture = parser.parse_args().picture

SPARSITIES, RATES, SEEDS = [0.0, 0.5, 0.7, 0.8, 0.9, 0.93, 0.96, 0.98], [0.05, 0.3], [0, 1]
# float64, because a float32 0.9 is not the number 0.9, and may keep one weight more.
sparsities, rates, seeds = torch.tensor(list(itertools.product(SPARSITIES, RATES, SEEDS)), dtype=torch.float64).T

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images, (train, test) = images.float() / 16, torch.randperm(len(images)).split(1400)
model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
# All members start from the same weights, so random first masks are what makes their seeds differ.
recipe = Recipe(ADAGRAD, RIGL, distribution="erk", init_method="random")


def init(sparsity, seed):
    params = {name: param.detach() for name, param in model.named_parameters()}
    return sparse_init(params, recipe, sparsity=sparsity, seed=seed)


def loss(params, x, y):
    return nn.functional.cross_entropy(functional_call(model, params, (x,)), y)


def step(params, state, x, y, lr):
    grads = grad(loss)(params, x, y)
    return sparse_update(params, grads, state, recipe, update=lambda t: is_freq_update_step(t, 100, stop=750), lr=lr)


def accuracy(params):
    return (functional_call(model, params, (images[test],)).argmax(1) == labels[test]).float().mean()


params, state = vmap(init, out_dims=(0, STATE_DIMS))(sparsities, seeds.long())
steps = torch.compile(vmap(step, (0, STATE_DIMS, None, None, 0), (0, STATE_DIMS)), fullgraph=True)
for batch in train[torch.randint(len(train), (1000, 64))]:
    params, state = steps(params, state, images[batch], labels[batch], rates)
results = 100 * vmap(accuracy)(params).reshape(len(SPARSITIES), len(RATES), len(SEEDS))

figure = Figure(layout="constrained")
axes = figure.subplots()
ticks = [f"{sparsity:.0%}" for sparsity in SPARSITIES]
for rate, result in zip(RATES, results.unbind(1), strict=True):
    axes.plot(ticks, result.mean(1), "o-", label=f"learning rate {rate}")
    axes.fill_between(ticks, result.amin(1), result.amax(1), alpha=0.2)
axes.set(xlabel="sparsity", ylabel="test accuracy, %", title="RigL on digits: mean and range of two seeds")
axes.legend()
figure.savefig(picture)
for tick, result in zip(ticks, results, strict=True):
    print(f"{tick:>3} sparse: {result.mean(1).max():.1f}% at the better rate")
