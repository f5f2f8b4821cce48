"""The tensors that a model returns, and whether those of two models agree."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..inputs import Inputs
from ..transformers.conventions import is_cache
from .precision import full_precision, widened


def output_tensors(output: Any, name: str = "the output") -> dict[str, Tensor]:
    """The tensors in what a model returns, by name. A cache is the model's own, and is left out."""
    if isinstance(output, Tensor):
        return {name: output}
    if isinstance(output, nn.Module | type) or is_cache(output):
        return {}
    if isinstance(output, tuple | list):
        output = dict(enumerate(output))
    elif not isinstance(output, Mapping):
        output = getattr(output, "__dict__", {})  # pytrees do not enter a dataclass, or any other object
    tensors: dict[str, Tensor] = {}
    for key, value in output.items():
        tensors |= output_tensors(value, f"{name}[{key!r}]")
    return tensors


def precise_outputs(model: nn.Module, example: Inputs, as_in_training: bool = False) -> dict[str, Tensor]:
    """The outputs of a model in float32 or better, without autocast or TF32."""
    with full_precision(model):
        return output_tensors(example.map(widened).evaluate(model, as_in_training))


def difference(
    expected: Mapping[str, Tensor], found: Mapping[str, Tensor], tolerance: float | None = None
) -> str | None:
    """Say how two sets of results differ, if they do by more than rounding explains."""
    if expected.keys() != found.keys():
        return "the model returns other outputs"
    for name in expected:
        one, other = expected[name].to_dense().cpu(), found[name].to_dense().cpu()
        if one.shape != other.shape:
            return f"{name} has the shape {tuple(other.shape)}, and not {tuple(one.shape)}"
        if torch.equal(one, other):
            continue
        if not one.is_floating_point() and not one.is_complex():
            return f"{name} has other values"
        compared = ~(one.isinf() & (one == other))  # both may be -inf, as a masked logit is
        wide = torch.promote_types(one.dtype, torch.float64)
        error = float((one.to(wide) - other.to(wide))[compared].norm() / one.to(wide)[compared].norm())
        if math.isnan(error):
            return f"{name} is not finite"
        if error > (tolerance or torch.finfo(one.dtype).eps ** 0.5):
            return f"{name} changes by {error:.2g} of its norm"
    return None
