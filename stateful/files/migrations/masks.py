"""Open the masks of releases that chose other weights by default, or laid patterns along other axes."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from ....pure import Axes, Pattern, Transposed
from ....pure.checks import listed
from ....pure.config import ParsedConfig
from ....pure.masks.checks import has_pattern
from ....pure.parameters.selection import P, Parameter, filtered
from ...host.warning import warn


def sparse_in_earlier_releases(parameters: Iterable[P], config: ParsedConfig) -> list[P]:
    """Those of ``parameters`` that ``config`` may have selected then: the default used to take more matrices."""
    if config.param_filter is not None:
        return []
    matrices = [one for one in parameters if len(one.shape) > 1]
    return filtered(matrices, replace(config, param_filter="*"))


def accept_patterns_along_stored_axes(masks: Iterable[tuple[Parameter, Pattern, Tensor]]) -> list[str]:
    """Of ``masks`` that lack their pattern, warn of those that have it as regrow 0.1 laid it, and name them."""
    names = [parameter.name for parameter, pattern, mask in masks if _has_it_as_stored(parameter, pattern, mask)]
    if names:
        warn(
            f"The saved masks of {listed(names)} have their pattern along the stored dimensions, which are not the "
            "layer's inputs and outputs. They are loaded as they are, so load the weights after sparsify. The next "
            "update, if there is one, moves them to the true axes; so does a new sparsify."
        )
    return names


def _has_it_as_stored(parameter: Parameter, pattern: Pattern, mask: Tensor) -> bool:
    if parameter.axes == Axes():
        return False
    return any(has_pattern(mask, stored, still_pruning=True) for stored in (pattern, Transposed(pattern)))


def upgrade_parameter(fields: dict[str, Any]) -> dict[str, Any]:
    """The pickled fields of a ``ParameterInfo``, in today's form. A run of 0.1 goes on along the axes that it had."""
    upgraded = {key: value for key, value in fields.items() if key not in ("transposed", "formerly_default")}
    if "axes" not in fields and fields["transposed"]:
        upgraded["axes"] = Axes(1, 0)
    return upgraded
