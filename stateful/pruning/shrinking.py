"""``shrink``: from masked units to a smaller model."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.checks import check_is_module, listed
from ...pure.masks.structure.units import Flags, UnitGroup, kept_indices, removable, units_in_use, without_units
from ..host.modes import uncompiled
from ..host.warning import warn
from ..model.inputs import Inputs
from ..model.names import unwrapped
from ..model.report import staying_lines
from ..model.stacks import bypassing, remove_blocks
from ..model.transformers.config import update_config
from ..model.transformers.settings import has_config
from ..model.units.deferred import DeferredCopy
from ..model.units.finding import find_units
from ..model.units.outputs import difference, precise_outputs, widened
from ..model.units.resizing import copy_with, resize, tensors_of

_NONE_MASKED = "none is masked"


def shrink(model: nn.Module, example: Any) -> nn.Module:
    """Return a smaller copy of a model, without its pruned channels, neurons and attention heads.

    First prune with the pattern ``"units"``, by :func:`~regrow.stateful.prune` or :func:`~regrow.stateful.sparsify`.
    ``shrink`` then removes each unit for which both the weights that produce it and those that read it are all zero.
    The copy is an ordinary module of the same class, and needs no sparse kernel. For a model of Transformers, the new
    sizes are also written to the copy's ``config``, if that can express them. Start with
    :doc:`/tutorials/smaller-and-faster`; :doc:`/guides/shrinking` has the details, and :class:`~regrow.pure.Units` the
    paper. A :class:`~regrow.pure.SparsityWarning` says if no unit is pruned, or if a pruned one cannot be removed.

    Args:
        model: The pruned model, which is not changed. The wrappers of ``torch.compile`` and DDP are left out of the
            copy.
        example: An input of the model, a tuple of its arguments, or a dict of its keyword arguments. It is run to find
            which layers depend on each other, and to check the copy. A dummy of zeros will do.

    Raises:
        RuntimeError: If the copy's outputs on ``example`` differ from the model's by more than rounding explains.
        ValueError: If the model does not run on ``example``, cannot be deep-copied, or is sharded or TorchScript.

    Example:
        >>> from torch import nn
        >>> from regrow.stateful import load_shrunk, prune, shrink
        >>> def make_model():
        ...     return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
        >>> model, x = make_model(), torch.randn(1, 4)
        >>> config = prune(model, {"sparsity": 0.75, "pattern": "units", "example": x, "method": "magnitude"})
        >>> small = shrink(model, x)
        >>> small[0]
        Linear(in_features=4, out_features=4, bias=True)
        >>> load_shrunk(make_model(), small.state_dict())[2]
        Linear(in_features=4, out_features=2, bias=True)
    """
    check_is_module(model)
    model = unwrapped(model)
    example = Inputs.of(example, model)
    tensors = tensors_of(model)
    kept: dict[UnitGroup, Tensor] = {}  # of every group, also of those that then fail their trial

    def why_not(group: UnitGroup) -> str | None:
        kept[group] = removable(group, units_in_use(group, tensors))
        return _NONE_MASKED if kept[group].all() else None

    with torch.inference_mode(False), torch.no_grad(), uncompiled():
        groups, staying = find_units(model, example, why_not)
    small, undescribed = _checked_copy(model, example, groups, {group.name: kept[group] for group in groups}, [])
    masked = {name for group, flags in kept.items() if not flags.all() for name in group.producers()}
    if stuck := {name: why for name, why in staying.items() if name in masked and why != _NONE_MASKED}:
        warn(" ".join(["Some units are masked, but cannot be removed.", *staying_lines(stuck)]))
    elif not groups:
        warn("No unit is masked, so the copy is no smaller. Prune with the pattern 'units' first.")
    if groups and undescribed:
        warn(
            f"The model's Transformers config cannot describe the new shapes of {listed(undescribed)}, so "
            "from_pretrained will not load this model. Load it with load_shrunk, or prune "
            "again with those layers excluded and the same sparsity in all others."
        )
    return small


def shrunk(model: nn.Module, example: Inputs, groups: Sequence[UnitGroup], kept: Flags) -> nn.Module:
    """A copy of ``model`` with only the ``kept`` units. It is not checked, and shares the tensors that lose none."""
    tensors = tensors_of(model)
    smaller = {}
    with torch.inference_mode(False), torch.no_grad():
        for name, indices in kept_indices(groups, kept).items():
            if not all(flags.all() for flags in indices.values()):
                smaller[tensors[name]] = laid_out_like(tensors[name], without_units(tensors[name].detach(), indices))
        small = copy_with(model, {})
        resize(small, smaller, example)
        return small


def finished(
    model: nn.Module, example: Inputs, groups: Sequence[UnitGroup], kept: Flags, blocks: list[str]
) -> tuple[nn.Module, bool]:
    """An independent copy with only the ``kept`` units and without ``blocks``, and whether it is portable.

    The other units must be masked in ``model``: the copy has to compute what that does with the blocks bypassed.
    Portable means that ``from_pretrained`` loads what the copy's ``save_pretrained`` writes.
    """
    small, undescribed = _checked_copy(model, example, groups, kept, blocks)
    return small, has_config(small) and not undescribed


def _checked_copy(
    model: nn.Module, example: Inputs, groups: Sequence[UnitGroup], kept: Flags, blocks: list[str]
) -> tuple[nn.Module, list[str]]:
    """The copy that :func:`finished` returns, and the names of the tensors that its config cannot describe."""
    with torch.inference_mode(False), torch.no_grad(), uncompiled():
        small = shrunk(model, example, groups, kept)
        remove_blocks(small, blocks)
        resize(small, {one: laid_out_like(one, one.detach().clone()) for one in tensors_of(small).values()})
        undescribed = update_config(small, example)
        if why := _difference(model, small, example, blocks):
            raise RuntimeError(
                f"Without its masked units, the model does not compute the same on example: {why}. If the model "
                "draws random numbers in evaluation mode, or gives NaN, fix that. Otherwise prune again, and exclude "
                "the layers whose sizes the model's code depends on."
            )
    return small, undescribed


def laid_out_like(old: Tensor, values: Tensor) -> Tensor:
    """``values``, with its channels last if ``old`` has them so."""
    if values.layout != torch.strided:
        return values
    is_last = old.dim() == 4 and old.is_contiguous(memory_format=torch.channels_last) and not old.is_contiguous()
    return values.contiguous(memory_format=torch.channels_last if is_last else torch.contiguous_format)


def _outputs(model: nn.Module, example: Inputs, bypassed: Sequence[str], dtype: torch.dtype) -> dict[str, Tensor]:
    """The outputs of a copy of ``model`` in ``dtype`` or better."""
    widen = partial(widened, dtype=dtype)
    narrow = [one for one in tensors_of(model).values() if one.itemsize < dtype.itemsize and one.is_floating_point()]
    with (
        torch.inference_mode(),
        DeferredCopy(model, dict.fromkeys(narrow, widen)) as copy,
        bypassing(copy.model, bypassed),
    ):
        return precise_outputs(copy.model, example.map(widen))


def _difference(model: nn.Module, small: nn.Module, example: Inputs, blocks: Sequence[str]) -> str | None:
    expected = _outputs(model, example, blocks, torch.float32)
    try:
        why = difference(expected, _outputs(small, example, [], torch.float32))
    except Exception as error:
        return f"it raises {type(error).__name__}: {error}"
    if why:  # a deep model can amplify float32's rounding beyond the limit
        with contextlib.suppress(Exception):  # not every model or device runs in float64
            outputs = _outputs(model, example, blocks, torch.float64), _outputs(small, example, [], torch.float64)
            return difference(*outputs, tolerance=torch.finfo(torch.float32).eps ** 0.5)
    return why
