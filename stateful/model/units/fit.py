"""Check that resized layers fit each other. Shapes alone do not say which layer reads which, so the model is run."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..example import run_example
from .inputs import cloned_example
from .resizing import copy_to_run

_IMAGE_SIDES = (32, 28, 8, 64, 224)


def check_layers_fit(model: nn.Module, new: Mapping[Tensor, Tensor], example: Any) -> Any:
    """Raise if ``model`` runs on ``example``, but not with the ``new`` tensors. The model does not change.

    Returns the example. Without one, that is the first made-up input on which the model runs, or ``None``.
    """
    if example is None:
        example = next((one for one in _made_up_inputs(model) if not _error(model, {}, one)), None)
    elif error := _error(model, {}, example):
        raise ValueError(f"The model does not run on example. {error}")
    if example is not None and (error := _error(model, new, example)):
        raise ValueError(
            f"The state_dict's layers do not fit each other: with their shapes, the model raises {error}. All tensors "
            "must come from the same shrunk model."
        )
    return example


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


def _error(model: nn.Module, new: Mapping[Tensor, Tensor], example: Any) -> str | None:
    try:
        run_example(copy_to_run(model, new), cloned_example(example))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
