"""What settings and masks go together. ``sparse_update`` and the classes refuse, and warn of, the same things."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .masks.patterns import Channels, Pattern, Unstructured, arranged_shape
from .scalars import is_readable

if TYPE_CHECKING:
    from .algorithms import Algorithm


class SparsityWarning(UserWarning):
    """Something is legal, but almost surely not what was meant. The message names the layer and the way out."""

    def __init__(self, message: str) -> None:
        super().__init__(message)


def warn(message: str) -> None:
    """Give a :class:`SparsityWarning`, from the line of the user's code that led to it."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("regrow.", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SparsityWarning, stacklevel=level)


def listed(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def warn_of_empty_layers(targets: Mapping[str, float]) -> None:
    """Give one warning for weights that keep nothing. ``targets`` has their sparsities, of which 1 means just that."""
    if empty := [name for name, target in targets.items() if target < 1]:
        warn(
            f"No weight is left in {listed(empty)}, so no signal passes there. Cap each layer's sparsity with "
            "max_sparsity, lower the sparsity, or leave the layer dense with exclude."
        )


def regrows_channels(pattern: Pattern, algorithm: Algorithm | None) -> bool:
    """Whether whole channels grow back, at zero. See :func:`warn_of_regrown_channels`."""
    return isinstance(pattern, Channels) and algorithm is not None and algorithm.grow is not None


def warn_of_regrown_channels(names: Sequence[str]) -> None:
    """Give one warning for all the weights of which :func:`regrows_channels` holds."""
    if names:
        warn(
            f"The pattern 'channels' is regrown in {listed(names)}. A channel grows back at zero, where a ReLU after "
            "it may pass no gradient: then SET's new channels never learn, and RigL never changes the mask. Prune "
            "channels with GMP: algorithm='gmp'."
        )


def check_patterns_fit(layers: Iterable[tuple[str, Sequence[int], Pattern]], distribution: str) -> None:
    """Refuse patterns that do not fit their layers or the budget. ``layers`` are names, shapes and patterns."""
    misfits = {}
    for name, shape, pattern in layers:
        try:
            competitions = arranged_shape(shape, pattern)[0]
        except ValueError as error:
            misfits[name] = f"The pattern does not fit {name!r}, whose shape is {tuple(shape)}. {error}"
            continue
        fixed = pattern.sparsity is not None
        if (fixed and distribution != "uniform") or (competitions > 1 and distribution == "global"):
            raise ValueError(
                f"distribution is {distribution!r}, but the pattern {pattern} balances the parts of {name!r} and "
                f"allows only 'uniform'{'' if fixed else ' or erk'}."
            )
    if misfits:
        reasons, them = list(misfits.values()), "them" if len(misfits) > 1 else "it"
        more = [f"Nor does it fit {len(reasons) - 5} more."] if len(reasons) > 5 else []
        way_out = f"Choose another pattern for {them}, or leave {them} dense with exclude={list(misfits)}."
        raise ValueError(" ".join([*reasons[:5], *more, way_out]))


def check_pattern_sparsity(pattern: Pattern, algorithm: Algorithm | None, first: float, last: float) -> None:
    """N:M is a sparsity too, which a run must have throughout. An algorithm that only prunes may rise to it."""
    if pattern.sparsity is None:
        return
    rises = algorithm is not None and algorithm.grow is None and first <= last
    for value in [first] if algorithm is None else [last] if rises else [first, last]:
        if abs(value - pattern.sparsity) > 1e-6:
            raise ValueError(
                f"sparsity comes to {value:.6g}, but the pattern {pattern} means a sparsity of "
                f"{pattern.sparsity:.6g}. Leave sparsity out, or make it end there."
            )


def check_has_update(algorithm: Algorithm | None, update: Any) -> None:
    """Refuse to rewire at every step just because no update schedule was given."""
    if algorithm is not None and algorithm.grow is not None and update is None:
        raise ValueError(
            "update is missing, but an algorithm that regrows needs one: {'freq': 100} in a config, or a function "
            "such as lambda t: t % 100 == 0."
        )


def check_mask_shape(value: Any, name: str, shape: torch.Size, source: str) -> None:
    """Refuse what ``source`` gave as the mask of ``name``, unless it is a tensor of ``shape``."""
    if not isinstance(value, Tensor) or value.shape != shape:
        found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
        raise ValueError(f"The mask of {name!r} in {source} {found}, but the weight has shape {tuple(shape)}.")


def as_mask(value: Tensor, name: str, source: str) -> Tensor:
    """Return ``value`` as a bool tensor, if it is one or holds only zeros and ones."""
    if value.dtype == torch.bool:
        return value
    if not is_readable(value) or not ((value == 0) | (value == 1)).all():
        raise ValueError(f"The mask of {name!r} in {source} is {value.dtype}, but must be bool, or only 0 and 1.")
    return value != 0


def has_pattern(mask: Tensor, pattern: Pattern, still_pruning: bool = False) -> bool:
    """Whether ``mask`` has the pattern. With ``still_pruning``, N:M may keep more than N, but as many in each run."""
    if pattern == Unstructured():
        return True
    units, to_mask = pattern.unit_mask(mask)
    counts = units.sum(-1)
    if pattern.sparsity is None or still_pruning:
        balanced = (counts == counts[:1]).all()
    else:  # a kept weight may happen to be zero, and fewer than N of M is still N:M
        balanced = (counts <= round((1 - pattern.sparsity) * units.shape[-1])).all()
    return bool(balanced) and torch.equal(to_mask(units), mask)
