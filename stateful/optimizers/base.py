"""The abstract optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..visit import cloned, visit_values


def params_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """All parameters of ``optimizer``, in the order in which its ``state_dict`` numbers them."""
    return [param for group in optimizer.param_groups for param in group["params"]]


class Optimizer(torch.optim.Optimizer, ABC):
    """A ``torch.optim.Optimizer`` whose state all exists from construction, and that says which of it to sparsify."""

    def __init__(self, params: Any, defaults: dict[str, Any], enable_global_step: bool = False) -> None:
        self.enable_global_step = enable_global_step
        self._constructed = False
        super().__init__(params, defaults)
        self._constructed = True
        self._fill_state()

    @abstractmethod
    def preinitialize(self) -> None:
        """Create the state of every parameter."""

    @abstractmethod
    def state_names_to_sparsify(self) -> list[str]:
        """Return the state that is zero wherever a weight is pruned."""

    @abstractmethod
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters, and return the closure's loss."""

    def _fill_state(self) -> None:
        """Create the state that is missing. What exists stays, even if ``preinitialize`` writes over it."""
        existing = {param: dict(state) for param, state in self.state.items()}
        self.preinitialize()
        for param, state in existing.items():
            self.state[param].update(state)
        if self.enable_global_step:
            for group in self.param_groups:
                for param in group["params"]:
                    self.state[param].setdefault("step", torch.zeros((), dtype=torch.float32, device="cpu"))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, and create its state."""
        super().add_param_group(param_group)
        if self._constructed:
            self._fill_state()

    def increment_global_step(self, p: Tensor) -> Tensor:
        """Add one to the parameter's ``"step"``, and return it."""
        if not self.enable_global_step:
            raise RuntimeError("increment_global_step needs an optimizer made with enable_global_step=True.")
        return self.state[p]["step"].add_(1)

    def visit_state(self, fn: Callable[[Any], Any]) -> None:
        """Call ``fn`` on each state value, and replace the value where it returns something."""
        visit_values(self.state, fn)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of ``state_dict``, and create any state that it lacks."""
        # As hooks, so that the user's own see the dict as it was given, and then the complete state.
        with (
            self.register_load_state_dict_pre_hook(lambda _, given: {**given, "state": cloned(given["state"])}),
            self.register_load_state_dict_post_hook(lambda _: self._fill_state(), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        """Keep a subclass's attributes, but no hooks and no patched ``step``, which belong to this object alone."""
        return {key: value for key, value in vars(self).items() if key != "step" and not key.startswith("_optimizer_")}
