"""Draw a random sparse layer in time and memory proportional to its kept weights. Eager only."""

import torch
from torch import Tensor

from .best import kept_at

_SHUFFLE_ABOVE = 1 / 8  # at a higher density, repeated draws collide too often


def random_positions(size: int, count: int, generator: torch.Generator) -> Tensor:
    """Return ``count`` rising positions below ``size``. Every such set is equally likely."""
    if count > size * _SHUFFLE_ABOVE:
        return torch.randperm(size, generator=generator, device="cpu")[:count].sort().values
    positions = torch.empty(0, dtype=torch.int64, device="cpu")
    while missing := count - len(positions):
        # Given the size itself, torch may draw from 32 bits, which favors low positions.
        drawn = torch.randint(1 << 62, (missing,), generator=generator, device="cpu").remainder_(size)
        positions = torch.cat([positions, drawn]).unique()
    return positions


def random_linear(outputs: int, inputs: int, sparsity: float, seed: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return a weight, as a COO tensor, and a bias. They are drawn as ``nn.Linear``'s, for an output's kept inputs."""
    generator = torch.Generator().manual_seed(seed)
    count = int(kept_at(sparsity, outputs * inputs))
    positions = random_positions(outputs * inputs, count, generator)
    bound = max(count / outputs, 1) ** -0.5
    values = torch.empty(count, dtype=dtype, device="cpu").uniform_(-bound, bound, generator=generator)
    bias = torch.empty(outputs, dtype=dtype, device="cpu").uniform_(-bound, bound, generator=generator)
    indices = torch.stack([positions // inputs, positions % inputs])
    return torch.sparse_coo_tensor(indices, values, (outputs, inputs), check_invariants=False), bias
