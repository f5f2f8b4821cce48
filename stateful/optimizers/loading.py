"""Check an optimizer's ``state_dict`` before any of it is loaded."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from ...pure.torch_private import takes_hooks
from ..visit import cloned
from .base import Optimizer, params_of

# State that may have its weight's shape but is no moment: Rprop's step sizes, and Adafactor's factors.
NOT_MOMENTS = ("step", "step_size", "row_var", "col_var")
# Every version of an optimizer that has one of these saves it, so a dict without it is from another kind.
_KIND_KEYS = {"betas", "eps", "lr_decay", "alpha", "dampening", "rho", "etas", "lambd", "ns_steps", "history_size"}


def check_is_mapping(state_dict: Any) -> None:
    """Refuse what no load hook could be given."""
    if not isinstance(state_dict, Mapping):
        raise ValueError(f"This is no optimizer's state_dict, but a {type(state_dict).__name__}: it lacks 'state'.")


def check_state_fits(optimizer: torch.optim.Optimizer, state_dict: Any, moments: Collection[str]) -> None:
    """Refuse a dict of other groups, of another kind of optimizer, or whose ``moments`` have other shapes."""
    for key, kind in (("state", Mapping), ("param_groups", list | tuple)):
        if not isinstance(state_dict.get(key), kind):
            raise ValueError(f"This is no optimizer's state_dict: it lacks {key!r}.")
    sizes, saved_sizes = (
        [len(g["params"]) for g in groups] for groups in (optimizer.param_groups, state_dict["param_groups"])
    )
    if sizes != saved_sizes:
        raise ValueError(f"The state_dict has parameter groups of sizes {saved_sizes}, but the optimizer of {sizes}.")
    for group, saved_group in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        for key in _KIND_KEYS & optimizer.defaults.keys():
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


def load_checked(optimizer: torch.optim.Optimizer, state_dict: Any) -> None:
    """Load a copy of ``state_dict``. It is checked after the optimizer's own hooks have adapted it."""
    adapted: dict[str, Any] = {"state": {}, "param_groups": []}

    def check(_: torch.optim.Optimizer, given: dict[str, Any]) -> None:
        check_state_fits(optimizer, given, _moment_names(optimizer, given))
        adapted.update(given)

    # torch.optim would share the caller's tensors, which are masked next. Our optimizers copy for themselves.
    hookable = takes_hooks(optimizer, "load_state_dict_pre")
    with optimizer.register_load_state_dict_pre_hook(check) if hookable else contextlib.nullcontext():
        optimizer.load_state_dict(state_dict if isinstance(optimizer, Optimizer) else cloned(state_dict))
    keys = [key for group in adapted["param_groups"] for key in group["params"]]
    for param, key in zip(params_of(optimizer), keys, strict=False):
        if param.dim() and key in adapted["state"]:
            _restore_rankless(optimizer.state[param], adapted["state"][key])


def _restore_rankless(state: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """torch's load rounds rankless state, such as NAdam's ``mu_product``, to a half-precision parameter's dtype."""
    for name, value in saved.items():
        loaded = state.get(name)
        if name != "step" and isinstance(value, Tensor) and isinstance(loaded, Tensor) and not loaded.dim():
            state[name] = value.detach().clone().to(loaded.device)


def _moment_names(optimizer: torch.optim.Optimizer, state_dict: Mapping[str, Any]) -> set[str]:
    """The state that must have its parameter's shape: what the optimizer says, or torch's own moments."""
    if hasattr(optimizer, "state_names_to_sparsify"):
        return set(optimizer.state_names_to_sparsify())
    if not type(optimizer).__module__.startswith("torch.optim") or isinstance(optimizer, torch.optim.LBFGS):
        return set()
    states = state_dict["state"].values() if isinstance(state_dict.get("state"), Mapping) else ()
    names = {key for state in states for key, value in state.items() if isinstance(value, Tensor) and value.dim()}
    return names - set(NOT_MOMENTS)
