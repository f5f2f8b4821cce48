"""The abstract optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..inplace.visit import cloned, visit_values


def params_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """All parameters of ``optimizer``, in the order in which its ``state_dict`` numbers them."""
    return [param for group in optimizer.param_groups for param in group["params"]]


class Optimizer(torch.optim.Optimizer, ABC):
    """The abstract base class of regrow's optimizers.

    It is a ``torch.optim.Optimizer`` that creates all its state at construction, and that says which of that state must
    be zero where a weight is pruned. Subclass it for an optimizer that cannot be written as a
    :class:`~regrow.pure.Rule`.

    Args:
        params: The parameters, or dicts that define parameter groups, as in ``torch.optim``.
        defaults: The hyperparameters of each group that does not set its own.
        enable_global_step: Whether to keep a ``"step"`` for each parameter, which ``increment_global_step`` counts up.

    Example:
        >>> from regrow.stateful import Optimizer
        >>> class Momentum(Optimizer):
        ...     def preinitialize(self):
        ...         for group in self.param_groups:
        ...             for param in group["params"]:
        ...                 self.state[param]["velocity"] = torch.zeros_like(param)
        ...     def state_names_to_sparsify(self):
        ...         return ["velocity"]
        ...     @torch.no_grad()
        ...     def step(self, closure=None):
        ...         for group in self.param_groups:
        ...             for param in group["params"]:
        ...                 param -= group["lr"] * self.state[param]["velocity"].lerp_(param.grad, 0.1)
        >>> param = torch.nn.Parameter(torch.ones(2))
        >>> Momentum([param], {"lr": 0.1}).state[param]
        {'velocity': tensor([0., 0.])}
    """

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
        """Return the keys of the state that must be zero wherever a weight is pruned."""

    @abstractmethod
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. As in ``torch.optim``, return the loss that ``closure`` computes, if there is one."""

    def _fill_state(self) -> None:
        """Create the state that is missing. What exists stays, even if ``preinitialize`` writes over it."""
        existing = {param: dict(state) for param, state in self.state.items()}
        self.preinitialize()
        for param, state in existing.items():
            self.state[param].update(state)
        if self.enable_global_step:
            for param in params_of(self):
                self.state[param].setdefault("step", torch.zeros((), dtype=torch.float32, device="cpu"))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add ``param_group`` as in ``torch.optim``, and create its state."""
        super().add_param_group(param_group)
        if not self._constructed:
            return
        try:
            self._fill_state()
        except BaseException:  # such as Muon's refusal of a vector
            for param in self.param_groups.pop()["params"]:
                self.state.pop(param, None)
            raise

    def increment_global_step(self, p: Tensor) -> Tensor:
        """Add one to the ``"step"`` of the parameter ``p``, and return it. This needs ``enable_global_step``."""
        if not self.enable_global_step:
            raise RuntimeError("increment_global_step needs an optimizer made with enable_global_step=True.")
        return self.state[p]["step"].add_(1)

    def visit_state(self, fn: Callable[[Any], Any]) -> None:
        """Call ``fn`` on each value of the state, and replace the value with the result, unless that is ``None``."""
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
