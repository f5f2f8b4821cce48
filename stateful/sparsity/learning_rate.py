"""``scale_lr``: give each sparse weight its own learning rate, with any optimizer that has one for each group.

While the optimizer's own code runs, each parameter group is split into one for each factor. The user's step hooks and
closure, and all that comes between two steps, see the groups as they were.
"""

import operator
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ...pure.masks.candidates import count_kept, stacked
from ...pure.optimizers.learning_rate import lr_factor
from ...pure.torch_private import takes_hooks, version_of
from ..inplace.tensors import whole
from ..inplace.writes import commit
from ..optimizers.base import params_of
from .group import Group
from .weights import SparseWeight

ParamGroup: TypeAlias = dict[str, Any]

_ONE_FOR_EACH_PARAMETER = ("params", "param_names")


def nested_optimizers(optimizer: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    """The optimizers that ``optimizer`` is built around, as SAM and Lookahead are."""
    found = (value for value in vars(optimizer).values() if isinstance(value, torch.optim.Optimizer))
    return list(dict.fromkeys(one for one in found if one is not optimizer))


def check_can_scale(optimizer: torch.optim.Optimizer) -> None:
    """Refuse an optimizer that would not step each weight at the rate of its group."""
    nested = nested_optimizers(optimizer)
    if nested and not {param for one in nested for param in params_of(one)}.issuperset(params_of(optimizer)):
        raise _refusal(optimizer, "is built around an optimizer that holds other tensors than the weights")
    for one in nested or [optimizer]:
        if isinstance(one, torch.optim.LBFGS):
            raise _refusal(one, "has one learning rate for all parameters")
        if not all(isinstance(group.get("lr"), Real | Tensor) for group in one.param_groups):
            raise _refusal(one, "has no 'lr' in its parameter groups")
        if one.param_groups is not one.param_groups:  # a property, whose list cannot be changed in place
            raise _refusal(one, "makes its param_groups anew each time that they are read")


def _refusal(optimizer: torch.optim.Optimizer, reason: str) -> ValueError:
    return ValueError(f"scale_lr is set, but {type(optimizer).__name__} {reason}. Leave scale_lr out.")


class ScaledRates:
    """Takes the steps of ``optimizer`` at the scaled rates. All that it holds follows from the masks."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._factors: dict[int, float] = {}
        self._counted_masks: list[Tensor | None] = []  # from which the factors were worked out
        self._stamp: list[Any] = []  # each weight's power at that time, and its mask's version or its own size

    @torch.compiler.disable(recursive=False)
    def step(self, groups: list[Group], plain_step: Callable[..., Any], /, **kwargs: Any) -> Any:
        """Call ``plain_step(**kwargs)``, with the factors that the masks of ``groups`` give."""
        if not (splits := self._prepare(groups)):
            return plain_step(**kwargs)
        if kwargs.get("closure") is not None:
            kwargs["closure"] = _with_whole_groups(kwargs["closure"], splits)
        try:
            _begin(splits)
            loss = plain_step(**kwargs)
            _end(splits)
        except BaseException:
            commit([split.end for split in splits])
            raise
        return loss

    @torch.compiler.disable
    def _prepare(self, groups: list[Group]) -> list["_Split"]:
        """The splits of this step. Masks are counted only after a change, since that waits for devices and ranks."""
        powers = {}
        for group in groups:
            if group.config.scale_lr:
                powers.update(dict.fromkeys(group.weights, group.config.scale_lr))
        masks = [weight.param_mask() for weight in powers]
        stamp = [
            (weight, power, weight.param.numel() if mask is None else version_of(mask))
            for (weight, power), mask in zip(powers.items(), masks, strict=True)
        ]
        if stamp != self._stamp or not all(map(operator.is_, masks, self._counted_masks)):
            if powers:
                check_can_scale(self._optimizer)
            self._factors = _factors_of(powers)
            self._counted_masks, self._stamp = masks, stamp
        if not self._factors:
            return []
        return [_Split(one, self._factors) for one in nested_optimizers(self._optimizer) or [self._optimizer]]


def _factors_of(powers: Mapping[SparseWeight, float]) -> dict[int, float]:
    """The factors other than 1, by the id of the parameter. All masks are counted in one read."""
    kept = {weight: weight.param.numel() for weight in powers}
    masked = [weight for weight in powers if weight.param_mask() is not None]
    if masked:
        counts = stacked([count_kept(whole(weight.mask).reshape(-1)) for weight in masked])
        kept.update(zip(masked, counts.tolist(), strict=True))
    factors = {id(one.param): float(lr_factor(kept[one], one.shape.numel(), power)) for one, power in powers.items()}
    return {key: factor for key, factor in factors.items() if factor != 1}


class _Split:
    """The groups of one optimizer during one step. Its list changes in place, since other objects may share it."""

    def __init__(self, optimizer: torch.optim.Optimizer, factors: Mapping[int, float]) -> None:
        self.optimizer, self.factors = optimizer, factors
        self.depth = 0  # the hooks run twice where a subclass's step calls its parent's
        self._handles: list[RemovableHandle] = []
        self._whole: list[ParamGroup] | None = None
        self._parts: list[_Parts] = []

    def begin(self) -> None:
        """Split the groups after the last pre-hook, and join them before the first post-hook."""
        if not takes_hooks(self.optimizer, "step_pre"):
            self._enter()
            return
        self._handles.append(self.optimizer.register_step_pre_hook(self._enter))
        self._handles.append(self.optimizer.register_step_post_hook(self._leave))
        hooks: Any = self._handles[-1].hooks_dict_ref()
        hooks.move_to_end(self._handles[-1].id, last=False)

    def end(self) -> None:
        """Leave nothing behind, wherever the step has stopped."""
        self.factors = {}
        for handle in self._handles:
            handle.remove()
        self.join()

    @torch.compiler.disable
    def _enter(self, *_: Any) -> None:
        self.depth += 1
        self.split()

    @torch.compiler.disable
    def _leave(self, *_: Any) -> None:
        self.depth -= 1
        if not self.depth:
            self.join()

    def split(self) -> None:
        """Put the parts in place of the groups, if the optimizer is in its step."""
        if self._whole is None and self.depth and self.factors:
            groups = self.optimizer.param_groups
            self._parts = [_Parts(group, self.factors) for group in groups]
            self._whole = list(groups)
            groups[:] = [part for parts in self._parts for part in parts.parts]

    def join(self) -> None:
        """Put the groups back, with what the optimizer has written to their parts."""
        if self._whole is not None:
            self.optimizer.param_groups[:] = self._whole
            differing = [key for parts in self._parts for key in parts.write_back()]
            self._whole = None
            if differing:
                raise _refusal(self.optimizer, f"writes its own {differing[0]!r} for each learning rate to its groups")


class _Parts:
    """One parameter group, as a copy for each factor. A group with no scaled parameter is its own one part."""

    def __init__(self, group: ParamGroup, factors: Mapping[int, float]) -> None:
        members: dict[float, list[int]] = {}
        for index, param in enumerate(group["params"]):
            members.setdefault(factors.get(id(param), 1.0), []).append(index)
        self.group = group
        self.parts = [group]
        self._before: list[ParamGroup] = []
        if any(factor != 1 for factor in members):
            self.parts = [self._part(factor, indices) for factor, indices in members.items()]
            # A tensor, such as a count of steps, may be changed in place, which must happen to the group's only once.
            tensors = [key for key, value in group.items() if isinstance(value, Tensor) and key != "lr"]
            for part in self.parts[1:]:
                part.update({key: group[key].clone() for key in tensors})
            self._before = [dict(part) for part in self.parts]

    def _part(self, factor: float, indices: list[int]) -> ParamGroup:
        part = {**self.group, "lr": self.group["lr"] * factor}
        for key in self.group.keys() & _ONE_FOR_EACH_PARAMETER:
            part[key] = [self.group[key][index] for index in indices]
        return part

    def write_back(self) -> list[str]:
        """Keep what the optimizer has stored in the parts. Return the keys whose values differ between the parts."""
        written: dict[str, Any] = {}
        differing = []
        for part, before in zip(self.parts, self._before, strict=False):
            for key, value in part.items():
                if key in _ONE_FOR_EACH_PARAMETER or (key in before and value is before[key]):
                    continue
                first = written.setdefault(key, value)
                if key == "lr" or (isinstance(value, Real) and value != first):
                    differing.append(key)
        self.group.update({key: value for key, value in written.items() if key not in differing})
        return differing


@torch.compiler.disable
def _begin(splits: list[_Split]) -> None:
    for split in splits:
        split.begin()


@torch.compiler.disable
def _end(splits: list[_Split]) -> None:
    for split in splits:
        split.end()


@torch.compiler.disable
def _with_whole_groups(closure: Callable[[], Any], splits: list[_Split]) -> Callable[[], Any]:
    """``closure``, run with the groups joined: it may read or set the rate, as a Lightning module's step can."""

    @torch.compiler.disable(recursive=False)
    def evaluate() -> Any:
        for split in splits:
            split.join()
        loss = closure()
        for split in splits:
            split.split()
        return loss

    return evaluate
