"""The scores of first masks. Each prunes existing zeros first."""

import torch
from torch import Tensor

from ..scalars import as_float
from . import ScoreInput


def magnitude_then_noise(layer: ScoreInput) -> Tensor:
    """Each weight's magnitude, with ties broken at random: a constant layer would otherwise keep only its first rows.

    The noise raises a magnitude by less than half the distance to the next float32.
    """
    magnitude = as_float(layer.weight.abs())
    noise = layer.noise().to(magnitude.device).double() * 2.0**-56
    return magnitude + (magnitude + 1e-60) * noise


def random_zeros_first(layer: ScoreInput) -> Tensor:
    """A random number for each weight."""
    return torch.where(layer.weight == 0, -1, layer.noise())


def checkerboard_zeros_first(layer: ScoreInput) -> Tensor:
    """Rank whole wrapped diagonals by their reversed bits: every second one first, and so on, evenly spread."""
    weight = layer.weight
    rows = max(weight.shape[0], 1) if weight.dim() > 1 else 1
    columns = weight.numel() // rows
    diagonal = torch.arange(columns, dtype=torch.int32, device=weight.device)
    rank = torch.full_like(diagonal, 1 << 30)
    for bit in range(min(columns.bit_length(), 30)):
        rank = rank - (((diagonal >> bit) & 1) << (29 - bit))
    rolled = (torch.arange(rows, dtype=torch.int32, device=weight.device)[:, None] + diagonal) % max(columns, 1)
    return torch.where(weight == 0, -1, rank[rolled].reshape(weight.shape))
