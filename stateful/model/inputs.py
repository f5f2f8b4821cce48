"""The arguments of one call of a model: an example, a calibration batch, or a training batch without its targets."""

import copy
import inspect
from collections import UserDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ...pure.torch_private import tree_map
from ..host import random_state
from ..host.modes import evaluating
from .names import unwrapped
from .padding import Padding


@dataclass(frozen=True, eq=False)
class Inputs:
    """The arguments of ``model(*args, **kwargs)``. Its *leaves* are the values in their lists, tuples and dicts."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, given: Any, model: nn.Module) -> "Inputs":
        """Read a tuple as the model's arguments, a dict as its keywords if it takes them, and all else as one input."""
        if isinstance(given, Inputs):
            return given
        if isinstance(given, Mapping) and _takes_keywords(unwrapped(model), given):
            return cls((), dict(given))
        if isinstance(given, tuple) and not isinstance(given, PackedSequence):
            return cls(tuple(given))
        return cls((given,))

    def call(self, model: nn.Module) -> Any:
        return model(*self.args, **self.kwargs)

    def evaluate(self, model: nn.Module, as_in_training: bool = False) -> Any:
        """The output in evaluation mode. The inputs, the model's statistics and the random state stay as they are.

        With ``as_in_training``, the modules that hold others take the branches that they take in training.
        """
        device = next((param.device for param in model.parameters() if not param.is_meta), torch.device("cpu"))
        with evaluating(model), random_state.preserved(device):
            if as_in_training:
                for module in model.modules():
                    module.training = bool(list(module.children())) and not hasattr(module, "running_mean")
            return self.copy().call(model)

    def to(self, device: torch.device) -> "Inputs":
        args = tuple(moved(value, device) for value in self.args)
        return Inputs(args, {name: moved(value, device) for name, value in self.kwargs.items()})

    def copy(self) -> "Inputs":
        """Inputs that share no memory with these, since a model may write to them and a loader may reuse them."""
        return self.map(_copied)

    def map(self, function: Callable[[Any], Any]) -> "Inputs":
        return Inputs(*_map(function, (self.args, self.kwargs)))

    def leaves(self) -> list[Any]:
        """The leaves, in the order in which :meth:`map` visits them."""
        found = []

        def note(leaf: Any) -> Any:
            found.append(leaf)
            return leaf

        self.map(note)
        return found

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves() if isinstance(leaf, Tensor)]

    def entries(self) -> int:
        """How many numbers its tensors hold."""
        return sum(map(Tensor.numel, self.tensors()))

    def padding(self, model: nn.Module) -> Padding | None:
        """Which positions are padding, or ``None`` if no mask among the arguments marks any."""
        padding = Padding(unwrapped(model), self.args, self.kwargs)
        return padding if padding.exists() else None


def moved(value: Any, device: torch.device) -> Any:
    """``value`` with its tensors on ``device``. An object that has ``to``, such as a packed sequence, moves itself."""
    if isinstance(value, Tensor):  # the usual case in a training step, which a tree walk would slow down
        return value.to(device)
    return _map(lambda leaf: leaf.to(device) if _has_to(leaf) else leaf, value, is_leaf=_has_to)


def _has_to(value: Any) -> bool:
    return hasattr(type(value), "to")


def _map(function: Callable[[Any], Any], value: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """``tree_map``, which here also enters the mappings that torch does not know, such as a tokenizer's output."""

    def visit(leaf: Any) -> Any:
        if not isinstance(leaf, Mapping):
            return function(leaf)
        mapped = copy.copy(leaf) if isinstance(leaf, UserDict | dict) else {}
        for key, item in leaf.items():
            mapped[key] = _map(function, item, is_leaf)
        return mapped

    return tree_map(visit, value, is_leaf=is_leaf)


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.clone().detach()
    if callable(leaf):
        return leaf
    try:
        return copy.deepcopy(leaf)
    except (TypeError, RuntimeError):  # an object that cannot be copied, such as an open file, is shared
        return leaf


def _takes_keywords(model: nn.Module, given: Mapping[Any, Any]) -> bool:
    """Whether the keys fit ``forward``. They do not if it has a place for one input, and names none of them."""
    try:
        signature = inspect.signature(model.forward)
        signature.bind(**given)
    except ValueError:  # TorchScript has no signature
        return True
    except TypeError:
        return False
    parameters = signature.parameters
    has_position = any(one.kind is one.POSITIONAL_OR_KEYWORD for one in parameters.values())
    return not has_position or any(key in parameters for key in given)
