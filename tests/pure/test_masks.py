import zlib

import pytest
import torch

from regrow import pure
from regrow.pure import InputGroupScoreShaper, OutputGroupScoreShaper, make_mask_topk_sparsity
from regrow.pure.masks.random.noise import noise
from regrow.pure.masks.selection import kernel

T, F = True, False
SCORE = torch.tensor([[1.0, 2.0], [0.0, -1.0]])


@pytest.mark.parametrize(
    ("sparsity", "shaper", "expected"),
    [
        (0, None, [[T, T], [T, T]]),
        (0.25, None, [[T, T], [T, F]]),
        (0.5, None, [[T, T], [F, F]]),
        (0.75, None, [[F, T], [F, F]]),
        (1, None, [[F, F], [F, F]]),
        (0.5, OutputGroupScoreShaper(2), [[F, T], [T, F]]),
        (0.5, InputGroupScoreShaper(2), [[T, T], [F, F]]),
        (0.5, lambda score: (score, lambda mask: mask), [[F, T], [T, F]]),
        (torch.tensor(-1.0), None, [[T, T], [T, T]]),
    ],
)
def test_topk(sparsity, shaper, expected):
    assert make_mask_topk_sparsity(SCORE, sparsity, shaper).tolist() == expected


def test_counts_are_worked_out_in_float64():
    assert make_mask_topk_sparsity(torch.ones(5), 0.8).sum() == 1
    assert make_mask_topk_sparsity(torch.ones(2**24 + 1), 0.0).all()
    assert make_mask_topk_sparsity(torch.ones(5), 0.9).sum() == 0
    assert make_mask_topk_sparsity(torch.ones(5), torch.tensor(0.9)).sum() == 1  # a float32 0.9 is a little less


def test_the_order():
    score = torch.tensor([torch.nan, -torch.inf, -0.0, 0.0, torch.inf])
    kept = [make_mask_topk_sparsity(score, pruned / 5).nonzero().flatten().tolist() for pruned in (4, 3, 2, 1)]
    assert kept == [[4], [2, 4], [2, 3, 4], [1, 2, 3, 4]]


def test_a_misleading_sample_costs_only_time(monkeypatch):
    score = torch.randn(100_000)
    expected = make_mask_topk_sparsity(score, 0.5)
    for sample in (score + 3, score - 3, (score + 3).round(), (score - 3).round()):
        monkeypatch.setattr(kernel, "_sample", lambda *_, sample=sample: sample[:1000])
        assert torch.equal(make_mask_topk_sparsity(score, 0.5), expected)


def test_drop_ranks_the_kept_alone_and_grow_never_drops():
    mask = torch.tensor([[T, F], [T, F]])
    dropped, kept = pure.make_mask_drop_minimum(SCORE, mask, 0.5)
    assert (dropped.tolist(), kept.tolist()) == ([[T, F], [F, F]], 1)
    assert pure.make_mask_grow_maximum(SCORE, mask, 0.75).tolist() == mask.tolist()
    assert pure.make_mask_grow_maximum(SCORE, dropped, 0.5, None, OutputGroupScoreShaper(2)).tolist() == mask.tolist()


def test_n_of_m_follows_a_convolutions_input_channels():
    mask = pure.make_mask_n_of_m(torch.randn(3, 8, 2, 2), 2, 4)
    assert (mask.reshape(3, 2, 4, 2, 2).sum(2) == 2).all()


def test_apply_mask_clears_nan():
    assert pure.apply_mask(torch.tensor([torch.nan, torch.inf, 2]), torch.tensor([F, F, T])).tolist() == [0, 0, 2]


def documented_noise(seed, step, name, index):
    """The hash as docs/reference/formats.md states it, in Python integers."""

    def mix(word):
        for _ in range(2):
            word = ((word >> 16) ^ word) * 0x45D9F3B % 2**32
        return (word >> 16) ^ word

    key = mix(mix(seed % 2**32 ^ 0x9E3779B9) ^ (seed >> 32) % 2**32)
    key = mix(mix(key ^ step % 2**32) ^ zlib.crc32(name.encode()))
    return mix((index * (mix(key ^ 0x5BD1E995) >> 2 | 1) + key) % 2**32) >> 1


@pytest.mark.parametrize(("seed", "step", "start"), [(0, 0, 0), (-5, 100, 7), (2**62 + 3, 2**33, 2**31)])
def test_the_hash_is_part_of_the_format(seed, step, start):
    scores = noise(torch.empty(70_000), seed, step, "fc.weight", start)
    for index in (0, 1, 32_768, 69_999):
        assert scores[index] == documented_noise(seed, step, "fc.weight", start + index)


def test_random_masks_are_even_and_independent():
    first, second = (pure.make_mask_random(torch.empty(512, 512), 0.9, seed).float() for seed in (0, 1))
    assert (first * second).mean() == pytest.approx(0.01, rel=0.1)
    assert (first[:, 1:] * first[:, :-1]).mean() == pytest.approx(0.01, rel=0.1)
    for dim in (0, 1):
        assert first.sum(dim).std() == pytest.approx((512 * 0.09) ** 0.5, rel=0.15)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_mask_topk_sparsity(SCORE, 1.1), "sparsity is 1.1"),
        (lambda: make_mask_topk_sparsity(SCORE, float("nan")), "sparsity is nan"),
        (lambda: pure.make_mask_drop_minimum(SCORE, SCORE > 0, -0.1), "drop_fraction is -0.1"),
        (lambda: pure.make_mask_drop_minimum(SCORE, SCORE[0] > 0, 0.1), r"\(2,\).*\(2, 2\)"),
        (lambda: pure.make_mask_grow_maximum(SCORE, SCORE, 0.1), "torch.bool"),
        (lambda: make_mask_topk_sparsity(torch.ones(3, 4), 0.5, OutputGroupScoreShaper(2)), r"\(3, 4\).*2 groups"),
        (lambda: make_mask_topk_sparsity(torch.ones(4, 3), 0.5, InputGroupScoreShaper(2)), r"\(4, 3\).*2 groups"),
        (lambda: pure.make_mask_n_of_m(torch.ones(4, 6), 2, 4), r"\(4, 6\).*4"),
        (lambda: pure.make_mask_n_of_m(torch.ones(4, 4), 5, 4), "n is 5"),
        (lambda: OutputGroupScoreShaper(0), "num_groups is 0"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
