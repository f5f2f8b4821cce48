"""The optimizer that stands in for another, and makes its steps sparse."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..optimizers import Optimizer
from ..optimizers.loading import check_state_fits
from ..visit import cloned, visit_values
from . import saved
from .bystanders import params_of
from .link import Link
from .moments import NOT_MOMENTS
from .optimizer import SparsityOptimizer
from .report import Report
from .state_view import StateView


class SparsityWrapperOptimizer(torch.optim.Optimizer):
    """Steps ``optimizer`` on the kept weights, then ``sparsity_optimizer``. Use it wherever ``optimizer`` was used."""

    # Lightning's proxy subclasses this class, shadows `optimizer`, and catches whatever is assigned to `self`.
    # So methods reach everything through `_link`, and assign nothing.
    _holds_masks = True

    def __init__(self, optimizer: torch.optim.Optimizer, sparsity_optimizer: SparsityOptimizer) -> None:
        optimizer = inner_of(optimizer)
        if not isinstance(sparsity_optimizer, SparsityOptimizer):
            raise TypeError(
                f"sparsity_optimizer is a {type(sparsity_optimizer).__name__}, but must be a SparsityOptimizer."
            )
        if sparsity_optimizer.state.keys().isdisjoint(params_of(optimizer)):
            raise ValueError("The optimizer holds none of the sparse parameters: make both from the same model.")
        self.__setstate__({"inner": optimizer, "sparsity": sparsity_optimizer, "rules": [], "removed": False})

    def __getstate__(self) -> dict[str, Any]:
        link = self._link
        return {"inner": link.inner, "sparsity": link.sparsity, "rules": link.rules, "removed": link.removed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._link = Link(state["inner"], state["sparsity"], state["rules"])
        if state["removed"]:
            self._link.remove()
        known = "differentiable" in self.defaults
        super().__setstate__({})  # sets up the hooks; Optimizer.__init__ would assign over the properties
        if not known:
            del self.defaults["differentiable"]

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The inner optimizer."""
        return self._link.inner

    @property
    def sparsity_optimizer(self) -> SparsityOptimizer:
        """The holder of the masks."""
        return self._link.sparsity

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self._link.inner.defaults

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._link.inner.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._link.inner.param_groups = groups

    @property
    def state(self) -> Any:
        """The inner state of each parameter, and its ``"mask"``."""
        return StateView(self._link.inner, self._link.sparsity)

    @state.setter
    def state(self, state: Mapping[Tensor, Mapping[str, Any]]) -> None:
        new = {param: dict(values) for param, values in state.items()}
        self._link.inner.state = defaultdict(dict)
        self.state.update(new)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one sparse step, and return the closure's loss."""
        if self._link.removed:
            raise RuntimeError("remove() or a later sparsify has ended this wrapper: step what that returned.")
        return self._link.inner.step() if closure is None else self._link.inner.step(closure)

    @torch._disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients of both optimizers' parameters."""
        link = self._link
        link.inner.zero_grad(set_to_none=set_to_none)
        link.sparsity.zero_grad(set_to_none=set_to_none)
        link.gradients.forget()
        link.engine.agree()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the inner optimizer. The config given to ``sparsify`` applies to its parameters too."""
        inner = self._link.inner
        inner.add_param_group(param_group)
        try:
            self._link.take_new_groups()
        except BaseException:
            for param in inner.param_groups.pop()["params"]:
                inner.state.pop(param, None)
            raise

    def visit_state(self, fn: Callable[[Any], Any]) -> None:
        """Call ``fn`` on each state value of both optimizers, and replace the value where it returns something."""
        inner = self._link.inner
        if isinstance(inner, Optimizer):
            inner.visit_state(fn)
        else:
            visit_values(inner.state, fn)
        self._link.sparsity.visit_state(fn)

    def masks(self) -> dict[str, Tensor]:
        """Return copies of the masks, by parameter name."""
        return self._link.sparsity.masks()

    def apply_masks(self, model: nn.Module | None = None) -> None:
        """Zero the pruned weights again: in the model, or in ``model``, a copy of it such as a moving average."""
        self._link.sparsity.apply_masks(model)

    def report(self, example: Any = None) -> Report:
        """See :meth:`SparsityOptimizer.report`."""
        return self._link.sparsity.report(example)

    def remove(self) -> torch.optim.Optimizer:
        """Let go of the model, whose zeros stay, and return the inner optimizer, which trains dense from now on."""
        self._link.remove()
        return self._link.inner

    def state_dict(self) -> dict[str, Any]:
        """Return the inner optimizer's dict, and the sparsity state under ``"sparsity"``."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        state_dict = with_sparsity(self._link.inner.state_dict(), self._link.sparsity.state_dict())
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state_dict = post_hook(self, state_dict) or state_dict
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a wrapper's dict, or a dense optimizer's, which leaves the masks as they are. No weight changes."""
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, dict(state_dict)) or state_dict
        link, state_dict = self._link, _with_state(state_dict)
        check_state_fits(link.inner, state_dict, _moment_names(link.inner, state_dict))
        sparsity = sparsity_of(state_dict)
        loaded = None if sparsity is None else saved.read(link.engine, sparsity)
        if loaded is not None:
            link.masking.release()  # packed by the old masks, the loaded moments would lose entries
        try:
            _load_inner(link.inner, state_dict)
            if loaded is not None:
                loaded.commit()
            else:
                for slot in link.engine.mask_slots():
                    link.engine.set_mask(slot, slot.mask)
        finally:
            if not link.removed:
                link.track()
        link.engine.check_again()
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._link.sparsity!r}, {self._link.inner!r})"


def inner_of(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer that trains: ``optimizer`` itself, or the one inside a wrapper."""
    if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, SparsityOptimizer):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}, but must be the optimizer that trains.")
    return optimizer._link.inner if isinstance(optimizer, SparsityWrapperOptimizer) else optimizer


def with_sparsity(state_dict: dict[str, Any], sparsity: dict[str, Any]) -> dict[str, Any]:
    """Add the sparsity state at the top, and in the first group, where alone distributed checkpoints keep it."""
    first, *others = state_dict["param_groups"]
    return {**state_dict, "param_groups": [{**first, "sparsity": sparsity}, *others], "sparsity": sparsity}


def sparsity_of(state_dict: Mapping[str, Any]) -> Any:
    """The sparsity state in a wrapper's dict, or ``None`` in a dense optimizer's."""
    first = state_dict["param_groups"][0]
    sparsity = state_dict.get("sparsity", first.get("sparsity"))
    if sparsity is None and any(isinstance(key, str) for key in first["params"]):
        raise ValueError(
            "This state_dict names its parameters and has no 'sparsity', as after flatten_optimizer_state_dict, which "
            "withholds the masks. Load without that option; for a dense checkpoint, load before sparsify."
        )
    return sparsity


def _with_state(state_dict: Any) -> Any:
    """Gathering a distributed checkpoint drops ``"state"`` where it is empty. Such a dict names its parameters."""
    if isinstance(state_dict, Mapping) and "state" not in state_dict:
        keys = [key for group in state_dict.get("param_groups", ()) for key in group["params"]]
        if keys and all(isinstance(key, str) for key in keys):
            return {**state_dict, "state": {}}
    return state_dict


def _moment_names(inner: torch.optim.Optimizer, state_dict: Any) -> set[str]:
    """The state that must have its parameter's shape: what the optimizer says, or torch's own moments."""
    if hasattr(inner, "state_names_to_sparsify"):
        return set(inner.state_names_to_sparsify())
    if not type(inner).__module__.startswith("torch.optim") or isinstance(inner, torch.optim.LBFGS):
        return set()
    states = state_dict.get("state", {}) if isinstance(state_dict, Mapping) else {}
    names = {
        key for state in states.values() for key, value in state.items() if isinstance(value, Tensor) and value.dim()
    }
    return names - set(NOT_MOMENTS)


def _load_inner(inner: torch.optim.Optimizer, state_dict: Mapping[str, Any]) -> None:
    groups = [{key: value for key, value in group.items() if key != "sparsity"} for group in state_dict["param_groups"]]
    rest = {key: value for key, value in state_dict.items() if key != "sparsity"}
    # torch.optim would share the caller's tensors, which are masked next; our optimizers copy for themselves.
    states = state_dict["state"] if isinstance(inner, Optimizer) else cloned(dict(state_dict["state"]))
    inner.load_state_dict({**rest, "state": states, "param_groups": groups})
    # torch also rounds rankless state, such as NAdam's mu_product, to a half-precision parameter's dtype.
    for param, key in zip(params_of(inner), (key for group in groups for key in group["params"]), strict=True):
        for name, value in states.get(key, {}).items():
            now = inner.state[param].get(name)
            if (
                isinstance(value, Tensor)
                and isinstance(now, Tensor)
                and not now.dim()
                and param.dim()
                and name != "step"
            ):
                inner.state[param][name] = value.detach().clone().to(now.device)
