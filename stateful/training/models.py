"""The built-in models and losses. A function's keyword-only arguments are its keys in a config."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.checks import as_list, check_integer, check_number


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
    depth, height, width = _image_shape("cnn", shape)
    layers: dict[str, nn.Module] = {}
    for index, size in enumerate(_sizes("model.channels", channels), 1):
        layers[f"conv{index}"] = nn.Conv2d(depth, size, 3, padding=1)
        layers[f"conv{index}_relu"] = nn.ReLU()
        layers[f"conv{index}_pool"] = nn.MaxPool2d(2, ceil_mode=True)
        depth, height, width = size, (height + 1) // 2, (width + 1) // 2
    return nn.Sequential(OrderedDict(layers | _classifier(depth * height * width, hidden, outputs, dropout)))


def resnet(
    shape: Sequence[int], outputs: int, *, channels: Sequence[int] = (32, 64, 128), blocks: int = 2
) -> nn.Module:
    """``stem``, then ``stage1``, ``stage2``, ... of basic blocks, then the mean over the image and ``head``.

    Each stage after the first halves the image. He et al., "Deep Residual Learning for Image Recognition", 2016.
    """
    sizes = _sizes("model.channels", channels)
    blocks = check_integer("model.blocks", blocks, 1)
    if not sizes:
        raise ValueError("model.channels is empty, but must have a number for each stage, such as [32, 64, 128].")
    depth = sizes[0]
    layers: dict[str, nn.Module] = {"stem": nn.Conv2d(_image_shape("resnet", shape)[0], depth, 3, 1, 1, bias=False)}
    layers |= {"stem_norm": nn.BatchNorm2d(depth), "stem_relu": nn.ReLU(inplace=True)}
    for index, size in enumerate(sizes, 1):
        first = _BasicBlock(depth, size, stride=1 if index == 1 else 2)
        layers[f"stage{index}"] = nn.Sequential(first, *(_BasicBlock(size, size, stride=1) for _ in range(blocks - 1)))
        depth = size
    layers["pool"] = nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(OrderedDict(layers | _classifier(depth, (), outputs, 0.0)))


class _BasicBlock(nn.Module):
    """Two 3×3 convolutions, added to the input. A 1×1 ``shortcut`` brings that to their shape, where it differs."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.norm1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.norm2 = nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential()
        if stride > 1 or inputs != outputs:
            self.shortcut.extend([nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        residual = self.norm2(self.conv2(self.norm1(self.conv1(x)).relu_()))
        return residual.add_(self.shortcut(x)).relu_()


def cross_entropy(*, label_smoothing: float = 0.0) -> nn.Module:
    return nn.CrossEntropyLoss(label_smoothing=check_number("loss.label_smoothing", label_smoothing, 0, 1))


def mse() -> Callable[[Tensor, Tensor], Tensor]:
    return _mean_squared_error


def _mean_squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    # Outputs of (batch, 1) against targets of (batch,) would broadcast to a square.
    dtype = torch.promote_types(outputs.dtype, torch.float32)  # under autocast, the targets must not be rounded
    return nn.functional.mse_loss(outputs.reshape(targets.shape).to(dtype), targets.to(dtype))


def _classifier(width: int, hidden: Sequence[int], outputs: int, dropout: float) -> dict[str, nn.Module]:
    check_number("model.dropout", dropout, 0, 1, below=True)
    layers: dict[str, nn.Module] = {"flatten": nn.Flatten()}
    for index, size in enumerate(_sizes("model.hidden", hidden), 1):
        layers[f"fc{index}"] = nn.Linear(width, size)
        layers[f"fc{index}_relu"] = nn.ReLU()
        if dropout:
            layers[f"fc{index}_dropout"] = nn.Dropout(dropout)
        width = size
    return layers | {"head": nn.Linear(width, outputs)}


def _image_shape(model: str, shape: Sequence[int]) -> Sequence[int]:
    if len(shape) != 3:
        raise ValueError(
            f"model.type is {model!r}, which needs inputs of (channels, height, width), not {tuple(shape)}."
        )
    return shape


def _sizes(key: str, sizes: Any) -> list[int]:
    return [check_integer(key, size, 1) for size in ([sizes] if isinstance(sizes, int) else as_list(key, sizes))]


MODELS: dict[str, Callable[..., nn.Module]] = {"mlp": mlp, "cnn": cnn, "resnet": resnet}
LOSSES: dict[str, Callable[..., Any]] = {"cross_entropy": cross_entropy, "mse": mse}
