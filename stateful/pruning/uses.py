"""One use of a weight by one batch, as calibration sees it."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..model.products import Product
from .batches import Batch

Block: TypeAlias = Hashable
"""A module, or for a product that is made outside all blocks, the tuple of its weights' infos."""


class Use(NamedTuple):
    """A product with its result. Padding is left out of its inputs and outputs, which are ``(samples, features)``."""

    batch: Batch
    block: Block
    key: Hashable  # the same for this use in the dense and in the pruned model, and in every call of either
    product: Product
    result: Tensor  # that of the call, or the residual sum that it is added to

    def outputs(self) -> Tensor:
        return real_samples(self.batch, self.product.outputs(self.result))

    def inputs(self) -> Iterator[Tensor]:
        """The inputs, in pieces."""
        is_real = None
        if self.batch.padding is not None:
            is_real = real_flags(self.batch, self.product.outputs(self.result))
        start = 0
        for piece in self.product.inputs():
            rows = _flat(piece)
            yield rows if is_real is None else rows[is_real[start : start + len(rows)]]
            start += len(rows)


def real_samples(batch: Batch, values: Tensor) -> Tensor:
    """``values`` of shape ``(..., features)`` as a matrix, without the padding."""
    return _flat(batch.real_rows(values))


def real_flags(batch: Batch, values: Tensor) -> Tensor:
    """For each row of ``values``, of shape ``(..., features)``, whether it is no padding."""
    numbers = torch.arange(values.shape[:-1].numel(), device=values.device)
    return torch.isin(numbers, batch.real_rows(numbers.view(*values.shape[:-1], 1)))


def _flat(values: Tensor) -> Tensor:
    return values.reshape(values.shape[:-1].numel(), values.shape[-1])
