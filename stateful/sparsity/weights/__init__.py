"""A model's sparse weights. Callers use :class:`SparseWeight`, and never ask which kind they have."""

from ....pure import Algorithm
from ...model.catalog import ParameterInfo
from .base import Change, Gradient, SparseWeight, States
from .compressed import CompressedWeight
from .latent import LatentWeight
from .masked import MaskedWeight, has_weights_outside

__all__ = ["Change", "Gradient", "SparseWeight", "has_weights_outside", "make_weight"]


def make_weight(info: ParameterInfo, states: States | None = None, algorithm: Algorithm | None = None) -> SparseWeight:
    """The one place that tells the kinds of weight apart. Without ``states``, the weight is new and keeps its own."""
    states = {info.param: {}} if states is None else states
    if info.layer is not None:
        return CompressedWeight(info, states, info.layer)
    if algorithm is not None and algorithm.latent:
        return LatentWeight(info, states)
    return MaskedWeight(info, states)
