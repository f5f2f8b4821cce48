"""What the laws draw from, and their oracle."""

import math
from itertools import product
from typing import NamedTuple

import torch
from hypothesis import settings
from hypothesis import strategies as st

from regrow import pure, stateful

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.float8_e5m2]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0]
OURS = ["SGD", "Adagrad", "Adam", "AdamW", "RMSprop", "Lamb", "Lion"]
OURS += ["NAdam", "RAdam", "Adamax", "Adadelta", "ASGD", "Rprop", "Adafactor", "Muon"]
MIXING = ("Lamb", "Adafactor", "Muon")  # they read across entries, so packed state is refused, or rounds otherwise
THEIRS = [
    cls
    for cls in vars(torch.optim).values()
    if isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)
    if cls not in (torch.optim.Optimizer, torch.optim.SparseAdam)
]
OPTIMIZERS = {**{name: getattr(stateful, name) for name in OURS}, **{f"torch.{cls.__name__}": cls for cls in THEIRS}}
FIRST_ALGORITHMS = {"static": None, "gmp": pure.GMP, "set": pure.SET, "rigl": pure.RIGL}
LATER_ALGORITHMS = {"ste": pure.STE, "movement": pure.MOVEMENT, "granet": pure.GRANET, "acdc": pure.ACDC}
ALGORITHMS = FIRST_ALGORITHMS | LATER_ALGORITHMS
LATENT = ("ste", "movement")
PATTERNS = {
    "unstructured": pure.Unstructured(),
    "2:4": pure.NOfM(2, 4),
    "blocks": pure.Blocks(2, 4),
    "channels": pure.Channels(),
    "fan-in": pure.OutputGroups(),
    "input groups": pure.InputGroups(2),
}


def combinations(*axes, one_in):
    """Every combination under the profile ``thorough``. Otherwise a diagonal slice, which rotates through each axis."""
    one_in = 1 if settings.get_current_profile_name() == "thorough" else one_in
    numbered = (zip(*entry, strict=True) for entry in product(*map(enumerate, axes)))
    return [values for indices, values in numbered if sum(indices) % one_in == 0]


seeds = st.integers(0, 2**31)
fractions = st.floats(0, 1) | st.sampled_from([0.1, 0.5, 0.9, 0.99])
# Each shape reaches another way of selecting: pairs, a threshold, a bracket.
shapes = st.lists(st.integers(0, 6), max_size=4) | st.sampled_from([[4, 250], [600, 4], [2, 40_000], [300, 301]])


class Case(NamedTuple):
    score: torch.Tensor
    mask: torch.Tensor


@st.composite
def scores_with_masks(draw, shapes=shapes):
    """Scores with ties, NaN and infinities, in any float dtype and memory layout."""
    shape, generator = draw(shapes), torch.Generator().manual_seed(draw(seeds))
    score = torch.randn(shape, generator=generator, dtype=torch.float64)
    if draw(st.booleans()):
        score = score.round(decimals=draw(st.integers(0, 2)))
    for value in draw(st.lists(st.sampled_from(SPECIAL), max_size=3)):
        score[torch.rand(shape, generator=generator) < draw(fractions)] = value
    score = score.to(draw(st.sampled_from(FLOATS)))
    order = draw(st.permutations(range(len(shape))))
    score = score.permute(order).contiguous().permute([order.index(dim) for dim in range(len(shape))])
    return Case(score, torch.rand(shape, generator=generator) < draw(fractions))


@st.composite
def grouped_cases(draw):
    """A case, and a number of output groups that divides it."""
    case = draw(scores_with_masks(shapes.filter(lambda shape: shape and shape[0])))
    rows = len(case.score)
    return case, draw(st.sampled_from([groups for groups in (1, 2, 3, rows) if rows % groups == 0]))


def rounded(fraction, total):
    return math.floor(fraction * total + 0.5)


def best(score, count, among=None):
    """The oracle: stable sorts by value, by NaN, and by whether an entry competes."""
    values = score.double().flatten()
    among = torch.ones_like(values, dtype=torch.bool) if among is None else among.flatten()
    order = torch.argsort(-values.masked_fill(values.isnan(), 0) + 0.0, stable=True)
    for last in (values.isnan(), ~among):
        order = order[torch.argsort(last[order].int(), stable=True)]
    mask = torch.zeros_like(among)
    mask[order[: max(count, 0)]] = True
    return (mask & among).reshape(score.shape)


def halved_in_the_last_layer(weights, sparsity):
    return {name: sparsity / 2 if len(weights[name]) == 4 else sparsity for name in weights}


@st.composite
def configs(draw, algorithm, pattern, constant=False):
    """A sparsity config in which the masks change every few steps. With ``constant``, no layer's count does."""
    config = {"algorithm": algorithm, "pattern": PATTERNS[pattern], "seed": draw(seeds)}
    final = 0.5 if pattern == "2:4" else draw(st.floats(0.2, 0.9))
    ramp = {"type": "polynomial", "init": final / 2, "final": final, "stop": 4}
    changing = [ramp] if algorithm in ("gmp", "ste", "movement", "granet") else []
    if pattern != "2:4":
        changing += [ramp, [final, final / 2]] if algorithm != "static" else []
        budgets = ["uniform", "erk", {"*0.weight": 0.25}]
        if not constant:
            budgets += ["global"] * 2 if pattern in ("unstructured", "blocks", "channels") else []
            budgets += ["lamp", halved_in_the_last_layer]
        config["distribution"] = draw(st.sampled_from(budgets))
    config["sparsity"] = final if constant else draw(st.sampled_from([*changing, final]))
    config["init_method"] = draw(st.sampled_from(["random", "topk", "checkerboard"]))
    if algorithm == "acdc":
        config["total_steps"] = draw(st.sampled_from([7, 20, 30]))
    elif algorithm != "static":
        config["update"] = {"freq": draw(st.integers(1, 3)), **draw(st.sampled_from([{}, {"stop": 5}]))}
        if algorithm in ("set", "rigl") and config["sparsity"] == ramp and config["update"]["freq"] == 3:
            config["update"].pop("stop", None)  # they would stop before the ramp does
    if algorithm in ("ste", "movement"):
        config["decay"] = draw(st.sampled_from([0, 0.1]))
    if algorithm in ("set", "rigl", "granet"):
        config["drop_fraction"] = draw(
            st.sampled_from([0.5, [0.3, 0.7], {"type": "cosine", "init": 1, "half_period": 9}])
        )
    return config
