"""Tell whether a layer multiplies its input by a parameter, and along which axes, from its module."""

import re
from collections.abc import Sequence

from torch import nn

from ...pure import Axes
from ...pure.parameters.roles import TORCH_WEIGHT, Role, looks_like_a_weight
from .transformers.layers import is_from_transformers, is_transformers_weight, transformers_axes

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_TORCH_LAYERS = (nn.Linear, nn.Bilinear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_SIDES = [("in_features", "out_features"), ("input_size", "output_size"), ("input_dim", "output_dim")]


def role_in(module: nn.Module, key: str, shape: Sequence[int]) -> Role:
    """The role of the tensor that ``module`` reads as ``key``."""
    if not _is_matrix_outside_lookups(module, key, shape):
        return Role()
    if (axes := _known_axes(module, key, shape)) is not None:
        return Role(axes)
    if _is_own_lookup_or_norm(module, key, shape) or not looks_like_a_weight(key, shape):
        return Role()
    if is_from_transformers(module) and not is_transformers_weight(key):
        return Role()
    if is_transposed(module):
        return Role(Axes(1, 0))
    stacked = getattr(module, "num_experts", None) == shape[0] or re.search("Expert|Mo[Ee]", type(module).__name__)
    if len(shape) == 3 and stacked:
        return Role(Axes(stack=0, inputs=1, outputs=2), guessed=True)  # as torch.bmm takes it
    return Role(Axes(), guessed=key != "weight" or len(shape) == 3)


def _is_matrix_outside_lookups(module: nn.Module, key: str, shape: Sequence[int]) -> bool:
    """Whether a tensor has two or more dimensions, and is no embedding or norm."""
    # Weight normalization renames a class, but its parameters are weights all the same.
    norm = any(cls.__name__.endswith(("Norm", "NormBase")) for cls in type(module).__mro__)
    lookup = isinstance(module, nn.Embedding | nn.EmbeddingBag) or "emb" in key
    return len(shape) > 1 and not lookup and not (norm and key in ("weight", "bias"))


def is_transposed(module: nn.Module) -> bool:
    """Transformers' ``Conv1D`` and transposed convolutions store their weight as ``(inputs, outputs, ...)``."""
    return getattr(module, "transposed", False) is True or (type(module).__name__ == "Conv1D" and hasattr(module, "nf"))


def _known_axes(module: nn.Module, key: str, shape: Sequence[int]) -> Axes | None:
    if (axes := transformers_axes(module, key, len(shape))) is not None:
        return axes
    convolves = isinstance(module, _CONVOLUTIONS) or (hasattr(module, "kernel_size") and len(shape) > 2)
    if key == "weight" and (convolves or is_transposed(module)):
        groups = getattr(module, "groups", 1)
        groups = groups if isinstance(groups, int) and groups > 0 and shape[0] % groups == 0 else 1
        return Axes(1, 0, groups=groups) if is_transposed(module) else Axes(groups=groups)
    if isinstance(module, _TORCH_LAYERS) and TORCH_WEIGHT.fullmatch(key):
        return Axes()
    return _axes_by_sizes(module, shape) if key == "weight" and len(shape) <= 3 else None


def _axes_by_sizes(module: nn.Module, shape: Sequence[int]) -> Axes | None:
    """Attributes such as ``in_features`` and ``out_features`` show the axes, unless they are equal."""
    stack, first = (0, 1) if len(shape) == 3 else ((), 0)
    for sides in _SIDES:
        inputs, outputs = (getattr(module, side, None) for side in sides)
        if isinstance(inputs, int) and isinstance(outputs, int) and inputs != outputs:
            if tuple(shape[first:]) == (outputs, inputs):
                return Axes(first, first + 1, stack)
            if tuple(shape[first:]) == (inputs, outputs):
                return Axes(first + 1, first, stack)
    return None


def _is_own_lookup_or_norm(module: nn.Module, key: str, shape: Sequence[int]) -> bool:
    name = type(module).__name__
    lookup = len(shape) == 2 and (hasattr(module, "num_embeddings") or name.endswith(("Embedding", "Embeddings")))
    return key == "weight" and (lookup or re.search(r"Norm\d[dD]$", name) is not None)
