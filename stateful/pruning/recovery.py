"""``recover``: train a pruned model for a few steps to give its teacher's outputs again."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ...pure.checks import a_type, check_flag, check_integer, check_is_module, listed
from ...pure.recovery import schedule
from ...pure.recovery.loss import relative_error
from ..host import random_state
from ..host.modes import evaluating, uncompiled
from ..host.progress import progress_bar
from ..host.replicas import CheckedReplicas, Replicas
from ..host.warning import warn
from ..model.names import unwrapped
from .batches import first_of_a_loader, read_batches
from .distillation import Distillation, Parts, device_of
from .trained_weights import TrainedWeights, parameters_to_train

T = TypeVar("T")
_FIRST_LOSS_SCALE = 2.0**12  # keeps small gradients from vanishing in float16. It falls whenever one overflows.
_SMALLEST_LOSS_SCALE = 2.0**-12
_CHECK_THE_OUTPUTS = "Check the batches and both models' outputs; in float16, try bfloat16 or float32."


class Recovery(NamedTuple):
    """What :func:`~regrow.stateful.recover` has reached.

    Attributes:
        loss_before: The loss on the held-out batches, of the model as it was given.
        loss_after: That of the model as it is now. It is never higher.
        step: The step whose weights were kept, or 0 if the model is unchanged.

    Example:
        >>> from regrow.stateful import Recovery
        >>> Recovery(loss_before=0.5, loss_after=0.25, step=150).step
        150
    """

    loss_before: float
    loss_after: float
    step: int


def recover(
    model: nn.Module,
    teacher: nn.Module,
    batches: Any,
    steps: int = 200,
    *,
    progress: bool = True,
    process_group: Any = None,
) -> Recovery:
    """Train a pruned or shrunk model in place to give the outputs of its teacher. It needs no labels.

    The loss is the KL divergence for outputs that are named ``logits``, and else the relative squared error. Every
    entry of a parameter that is zero stays zero. Some batches are held out, and the model ends with the weights that
    did best on them, which may be those that it came with. If the call fails or is interrupted, the model is as it was.
    See :doc:`/guides/pruning`.

    Args:
        model: The model to train. Frozen parameters and all buffers stay as they are. It runs in evaluation mode, and
            is left in the mode that it had.
        teacher: The model before it was pruned, or another with the same inputs and outputs. It is not changed, and
            may be on another device or offloaded.
        batches: At least two batches of inputs, as :func:`~regrow.stateful.prune` takes them. Of a loader or an
            iterator, only as many are read as the steps need.
        steps: The number of Adam's steps, each on one batch.
        progress: Whether to show a progress bar, if tqdm is installed.
        process_group: The ranks that train this model together, each on its own batches: by default all, or with
            ``False`` this rank alone.

    Returns:
        The held-out loss before and after, and the step that was kept.

    Raises:
        ValueError: If there are too few batches, the teacher is the model itself or its outputs have other shapes, or
            the model's output has no gradient or is not finite.

    Example:
        >>> import copy
        >>> from torch import nn
        >>> from regrow.stateful import prune, recover
        >>> model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
        >>> teacher = copy.deepcopy(model)
        >>> config = prune(model, 0.75)
        >>> result = recover(model, teacher, torch.randn(640, 8).split(64), steps=20, progress=False)
        >>> result.loss_after < result.loss_before, int(model[0].weight.count_nonzero())
        (True, 32)

    References:
        Hinton, Vinyals and Dean, `Distilling the Knowledge in a Neural Network <https://arxiv.org/abs/1503.02531>`__,
        2015.
    """
    check_is_module(model)
    if not isinstance(teacher, nn.Module):
        raise TypeError(f"teacher is {a_type(teacher)}, but must be a torch.nn.Module.")
    steps = check_integer("steps", steps)
    progress = check_flag("progress", progress)
    replicas = Replicas(process_group)
    model, teacher = unwrapped(model), unwrapped(teacher)
    with torch.inference_mode(False), evaluating(model), uncompiled(), random_state.preserved(device_of(model)):
        training = _Training(model, teacher, batches, steps, replicas)
        first = training.weights.copy()
        try:
            return training.run(first, progress)
        except BaseException as error:
            training.weights.load(first)
            error.add_note("recover has left the model as it was.")
            raise


class _Training:
    """One call of :func:`recover`. Making it checks the models and the batches, and changes nothing."""

    def __init__(self, model: nn.Module, teacher: nn.Module, batches: Any, steps: int, replicas: Replicas) -> None:
        self._steps = steps
        self._replicas = replicas
        self._loss_scale = _FIRST_LOSS_SCALE
        infos = self._on_each_rank(partial(parameters_to_train, model, teacher))
        self._check_ranks_agree({info.name: info.param for info in infos})
        self.weights = TrainedWeights(infos, replicas)
        self._distillation = Distillation(model, teacher)
        self._training, self._held_out = self._on_each_rank(partial(self._read, model, batches))
        errors, self._sizes = self._measure()
        self._loss_before = float(relative_error(errors, self._sizes))
        if not (math.isfinite(self._loss_before) and self._sizes.isfinite().all()):
            raise ValueError(f"The loss on the held-out batches is NaN or infinite. {_CHECK_THE_OUTPUTS}")

    def run(self, first: list[Tensor], progress: bool) -> Recovery:
        """Train, and end with the best weights. ``first`` is a copy of the present ones."""
        result, best = Recovery(self._loss_before, self._loss_before, 0), first
        if self._loss_before <= 0:
            warn("The model gives the teacher's outputs already, so it stays as it is. Was the teacher pruned too?")
            return result
        measured = schedule.measured_steps(self._steps)
        with progress_bar("Recovering", self._steps, "step", progress) as count_one:
            for step, index in enumerate(schedule.training_order(len(self._training), self._steps), 1):
                self._step(step, self._training[index])
                if step in measured:
                    loss = float(relative_error(*self._measure()))
                    if loss < result.loss_after:
                        result, best = Recovery(self._loss_before, loss, step), self.weights.copy()
                count_one(f"held-out loss {result.loss_before:.4g} to {result.loss_after:.4g}")
        self.weights.load(best)
        return result

    def _step(self, step: int, parts: Parts) -> None:
        while self._loss_scale >= _SMALLEST_LOSS_SCALE:
            # Relative to the first loss, gradients have the same size beside Adam's epsilon for outputs of any size.
            scale = self._loss_scale / self._loss_before
            gradients = partial(self._distillation.gradients, parts, self.weights.params, self._sizes, scale)
            factor = schedule.rate_factor(step, self._steps)
            if self.weights.step(self._on_each_rank(gradients), self._loss_scale, factor):
                return
            self._loss_scale /= 4
        raise ValueError(f"The gradient is NaN or infinite in step {step}. {_CHECK_THE_OUTPUTS}")

    def _measure(self) -> tuple[Tensor, Tensor]:
        """The error and the target's size of each output, on the held-out batches of all ranks."""
        own = self._on_each_rank(partial(self._distillation.measure, self._held_out))
        errors, sizes = torch.stack(self._replicas.gather(torch.stack(own))).sum(0)
        return errors, sizes

    def _read(self, model: nn.Module, given: Any) -> tuple[list[Parts], list[Parts]]:
        """The batches to train on, and those that are held out."""
        needed = schedule.batches_needed(self._steps)
        inputs = read_batches(model, first_of_a_loader(given, needed), "batches")
        taken = [inputs[index] for index in schedule.evenly_spaced(needed, len(inputs))]
        batches = [(batch, parts) for batch in taken if (parts := self._distillation.parts_of(batch))]
        if len(batches) < 2:
            raise ValueError(
                f"recover needs at least 2 batches, to train on one and hold one out, but has {len(batches)} with more "
                "than padding. A single tensor or dict is one batch: divide it, as with inputs.split(32)."
            )
        held_out = schedule.held_out_indices(len(batches))
        training = [batch for index, batch in enumerate(batches) if index not in held_out]
        regrouped = self._distillation.regrouped
        return regrouped(training), regrouped([batches[index] for index in held_out])

    def _check_ranks_agree(self, params: dict[str, Tensor]) -> None:
        advice = "Set process_group to the ranks that share a model, or to False."
        if len(set(self._replicas.gather((self._steps, *params)))) > 1:
            raise ValueError(f"The ranks ask for different numbers of steps, or train different parameters. {advice}")
        if names := self._replicas.differing(params):
            raise ValueError(f"The ranks hold different weights in {listed(names)}. {advice}")

    def _on_each_rank(self, work: Callable[[], T]) -> T:
        """Do this rank's ``work``. If it raises on any rank, all of them raise, so that none is left waiting."""
        with CheckedReplicas(self._replicas.group).failing_together():
            return work()
