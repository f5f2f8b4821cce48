"""The built-in models and losses. A function's keyword-only arguments are its keys in a config."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from ..checks import check_integer, check_number


def mlp(shape: Sequence[int], outputs: int, *, hidden: Sequence[int] = (256, 128), dropout: float = 0.0) -> nn.Module:
    """Linear layers ``fc1``, ``fc2``, ... with ReLU between them, then ``head``."""
    return nn.Sequential(OrderedDict(_classifier(math.prod(shape), hidden, outputs, dropout)))


def cnn(
    shape: Sequence[int],
    outputs: int,
    *,
    channels: Sequence[int] = (16, 32),
    hidden: Sequence[int] = (128,),
    dropout: float = 0.0,
) -> nn.Module:
    """3×3 convolutions ``conv1``, ``conv2``, ..., each with ReLU and 2×2 pooling, then the layers of `mlp`."""
    if len(shape) != 3:
        raise ValueError(f"model.type is 'cnn', which needs inputs of (channels, height, width), not {tuple(shape)}.")
    depth, height, width = shape
    layers: dict[str, nn.Module] = {}
    for index, size in enumerate(_sizes("model.channels", channels), 1):
        layers[f"conv{index}"] = nn.Conv2d(depth, size, 3, padding=1)
        layers[f"conv{index}_relu"] = nn.ReLU()
        layers[f"conv{index}_pool"] = nn.MaxPool2d(2, ceil_mode=True)
        depth, height, width = size, (height + 1) // 2, (width + 1) // 2
    return nn.Sequential(OrderedDict(layers | _classifier(depth * height * width, hidden, outputs, dropout)))


def cross_entropy(*, label_smoothing: float = 0.0) -> nn.Module:
    return nn.CrossEntropyLoss(label_smoothing=check_number("loss.label_smoothing", label_smoothing, 0, 1))


def mse() -> Callable[[Tensor, Tensor], Tensor]:
    return _mean_squared_error


def _mean_squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    # Outputs of (batch, 1) against targets of (batch,) would broadcast to a square.
    return nn.functional.mse_loss(outputs.reshape(targets.shape), targets.to(outputs.dtype))


def _classifier(width: int, hidden: Sequence[int], outputs: int, dropout: float) -> dict[str, nn.Module]:
    check_number("model.dropout", dropout, 0, 1, below=True)
    layers: dict[str, nn.Module] = {"flatten": nn.Flatten()}
    for index, size in enumerate(_sizes("model.hidden", hidden), 1):
        layers[f"fc{index}"], layers[f"fc{index}_relu"] = nn.Linear(width, size), nn.ReLU()
        if dropout:
            layers[f"fc{index}_dropout"] = nn.Dropout(dropout)
        width = size
    return layers | {"head": nn.Linear(width, outputs)}


def _sizes(key: str, sizes: Any) -> list[int]:
    if not isinstance(sizes, list | tuple | int):
        raise ValueError(f"{key} is {sizes!r}, but must be a list of whole numbers, such as [256, 128].")
    return [check_integer(key, size, 1) for size in ([sizes] if isinstance(sizes, int) else sizes)]


MODELS: dict[str, Callable[..., nn.Module]] = {"mlp": mlp, "cnn": cnn}
LOSSES: dict[str, Callable[..., Any]] = {"cross_entropy": cross_entropy, "mse": mse}
