"""Take over a model that ``torch.nn.utils.prune`` has pruned."""

from typing import Any

from torch import nn
from torch.nn.utils import prune

from .names import clean_modules, join


def pruned_names(module: nn.Module | None) -> list[str]:
    """The module's own tensors that ``torch.nn.utils.prune`` computes, from ``<name>_orig`` and ``<name>_mask``."""
    if module is None:
        return []
    keys = dict(module.named_parameters(recurse=False))
    originals = [key.removesuffix("_orig") for key in keys if key.endswith("_orig")]
    return [name for name in originals if hasattr(module, f"{name}_mask") and prune.is_pruned(module)]


def adopt_pruned(model: nn.Module) -> dict[str, Any]:
    """Turn the masks of ``torch.nn.utils.prune`` into real zeros, and return the config that keeps them.

    ``model`` is changed in place. Each ``weight_orig`` is ``weight`` again, and still the same parameter, so an
    optimizer made earlier stays valid. The config, for :func:`~regrow.stateful.sparsify`, has the masks as
    ``init_method`` and their names as ``param_filter``. A model without such masks is refused.

    Example:
        >>> from torch.nn.utils import prune
        >>> from regrow.stateful import adopt_pruned, sparsify
        >>> model = prune.l1_unstructured(torch.nn.Linear(4, 2), "weight", amount=0.75)
        >>> config = adopt_pruned(model)
        >>> optimizer = sparsify(model, torch.optim.Adam(model.parameters()), config)
        >>> int(optimizer.masks()["weight"].sum())
        2
    """
    masks = {}
    for path, module in clean_modules(model):
        for name in pruned_names(module):
            masks[join(path, name)] = getattr(module, f"{name}_mask") != 0
            prune.remove(module, name)
    if not masks:
        raise ValueError(
            "No parameter is pruned by torch.nn.utils.prune. If prune.remove has been called already, give sparsify "
            "the config {'init_method': 'from_zeros'}."
        )
    return {"init_method": masks, "param_filter": list(masks)}
