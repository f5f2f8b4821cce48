"""Which tensors of a model's output are its predictions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ...pure.torch_private import tree_leaves


class Output(NamedTuple):
    """One prediction of a model."""

    values: Tensor
    is_logits: bool  # whether a softmax over the last dimension is meant. Only a name can show that.


def main_outputs(output: Any) -> list[Output]:
    """The floating-point tensors of ``output``, without losses, caches and the states that lead up to a prediction."""
    named = {}
    if isinstance(output, Mapping):
        named = {str(name): value for name, value in output.items() if _is_prediction(value) and name != "loss"}
    if not named:
        leaves = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
        return [Output(leaf, False) for leaf in list(filter(_is_prediction, leaves)) or leaves]
    if any(name.endswith("logits") for name in named):
        named = {name: value for name, value in named.items() if "hidden_state" not in name}
    return [Output(value, name.endswith("logits") and _has_classes_last(value)) for name, value in named.items()]


def _is_prediction(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 0


def _has_classes_last(logits: Tensor) -> bool:
    """A regressor has a single "logit", and the logits of a picture's pixels have their classes first."""
    return logits.dim() in (2, 3) and logits.shape[-1] > 1
