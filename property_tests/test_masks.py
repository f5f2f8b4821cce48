import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from property_tests.strategies import best, fractions, grouped_cases, rounded, scores_with_masks, seeds
from regrow import pure
from regrow.pure.masks.selection.best import comparable
from regrow.pure.masks.selection.streaming import best_in_tiles, split_count
from regrow.stateful.inplace.tensors import mask_


@given(scores_with_masks(), fractions)
def test_topk_is_a_stable_sort_with_the_exact_count(case, sparsity):
    kept = case.score.numel() - rounded(sparsity, case.score.numel())
    assert torch.equal(pure.make_mask_topk_sparsity(case.score, sparsity), best(case.score, kept))


@given(scores_with_masks(), fractions)
def test_dropping_keeps_the_best_of_the_kept(case, fraction):
    dropped, kept = pure.make_mask_drop_minimum(case.score, case.mask, fraction)
    assert not (dropped & ~case.mask).any()
    assert kept == dropped.sum() == case.mask.sum() - rounded(fraction, int(case.mask.sum()))
    assert torch.equal(dropped, best(case.score, int(kept), case.mask))


@given(scores_with_masks(), fractions)
def test_growing_adds_the_best_of_the_pruned(case, sparsity):
    missing = case.mask.numel() - rounded(sparsity, case.mask.numel()) - int(case.mask.sum())
    grown = pure.make_mask_grow_maximum(case.score, case.mask, sparsity)
    assert torch.equal(grown, case.mask | best(case.score, missing, ~case.mask))


@given(grouped_cases(), fractions)
def test_each_group_is_a_competition_of_its_own(grouped, fraction):
    (score, mask), groups = grouped
    shaper = pure.OutputGroupScoreShaper(groups)
    top = pure.make_mask_topk_sparsity(score, fraction, shaper)
    dropped, _ = pure.make_mask_drop_minimum(score, mask, fraction, shaper)
    for group in {0, groups // 2, groups - 1}:
        values, held, top_part, dropped_part = (tensor.chunk(groups)[group] for tensor in (score, mask, top, dropped))
        assert torch.equal(top_part, best(values, values.numel() - rounded(fraction, values.numel())))
        assert torch.equal(dropped_part, best(values, int(held.sum()) - rounded(fraction, int(held.sum())), held))
    assert len({int(part.sum()) for part in top.chunk(groups)}) == 1
    if score.dim() > 1:
        across = pure.make_mask_topk_sparsity(score.transpose(0, 1), fraction, pure.InputGroupScoreShaper(groups))
        assert torch.equal(across.transpose(0, 1), top)


@given(scores_with_masks(), fractions, fractions)
def test_rigl_drops_then_grows_to_the_exact_count(case, sparsity, fraction):
    weight, grad = comparable(case.score), torch.randn(case.score.shape).round()
    kept, target = int(case.mask.sum()), weight.numel() - rounded(sparsity, weight.numel())
    stay = best(weight.abs(), min(kept - rounded(fraction if grad.any() else 0, kept), target), case.mask)
    expected = stay | best(grad.abs(), target - int(stay.sum()), ~stay)
    assert torch.equal(pure.make_mask_rigl(weight, grad, case.mask, sparsity, fraction), expected)
    assert pure.make_mask_set(weight, case.mask, sparsity, fraction, seed=1).sum() == expected.sum() == target


@given(st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=4), min_size=1, max_size=6), fractions)
def test_erk_is_proportional_where_it_is_not_dense_and_exact_in_total(shapes, sparsity):
    kept = list(map(int, pure.erk_budget(dict(enumerate(shapes)), sparsity).values()))
    sizes = [math.prod(shape) for shape in shapes]
    assert sum(kept) == sum(sizes) - rounded(sparsity, sum(sizes))
    dense = set()
    while len(dense) < len(shapes):
        others = [layer for layer in range(len(shapes)) if layer not in dense]
        scale = (sum(kept) - sum(sizes[layer] for layer in dense)) / sum(sum(shapes[layer]) for layer in others)
        if not (full := {layer for layer in others if scale * sum(shapes[layer]) > sizes[layer]}):
            break
        dense |= full
    for layer, shape in enumerate(shapes):
        assert kept[layer] <= sizes[layer]
        assert abs(kept[layer] - (sizes[layer] if layer in dense else scale * sum(shape))) < 1


@given(scores_with_masks(), fractions, st.integers(1, 4))
def test_selection_in_parts_is_selection_over_all(case, share, parts):
    score, among = comparable(case.score).flatten(), case.mask.flatten()
    count = rounded(share, int(among.sum()))
    pieces = list(zip(score.tensor_split(parts), among.tensor_split(parts), strict=True))
    expected = best(score, count, among)
    assert split_count(parts, pieces.__getitem__, count) == [int(part.sum()) for part in expected.tensor_split(parts)]
    tiles = [(part.nan_to_num(), flags) for part, flags in pieces]
    assert torch.equal(best_in_tiles(tiles, count), best(score.nan_to_num(), count, among).nonzero().flatten())


@given(scores_with_masks())
def test_masking_in_place_is_apply_mask(case):
    tensor = comparable(case.score).clone()
    expected = pure.apply_mask(tensor, case.mask)
    mask_([tensor], case.mask)
    torch.testing.assert_close(tensor, expected, rtol=0, atol=0, equal_nan=True)


@given(scores_with_masks(), fractions, seeds)
def test_a_random_mask_depends_on_the_seed_and_shape_alone(case, sparsity, seed):
    mask = pure.make_mask_random(case.score, sparsity, seed)
    assert torch.equal(mask, pure.make_mask_random(case.mask, sparsity, torch.tensor(seed)))
    assert mask.sum() == mask.numel() - rounded(sparsity, mask.numel())
