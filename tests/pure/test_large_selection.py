"""The routes of selection for large weights give exactly what one selection over all scores gives."""

from dataclasses import replace

import pytest
import torch

from regrow.pure import Unstructured
from regrow.pure.algorithms import gradient_score, magnitude_score, random_score
from regrow.pure.algorithms.initial_scores import random_zeros_first
from regrow.pure.masks import positions
from regrow.pure.masks.candidates import JointLayers, MaskedLayer
from regrow.pure.masks.compressed import CompressedLayer
from regrow.pure.masks.random import growth as random_growth
from regrow.pure.masks.random.hashing import PERIOD, Hash
from regrow.pure.masks.random.noise import noise
from regrow.pure.masks.selection import tiled
from regrow.pure.masks.selection.best import keep_best


@pytest.fixture(params=["portable", ""], ids=["portable", "as installed"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("REGROW_KERNELS", request.param)
    for module in (positions, random_growth):
        monkeypatch.setattr(module, "COMPILED_FROM", 0)
    monkeypatch.setattr(positions, "_CHUNK", 5000)


def grown_by(score, shape, kept, count, grad=None, was_dense=True):
    rows = None if grad is None else lambda start, stop: grad[start:stop].clone()
    layer = CompressedLayer("w", torch.Size(shape), None, None, rows, kept, Unstructured(), -7, 3, was_dense)
    after = layer.select(score, torch.tensor(count), "pruned").kept
    assert len(after) == len(kept) + count and positions.are_positions(after, layer.shape.numel())
    return after[~torch.isin(after, kept)]


@pytest.mark.parametrize(
    ("shape", "density", "count"),
    [((3, 5), 0.5, 1), ((7, 9), 0, 63), ((301, 457), 0.1, 4000), ((301, 457), 0.99, 1000), ((1000, 2100), 1e-3, 20)],
)
def test_growth_is_the_masked_layers(kernels, shape, density, count):
    mask, grad = torch.rand(shape).view(-1) < density, torch.randn(shape).round(decimals=1)
    for score, scores in ((random_score, noise(mask, -7, 3, "w")), (gradient_score, grad.abs().view(-1))):
        expected = positions.as_positions(keep_best(scores, count, ~mask))
        assert torch.equal(grown_by(score, shape, positions.as_positions(mask), count, grad), expected)


def test_the_loops_agree_with_torch(kernels):
    for size, share in ((0, 0), (63, 1), (64, 0.5), (1003, 0.02), (1003, 1)):
        raw = (torch.rand(size + 3) < share) * torch.randint(1, 256, (size + 3,), dtype=torch.uint8)
        for part in (slice(0, size), slice(3, None), slice(None, None, 2)):  # a damaged file may hold any byte as true
            assert torch.equal(positions.as_positions(raw.view(torch.bool)[part]), raw[part].nonzero()[:, 0])
        rising, queries = (torch.randint(2000, (count,)).unique() + 2**40 for count in (size, 500))
        assert torch.equal(positions.ranks(rising, queries).long(), torch.searchsorted(rising, queries))
    start = 2**33 - 500
    expected = Hash.for_layer(-(2**62), 2**32 + 1, "é").scores(torch.arange(start, start + 1001) % PERIOD).int()
    assert torch.equal(noise(expected, -(2**62), 2**32 + 1, "é", start), expected)


def test_random_growth_looks_further_when_the_best_are_kept(kernels):
    scores = noise(torch.empty(500, 400), -7, 3, "w").view(-1)
    mask = keep_best(scores, 300)
    expected = positions.as_positions(keep_best(scores, 5, ~mask))
    assert torch.equal(grown_by(random_score, (500, 400), positions.as_positions(mask), 5), expected)


def test_past_the_period_a_layer_that_was_dense_grows_by_the_same_scores():
    """It holds each index below the period three times. Ties go to the lower index, also between two hashes."""
    top = Hash.for_layer(-7, 3, "w").inverse(torch.arange(PERIOD - 1, PERIOD - 5, -1))
    assert [int(noise(torch.empty(1), -7, 3, "w", int(at) + PERIOD)) for at in top] == [2**31 - 1] * 2 + [2**31 - 2] * 2
    first, second = (sorted(int(at) + block * PERIOD for at in pair for block in range(3)) for pair in top.split(2))
    grown = grown_by(random_score, (3 << 16, 1 << 16), torch.tensor(first[:1]), 8)
    assert grown.tolist() == sorted(first[1:] + second[:3])


@pytest.mark.parametrize("shape", [(200_000, 50_000), (1 << 17, 1 << 16)])
def test_past_the_period_growth_is_even_and_repeats_no_pattern(shape):
    grown = grown_by(random_score, shape, torch.tensor([0]), 100_000, was_dense=False)
    assert len((grown % PERIOD).unique()) > 99_990
    cells = (grown // shape[1] * 32 // shape[0]) * 32 + grown % shape[1] * 32 // shape[1]
    expected = len(grown) / 1024
    chi_squared = (torch.bincount(cells, minlength=1024) - expected).square().sum() / expected
    assert abs(chi_squared - 1023) < 5 * (2 * 1023) ** 0.5


WEIGHTS = {
    "normal": lambda weight: weight,
    "mostly zeros": lambda weight: weight * (weight.abs() > 1.5),
    "few values": torch.round,
    "all equal": torch.ones_like,
    "NaN and infinity": lambda weight: weight.log() / (weight < 2),
    "bfloat16": torch.Tensor.bfloat16,
    "channels last": lambda weight: weight.contiguous(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("among", ["all", "kept", "pruned"])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_selection_in_tiles_is_selection_over_all(monkeypatch, kind, among):
    def layer(name, shape, change):
        weight, grad = (change(torch.randn(shape)) for _ in range(2))
        return MaskedLayer(name, weight, grad, torch.rand(shape) < 0.4, Unstructured(), 5, 2)

    one, other = layer("a", (100, 51, 3, 3), WEIGHTS[kind]), layer("b", (50, 60), torch.Tensor.double)
    within = replace(other, grows_within=torch.rand(50, 60) < 0.5)
    cases = [
        (one, magnitude_score, (0, 6000, 10**6)),
        (one, random_zeros_first, (9000,)),
        (JointLayers((one, within)), gradient_score, (1, 15_000)),
        (JointLayers((other, one)), random_score, (3000,)),
    ]

    def masks():
        chosen = [each.select(score, torch.tensor(n), among) for each, score, counts in cases for n in counts]
        return [layer.kept for each in chosen for layer in getattr(each, "layers", [each])]

    expected = masks()
    monkeypatch.setattr(tiled, "_TILED_FROM", 0)
    monkeypatch.setattr(tiled, "_TILE", 10_000)
    assert tiled.can_select_in_tiles([one], magnitude_score, torch.tensor(1))
    torch.testing.assert_close(masks(), expected)
