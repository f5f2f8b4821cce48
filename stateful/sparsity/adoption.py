"""Take over a model that ``torch.nn.utils.prune`` has pruned."""

from typing import Any

from torch import nn
from torch.nn.utils import prune

from .catalog import clean_names, join


def adopt_pruned(model: nn.Module) -> dict[str, Any]:
    """Turn the model's ``torch.nn.utils.prune`` masks into real zeros, and return the config that keeps them.

    Each ``weight_orig`` is ``weight`` again, and still the same parameter, so an optimizer made earlier stays good.

    >>> model = prune.l1_unstructured(nn.Linear(4, 2), "weight", amount=0.75)
    >>> int(adopt_pruned(model)["init_method"]["weight"].sum())
    2
    """
    masks = {}
    paths = clean_names(model)
    for path, module in model.named_modules():
        for hook in list(module._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                masks[join(paths[path], hook._tensor_name)] = getattr(module, f"{hook._tensor_name}_mask") != 0
                prune.remove(module, hook._tensor_name)
    if not masks:
        raise ValueError("No parameter is pruned by torch.nn.utils.prune. After prune.remove, use 'from_zeros'.")
    return {"init_method": masks, "param_filter": list(masks)}
