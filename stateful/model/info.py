"""What is known of one parameter. Selection, patterns, budgets and the report all ask this."""

import math
import weakref
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ...pure import Pattern
from ...pure.parameters.selection import Parameter
from ...pure.parameters.unprunable import follows_a_formula
from ...pure.parameters.weight_norm import from_saved_form, normalized_weight
from ..inplace.tensors import local, placed_like, whole
from ..layers.base import SparseLayer
from . import parametrizations


@dataclass(eq=False)
class ParameterInfo(Parameter):
    """One parameter. For a sparse ``layer``, ``names`` and ``shape`` are those of the weight that it stands for."""

    multiplies: bool = False  # whether some layer multiplies its input by it, as a head does by a tied embedding
    guessed: bool = False  # whether axes is a guess, since neither the layer's type nor the user has said what they are
    frozen: bool = False  # whether it takes no gradient, and the user has not said that it is a weight
    frozen_alone: bool = False  # whether at least half of the model's weights train, although this one is frozen
    gain: Tensor | None = None  # where it is the direction of a weight normalization, the gain
    chain: nn.Module | None = None  # where it is under another parametrization, the module that computes the weight
    layer: SparseLayer | None = None
    owner: "weakref.ref[nn.Module] | None" = field(default=None, repr=False)

    @property
    def shape(self) -> torch.Size:
        return self.param.shape if self.layer is None else self.layer.weight_shape

    @property
    def module(self) -> nn.Module | None:
        """The layer that the parameter belongs to, if that is known and still alive."""
        return None if self.owner is None else self.owner()

    @property
    def span(self) -> int:
        """What ERK keeps weights in proportion to."""
        return self.axes.span(self.shape)

    @cached_property
    def keeps_zeros(self) -> bool:
        """Whether a zero in the parameter is a zero in the weight that the layer multiplies by."""
        return self.chain is None or parametrizations.keeps_zeros(self.chain, self.param)

    @cached_property
    def may_be_constant(self) -> bool:
        """Whether it is frozen, and either has regular values or is a bare parameter among weights that train."""
        if not self.frozen or self.layer is not None or self.param.is_meta or is_quantized(self.param):
            return False
        return (self.frozen_alone and self.guessed) or self._is_regular

    @property
    def is_constant(self) -> bool:
        """Whether it is surely a constant. With many weights to an output, it could as well be learned and rounded."""
        return self.may_be_constant and self._is_regular and math.prod(self.axes.sizes(self.shape)[3:]) <= 64

    @cached_property
    def _is_regular(self) -> bool:
        return follows_a_formula(whole(self.param))

    def loses_classes(self, pattern: Pattern) -> bool:
        return self.layer is None and super().loses_classes(pattern)

    def stays_within(self, mask: Tensor | None) -> bool:
        """Whether the weight needs no pruning by ``mask``: it is zero outside it, or it is a sparse layer's."""
        if self.layer is not None:
            return True
        if not isinstance(mask, Tensor) or mask.shape != self.shape:
            return False
        return not ((whole(self.param) != 0).cpu() & (whole(mask) == 0).cpu()).any()

    def computed_weight(self, values: Tensor | None = None) -> Tensor:
        """The tensor that the layer multiplies by, if the parameter held ``values``. It may have another shape."""
        values = self.param.detach() if values is None else values
        if self.chain is not None:
            tensors = {name: whole(values if one is self.param else one) for name, one in self.chain.named_parameters()}
            return parametrizations.compute(self.chain, tensors)
        return values if self.gain is None else normalized_weight(whole(self.gain), whole(values))

    def effective_weight(self, values: Tensor | None = None) -> Tensor:
        """What scores see as the weight: the computed one, placed like the parameter, if it has the same zeros."""
        if (self.gain is None and self.chain is None) or not self.keeps_zeros:
            return self.param.detach() if values is None else values
        return placed_like(self.computed_weight(values), self.param)

    def make_safe_to_prune(self) -> None:
        """See to it that the layer computes no NaN from a row of zeros."""
        if self.gain is not None and (module := self.module) is not None:
            parametrizations.make_weight_norm_safe(module, self.param)

    def restore_empty_rows(self) -> None:
        """Bring back the empty rows of a weight normalization, if its ``state_dict`` was loaded before it had hooks."""
        if self.gain is not None:
            state = {"weight_g": self.gain, "weight_v": self.param}
            for key, values in parametrizations.converted_rows(from_saved_form, state, "weight_v").items():
                state[key].detach().copy_(values)

    def plain(self) -> dict[str, Any]:
        """The fields that a pickle holds."""
        return {one.name: getattr(self, one.name) for one in fields(self) if one.name != "owner"}


def is_quantized(weight: Tensor) -> bool:
    """Whether ``weight`` holds codes: anything but plain numbers of 16 bits or more, or a subclass around those."""
    weight = local(weight)
    if not (weight.is_floating_point() or weight.is_complex()) or weight.itemsize < 2:
        return True
    if getattr(weight, "quant_state", None) is not None:  # bitsandbytes can pack its codes into any dtype
        return True
    if type(weight).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return False
    parts = [part for part in vars(weight).values() if isinstance(part, Tensor)]
    return [(part.shape, part.dtype) for part in parts] != [(weight.shape, weight.dtype)] or is_quantized(parts[0])
