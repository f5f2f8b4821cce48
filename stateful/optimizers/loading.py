"""Check an optimizer's ``state_dict`` before any of it is loaded."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor


def check_state_fits(optimizer: torch.optim.Optimizer, state_dict: Any, moments: Collection[str]) -> None:
    """Refuse a dict of other groups, of another kind of optimizer, or whose ``moments`` have other shapes."""
    for key, kind in (("state", Mapping), ("param_groups", list | tuple)):
        if not isinstance(state_dict, Mapping) or not isinstance(state_dict.get(key), kind):
            raise ValueError(f"This is no optimizer's state_dict: it lacks {key!r}.")
    sizes, saved_sizes = (
        [len(g["params"]) for g in groups] for groups in (optimizer.param_groups, state_dict["param_groups"])
    )
    if sizes != saved_sizes:
        raise ValueError(f"The state_dict has parameter groups of sizes {saved_sizes}, but the optimizer of {sizes}.")
    for group, saved_group in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        for key in _TELLING_KEYS & optimizer.defaults.keys():
            if key not in saved_group:
                raise ValueError(
                    f"The state_dict's groups lack {key!r}, so it is not from a {type(optimizer).__name__} optimizer."
                )
        for param, key in zip(group["params"], saved_group["params"], strict=True):
            for name, value in state_dict["state"].get(key, {}).items():
                if name in moments and isinstance(value, Tensor) and value.shape != param.shape:
                    raise ValueError(
                        f"The saved {name!r} of parameter {key!r} has shape {tuple(value.shape)}, "
                        f"but the parameter has shape {tuple(param.shape)}."
                    )


# Hyperparameters that have always been in the groups of the optimizers that have them.
_TELLING_KEYS = {"betas", "eps", "lr_decay", "alpha", "dampening", "rho", "etas", "lambd", "ns_steps", "history_size"}
