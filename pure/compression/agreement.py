"""How well one output of a model agrees with the original's, and whether that is more than chance."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..recovery.loss import at_least_float32

_LEAST_SKILL = 0.2  # the share of the way from chance to full agreement


class OutputSums(NamedTuple):
    """Sums over the samples of one output, on the CPU. For logits, the values are the probabilities."""

    samples: int
    squared_error: float
    totals: Tensor  # of each feature of the original's output
    squares: float  # of all its values
    same_class: int
    classes: Tensor | None  # for logits: how often the original, and the model, puts each class first


class Agreement(NamedTuple):
    """For logits, the share of samples with the same top class. Otherwise, the share of the variance explained."""

    value: float
    chance: float
    is_of_classes: bool
    skill: float  # 0 is chance, and 1 is full agreement

    @property
    def is_near_chance(self) -> bool:
        return not self.skill >= _LEAST_SKILL


def output_sums(output: Tensor, target: Tensor, is_logits: bool) -> OutputSums:
    """The features are the last dimension, or the channels of a picture."""
    is_masked = target.isneginf()
    rows = []
    for values in map(at_least_float32, (output, target)):
        values = values.softmax(-1) if is_logits else values.masked_fill(is_masked, 0)
        if values.dim() > 3:
            values = values.movedim(1, -1)
        rows.append(values.flatten(0, -2).cpu() if values.dim() > 1 else values.reshape(-1, 1).cpu())
    found, wanted = rows
    same_class, classes = 0, None
    if is_logits:
        tops = wanted.argmax(1), found.argmax(1)
        same_class = int((tops[0] == tops[1]).sum())
        classes = torch.stack([top.bincount(minlength=wanted.shape[1]) for top in tops])
    error = float((found - wanted).square().sum())
    wanted = wanted.double()
    return OutputSums(len(wanted), error, wanted.sum(0), float(wanted.square().sum()), same_class, classes)


def agreement_of(batches: Sequence[OutputSums]) -> Agreement:
    """With few samples or one common class, top classes say little. So logits also pass by their probabilities."""
    squares = variance = sum(one.squares for one in batches)
    samples = sum(one.samples for one in batches)
    matches_by_chance = 0.0
    for features in {len(one.totals) for one in batches}:
        alike = [one for one in batches if len(one.totals) == features]
        count = max(sum(one.samples for one in alike), 1)
        variance -= float(torch.stack([one.totals for one in alike]).sum(0).square().sum()) / count
        if classes := [one.classes for one in alike if one.classes is not None]:
            matches_by_chance += float(torch.stack(classes).sum(0).prod(0).sum()) / count
    if variance <= 1e-9 * squares:  # one sample, or equal ones
        variance = squares or 1.0
    explained = 1 - sum(one.squared_error for one in batches) / variance
    if batches[0].classes is None:
        return Agreement(explained, 0.0, False, explained)
    value, chance = sum(one.same_class for one in batches) / samples, matches_by_chance / samples
    beyond_chance = (value - chance) / (1 - chance) if chance < 1 else 1.0
    return Agreement(value, chance, True, max(explained, beyond_chance))
