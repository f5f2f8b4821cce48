"""A mask at a bit for each weight: in row-major order, with the lowest bit of a byte first."""

import torch
from torch import Tensor
from torch.nn import functional


def packed(mask: Tensor) -> Tensor:
    flags = functional.pad(mask.flatten().to(torch.uint8), (0, -mask.numel() % 8))
    return (flags.view(-1, 8) << _shifts(flags)).sum(1, dtype=torch.uint8)


def unpacked(bits: Tensor, shape: torch.Size) -> Tensor:
    flags = (bits[:, None] >> _shifts(bits)) & 1
    return flags.flatten()[: shape.numel()].reshape(shape).bool()


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)
