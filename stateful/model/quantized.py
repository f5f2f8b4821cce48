"""Recognize weights that are stored as codes, where writing a zero need not give a weight of zero."""

from torch import Tensor

from ..inplace.tensors import local


def is_quantized(weight: Tensor) -> bool:
    """Whether ``weight`` is anything but plain numbers of 16 bits or more, or a subclass around one such tensor."""
    weight = local(weight)
    if not (weight.is_floating_point() or weight.is_complex()) or weight.itemsize < 2:
        return True
    if getattr(weight, "quant_state", None) is not None:  # bitsandbytes can pack its codes into any dtype
        return True
    if type(weight).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return False
    parts = [part for part in vars(weight).values() if isinstance(part, Tensor)]
    return [(part.shape, part.dtype) for part in parts] != [(weight.shape, weight.dtype)] or is_quantized(parts[0])
