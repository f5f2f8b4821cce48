"""Whatever the inputs were, a solver's count and pattern are exact, and its weights finite."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from property_tests.strategies import PATTERNS, fractions, rounded, seeds
from regrow import pure

INPUTS = {
    "ordinary": lambda x: x,
    "one sample": lambda x: x[:1],
    "none": lambda x: x[:0],
    "some dead": lambda x: x * (x[0] > 0),
    "all alike": lambda x: x[:, :1].expand_as(x),
    "huge": lambda x: x * 1e17,
    "tiny": lambda x: x * 1e-21,
    "of all sizes": lambda x: x * 10 ** (4 * x[0]),
}


def prune_guided(weight, statistics, sparsity, pattern):
    """With the errors of inputs that are a tenth too small, and gradients of many sizes."""
    rows = weight.reshape(*statistics.shape[:-2], -1, statistics.shape[-1]).to(statistics.dtype)
    errors = (0.1 * rows / rows.abs().max().clamp(min=1)) @ statistics
    guided = pure.GuidedStatistics(statistics, errors, statistics / 4, errors / 4, rows[..., 0] ** 4)
    return pure.prune_guided(weight, guided, sparsity, pattern)


@pytest.mark.parametrize("solver", [pure.prune_wanda, pure.prune_sparsegpt, pure.prune_admm, prune_guided])
@given(
    shape=st.sampled_from([(4, 4), (8, 12), (4, 140), (4, 8, 3), (12, 4, 2, 3)]),
    groups=st.sampled_from([1, 2]),
    pattern=st.sampled_from([*PATTERNS.values(), pure.Unstructured(), pure.NOfM(1, 4), pure.NOfM(0, 2)]),
    kind=st.sampled_from(list(INPUTS)),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16]),
    has_ties=st.booleans(),
    zeros=st.sampled_from([0, 0, 0.6, 1]),
    sparsity=fractions,
    seed=seeds,
)
def test_count_and_pattern_are_exact(solver, shape, groups, pattern, kind, dtype, has_ties, zeros, sparsity, seed):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(shape, generator=generator)
    weight = (weight.sign() * 60000 if has_ties else weight).to(dtype)
    weight[torch.rand(shape, generator=generator) < zeros] = 0
    inputs = INPUTS[kind](torch.randn(30, groups * weight[0].numel(), generator=generator))
    sparsity = sparsity if pattern.sparsity is None else pattern.sparsity

    pruned, mask = solver(weight, pure.input_statistics(inputs, groups), sparsity, pattern)

    arranged = pattern.arrange(mask)[0]
    units = arranged.shape[1]
    assert torch.equal(arranged.all(-1), arranged.any(-1))
    assert (arranged.all(-1).sum(-1) == units - rounded(sparsity, units)).all()
    assert pruned.dtype == dtype
    assert pruned.isfinite().all()
    assert not pruned[~mask | (weight == 0)].any()
    assert torch.equal(pruned, weight) or not mask.all() or solver is prune_guided
