"""What a batch means: how the model is called with it, what its loss is, and how much it counts in a mean."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...pure.checks import a_type

Loss = Callable[[Any, Any], Tensor]
Example = tuple[Any] | dict[str, Any]
LABEL_KEYS = ("labels", "label", "targets", "target")
_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_IGNORED = -100  # torch's default ignore_index, which Transformers uses too


class Batch(NamedTuple):
    """A batch, split for a loss. Where ``loss`` is ``None``, the model computes its own.

    Attributes:
        inputs: the model's one argument in a tuple, or a dict of its keywords. Either serves as an ``example``.
        targets: the loss's second argument, or the labels of a model that computes its own loss.
    """

    inputs: Example
    targets: Any
    loss: Loss | None

    def to(self, device: torch.device) -> "Batch":
        return Batch(_move(self.inputs, device), _move(self.targets, device), self.loss)

    def run(self, model: nn.Module) -> Any:
        return model(**self.inputs) if isinstance(self.inputs, dict) else model(*self.inputs)

    def predictions_in(self, output: Any) -> Any:
        """What the loss is given: for a dict batch the output's ``logits`` if it has them, or else all of it."""
        logits = _field(output, "logits") if isinstance(self.inputs, dict) else None
        return output if logits is None else logits

    def loss_of(self, output: Any) -> Tensor:
        if self.loss is not None:
            predictions = self.predictions_in(output)
            self._check_classes_come_second(predictions)
            return self.loss(predictions, self.targets)
        for value in (_field(output, "loss"), output[0] if isinstance(output, tuple) and output else output):
            if isinstance(value, Tensor) and value.numel() == 1:
                return value
        raise ValueError(
            f"No loss is given, so the model must return one, but its {type(output).__name__} holds none. Give a loss "
            "function, or the labels that the model needs: a Transformers model takes them as 'labels', and the batch "
            f"has {', '.join(map(repr, self.inputs))}."
        )

    def weight(self) -> float:
        """What the batch's loss is a mean over: the class labels that are not ignored, or else the examples."""
        if (labels := self._labels()) is None:
            return _rows(self.targets) or _rows(self.inputs if isinstance(self.inputs, dict) else self.inputs[0]) or 1
        counted = (labels[..., 1:] if self._predicts_next_token() else labels).flatten()
        counted = counted[counted != self._ignored()]
        if isinstance(self.loss, _CLASS_LOSSES) and self.loss.weight is not None:
            return float(self.loss.weight.to(counted.device)[counted].sum())
        return len(counted)

    def count_correct(self, output: Any) -> tuple[int, int]:
        """How many class labels are predicted right, and how many there are. An output with NaN is never right."""
        labels, scores = self._labels(), self.predictions_in(output)
        if labels is None or not isinstance(scores, Tensor) or scores.ndim < 2:
            return 0, 0
        # torch's losses have the classes in dimension 1, and Transformers' models in the last.
        for dim in (scores.ndim - 1, 1) if isinstance(self.inputs, dict) else (1, scores.ndim - 1):
            if scores.shape[:dim] + scores.shape[dim + 1 :] == labels.shape and scores.shape[dim] > 1:
                predicted = scores.argmax(dim).masked_fill(scores.isnan().any(dim), -1)
                if self._predicts_next_token():
                    predicted, labels = predicted[..., :-1], labels[..., 1:]
                counted = (labels >= 0) & (labels != self._ignored())
                return int(((predicted == labels) & counted).sum()), int(counted.sum())
        return 0, 0

    def _check_classes_come_second(self, predictions: Any) -> None:
        """With as many tokens in a row as there are classes, torch's loss would mix the two up without an error."""
        has_tokens = isinstance(self.inputs, dict) and "input_ids" in self.inputs
        if not (has_tokens and isinstance(self.loss, _CLASS_LOSSES) and isinstance(predictions, Tensor)):
            return
        if predictions.ndim == 3 and predictions.shape[:2] == getattr(self.targets, "shape", None):
            raise ValueError(
                f"{type(self.loss).__name__} takes the classes in dimension 1, but the logits of tokens have them "
                "last. Use the model's own loss, or a function that transposes the logits."
            )

    def _labels(self) -> Tensor | None:
        is_whole = isinstance(self.targets, Tensor) and not (
            self.targets.is_floating_point() or self.targets.is_complex()
        )
        return self.targets.long() if is_whole else None

    def _ignored(self) -> int:
        return index if isinstance(index := getattr(self.loss, "ignore_index", None), int) else _IGNORED

    def _predicts_next_token(self) -> bool:
        """Labels that repeat ``input_ids`` are those of a causal language model, which shifts them by one position."""
        tokens = self.inputs.get("input_ids") if isinstance(self.inputs, dict) else None
        if not isinstance(tokens, Tensor) or tokens.ndim < 2 or tokens.shape != self.targets.shape:
            return False
        return bool(((self.targets == tokens) | (self.targets == self._ignored())).all())


def split_batch(batch: Any, loss: Loss | None) -> Batch:
    """Split a pair ``(input, target)``, or a dict of the model's keywords and its labels."""
    if isinstance(batch, Mapping):
        key = next((key for key in LABEL_KEYS if key in batch), None)
        if loss is None:
            return Batch(dict(batch), None if key is None else batch[key], None)
        if key is None and type(loss).__module__ == nn.modules.loss.__name__:  # only the user's own can take a dict
            raise ValueError(
                f"{type(loss).__name__} needs labels under one of the keys {', '.join(map(repr, LABEL_KEYS))}, but the "
                f"batch has {', '.join(map(repr, batch))}."
            )
        inputs = {name: value for name, value in batch.items() if name != key}
        return Batch(inputs, dict(batch) if key is None else batch[key], loss)
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        found = f"has {len(batch)} items" if isinstance(batch, list | tuple) else f"is {a_type(batch)}"
        raise ValueError(f"A batch must be a pair (input, target) or a dict, but this one {found}.")
    if loss is None:
        raise ValueError("A batch of (input, target) needs a loss function. Only a dict batch can do without one.")
    return Batch((batch[0],), batch[1], loss)


def _rows(value: Any) -> int:
    """The examples in a tensor or a dict of them, else 0. A list may hold either examples or parts of them."""
    if isinstance(value, Mapping):
        return next(filter(None, map(_rows, value.values())), 0)
    return len(value) if isinstance(value, Tensor) and value.ndim else 0


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _move(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {key: _move(item, device) for key, item in value.items()}
    if hasattr(value, "to"):
        return value.to(device)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(_move(item, device) for item in value))
    return type(value)(_move(item, device) for item in value) if type(value) in (list, tuple) else value
