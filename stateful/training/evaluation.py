"""Loss and accuracy over a data set."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..modes import evaluating
from . import distributed


def split_batch(batch: Any, device: torch.device) -> tuple[Any, Any]:
    """Return a batch's input and target, on ``device``."""
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        found = f"{len(batch)} items" if isinstance(batch, list | tuple) else f"a {type(batch).__name__}"
        raise ValueError(f"A batch must be a pair (input, target), but this one is {found}.")
    return _move(batch[0], device), _move(batch[1], device)


def evaluate(
    model: nn.Module, loss: Callable[[Any, Any], Tensor], batches: Iterable[Any], device: torch.device
) -> dict[str, float]:
    """Return the mean loss over all ranks' examples, and the accuracy where the targets are class labels."""
    distributed.share_buffers(model)
    total_loss = examples = correct = labels = 0.0
    with evaluating(model):
        for batch in batches:
            inputs, targets = split_batch(batch, device)
            outputs = model(inputs)
            size = next((len(part) for part in (targets, inputs) if isinstance(part, Tensor) and part.ndim), 1)
            total_loss += float(loss(outputs, targets)) * size
            examples += size
            if (predictions := _predict(outputs, targets)) is not None:
                correct += int(((predictions == targets) & (targets >= 0)).sum())
                labels += int((targets >= 0).sum())  # a negative label marks a position to ignore
    total_loss, examples, correct, labels = distributed.add_up([total_loss, examples, correct, labels], device)
    if not examples:
        raise ValueError("val_dataloader gave no batch.")
    return {"val_loss": total_loss / examples} | ({"val_accuracy": correct / labels} if labels else {})


def _predict(outputs: Any, targets: Any) -> Tensor | None:
    """The predicted classes, if the targets are class labels. Outputs with NaN predict -1, which is never right."""
    if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor) or targets.is_floating_point():
        return None
    for dim in (1, outputs.ndim - 1) if outputs.ndim > 1 else ():
        if outputs.shape[:dim] + outputs.shape[dim + 1 :] == targets.shape and outputs.shape[dim] > 1:
            return outputs.argmax(dim).masked_fill(outputs.isnan().any(dim), -1)
    return None


def _move(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {key: _move(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_move(item, device) for item in value)
    return value.to(device) if hasattr(value, "to") else value
