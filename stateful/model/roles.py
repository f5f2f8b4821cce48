"""Tell whether a layer multiplies its input by a parameter, and along which axes, from its module."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from ...pure import Axes
from ...pure.parameters.roles import TORCH_WEIGHT, Role, looks_like_a_weight
from ..layers.base import SparseLayer
from ..layers.convolution import SparseConv2d
from ..layers.linear import SparseLinear
from .names import clean_modules, join
from .transformers.layers import is_conv1d, is_from_transformers, is_transformers_weight, transformers_axes

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_TORCH_LAYERS = (nn.Linear, nn.Bilinear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_SIDES = [("in_features", "out_features"), ("input_size", "output_size"), ("input_dim", "output_dim")]


def role_in(module: nn.Module, key: str, shape: Sequence[int]) -> Role:
    """The role of the tensor that ``module`` reads as ``key``."""
    # Weight normalization renames a class, but its parameters are weights all the same.
    is_norm = any(cls.__name__.endswith(("Norm", "NormBase")) for cls in type(module).__mro__)
    is_lookup = isinstance(module, nn.Embedding | nn.EmbeddingBag) or "emb" in key
    if len(shape) < 2 or is_lookup or (is_norm and key in ("weight", "bias")):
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


def is_transposed(module: nn.Module) -> bool:
    """Whether a layer, such as a transposed convolution, stores its weight as ``(inputs, outputs, ...)``."""
    return getattr(module, "transposed", False) is True or is_conv1d(module)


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


def sparse_class(module: nn.Module | None) -> type[SparseLayer] | None:
    """The sparse layer that ``module`` can become. A subclass may compute something else, and so has none."""
    if type(module) is nn.Linear or is_conv1d(module, exactly=True):
        return SparseLinear
    return SparseConv2d if type(module) is nn.Conv2d else None


def can_be_frozen(module: Any) -> bool:
    """Whether ``module`` computes what a frozen layer does, from parameters of its own."""
    if type(module) is not nn.Conv1d and sparse_class(module) is None:
        return False
    is_plain = type(module.weight) is nn.Parameter and type(module.bias) in (nn.Parameter, type(None))
    has_floats = is_plain and module.weight.is_floating_point() and module.weight.layout == torch.strided
    return has_floats and getattr(module, "groups", 1) == 1 and "forward" not in vars(module)


class DeclaredRoles:
    """The ``sparsity_axes`` of all modules. An outer one overrides an inner one, and an earlier entry a later one."""

    def __init__(self, model: nn.Module) -> None:
        self._axes: dict[str, Axes | None] = {}
        for path, module in clean_modules(model):
            if (declared := getattr(module, "sparsity_axes", None)) is None:
                continue
            if not isinstance(declared, Mapping) or not all(
                isinstance(glob, str) and isinstance(axes, Axes | None) for glob, axes in declared.items()
            ):
                raise ValueError(
                    f"{join(path, 'sparsity_axes')} is {declared!r}, but must map parameter names to a "
                    "regrow.pure.Axes, or to None for a parameter that should stay dense."
                )
            for glob, axes in declared.items():
                self._axes.setdefault(join(path, glob), axes)
        self._unused = dict.fromkeys(self._axes)

    def role_of(self, name: str, shape: Sequence[int]) -> Role | None:
        globs = [glob for glob in self._axes if glob == name or fnmatchcase(name, glob)]
        if not globs:
            return None
        for glob in globs:
            self._unused.pop(glob, None)
        if (axes := self._axes[globs[0]]) is not None:
            try:
                axes.sizes(shape)
            except ValueError as error:
                raise ValueError(f"sparsity_axes does not fit {name!r}. {error}") from None
        return Role(axes)

    def check_all_used(self) -> None:
        """Refuse a name that no parameter has: with that typo a pattern would lie along the wrong axis."""
        if self._unused:
            raise ValueError(f"sparsity_axes names {next(iter(self._unused))!r}, which matches no parameter.")
