"""Call a user's function that scores a model."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import Tensor, nn

from ...pure.checks import a_type
from ..host.modes import evaluating
from ..host.random_state import preserved
from .distillation import device_of


def check_evaluate(evaluate: Any) -> None:
    if not callable(evaluate):
        raise TypeError(f"evaluate is {a_type(evaluate)}, but must be a function from the model to a number.")


def evaluated(model: nn.Module, evaluate: Callable[[nn.Module], Any]) -> float:
    """In evaluation mode and without gradients. The random generators stay as they were."""
    with evaluating(model), preserved(device_of(model)):
        value = evaluate(model)
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not isinstance(number, Real):
        raise TypeError(f"evaluate returned {value!r:.80}, but must return one number, such as a loss or an accuracy.")
    return float(number)
