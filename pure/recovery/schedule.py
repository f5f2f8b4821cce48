"""The learning rates of recovery, the order of its batches, and when and on which of them it is measured."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .loss import at_least_float32

CALIBRATED_OF_A_LOADER = 32  # batches, by compress. A loader may be a whole training set.
_MOST_HELD_OUT = 8
_RELATIVE_RATE = 0.002


def peak_rate(values: Tensor, size: int) -> Tensor:
    """Adam's highest rate for a tensor of ``size`` entries, ``values`` and zeros: a share of its root mean square."""
    return _RELATIVE_RATE * (at_least_float32(values).square().sum() / size).sqrt()


def rate_factor(step: int, steps: int) -> float:
    """The share of the peak rate in ``step``, counted from 1. It rises for a fifteenth of the steps, and then falls."""
    warm_up = math.ceil(steps / 15)
    return min(step / warm_up, (steps + 1 - step) / (steps + 1 - warm_up))


def measured_steps(steps: int) -> set[int]:
    """The steps after which the held-out loss is taken. Most come early, since few batches are soon overfitted."""
    return {math.ceil(steps * share) for share in (1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)}


def batches_needed(steps: int) -> int:
    """How many batches give each step its own, and the most that are held out."""
    return max(steps + _MOST_HELD_OUT, 5 * _MOST_HELD_OUT)


def evenly_spaced(count: int, total: int) -> list[int]:
    """At most ``count`` indices of ``total`` items, up to the last."""
    count = min(count, total)
    return [(number + 1) * total // count - 1 for number in range(count)]


def held_out_indices(batches: int) -> list[int]:
    """Which batches are not trained on: a fifth of them, within limits."""
    return evenly_spaced(min(max(batches // 5, 1), _MOST_HELD_OUT), batches)


def held_out_among(batches: int, steps: int) -> list[int]:
    """Which of all the given batches a recovery holds out, if it takes only those that it needs."""
    taken = evenly_spaced(batches_needed(steps), batches)
    return [taken[index] for index in held_out_indices(len(taken))]


def shared_out(sizes: Sequence[int], batches: int) -> list[list[int]]:
    """The indices of ``sizes`` in at most so many ``batches`` of like size. As many items as batches stay in order."""
    shares: list[list[int]] = [[] for _ in range(min(batches, len(sizes)))]
    totals = [0] * len(shares)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        smallest = totals.index(min(totals))
        shares[smallest].append(index)
        totals[smallest] += max(sizes[index], 1)
    return sorted(shares)


def training_order(batches: int, steps: int) -> list[int]:
    """The index of each step's batch. Each pass over the batches is shuffled, and every call gives the same order."""
    generator = torch.Generator().manual_seed(0)
    order: list[int] = []
    while len(order) < steps:
        order += torch.randperm(batches, generator=generator, device="cpu").tolist()
    return order[:steps]
