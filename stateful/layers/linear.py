"""The linear layer that stores only its kept weights."""

from typing import Self

import torch
from torch import Tensor, nn

from ...pure.checks import check_flag, check_integer, check_number
from ...pure.kernels.layout import SparseLayout
from ...pure.kernels.linear import sparse_linear
from ...pure.masks.compressed import GradientRows
from ...pure.masks.selection.best import kept_at
from ...pure.masks.selection.sampling import random_linear
from ..host.random_state import as_seed
from .base import SparseLayer
from .kept_entries import MOST_INDEXED


class SparseLinear(SparseLayer):
    """A linear layer that stores and computes only its kept weights.

    The parameter ``values`` holds the kept weights in row order, and there is no dense weight or gradient. It runs in
    float32 or float64 on the CPU, and under autocast takes and gives bfloat16.
    :func:`~regrow.stateful.to_sparse_layers` makes such layers from those of a model;
    see :doc:`/guides/speed-and-memory`.

    Args:
        weight: An ``(out_features, in_features)`` matrix, whose kept entries are copied. If it is one of torch's
            sparse tensors, the entries that it stores are kept, and it is never made dense.
        mask: Which entries of a dense weight are kept. By default those that are not zero.
        bias: The bias to copy, or ``None`` for a layer without one.

    Example:
        >>> from regrow.stateful import SparseLinear
        >>> SparseLinear(torch.tensor([[1.0, 0.0, 2.0], [0.0, 3.0, 0.0]])).values.tolist()
        [1.0, 2.0, 3.0]
    """

    dense_class: type[nn.Module] = nn.Linear

    def __init__(self, weight: Tensor, mask: Tensor | None = None, bias: Tensor | None = None) -> None:
        super().__init__(weight, mask, bias, dimensions=2)
        self.out_features, self.in_features = weight.shape

    @classmethod
    def random(
        cls,
        in_features: int,
        out_features: int,
        sparsity: float,
        *,
        seed: int | None = None,
        bias: bool = True,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Make a layer with random positions, in time and memory proportional to its kept weights.

        Use it for a layer that would not fit in memory if it were dense. ``in_features``, ``out_features`` and ``bias``
        are as in ``nn.Linear``. The values start as that layer's would with the mean number of kept inputs.

        Args:
            sparsity: The share of the weights to leave out.
            seed: The seed of the positions and values. By default one is drawn from torch's global generator.
            dtype: ``torch.float32`` or ``torch.float64``. By default torch's default dtype.
        """
        inputs = check_integer("in_features", in_features, 1, MOST_INDEXED)
        outputs = check_integer("out_features", out_features, 1, MOST_INDEXED)
        sparsity = float(check_number("sparsity", sparsity, 0, 1))
        bias = check_flag("bias", bias)
        if (count := int(kept_at(sparsity, outputs * inputs))) > MOST_INDEXED:
            raise ValueError(f"sparsity is {sparsity}, which keeps {count:,} weights: too many for int32 indices.")
        dtype = dtype or torch.get_default_dtype()
        if dtype not in (torch.float32, torch.float64):
            raise ValueError(f"dtype is {dtype}, but must be torch.float32 or torch.float64.")
        weight, drawn_bias = random_linear(outputs, inputs, sparsity, as_seed(seed), dtype)
        return cls(weight, bias=drawn_bias if bias else None)

    @property
    def weight_shape(self) -> torch.Size:
        """The shape of the dense weight: ``(out_features, in_features)``, or the reverse if ``transposed``."""
        sides = self.out_features, self.in_features
        return torch.Size(sides[::-1] if self.transposed else sides)

    def _saves_shape(self) -> bool:
        # A converted nn.Linear has never saved one, and torch.distributed.checkpoint refuses a file that lacks a key.
        return self.transposed or not self.was_dense

    def _product(self, x: Tensor, values: Tensor, layout: SparseLayout) -> Tensor:
        return sparse_linear(x, values, layout, self.bias, transposed=self.transposed)

    def _gradient_rows(self, x: Tensor, grad: Tensor) -> GradientRows:
        inputs, outputs = (tensor.reshape(-1, tensor.shape[-1]).clone() for tensor in (x, grad))
        left, right = (inputs, outputs) if self.transposed else (outputs, inputs)
        return lambda start, stop: left[:, start:stop].T @ right

    def extra_repr(self) -> str:
        text = f"{self.in_features}, {self.out_features}, {super().extra_repr()}"
        return f"{text}, transposed=True" if self.transposed else text
