"""What a device can do."""

import torch
from torch import Tensor


def where_float64_works(tensor: Tensor) -> Tensor:
    """``tensor`` itself, or a copy on the CPU if its device has no float64, as Apple's has not."""
    if tensor.is_cpu or torch.compiler.is_compiling():
        return tensor
    try:
        torch.ones(1, dtype=torch.float64, device=tensor.device)
    except (TypeError, RuntimeError):
        return tensor.cpu()
    return tensor
