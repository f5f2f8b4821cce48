"""Check that patterns, budgets and masks fit the weights that they are for."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks import a_type, listed
from ..scalars import is_readable
from .budgets.shares import Distribution, matches
from .structure.patterns import Pattern, Unstructured, arranged_shape


def check_patterns_fit(layers: Iterable[tuple[str, Sequence[int], Pattern]], distribution: Distribution) -> None:
    """Refuse patterns that do not fit their layers or the budget. ``layers`` are names, shapes and patterns."""
    misfits = {}
    for name, shape, pattern in layers:
        try:
            competitions = arranged_shape(shape, pattern)[0]
        except ValueError as error:
            misfits[name] = f"The pattern does not fit {name!r}, whose shape is {tuple(shape)}. {error}"
            continue
        check_budget_is_free(pattern, distribution)
        if competitions > 1 and distribution == "global":
            raise ValueError(
                f"distribution is 'global', but the pattern {pattern} keeps equally many weights in each group of "
                f"{name!r}, so it allows any but 'global'."
            )
    if not misfits:
        return
    sentences = list(misfits.values())[:5]
    if len(misfits) > 5:
        sentences.append(f"Nor does it fit {len(misfits) - 5} more.")
    them = "them" if len(misfits) > 1 else "it"
    sentences.append(f"Choose another pattern for {them}, or leave {them} dense with exclude={list(misfits)}.")
    raise ValueError(" ".join([*sentences, f"In a Recipe, leave {them} out of names."]))


def check_budget_is_free(pattern: Pattern, distribution: Distribution) -> None:
    """Refuse a budget that would vary the sparsity which an N:M pattern fixes."""
    if pattern.sparsity is not None and distribution != "uniform":
        raise ValueError(
            f"distribution is {distribution!r}, but the pattern {pattern} fixes the sparsity of each layer, so it "
            "allows only 'uniform'."
        )


def check_globs_match(distribution: Distribution, names: Sequence[str]) -> None:
    """Refuse a glob of a budget that selects none of the sparse weights: a typo would give them another sparsity."""
    if not isinstance(distribution, Mapping):
        return
    for glob in distribution:
        if not [name for name in names if matches(name, glob)]:
            raise ValueError(f"distribution has {glob!r}, which matches none of the sparse weights: {listed(names)}.")


def check_mask_shape(value: Any, name: str, shape: torch.Size, source: str) -> None:
    if not isinstance(value, Tensor) or value.shape != shape:
        found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is {a_type(value)}"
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
    try:
        units, to_mask = pattern.unit_mask(mask)
    except ValueError:  # it does not even fit the shape
        return False
    counts = units.sum(-1)
    if pattern.sparsity is None or still_pruning:
        balanced = (counts == counts[:1]).all()
    else:  # a kept weight may happen to be zero, and fewer than N of M is still N:M
        balanced = (counts <= round((1 - pattern.sparsity) * units.shape[-1])).all()
    return bool(balanced) and torch.equal(to_mask(units), mask)
