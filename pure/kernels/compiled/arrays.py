"""Hand a tensor to a kernel as a NumPy array."""

from typing import Any

from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from ...torch_private import is_zero_tensor


def array_of(tensor: Tensor) -> Any:
    """The values as a contiguous array, in the tensor's own memory where that holds them so.

    ``tensor.numpy()`` would forbid for good that the tensor is resized, so it is called on an alias.
    """
    if tensor.is_neg() or is_zero_tensor(tensor):
        tensor = tensor.clone()
    return from_dlpack(to_dlpack(tensor.contiguous())).numpy()
