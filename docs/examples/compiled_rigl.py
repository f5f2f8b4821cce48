"""A whole RigL training step as one compiled function, on scikit-learn's digits."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.func import functional_call, grad

from regrow.pure import ADAGRAD, RIGL, Recipe, cosine_schedule, is_freq_update_step, sparse_init, sparse_update

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images, (train, test) = images.float() / 16, torch.randperm(len(images)).split(1400)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
recipe = Recipe(ADAGRAD, RIGL, distribution="erk")


def loss(params, x, y):
    return nn.functional.cross_entropy(functional_call(model, params, (x,)), y)


@torch.compile(fullgraph=True)
def step(params, state, x, y):
    return sparse_update(
        params,
        grad(loss)(params, x, y),
        state,
        recipe,
        update=lambda t: is_freq_update_step(t, freq=50, stop=750),
        drop_fraction=lambda t: cosine_schedule(t, 0.3, half_period=750),
        lr=0.2,
    )


params, state = sparse_init({name: param.detach() for name, param in model.named_parameters()}, recipe, sparsity=0.9)
for batch in train[torch.randint(len(train), (1000, 64))]:
    params, state = step(params, state, images[batch], labels[batch])

model.load_state_dict(params)
accuracy = (model(images[test]).argmax(1) == labels[test]).float().mean()
kept = sum(int(mask.sum()) for mask in state["masks"].values())
print(f"test accuracy {accuracy:.1%} with {kept} weights, after {state['updates']} mask updates")
