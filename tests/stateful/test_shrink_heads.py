"""Heads go that share keys and values, that come from one fused layer, or that have a bias each."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

from regrow.pure.masks.structure.units import allowed_counts
from regrow.stateful import compress, load_shrunk, shrink
from regrow.stateful.model.units.finding import find_units
from tests.unit_networks import Net, assert_same, mask_units, transformer

pytestmark = pytest.mark.filterwarnings("ignore:The model.s Transformers config cannot describe")


def attend(m, x, repeat=lambda m, one: one.repeat_interleave(m.n_rep, 1)):
    q, k, v = (layer(x).unflatten(-1, (-1, 2)).transpose(1, 2) for layer in (m.q, m.k, m.v))
    return m.out(((q @ repeat(m, k).mT).softmax(-1) @ repeat(m, v)).transpose(1, 2).flatten(2))


def grouped(queries=8, keys=2, forward=attend):
    torch.manual_seed(0)
    layers = {name: nn.Linear(6, 2 * heads) for name, heads in (("q", queries), ("k", keys), ("v", keys))}
    return Net(forward, **layers, out=nn.Linear(2 * queries, 6), n_rep=queries // keys), torch.randn(2, 3, 6)


def head_counts(model, x, **settings):
    mask_units(model, x, **settings)
    small = shrink(model, x)
    assert_same(model, small, torch.randn(3, 5, 6))
    return small.q.out_features // 2, small.k.out_features // 2


@pytest.mark.parametrize(
    ("queries", "keys", "sparsity", "expected"),
    [(8, 2, 0.25, (6, 2)), (8, 2, 0.5, (4, 1)), (8, 4, 0.25, (6, 3)), (9, 3, 0.45, (6, 2)), (4, 1, 0.25, (3, 1))],
)
def test_query_heads_go_with_or_without_their_key_value_head(queries, keys, sparsity, expected):
    assert head_counts(*grouped(queries, keys), sparsity=sparsity) == expected


@pytest.mark.parametrize(("sparsity", "expected"), [(0.25, [1, 2, 3, 4, 5, 7]), (0.75, [4, 7])])
def test_each_key_value_head_keeps_its_best_queries_and_the_best_of_them_remain(sparsity, expected):
    model, x = grouped()
    model.q.weight.data[:] = 100 * torch.tensor([1.0, 2, 3, 9, 8, 5, 4, 7]).repeat_interleave(2)[:, None]
    mask_units(model, x, sparsity=sparsity)
    assert model.q.weight[::2].any(1).nonzero().flatten().tolist() == expected
    assert model.v.bias[::2].bool().tolist() == [sparsity == 0.25, True]


@pytest.mark.parametrize(("queries", "keys", "counts"), [(9, 3, [9, 6, 4, 3, 2, 1]), (8, 4, [8, 6, 4, 2, 1])])
def test_every_allowed_count_shrinks(queries, keys, counts):
    (group,), _ = find_units(*grouped(queries, keys), lambda group: None)
    assert allowed_counts(group, 1) == counts
    for count in counts[1:]:
        assert head_counts(*grouped(queries, keys), sparsity=1 - count / queries)[0] == count


def test_compress_goes_on_to_one_query_head():
    model, _ = grouped(8, 4)
    small, _ = compress(model, torch.randn(4, 16, 3, 6).unbind(), multiply_adds=0.17, steps=0, progress=False)
    assert (small.q.out_features, small.k.out_features, small.n_rep) == (2, 2, 1)


def test_pruning_further_brings_no_query_head_back():
    model, x = grouped()
    assert head_counts(model, x, sparsity=0.25) == (6, 2)
    assert head_counts(model, x, sparsity=0.5) == (4, 2)
    assert head_counts(model, x, sparsity=0.6) == (4, 2)  # three would take a third query of one key-value head


@pytest.mark.parametrize(
    "repeat", [lambda m, one: one.repeat_interleave(4, 1), lambda m, one: one.repeat(1, m.n_rep, 1, 1)]
)
def test_code_that_fixes_the_queries_of_each_key_loses_them_together(repeat):
    model, x = grouped(forward=lambda m, x: attend(m, x, repeat))
    assert mask_units(model, x).report().units == {"q": ("heads", 2, 1)}
    assert_same(model, shrink(model, x), torch.randn(3, 5, 6))


def test_keys_that_a_norm_ties_are_not_taken_for_one_shared_head():
    def forward(m, x):
        q, k, v = m.q(x), functional.normalize(m.k(x), dim=-1), functional.normalize(m.v(x), dim=-1)
        heads = (one.unflatten(-1, (-1, 2)).transpose(1, 2) for one in (q, k, v))
        return m.out(functional.scaled_dot_product_attention(*heads, enable_gqa=True).transpose(1, 2).flatten(2))

    with pytest.raises(ValueError, match="'q.weight'.* stay: linalg_vector_norm in the model works across them"):
        mask_units(*grouped(forward=forward))


def test_heads_that_the_code_cuts_in_two_halves_stay():
    def forward(m, x):
        q = m.q(x).unflatten(-1, (-1, 2)).transpose(1, 2)
        halves = q[:, : q.shape[1] // 2], 2 * q[:, q.shape[1] // 2 :]
        return m.out(torch.cat([one @ one.mT @ one for one in halves], 1).transpose(1, 2).flatten(2))

    with pytest.raises(ValueError, match="'q.weight' stay: slice in the model works across them"):
        mask_units(Net(forward, q=nn.Linear(6, 8), out=nn.Linear(8, 6)), torch.randn(2, 3, 6))


TOKENS = torch.tensor([[3, 4, 5, 6], [7, 8, 9, 10]])
PADDED = {"input_ids": TOKENS, "attention_mask": torch.tensor([[0, 1, 1, 1], [1] * 4])}
FAMILIES = {  # the example, and the number of groups of heads
    "llama": ({"input_ids": TOKENS}, 2),
    "phi3": (PADDED, 2),
    "bigcode": (PADDED, 2),
    "t5": ({**PADDED, "decoder_input_ids": TOKENS}, 3),
    "whisper": ({"input_features": torch.ones(2, 4, 6), "decoder_input_ids": TOKENS}, 3),
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_all_heads_of_a_family_shrink_and_it_generates_the_same(kind):
    example, groups = FAMILIES[kind]
    torch.manual_seed(0)
    model = transformer(kind, **{"num_key_value_heads": 2} if kind == "llama" else {}).eval()
    fresh = copy.deepcopy(model)
    report = mask_units(model, example, sparsity=0.25).report()
    assert [counts for kind, *counts in report.units.values() if kind == "heads"] == [[8, 6]] * groups
    loaded = pickle.loads(pickle.dumps(load_shrunk(fresh, shrink(model, example).state_dict())))
    prompt = {key: one for key, one in (PADDED if kind == "llama" else example).items() if "decoder" not in key}
    options = {**prompt, "max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    torch.testing.assert_close(loaded.generate(**options).logits, model.generate(**options).logits)


@pytest.mark.parametrize("is_saved", [True, False])
def test_heads_with_a_slope_each_go_if_the_slopes_are_saved(is_saved):
    def forward(m, x):
        q = m.q(m.first(x)).unflatten(-1, (-1, 2)).transpose(0, 1)
        scores = torch.baddbmm(m.slopes * torch.arange(len(x)), q, q.mT)
        return m.out((scores.softmax(-1) @ q).transpose(0, 1).flatten(1))

    model, x = Net(forward, first=nn.Linear(6, 6), q=nn.Linear(6, 8), out=nn.Linear(8, 6)), torch.randn(3, 6)
    model.register_buffer("slopes", 0.5 ** torch.arange(4.0).view(4, 1, 1), persistent=is_saved)
    staying = mask_units(model, x).report().staying
    assert is_saved or staying["q.weight"] == "baddbmm in the model joins them with a tensor of fixed size"
    small = shrink(model, x)
    assert len(small.slopes) == (2 if is_saved else 4)
    assert_same(model, small, torch.randn(5, 6))
