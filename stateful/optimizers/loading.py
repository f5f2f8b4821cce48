"""Check an optimizer's ``state_dict`` before any of it is loaded."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...pure.checks import a_type
from ...pure.torch_private import takes_hooks
from ..inplace.visit import cloned
from .base import Optimizer, params_of

# State that may have its weight's shape but is no moment: Rprop's step sizes, and Adafactor's factors.
NOT_MOMENTS = ("step", "step_size", "row_var", "col_var")
# Every version of an optimizer that has one of these saves it, so a dict without it is from another kind.
_KIND_KEYS = {"betas", "eps", "lr_decay", "alpha", "dampening", "rho", "etas", "lambd", "ns_steps", "history_size"}
_KIND_KEYS |= {"momentum_decay", "beta2_decay"}


def check_is_mapping(state_dict: Any) -> None:
    """Refuse anything but a mapping, before torch hands it to the load hooks."""
    if not isinstance(state_dict, Mapping):
        raise ValueError(
            f"The state_dict is {a_type(state_dict)}, so it lacks 'state'. Pass the dict that an optimizer's "
            "state_dict() returned."
        )


def check_state_fits(optimizer: torch.optim.Optimizer, state_dict: Any, moments: Collection[str]) -> None:
    """Refuse a dict of other groups, of another kind of optimizer, or whose ``moments`` have other shapes."""
    for key, kind in (("state", Mapping), ("param_groups", list | tuple)):
        if not isinstance(state_dict.get(key), kind):
            raise ValueError(f"The state_dict lacks {key!r}. Pass the dict that an optimizer's state_dict() returned.")
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    saved_sizes = [len(group["params"]) for group in state_dict["param_groups"]]
    if sizes != saved_sizes:
        raise ValueError(
            f"The state_dict has parameter groups of sizes {saved_sizes}, but the optimizer's have sizes {sizes}. "
            "Make the optimizer with the same groups as the one that was saved."
        )
    for group, saved_group in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        for key in _KIND_KEYS & optimizer.defaults.keys():
            if key not in saved_group:
                raise ValueError(
                    f"The state_dict's groups lack {key!r}, so it is not from {a_type(optimizer)} optimizer."
                )
        for param, key in zip(group["params"], saved_group["params"], strict=True):
            for name, value in state_dict["state"].get(key, {}).items():
                if name in moments and isinstance(value, Tensor) and value.shape != param.shape:
                    raise ValueError(
                        f"The saved {name!r} of parameter {key!r} has shape {tuple(value.shape)}, "
                        f"but the parameter has shape {tuple(param.shape)}."
                    )


def saved_states(optimizer: torch.optim.Optimizer, state_dict: Mapping[str, Any]) -> Iterator[tuple[Tensor, Any]]:
    """Each parameter for which ``state_dict`` has state, with that state."""
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    for param, key in zip(params_of(optimizer), keys, strict=False):
        if key in state_dict["state"]:
            yield param, state_dict["state"][key]


def check_state_is_like(saved: Mapping[str, Any], live: Mapping[str, Any], moments: Collection[str], kind: str) -> None:
    """Refuse one parameter's state if, besides its ``moments``, it has other tensors than the ``live`` state has."""
    missing = [key for key in live if key not in saved]
    for name, value in saved.items():
        if name in moments or not isinstance(value, Tensor) or not value.dim():
            continue
        if name not in live and missing:
            raise ValueError(
                f"The saved state of a parameter has {name!r} where {kind} keeps {missing[0]!r}, so it is from another "
                "kind of optimizer, or for a parameter of another shape."
            )
        own = live.get(name)
        if isinstance(own, Tensor) and own.dim() and own.shape != value.shape:
            raise ValueError(
                f"The saved {name!r} of a parameter has shape {tuple(value.shape)}, but {kind} needs "
                f"{tuple(own.shape)} for that parameter."
            )


def scalars_like(saved: Mapping[str, Any], live: Mapping[str, Any], moments: Collection[str]) -> dict[str, Tensor]:
    """Copies of the saved state that is one number, such as NAdam's ``mu_product``, placed like the ``live`` state.

    torch's load would move it to the parameter's device, and round it to the parameter's dtype.
    """
    copies = {}
    for name, own in live.items():
        if name in saved and name not in moments and isinstance(own, Tensor) and not own.dim():
            value = saved[name] if isinstance(saved[name], Tensor) else own.new_full((), saved[name])
            copies[name] = value.detach().to(own.device, torch.promote_types(own.dtype, value.dtype), copy=True)
    return copies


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
    for param, saved in saved_states(optimizer, adapted):
        if param.dim():
            _restore_scalars(optimizer.state[param], saved)


def _restore_scalars(state: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """Undo torch's load, which rounds scalar state such as NAdam's ``mu_product`` to the parameter's dtype."""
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
    if not isinstance(state_dict.get("state"), Mapping):
        return set()
    states = state_dict["state"].values()
    names = {key for state in states for key, value in state.items() if isinstance(value, Tensor) and value.dim()}
    return names - set(NOT_MOMENTS)
