"""Notice parameters and layers that have been taken out of a model.

A parameter that its layer has replaced is an error before the step, since the model's weight would not train. A layer
that has left the model may have been removed on purpose, so that is a warning after the step.
"""

from collections.abc import Iterable

from ...pure.checks import listed
from ..host.warning import warn
from ..inplace.tensors import is_sharded
from .catalog import Catalog
from .info import ParameterInfo


def check_still_in_module(infos: Iterable[ParameterInfo]) -> None:
    """Refuse a parameter that its own layer has swapped for another. FSDP2 does so for a while with sharded ones."""
    for info in infos:
        module = None if is_sharded(info.param) else info.module
        if module is not None and all(param is not info.param for param in module.parameters()):
            raise RuntimeError(
                f"The model no longer holds {info.name!r}, so this optimizer would train nothing. Make the optimizer "
                "and call sparsify after whatever replaces parameters, such as fully_shard."
            )


class MembershipCheck:
    """Warns once of each parameter that its model no longer holds."""

    def __init__(self) -> None:
        self._gone: set[ParameterInfo] = set()

    def __call__(self, catalog: Catalog, infos: Iterable[ParameterInfo]) -> None:
        """Look for ``infos`` in the catalog's model, which takes a walk through it."""
        model, infos = catalog.model, [info for info in infos if info.owner is not None and info not in self._gone]
        if model is None or not infos:
            return
        modules = set(model.modules())  # not by parameters alone, for which FSDP2 may show gathered copies
        gone = [info for info in infos if info.module not in modules]
        self._gone.update(gone)
        tied = set(model.parameters()) if gone else set()
        if names := [info.name for info in gone if info.param not in tied]:
            warn(
                f"The model no longer holds {listed(names)}, and this optimizer does not train what has taken its "
                "place. Change the model first, then make the optimizer and call sparsify."
            )
