"""The optimizer that stands in for another, and makes its steps sparse."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.checks import a_type
from ...pure.config.parsed import parse
from ...pure.torch_private import state_dict_hooks
from ..files.migrations import upgrade_wrapper
from ..files.wrapper_state import split_sparsity, with_sparsity
from ..inplace.visit import visit_values
from ..inplace.writes import commit
from ..model.adapters.structure import base_weights_under
from ..model.report import Report
from ..optimizers.base import Optimizer, params_of
from ..optimizers.loading import check_is_mapping, load_checked
from .attachment import Attachment
from .group import with_own_schedules
from .loading import inner_state_for, read_state
from .optimizer import SparsityOptimizer, run_of
from .other_optimizers import HoldsMasks
from .state_view import StateView


class SparsityWrapperOptimizer(torch.optim.Optimizer, HoldsMasks):
    """An optimizer that takes another optimizer's steps, and keeps the model sparse.

    :func:`~regrow.stateful.sparsify` returns one. Use it wherever ``optimizer`` was used: in the loop, with learning
    rate schedulers and gradient scalers, and in checkpoints. Its ``param_groups`` are those of ``optimizer``. It masks
    each gradient during the backward pass, so that clipping sees only the kept weights, until :meth:`remove` is called.

    Args:
        optimizer: The optimizer that trains the weights, called the inner optimizer. A proxy such as Accelerate's is
            refused.
        sparsity_optimizer: The :class:`~regrow.stateful.SparsityOptimizer` that holds their masks.

    Example:
        >>> from regrow.stateful import SparsityWrapperOptimizer, Static
        >>> model = torch.nn.Linear(10, 4)
        >>> optimizer = SparsityWrapperOptimizer(torch.optim.Adam(model.parameters()), Static(model, 0.75))
        >>> model(torch.randn(8, 10)).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.report()["weight"].kept
        10
    """

    # Lightning's proxy subclasses this class, shadows `optimizer`, and catches whatever is assigned to `self`.
    # So methods reach everything through `_attachment`, and assign nothing.

    def __init__(self, optimizer: torch.optim.Optimizer, sparsity_optimizer: SparsityOptimizer) -> None:
        optimizer = inner_of(optimizer)
        if not isinstance(sparsity_optimizer, SparsityOptimizer):
            raise TypeError(f"sparsity_optimizer is {a_type(sparsity_optimizer)}, but must be a SparsityOptimizer.")
        trained = set(params_of(optimizer))
        if (model := run_of(sparsity_optimizer).catalog.model) is not None:
            trained |= base_weights_under(model, trained)
        if trained.isdisjoint(sparsity_optimizer.state):
            raise ValueError("The optimizer holds none of the sparse parameters: make both from the same model.")
        self.__setstate__({"inner": optimizer, "sparsity": sparsity_optimizer, "configs": [], "removed": False})

    def __getstate__(self) -> dict[str, Any]:
        held = self._attachment
        configs = [vars(with_own_schedules(config)) for config in held.configs]
        return {"inner": held.optimizer, "sparsity": held.sparsity, "configs": configs, "removed": not held.attached}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrade_wrapper(state)
        self._attachment = Attachment(state["inner"], state["sparsity"], list(map(parse, state["configs"])))
        if not state["removed"]:
            self._attachment.attach()
        has_key = "differentiable" in self.defaults  # which torch would otherwise add to the inner optimizer's
        super().__setstate__({})  # sets up the hooks; Optimizer.__init__ would assign over the properties
        if not has_key:
            del self.defaults["differentiable"]

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The inner optimizer, which trains the weights."""
        return self._attachment.optimizer

    @property
    def sparsity_optimizer(self) -> SparsityOptimizer:
        """The :class:`~regrow.stateful.SparsityOptimizer` that holds the masks."""
        return self._attachment.sparsity

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """The inner optimizer's default hyperparameters."""
        return self._attachment.optimizer.defaults

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The inner optimizer's parameter groups themselves, so that an edit of ``lr`` takes effect."""
        return self._attachment.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._attachment.optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        """The inner optimizer's state for each parameter, and a sparse weight's mask under the key ``"mask"``."""
        return StateView(self._attachment.optimizer, self._attachment.sparsity)

    @state.setter
    def state(self, state: Mapping[Tensor, Mapping[str, Any]]) -> None:
        new = {param: dict(values) for param, values in state.items()}
        self._attachment.optimizer.state = defaultdict(dict)
        self.state.update(new)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step the inner optimizer on the kept weights, and then update the masks if it is time.

        ``closure`` and the result are as in ``torch.optim``. The first step after construction or a load raises a
        ``RuntimeError`` if the weights do not fit the masks.
        """
        if not self._attachment.attached:
            raise RuntimeError(
                "remove() or a later sparsify has ended this wrapper. Step the optimizer that the call returned."
            )
        if closure is None:
            return self._attachment.optimizer.step()
        return self._attachment.optimizer.step(closure)

    @torch.compiler.disable
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients of both optimizers' parameters, to ``None`` or without ``set_to_none`` to zeros."""
        attachment = self._attachment
        attachment.optimizer.zero_grad(set_to_none=set_to_none)
        attachment.sparsity.zero_grad(set_to_none=set_to_none)
        attachment.run.agree()
        attachment.expect_backward()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add ``param_group`` to the inner optimizer. The config given to ``sparsify`` applies to it too."""
        inner = self._attachment.optimizer
        inner.add_param_group(param_group)
        try:
            if self._attachment.attached:
                self._attachment.take_new_groups()
        except BaseException:
            for param in inner.param_groups.pop()["params"]:
                inner.state.pop(param, None)
            raise

    def visit_state(self, fn: Callable[[Any], Any]) -> None:
        """Call ``fn`` on the state of both optimizers, as :meth:`SparsityOptimizer.visit_state` does on its own."""
        inner = self._attachment.optimizer
        if isinstance(inner, Optimizer):
            inner.visit_state(fn)
        else:
            visit_values(inner.state, fn)
        self._attachment.sparsity.visit_state(fn)

    def masks(self) -> dict[str, Tensor]:
        """Return copies of the masks, by name; see :meth:`SparsityOptimizer.masks`."""
        return self._attachment.sparsity.masks()

    def apply_masks(self, model: nn.Module | Mapping[str, Any] | None = None) -> None:
        """Zero the pruned weights again, in the model or in a copy; see :meth:`SparsityOptimizer.apply_masks`."""
        self._attachment.sparsity.apply_masks(model)

    def report(self, example: Any = None) -> Report:
        """Measure the sparsity, bytes and multiply-adds of each layer; see :meth:`SparsityOptimizer.report`."""
        return self._attachment.sparsity.report(example)

    def remove(self) -> torch.optim.Optimizer:
        """Remove all hooks, and return the inner optimizer. The weights keep their zeros until its dense steps."""
        self._attachment.detach()
        return self._attachment.optimizer

    def state_dict(self) -> dict[str, Any]:
        """Return the inner optimizer's ``state_dict``, with the masks and the count of steps under ``"sparsity"``."""
        for hook in state_dict_hooks(self, "state_dict_pre"):
            hook(self)
        state_dict = with_sparsity(self._attachment.optimizer.state_dict(), self._attachment.sparsity.state_dict())
        for hook in state_dict_hooks(self, "state_dict_post"):
            state_dict = hook(self, state_dict) or state_dict
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state of both optimizers. No weight changes, so load the model's weights too, before or after.

        A dense optimizer's ``state_dict`` loads too, and leaves the masks as they are. One that is damaged or does not
        fit the weights raises a ``ValueError``, and nothing is loaded.
        """
        check_is_mapping(state_dict)
        for hook in state_dict_hooks(self, "load_state_dict_pre"):
            state_dict = hook(self, dict(state_dict)) or state_dict
        attachment = self._attachment
        inner_state, sparsity_state = split_sparsity(state_dict)
        loaded = None
        put_in_force = attachment.run.keep_masks
        if sparsity_state is not None:
            loaded = read_state(attachment.run, sparsity_state)
            put_in_force = partial(loaded.put_in_force, attachment.sparsity.state)
        inner_state = inner_state_for(attachment.run, attachment.optimizer, inner_state, loaded)
        load_inner = partial(load_checked, attachment.optimizer, inner_state)
        try:
            load_inner()  # outside the commit, since it may still refuse the dict
            commit([put_in_force, attachment.expect_backward])
        except KeyboardInterrupt:
            commit([load_inner, put_in_force, attachment.expect_backward])
            raise
        if loaded is not None and any(loaded.joining) and attachment.attached:
            attachment.take_new_groups()
        for hook in state_dict_hooks(self, "load_state_dict_post"):
            hook(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._attachment.sparsity!r}, {self._attachment.optimizer!r})"


def inner_of(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer that trains: ``optimizer`` itself, or the one inside a wrapper."""
    if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, SparsityOptimizer):
        raise TypeError(
            f"optimizer is {a_type(optimizer)}, but must be the torch.optim.Optimizer that trains the "
            "weights, such as torch.optim.Adam(model.parameters())."
        )
    return optimizer._attachment.optimizer if isinstance(optimizer, SparsityWrapperOptimizer) else optimizer


def attachment_of(wrapper: SparsityWrapperOptimizer) -> Attachment:
    return wrapper._attachment
