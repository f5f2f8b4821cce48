"""Check saved masks against their pattern, which regrow 0.1 laid along the wrong axes of some layers."""

from collections.abc import Iterable

from torch import Tensor

from ...pure import Pattern, Unstructured
from ...pure.checks import listed
from ...pure.config.checks import has_pattern
from ..host.warning import warn
from ..inplace.tensors import whole
from .info import ParameterInfo


def _has(mask: Tensor, pattern: Pattern) -> bool:
    try:
        return has_pattern(mask, pattern, still_pruning=True)
    except ValueError:  # it does not even fit the shape
        return False


def check_saved_patterns(saved: Iterable[tuple[ParameterInfo, Pattern, Tensor]]) -> None:
    """Refuse a mask that lacks its pattern. Warn of those that have it along their former axes."""
    misplaced = []
    for info, pattern, mask in saved:
        if pattern == Unstructured() or _has(mask := whole(mask), info.oriented(pattern)):
            continue
        if not _has(mask, info.formerly_oriented(pattern)):
            raise ValueError(
                f"The mask of {info.name!r} in the state_dict does not have the pattern {pattern}. Resume with the "
                "pattern that the run had, or with none."
            )
        misplaced.append(info.name)
    if misplaced:
        warn(
            f"The saved masks of {listed(misplaced)} have their pattern along the stored dimensions, which are not "
            "the layer's inputs and outputs. They are loaded as they are, so load the weights after sparsify. The "
            "next update, if there is one, moves them to the true axes; so does a new sparsify with init_method='topk'."
        )
