"""A device selects exactly what the CPU does."""

import pytest
import torch

from regrow import pure
from regrow.pure.masks.selection import kernel
from tests.helpers import assert_same

PATTERNS = [None, pure.NOfM(2, 4), pure.Blocks(2, 4), pure.Channels(), pure.OutputGroups(), pure.InputGroups(2)]


def awkward(shape, dtype):
    """Scores with ties, both zeros, both infinities, and NaN of both signs."""
    score = torch.randn(shape).round(decimals=1)
    for value in (0.0, -0.0, torch.inf, -torch.inf, torch.nan, -torch.nan):
        score[torch.rand(shape) < 0.05] = value
    return score.to(dtype)


def assert_same_on(device, function, *tensors):
    result = function(*(tensor.to(device) for tensor in tensors))
    assert result.device.type == device.type
    assert_same(result.cpu(), function(*tensors))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(0, 4), (6, 8), (120, 400)])
@pytest.mark.parametrize("fraction", [0, 0.03, 0.5, 0.93, 1])
def test_selection(device, dtype, shape, fraction):
    score, mask = awkward(shape, dtype), torch.rand(shape) < 0.4
    for shaper in (None, pure.InputGroupScoreShaper(2)):
        for select in (
            lambda score, _, shaper=shaper: pure.make_mask_topk_sparsity(score, fraction, shaper),
            lambda score, mask, shaper=shaper: pure.make_mask_drop_minimum(score, mask, fraction, shaper)[0],
            lambda score, mask, shaper=shaper: pure.make_mask_grow_maximum(score, mask, fraction, None, shaper),
            lambda score, _, shaper=shaper: pure.make_mask_random(score, fraction, 7, shaper),
        ):
            assert_same_on(device, select, score, mask)


@pytest.mark.parametrize("shaper", [None, pure.OutputGroupScoreShaper(2), pure.OutputGroupScoreShaper(120)])
def test_more_scores_than_one_sort_takes(device, shaper, monkeypatch):
    monkeypatch.setattr(kernel, "_LARGEST_SORT", 1000)
    score, mask = awkward((120, 400), torch.float32), torch.rand(120, 400) < 0.6
    assert_same_on(device, lambda score, mask: pure.make_mask_drop_minimum(score, mask, 0.3, shaper)[0], score, mask)


@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
def test_updates(device, pattern):
    weight, grad = torch.randn(2, 16, 8, 3).round(decimals=1)
    grad[::3] = 0
    mask = pure.make_mask_gmp(torch.randn(weight.shape), 0.5, pattern=pattern)
    assert_same_on(device, lambda weight: pure.make_mask_gmp(weight, 0.5, pattern=pattern), weight)
    assert_same_on(device, lambda *layer: pure.make_mask_set(*layer, 0.5, 0.4, seed=3, pattern=pattern), weight, mask)
    assert_same_on(device, lambda *layer: pure.make_mask_rigl(*layer, 0.5, 0.4, pattern=pattern), weight, grad, mask)


def test_rescaling(device):
    weight, mask = torch.randn(30, 20), torch.rand(30, 20) < 0.2
    torch.testing.assert_close(
        pure.rescale_kept(weight.to(device), mask.to(device)).cpu(), pure.rescale_kept(weight, mask)
    )


@pytest.mark.parametrize("distribution", ["uniform", "erk", "global"])
def test_the_functional_step(device, distribution):
    recipe = pure.Recipe(pure.SGD, pure.RIGL, distribution, max_sparsity=0.8)
    weights, grads = ({name: torch.randn(8, size) for name, size in (("a", 4), ("b", 30))} for _ in range(2))

    def masks_on(place):
        params, state = pure.sparse_init({name: one.to(place) for name, one in weights.items()}, recipe, sparsity=0.7)
        placed = {name: grad.to(place) for name, grad in grads.items()}
        state = pure.sparse_update(params, placed, state, recipe, sparsity=0.75, update=True, lr=0.0)[1]
        return {name: mask.cpu() for name, mask in state["masks"].items()}

    assert_same(masks_on(device), masks_on("cpu"))
