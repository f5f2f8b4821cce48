"""``max_sparsity`` caps each layer and keeps the total exact, and changes nothing where no layer reaches it."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from property_tests.strategies import ALGORITHMS, best, rounded, seeds
from regrow import pure

shapes = st.lists(st.tuples(st.integers(1, 12), st.integers(1, 30)), min_size=1, max_size=4)


def layers_of(shapes, seed):
    """Weights and gradients whose sizes differ widely from layer to layer."""
    torch.manual_seed(seed)
    return [{str(n): torch.randn(shape) * 10 ** torch.randn(()) for n, shape in enumerate(shapes)} for _ in range(2)]


def fewest(weight, cap):
    return next(kept for kept in range(weight.numel() + 1) if 1 - kept / weight.numel() <= cap + 1e-12)


@settings(max_examples=settings().max_examples * 3)
@given(
    shapes,
    seeds,
    st.sampled_from(["erk", "global", "lamp"]),
    st.sampled_from(["gmp", "set", "rigl", "ste", "movement", "granet"]),
    st.data(),
)
def test_no_layer_passes_the_cap_and_the_total_is_exact(shapes, seed, distribution, algorithm, data):
    weights, grads = layers_of(shapes, seed)
    cap = data.draw(st.integers(30, 99)) / 100
    sparsities = [cap * data.draw(st.integers(50, 100)) / 100 for _ in range(3)]
    size, least = sum(map(torch.numel, weights.values())), {name: fewest(one, cap) for name, one in weights.items()}
    recipe = pure.Recipe(pure.SGD, ALGORITHMS[algorithm], distribution, None, "topk", list(weights), cap)
    adopted = {name: torch.rand(one.shape) < torch.rand(()) for name, one in weights.items()}
    for mask in adopted.values():
        mask[0, 0] = True
    params, state = pure.sparse_init(
        weights, recipe, sparsity=sparsities[0], masks=data.draw(st.sampled_from([None, adopted]))
    )
    for sparsity in sparsities:
        params, state = pure.sparse_update(params, grads, state, recipe, sparsity=sparsity, update=True)
        kept = {name: int(mask.sum()) for name, mask in state["masks"].items()}
        assert all(kept[name] >= least[name] for name in kept)
        assert sum(kept.values()) == max(size - rounded(sparsity, size), sum(least.values()))


@given(shapes, seeds, st.floats(0.3, 0.9))
def test_under_a_global_budget_each_layer_keeps_its_best_and_the_rest_compete(shapes, seed, sparsity):
    weights, cap = layers_of(shapes, seed)[0], (1 + sparsity) / 2
    scores = torch.cat([weight.abs().flatten() for weight in weights.values()])
    own = torch.cat([best(weight.abs(), fewest(weight, cap)).flatten() for weight in weights.values()])
    expected = own | best(scores, len(scores) - rounded(sparsity, len(scores)) - int(own.sum()), ~own)
    recipe = pure.Recipe(pure.SGD, pure.GMP, "global", max_sparsity=cap)
    masks = pure.sparse_init(weights, recipe, sparsity=sparsity)[1]["masks"]
    assert torch.equal(torch.cat([mask.flatten() for mask in masks.values()]), expected)


@given(shapes, seeds, st.sampled_from(["erk", "global"]), st.sampled_from(["gmp", "set", "rigl"]), st.floats(0.1, 0.9))
def test_a_cap_of_one_changes_no_count(shapes, seed, distribution, algorithm, sparsity):
    weights, grads = layers_of(shapes, seed)

    def masks(cap):
        recipe = pure.Recipe(pure.SGD, ALGORITHMS[algorithm], distribution, names=list(weights), max_sparsity=cap)
        params, state = pure.sparse_init(weights, recipe, sparsity=sparsity)
        return pure.sparse_update(params, grads, state, recipe, sparsity=sparsity + 0.05, update=True)[1]["masks"]

    if distribution == "global":  # the cap takes the place of each layer's floor, so only the total is the same
        assert sum(map(torch.sum, masks(1.0).values())) == sum(map(torch.sum, masks(None).values()))
    else:  # equal remainders may be rounded either way
        assert all(abs(one.sum() - masks(None)[name].sum()) <= 1 for name, one in masks(1.0).items())
