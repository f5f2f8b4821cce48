"""What settings and masks go together. ``sparse_update`` and the classes refuse, and warn of, the same things."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..algorithms import MOVEMENT, Algorithm
from ..checks import a_type, listed
from ..masks.budgets.shares import Distribution, matches
from ..masks.structure.patterns import Channels, Pattern, Unstructured, arranged_shape
from ..scalars import is_readable


def why_updates_are_too_rare(algorithm: Algorithm | None, freq: int) -> str | None:
    """Movement pruning was measured to fail with an update every 10 steps, where it works with one at every step."""
    if algorithm == MOVEMENT and freq >= 10:
        return (
            f"Movement pruning is set to update its masks every {freq} steps, which can ruin the model's accuracy. "
            "Update them at every step: set the freq of update to 1."
        )
    return None


def why_channels_do_not_regrow(pattern: Pattern, algorithm: Algorithm | None) -> str | None:
    """The message for an algorithm that grows whole channels back."""
    if isinstance(pattern, Channels) and algorithm is not None and algorithm.grow is not None:
        return (
            "The pattern 'channels' is regrown. A channel grows back at zero, where a ReLU after it may pass no "
            "gradient: then SET's new channels never learn, and RigL never changes the mask. Prune channels with GMP: "
            "algorithm='gmp'."
        )
    return None


def check_patterns_fit(layers: Iterable[tuple[str, Sequence[int], Pattern]], distribution: Distribution) -> None:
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
                f"distribution is {distribution!r}, but the pattern {pattern} "
                + (
                    f"fixes the sparsity of {name!r}, so it allows only 'uniform'."
                    if fixed
                    else f"keeps equally many weights in each group of {name!r}, so it allows any but 'global'."
                )
            )
    if misfits:
        reasons, them = list(misfits.values()), "them" if len(misfits) > 1 else "it"
        more = [f"Nor does it fit {len(reasons) - 5} more."] if len(reasons) > 5 else []
        way_out = f"Choose another pattern for {them}, or leave {them} dense with exclude={list(misfits)}."
        raise ValueError(" ".join([*reasons[:5], *more, way_out, f"In a Recipe, leave {them} out of names."]))


def check_globs_match(distribution: Distribution, names: Sequence[str]) -> None:
    """Refuse a glob of a budget that selects none of the sparse weights: a typo would give them another sparsity."""
    for glob in distribution if isinstance(distribution, Mapping) else ():
        if not any([matches(name, glob) for name in names]):  # noqa: C419  the compiler takes no generator
            raise ValueError(f"distribution has {glob!r}, which matches none of the sparse weights: {listed(names)}.")


def check_pattern_sparsity(pattern: Pattern, algorithm: Algorithm | None, first: float, last: float) -> None:
    """N:M is a sparsity too, which a run must have throughout. An algorithm that prunes may rise to it."""
    if pattern.sparsity is None:
        return
    rises = algorithm is not None and algorithm.prunes and first <= last
    for value in [first] if algorithm is None else [last] if rises else [first, last]:
        if abs(value - pattern.sparsity) > 1e-6:
            raise ValueError(
                f"sparsity comes to {value:.6g}, but the pattern {pattern} means a sparsity of "
                f"{pattern.sparsity:.6g}. Leave sparsity out, or make it end there."
            )


def check_has_update(algorithm: Algorithm | None, update: Any) -> None:
    """Refuse to rewire at every step just because no update schedule was given, and one that would go unused."""
    if algorithm is not None and algorithm.is_dense_step is not None:
        if update is not None:
            raise ValueError("update is given, but this algorithm updates when its phases change: leave update out.")
    elif algorithm is not None and algorithm.grow is not None and update is None:
        raise ValueError(
            "update is missing, but an algorithm that regrows needs one: {'freq': 100} in a config, or a function "
            "such as lambda t: t % 100 == 0."
        )


def check_algorithm_settings(algorithm: Algorithm | None, decay: float, total_steps: int | None) -> None:
    """Refuse a setting that ``algorithm`` has no use for, and ask for the one that it needs."""
    if decay and (algorithm is None or not algorithm.latent):
        raise ValueError(f"decay is {decay}, but only an algorithm with latent weights, such as 'ste', takes it.")
    has_phases = algorithm is not None and algorithm.is_dense_step is not None
    if has_phases and total_steps is None:
        raise ValueError("total_steps is missing, but this algorithm needs the length of the run for its phases.")
    if total_steps is not None and not has_phases:
        raise ValueError(f"total_steps is {total_steps}, but only an algorithm with phases, such as 'acdc', takes it.")


def check_phases_have_sparsity(algorithm: Algorithm | None, has_sparsity: bool) -> None:
    """After a dense phase there is no count left to keep."""
    if algorithm is not None and algorithm.is_dense_step is not None and not has_sparsity:
        raise ValueError("sparsity is missing, but an algorithm with dense phases needs one to prune to after each.")


def check_mask_shape(value: Any, name: str, shape: torch.Size, source: str) -> None:
    """Refuse what ``source`` gave as the mask of ``name``, unless it is a tensor of ``shape``."""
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
    units, to_mask = pattern.unit_mask(mask)
    counts = units.sum(-1)
    if pattern.sparsity is None or still_pruning:
        balanced = (counts == counts[:1]).all()
    else:  # a kept weight may happen to be zero, and fewer than N of M is still N:M
        balanced = (counts <= round((1 - pattern.sparsity) * units.shape[-1])).all()
    return bool(balanced) and torch.equal(to_mask(units), mask)
