import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import vmap

from property_tests.strategies import fractions, scores_with_masks, seeds
from regrow import pure
from tests.helpers import assert_same
from tests.pure.calls import FUNCTIONS, NOT_VMAPPED, assert_agree, members, stack


@pytest.mark.parametrize("name", FUNCTIONS)
@settings(max_examples=settings().max_examples // 6)
@given(st.lists(seeds, min_size=1, max_size=3))
def test_a_function_changes_nothing_and_vmap_is_a_loop(name, member_seeds):
    function, arguments, stacked = members(name, member_seeds)
    untouched, generator = copy.deepcopy(arguments), torch.get_rng_state()
    results = [function(*own) for own in arguments]
    assert_same(arguments, untouched)
    assert torch.equal(torch.get_rng_state(), generator)
    if name not in NOT_VMAPPED:
        assert_agree(vmap(function)(*stacked), stack(results))


@given(scores_with_masks(), st.lists(fractions, min_size=1, max_size=3))
def test_a_batch_of_fractions_selects_as_each_does(case, shares):
    def masks(share):
        dropped, _ = pure.make_mask_drop_minimum(*case, share)
        return pure.make_mask_topk_sparsity(case.score, share), dropped, pure.make_mask_grow_maximum(*case, share)

    assert_same(vmap(masks)(torch.tensor(shares, dtype=torch.float64)), stack([masks(share) for share in shares]))
