"""One call of every public pure function, with a tensor for each argument that may be one.

``CALLS[name](draw)`` gives a function of tensors alone, and those tensors.
"""

import inspect
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map

from regrow import pure

PATTERNS = [pure.NOfM(2, 4), pure.Blocks(2, 2), pure.Channels(), pure.OutputGroups(), pure.InputGroups(2)]
PATTERNS += [pure.Unstructured(), pure.Transposed(pure.NOfM(2, 4))]
PATTERNS += [pure.OnAxes(pure.OutputGroups(), pure.Axes(outputs=1, inputs=0, groups=2))]
SHAPERS = [pure.ScoreFlattener(), pure.OutputGroupScoreShaper(2), pure.InputGroupScoreShaper(4)]
HYPERPARAMETERS = {
    "sgd": (("lr", "momentum", "dampening", "weight_decay"), {"nesterov": True}),
    "adagrad": (("lr", "lr_decay", "weight_decay", "eps"), {"maximize": True}),
    "adam": (("lr", "betas", "eps", "weight_decay"), {"amsgrad": True}),
    "adamw": (("lr", "betas", "eps", "weight_decay"), {}),
    "rmsprop": (("lr", "alpha", "eps", "weight_decay", "momentum"), {"centered": True}),
    "lamb": (("lr", "betas", "eps", "weight_decay"), {}),
    "lion": (("lr", "betas", "weight_decay"), {}),
    "nadam": (("lr", "betas", "eps", "weight_decay", "momentum_decay"), {"decoupled_weight_decay": True}),
    "radam": (("lr", "betas", "eps", "weight_decay"), {"maximize": True}),
    "adamax": (("lr", "betas", "eps", "weight_decay"), {}),
    "adadelta": (("lr", "rho", "eps", "weight_decay"), {}),
    "asgd": (("lr", "lambd", "alpha", "t0", "weight_decay"), {}),
    "rprop": (("lr", "etas", "step_sizes"), {"maximize": True}),
    "adafactor": (("lr", "beta2_decay", "eps", "d", "weight_decay"), {}),
    "muon": (("lr", "weight_decay", "momentum", "ns_coefficients", "eps"), {"ns_steps": 2}),
}
# The hyperparameters that are not one fraction, by their key or by their rule and key.
DRAWN_OTHERWISE = {
    "betas": lambda d: tuple(d.fractions(2)),
    "etas": lambda d: (d.fraction(), 1 + d.fraction()),
    "step_sizes": lambda d: (d.fraction() / 2, 0.5 + d.fraction()),
    "beta2_decay": lambda d: -d.fraction(),
    "ns_coefficients": lambda d: (1 + d.fraction(), -d.fraction(), d.fraction() / 4),
    ("adafactor", "eps"): lambda d: tuple(d.fractions(2)),
}
NOT_VMAPPED = {"sparse_conv2d", "sparse_linear"}


class Draw:
    """Arguments from one seed."""

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def weight(self, *shape):
        return torch.randn(shape or (4, 8), generator=self.generator)

    def score(self):
        """With ties and NaN."""
        score = self.weight().round(decimals=1)
        return score.masked_fill(score == 0.5, torch.nan)

    def mask(self):
        return self.weight() > 0

    def fraction(self):
        return 0.05 + 0.9 * torch.rand((), generator=self.generator, dtype=torch.float64)

    def fractions(self, count):
        return [self.fraction() for _ in range(count)]

    def whole(self, low=1, high=9):
        return torch.randint(low, high, (), generator=self.generator)

    def positions(self):
        return torch.randperm(32, generator=self.generator)[:9].sort().values


def _rule_calls(name):
    numbers, flags = HYPERPARAMETERS[name]
    init, update = getattr(pure, f"{name}_init"), getattr(pure, f"{name}_update")
    options = getattr(pure, name.upper()).for_init(flags)

    def call(param, grad, state, hyperparameters):
        param, state = update(param, grad, state, **hyperparameters, **flags)
        return param.bfloat16() if name == "muon" else param, state  # the precision of its direction

    def update_call(draw):
        ways = {key: DRAWN_OTHERWISE.get((name, key), DRAWN_OTHERWISE.get(key, Draw.fraction)) for key in numbers}
        hyperparameters = {key: way(draw) for key, way in ways.items()}
        param, state = update(draw.weight(), draw.weight(), init(draw.weight(), **options), **hyperparameters, **flags)
        if name == "radam":  # so that some members are past the steps without a second moment, and others are not
            state["step"] += draw.whole()
        return call, (param, draw.weight(), state, hyperparameters)

    def init_call(draw):
        takes_a_number = name in ("sgd", "adagrad", "rmsprop", "asgd", "rprop")
        return init, (draw.weight(), *([draw.fraction()] if takes_a_number else []))

    return {f"{name}_init": init_call, f"{name}_update": update_call}


def _params(draw):
    return {"a": draw.weight(), "b": draw.weight(4, 4), "bias": draw.weight(4)}


def _sparse_init(draw):
    recipes = [
        pure.Recipe(pure.ADAGRAD, pure.RIGL, "erk", init_method="random"),
        pure.Recipe(pure.SGD, pure.GMP, "global", pure.Channels()),
        pure.Recipe(pure.LION, init_method="checkerboard"),
        RECIPES["movement"],
    ]

    def call(params, sparsity, seed):
        return [pure.sparse_init(params, recipe, sparsity=sparsity, seed=seed) for recipe in recipes]

    return call, (_params(draw), draw.fraction(), draw.whole())


def _by_moment(layer):
    return layer.moments["exp_avg"].abs()


def _sparser_where_smaller(weights, sparsity):
    return {name: sparsity / (1 + weights[name].abs().mean()) for name in weights}


RECIPES = {
    "ste": pure.Recipe(pure.ADAM, pure.STE, "lamp", decay=0.1, max_sparsity=0.97),
    "movement": pure.Recipe(pure.SGD, pure.MOVEMENT, {"b": lambda step: 0.5 - 0.5 / (step + 1)}),
    "granet": pure.Recipe(pure.SGD, pure.GRANET, "global"),
    "acdc": pure.Recipe(pure.SGD, pure.ACDC, total_steps=20),
    "moments": pure.Recipe(pure.ADAM, pure.Algorithm(_by_moment, pure.random_score), _sparser_where_smaller),
}


def _sparse_update(draw, recipe=None):
    recipe = recipe or pure.Recipe(pure.ADAM, pure.SET, "global")
    params, state = pure.sparse_init(_params(draw), recipe, sparsity=draw.fraction(), seed=draw.whole())

    def call(params, grads, state, freq, sparsity, drop_fraction, lr):
        return pure.sparse_update(
            params,
            grads,
            state,
            recipe,
            update=None if recipe.total_steps else lambda step: pure.is_freq_update_step(step, freq),
            sparsity=sparsity,
            drop_fraction=drop_fraction,
            lr=lr,
        )

    return call, (params, _params(draw), {**state, "step": draw.whole()}, draw.whole(1, 3), *draw.fractions(3))


def _score(function):
    def call(weight, grad, seed, step, movement):
        return function(pure.ScoreInput(weight, grad, seed, step, "layer", state={"movement": movement}))

    return lambda draw: (call, (draw.weight(), draw.weight(), draw.whole(), draw.whole(), draw.weight()))


def _solver(function, pattern):
    def call(weight, statistics, sparsity):
        return function(weight, statistics, None if pattern.sparsity else sparsity, pattern)

    return lambda draw: (call, (draw.weight(), pure.input_statistics(draw.weight(12, 8)), draw.fraction()))


def _guided(draw):
    def call(weight, x, dense, gradients, sparsity):
        e = (dense - x) @ weight.T
        statistics = pure.GuidedStatistics(x.T @ x, e.T @ x, x[18:].T @ x[18:], e[18:].T @ x[18:], gradients)
        return pure.prune_guided(weight, statistics, sparsity)

    weight, x = draw.weight(), draw.weight(24, 8)
    return call, (weight, x, x + 0.3 * draw.weight(24, 8), draw.weight(len(weight)).square(), draw.fraction())


CALLS = {
    **{key: call for name in HYPERPARAMETERS for key, call in _rule_calls(name).items()},
    "apply_mask": lambda d: (pure.apply_mask, (d.score(), d.mask())),
    "rescale_kept": lambda d: (pure.rescale_kept, (d.weight(), d.mask())),
    "mask_churn": lambda d: (pure.mask_churn, (d.mask(), d.mask())),
    "erk_budget": lambda d: (
        lambda s: pure.erk_budget({"a": (30, 78), "b": (10, 30), "c": (2, 10)}, s),
        [d.fraction()],
    ),
    "make_mask_topk_sparsity": lambda d: (
        lambda score, s: [pure.make_mask_topk_sparsity(score, s, shaper) for shaper in SHAPERS],
        (d.score(), d.fraction()),
    ),
    "make_mask_drop_minimum": lambda d: (
        lambda *args: pure.make_mask_drop_minimum(*args, SHAPERS[2]),
        (d.score(), d.mask(), d.fraction()),
    ),
    "make_mask_grow_maximum": lambda d: (pure.make_mask_grow_maximum, (d.score(), d.mask(), d.fraction(), d.whole())),
    "make_mask_n_of_m": lambda d: (lambda score, n: pure.make_mask_n_of_m(score, n, 4), (d.score(), d.whole(0, 5))),
    "make_mask_random": lambda d: (pure.make_mask_random, (d.weight(), d.fraction(), d.whole())),
    "make_mask_gmp": lambda d: (
        lambda weight, s: [pure.make_mask_gmp(weight, s, pattern=pattern) for pattern in PATTERNS],
        (d.score(), d.fraction()),
    ),
    "make_mask_set": lambda d: (pure.make_mask_set, (d.score(), d.mask(), *d.fractions(2), d.whole(), d.whole())),
    "make_mask_rigl": lambda d: (pure.make_mask_rigl, (d.score(), d.weight(), d.mask(), *d.fractions(2))),
    "input_statistics": lambda d: (
        lambda x: (pure.input_statistics(x), pure.input_statistics(x, 2, diagonal=True)),
        [d.weight()],
    ),
    "convolution_inputs": lambda d: (lambda x: pure.convolution_inputs(x, (2, 3), 2, 1), [d.weight(2, 2, 4, 5)]),
    "prune_wanda": _solver(pure.prune_wanda, pure.Unstructured()),
    "prune_sparsegpt": _solver(pure.prune_sparsegpt, pure.NOfM(2, 4)),
    "prune_admm": _solver(pure.prune_admm, pure.Blocks(2, 2)),
    "prune_guided": _guided,
    "magnitude_score": _score(pure.magnitude_score),
    "gradient_score": _score(pure.gradient_score),
    "random_score": _score(pure.random_score),
    "movement_score": _score(pure.movement_score),
    "track_movement": _score(pure.track_movement),
    "is_acdc_dense_step": lambda d: (pure.is_acdc_dense_step, (d.whole(), d.whole(5, 40))),
    "constant_schedule": lambda d: (pure.constant_schedule, (d.whole(), d.fraction())),
    "linear_schedule": lambda d: (pure.linear_schedule, (d.whole(), *d.fractions(2))),
    "exp_schedule": lambda d: (pure.exp_schedule, (d.whole(), *d.fractions(3))),
    "power_schedule": lambda d: (pure.power_schedule, (d.whole(), *d.fractions(2))),
    "inverse_sqrt_schedule": lambda d: (pure.inverse_sqrt_schedule, (d.whole(), d.fraction(), d.whole())),
    "cosine_schedule": lambda d: (pure.cosine_schedule, (d.whole(), d.fraction(), d.whole(), d.fraction())),
    "polynomial_schedule": lambda d: (
        pure.polynomial_schedule,
        (d.whole(), *d.fractions(2), d.whole(5, 9), d.whole(0, 4), d.whole()),
    ),
    "cycling_schedule": lambda d: (pure.cycling_schedule, (d.whole(), d.fractions(3))),
    "sequential_schedule": lambda d: (
        lambda step, slope, at: pure.sequential_schedule(step, [lambda t: slope * t, lambda t: t + 1], [at]),
        (d.whole(), d.fraction(), d.whole()),
    ),
    "is_freq_update_step": lambda d: (pure.is_freq_update_step, (d.whole(), d.whole(1, 3), d.whole(0, 3), d.whole())),
    "is_gmp_update_step": lambda d: (pure.is_gmp_update_step, (d.whole(), d.whole(1, 3), d.whole(0, 3), d.whole())),
    "is_list_update_step": lambda d: (
        lambda step, steps: (pure.is_list_update_step(step, steps), pure.is_list_update_step(step, [1, 2, 3, 4])),
        (d.whole(), torch.stack([d.whole() for _ in range(4)])),
    ),
    "sparse_init": _sparse_init,
    "sparse_update": _sparse_update,
    **{f"sparse_update {name}": partial(_sparse_update, recipe=recipe) for name, recipe in RECIPES.items()},
    "sparse_layout": lambda d: (lambda positions: pure.sparse_layout(positions, 4, 8), [d.positions()]),
    "sparse_conv2d": lambda d: (
        lambda x, values, layout, bias: pure.sparse_conv2d(x, values, layout, 2, bias, (2, 1), 1),
        (d.weight(2, 2, 5, 4), d.weight(9), pure.sparse_layout(d.positions(), 4, 8), d.weight(4)),
    ),
    "sparse_linear": lambda d: (
        pure.sparse_linear,
        (d.weight(2, 3, 8), d.weight(9), pure.sparse_layout(d.positions(), 4, 8), d.weight(4)),
    ),
}
FUNCTIONS = [name for name in pure.__all__ if inspect.isfunction(getattr(pure, name))]
FUNCTIONS += [f"sparse_update {name}" for name in RECIPES]


def members(name, seeds):
    """The function, the arguments of each member, and those stacked."""
    calls = [CALLS[name](Draw(seed)) for seed in seeds]
    arguments = [tuple(arguments) for _, arguments in calls]
    return calls[0][0], arguments, stack(arguments)


def stack(trees):
    return tree_map(lambda *leaves: torch.stack(leaves), *trees)


def assert_agree(actual, expected):
    """Masks and counts exactly, floats to rounding."""
    for one, other in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        rtol, atol = (2e-2, 1e-2) if getattr(other, "dtype", None) == torch.bfloat16 else (2e-5, 2e-6)
        torch.testing.assert_close(one, other, equal_nan=True, rtol=rtol, atol=atol)
