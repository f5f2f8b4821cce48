"""Loss and accuracy over a data set."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from ..host.modes import evaluating
from . import distributed
from .batches import Loss, split_batch
from .precision import Precision


def evaluate(model: nn.Module, loss: Loss | None, batches: Iterable[Any], precision: Precision) -> dict[str, float]:
    """Return the mean loss over all ranks' data, and the accuracy where the targets are class labels."""
    distributed.share_buffers(model)
    totals = [0.0] * 4
    with evaluating(model):
        for batch in (split_batch(one, loss).to(precision.device) for one in batches):
            weight = batch.weight()
            with precision.autocast():
                output = batch.run(model)
                value = float(batch.loss_of(output)) if weight else 0.0  # a mean over no labels is NaN
            counts = value * weight, weight, *batch.count_correct(output)
            totals = [total + count for total, count in zip(totals, counts, strict=True)]
    total_loss, weight, correct, labels = distributed.add_up(totals, precision.device)
    if not weight:
        raise ValueError("val_dataloader gave no batch, or only labels that the loss ignores.")
    return {"val_loss": total_loss / weight} | ({"val_accuracy": correct / labels} if labels else {})
