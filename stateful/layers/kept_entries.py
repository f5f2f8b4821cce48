"""Take the kept entries out of a dense weight or one of torch's sparse tensors."""

import torch
from torch import Tensor

from ...pure.masks.make import check_mask
from ...pure.masks.positions import as_positions
from ...pure.torch_private import coo_parts

MOST_INDEXED = torch.iinfo(torch.int32).max


def kept_entries(weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the rising flat positions of the kept entries, and a copy of their values."""
    if max(weight.shape[0], weight.shape[1:].numel()) > MOST_INDEXED:
        raise ValueError(f"The weight has shape {tuple(weight.shape)}, whose rows or columns do not fit int32 indices.")
    weight = weight.detach()
    if weight.layout != torch.strided:
        if mask is not None:
            raise ValueError("A sparse weight keeps the entries that it stores: leave mask out.")
        if not weight.is_sparse:
            weight = _checked(weight).to_sparse_coo()
        return _stored_entries(weight)
    if mask is None:
        mask = weight != 0
    check_mask(mask, weight, "weight")
    positions = as_positions(mask)
    return positions, weight.take(positions)


def _checked(weight: Tensor) -> Tensor:
    """torch makes a compressed tensor without looking at its indices, and trusts them when it converts one."""
    if weight.layout in (torch.sparse_csr, torch.sparse_bsr):
        starts, indices = weight.crow_indices(), weight.col_indices()
    else:
        starts, indices = weight.ccol_indices(), weight.row_indices()
    parts = starts.contiguous(), indices.contiguous(), weight.values()
    try:
        return torch.sparse_compressed_tensor(*parts, weight.shape, layout=weight.layout, check_invariants=True)
    except RuntimeError as error:
        raise ValueError(f"The sparse weight's indices are corrupt: {error}") from None


def _stored_entries(weight: Tensor) -> tuple[Tensor, Tensor]:
    """As in torch, entries of a COO tensor may come in any order, and those at one place add up."""
    if weight.dense_dim():
        raise ValueError("The sparse weight has dense dimensions, but must be sparse in all of them.")
    indices, values = coo_parts(weight)
    positions = indices.new_zeros(len(values))
    for along, size in zip(indices, weight.shape, strict=True):
        if ((along < 0) | (along >= size)).any():
            raise ValueError(f"The sparse weight's indices are corrupt: some lie outside {tuple(weight.shape)}.")
        positions.mul_(size).add_(along)
    if (positions[1:] > positions[:-1]).all():
        return positions, values.clone(memory_format=torch.contiguous_format)
    positions, places = positions.unique(return_inverse=True)
    return positions, values.new_zeros(len(positions)).index_add_(0, places, values)
