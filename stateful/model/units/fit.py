"""Check that resized layers fit each other. Shapes alone do not say which layer reads which, so the model is run."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..inputs import Inputs
from .resizing import copy_to_run

_IMAGE_SIDES = (32, 28, 8, 64, 224)


def working_example(model: nn.Module, example: Any) -> Inputs | None:
    """``example``, on which the model must run. Without one, the first made-up input on which it runs, if any."""
    if example is None:
        made_up = (Inputs((tensor,)) for tensor in _made_up_inputs(model))
        return next((inputs for inputs in made_up if not _error(model, {}, inputs)), None)
    inputs = Inputs.of(example, model)
    if error := _error(model, {}, inputs):
        raise ValueError(f"The model does not run on example. {error}")
    return inputs


def check_layers_fit(model: nn.Module, new: Mapping[Tensor, Tensor], example: Inputs) -> None:
    """Raise unless ``model`` runs with the ``new`` tensors. The model does not change."""
    if error := _error(model, new, example):
        raise ValueError(
            f"The state_dict's layers do not fit each other: with their shapes, the model raises {error}. All tensors "
            "must come from the same shrunk model."
        )


def _made_up_inputs(model: nn.Module) -> Iterator[Tensor]:
    """Tokens, vectors or images of the usual sizes, as the first layer takes them."""
    kinds = (nn.Embedding, nn.Linear, nn.Conv1d, nn.Conv2d)
    first = next((module for module in model.modules() if isinstance(module, kinds)), None)
    if isinstance(first, nn.Embedding):
        yield first.weight.new_zeros(1, 3, dtype=torch.int64)
    elif isinstance(first, nn.Linear):
        yield first.weight.new_ones(2, first.in_features)
        yield first.weight.new_ones(1, 3, first.in_features)
    elif first is not None:
        for side in _IMAGE_SIDES:
            yield first.weight.new_ones(1, first.in_channels, *[side] * len(first.kernel_size))


def _error(model: nn.Module, new: Mapping[Tensor, Tensor], example: Inputs) -> str | None:
    try:
        example.evaluate(copy_to_run(model, new))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
