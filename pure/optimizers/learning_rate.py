"""The learning rate of a sparse layer, from its density (after SμPar; Dey, Bergsma and Hestness, 2024).

A step moves a layer's outputs in proportion to the weights that each output has left, so a sparse layer learns more
slowly than a dense one at the same rate. SμPar divides the rate by the density, and ``scale_lr`` by a power of it.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from ..masks.candidates import count_kept
from ..scalars import Scalar, as_float

DEFAULT_POWER = 0.5  # the best in tests/benchmarks/rates.py, with SGD and with Adam


def power_of(scale_lr: object) -> float:
    """The power that the setting ``scale_lr`` stands for. Zero leaves the rate as it is."""
    if isinstance(scale_lr, bool):
        return DEFAULT_POWER if scale_lr else 0.0
    if isinstance(scale_lr, Real) and 0 <= float(scale_lr) <= 1:
        return float(scale_lr)
    raise ValueError(f"scale_lr is {scale_lr!r}, but must be true, false, or a power in [0, 1].")


def lr_factor(kept: Scalar, size: int, power: float) -> Scalar:
    """``density ** -power``, for a layer that keeps ``kept`` of ``size`` weights. With none kept, it is 1."""
    size = max(size, 1)
    density = (kept + (kept == 0) * size) / size  # with no branch, since kept may be a traced tensor
    return density**-power


def with_scaled_lr(hyperparameters: Mapping[str, Any], mask: Tensor | None, power: float) -> Mapping[str, Any]:
    """The hyperparameters for a parameter that has ``mask``, or that is dense."""
    if mask is None or not power:
        return hyperparameters
    if "lr" not in hyperparameters:
        raise ValueError("The recipe has scale_lr, so sparse_update needs the lr that is to be scaled: pass lr=...")
    factor = lr_factor(as_float(count_kept(mask.reshape(-1))), mask.numel(), power)
    return {**hyperparameters, "lr": hyperparameters["lr"] * factor}
