"""What a batch means: how the model is called with it, what its loss is, and how much it counts in a mean."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...pure.checks import a_type
from ..model.inputs import Inputs, moved
from ..model.transformers.conventions import IGNORED_LABEL

Loss = Callable[[Any, Any], Tensor]
LABEL_KEYS = ("labels", "label", "targets", "target")
_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)


class Batch(NamedTuple):
    """A batch, split for a loss. Where ``loss`` is ``None``, the model computes its own.

    ``targets`` is the loss's second argument, or the labels of a model that computes its own loss.
    """

    inputs: Inputs
    targets: Any
    loss: Loss | None

    def to(self, device: torch.device) -> "Batch":
        return Batch(self.inputs.to(device), moved(self.targets, device), self.loss)

    def predictions_in(self, output: Any) -> Any:
        """What the loss is given: for a dict batch the output's ``logits`` if it has them, or else all of it."""
        logits = _field(output, "logits") if self.inputs.kwargs else None
        return output if logits is None else logits

    def loss_of(self, output: Any) -> Tensor:
        if self.loss is not None:
            predictions = self.predictions_in(output)
            self._check_classes_come_second(predictions)
            return self.loss(predictions, self.targets)
        first = output[0] if isinstance(output, tuple) and output else output
        for value in (_field(output, "loss"), first):
            if isinstance(value, Tensor) and value.numel() == 1:
                return value
        raise ValueError(
            f"No loss is given, so the model must return one, but its {type(output).__name__} holds none. Give a loss "
            "function, or the labels that the model needs: a Transformers model takes them as 'labels', and the batch "
            f"has {', '.join(map(repr, self.inputs.kwargs))}."
        )

    def weight(self) -> float:
        """What the batch's loss is a mean over: the class labels that are not ignored, or else the examples."""
        labels = self._labels()
        if labels is None:
            return _examples_in([self.targets, *self.inputs.args, self.inputs.kwargs]) or 1
        if self._predicts_next_token():
            labels = labels[..., 1:]
        counted = labels[labels != self._ignored()]
        if isinstance(self.loss, _CLASS_LOSSES) and self.loss.weight is not None:
            return float(self.loss.weight.to(counted.device)[counted].sum())
        return len(counted)

    def count_correct(self, output: Any) -> tuple[int, int]:
        """How many class labels are predicted right, and how many there are. An output with NaN is never right."""
        labels = self._labels()
        scores = self.predictions_in(output)
        if labels is None or not isinstance(scores, Tensor) or scores.ndim < 2:
            return 0, 0
        # torch's losses have the classes in dimension 1, and Transformers' models in the last.
        class_dims = (scores.ndim - 1, 1) if self.inputs.kwargs else (1, scores.ndim - 1)
        for dim in class_dims:
            if scores.shape[:dim] + scores.shape[dim + 1 :] == labels.shape and scores.shape[dim] > 1:
                predicted = scores.argmax(dim).masked_fill(scores.isnan().any(dim), -1)
                if self._predicts_next_token():
                    predicted, labels = predicted[..., :-1], labels[..., 1:]
                counted = (labels >= 0) & (labels != self._ignored())
                return int(((predicted == labels) & counted).sum()), int(counted.sum())
        return 0, 0

    def _check_classes_come_second(self, predictions: Any) -> None:
        """With as many tokens in a row as there are classes, torch's loss would mix the two up without an error."""
        has_tokens = "input_ids" in self.inputs.kwargs
        if not (has_tokens and isinstance(self.loss, _CLASS_LOSSES) and isinstance(predictions, Tensor)):
            return
        if predictions.ndim == 3 and predictions.shape[:2] == getattr(self.targets, "shape", None):
            raise ValueError(
                f"{type(self.loss).__name__} takes the classes in dimension 1, but the logits of tokens have them "
                "last. Use the model's own loss, or a function that transposes the logits."
            )

    def _labels(self) -> Tensor | None:
        """The targets, if they are class labels."""
        if not isinstance(self.targets, Tensor) or self.targets.is_floating_point() or self.targets.is_complex():
            return None
        return self.targets.long()

    def _ignored(self) -> int:
        index = getattr(self.loss, "ignore_index", None)
        return index if isinstance(index, int) else IGNORED_LABEL

    def _predicts_next_token(self) -> bool:
        """Labels that repeat ``input_ids`` are those of a causal language model, which shifts them by one position."""
        tokens = self.inputs.kwargs.get("input_ids")
        if not isinstance(tokens, Tensor) or tokens.ndim < 2 or tokens.shape != self.targets.shape:
            return False
        return bool(((self.targets == tokens) | (self.targets == self._ignored())).all())


def split_batch(batch: Any, loss: Loss | None) -> Batch:
    """Split a pair ``(input, target)``, or a dict of the model's keywords and its labels."""
    if isinstance(batch, Mapping):
        key = next((key for key in LABEL_KEYS if key in batch), None)
        if loss is None:
            return Batch(Inputs((), dict(batch)), None if key is None else batch[key], None)
        if key is None and type(loss).__module__ == nn.modules.loss.__name__:  # only the user's own can take a dict
            raise ValueError(
                f"{type(loss).__name__} needs labels under one of the keys {', '.join(map(repr, LABEL_KEYS))}, but the "
                f"batch has {', '.join(map(repr, batch))}."
            )
        keywords = dict(batch)
        targets = dict(batch) if key is None else keywords.pop(key)
        return Batch(Inputs((), keywords), targets, loss)
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        found = f"has {len(batch)} items" if isinstance(batch, list | tuple) else f"is {a_type(batch)}"
        raise ValueError(f"A batch must be a pair (input, target) or a dict, but this one {found}.")
    if loss is None:
        raise ValueError("A batch of (input, target) needs a loss function. Only a dict batch can do without one.")
    return Batch(Inputs((batch[0],)), batch[1], loss)


def _examples_in(values: Iterable[Any]) -> int:
    """The rows of the first tensor, also within dicts, or else 0. A list may hold either examples or parts of them."""
    for value in values:
        if isinstance(value, Mapping) and (count := _examples_in(value.values())):
            return count
        if isinstance(value, Tensor) and value.ndim and len(value):
            return len(value)
    return 0


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
