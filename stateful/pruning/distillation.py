"""Run a model and its teacher on the same batches, for the loss between their outputs and its gradients."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from ...pure.compression.agreement import Agreement, OutputSums, agreement_of, output_sums
from ...pure.recovery.loss import at_least_float32, output_error, relative_error, target_size
from ...pure.recovery.schedule import shared_out
from ..model.inputs import Inputs
from ..model.outputs import Output, main_outputs
from .batches import WHAT_A_BATCH_IS, Batch, joined_by_length, without_padding
from .model_state import ModelState

T = TypeVar("T")
Parts: TypeAlias = list[Batch]  # one batch of the user's, as the calls that leave its padding out


class Distillation:
    """A model with its teacher. What a call leaves in their attributes and buffers is undone before the next."""

    def __init__(self, model: nn.Module, teacher: nn.Module) -> None:
        self._model = model
        self._teacher = teacher
        self._state = ModelState(nn.ModuleList([model, teacher]))

    def parts_of(self, inputs: Inputs) -> Parts:
        return without_padding(self._model, inputs, lambda part: self._undone_after(partial(self._compare, part)))

    def regrouped(self, batches: list[tuple[Inputs, Parts]]) -> list[Parts]:
        """The same rows in as many batches, each of few lengths. A call for each length of a padded batch is slow."""
        parts = joined_by_length(self._model, batches)
        shares = shared_out([part.inputs.entries() for part in parts], len(batches))
        return [[parts[index] for index in share] for share in shares]

    def measure(self, batches: list[Parts]) -> tuple[Tensor, Tensor]:
        """The error and the target's size of each output, summed over ``batches``."""

        def error_and_size(part: Batch) -> Tensor:
            return torch.stack(self._compare(part)).cpu()

        found = [self._undone_after(partial(error_and_size, part)) for parts in batches for part in parts]
        errors, sizes = torch.stack(found).sum(0)
        return errors, sizes

    def agreement(self, batches: list[Parts]) -> Agreement:
        """That of the output which agrees least with its target."""

        def sums_of(part: Batch) -> list[OutputSums]:
            return [output_sums(*pair) for pair in self._pairs(part)]

        found = [self._undone_after(partial(sums_of, part)) for parts in batches for part in parts]
        agreements = [agreement_of(sums) for sums in zip(*found, strict=True)]
        return min(agreements, key=lambda one: (not one.is_near_chance, one.skill))

    def gradients(self, parts: Parts, params: list[Tensor], sizes: Tensor, scale: float) -> list[Tensor]:
        """The gradients of ``scale`` times the loss on one batch, in at least float32."""
        totals = [at_least_float32(torch.zeros_like(param)) for param in params]
        recurrent = [module for module in self._model.modules() if isinstance(module, nn.RNNBase)]

        @torch.enable_grad()
        def add_gradients(part: Batch) -> None:
            for layer in recurrent:  # cuDNN has no backward pass for them in evaluation mode
                layer.training, layer.dropout = True, 0.0
            errors, _ = self._compare(part)
            loss = relative_error(errors, sizes.to(errors.device)) * scale
            grads = torch.autograd.grad(loss, params, allow_unused=True) if loss.requires_grad else []
            if all(grad is None for grad in grads):
                raise ValueError(
                    "The model's output has no gradient for any parameter that recover trains. Its forward pass must "
                    "not run under no_grad, detach its result, or end in a choice such as argmax."
                )
            for total, grad in zip(totals, grads, strict=True):
                if grad is not None:
                    total.add_(grad.detach())

        for part in parts:
            self._undone_after(partial(add_gradients, part))
        return totals

    def _undone_after(self, call: Callable[[], T]) -> T:
        torch.clear_autocast_cache()  # it holds casts of the weights as they were
        return self._state.undone_after(call)

    def _compare(self, part: Batch) -> tuple[Tensor, Tensor]:
        """The error and the target's size of each output."""
        pairs = self._pairs(part)
        sizes = [target_size(target, is_logits) for _, target, is_logits in pairs]
        return torch.stack([output_error(*pair) for pair in pairs]), torch.stack(sizes)

    def _pairs(self, part: Batch) -> list[tuple[Tensor, Tensor, bool]]:
        """Each output with its target, without their padding, and whether they are logits."""
        # The teacher comes first and its draws are undone, so that a model which samples gets the teacher's numbers.
        targets = _outputs("teacher", lambda: part.inputs.to(device_of(self._teacher)).evaluate(self._teacher))
        device = device_of(self._model)
        outputs = _outputs("model", lambda: part.inputs.to(device).copy().call(self._model))
        shapes, target_shapes = ([tuple(one.values.shape) for one in found] for found in (outputs, targets))
        if shapes != target_shapes:
            raise ValueError(
                f"The teacher's outputs have the shapes {target_shapes}, but the model's have {shapes}. The teacher "
                "must predict the same things, as the model did before it was pruned."
            )
        pairs = []
        for output, target in zip(outputs, targets, strict=True):
            is_logits = output.is_logits or target.is_logits
            values, wanted = (_real_entries(part, one.values.to(device), is_logits) for one in (output, target))
            pairs.append((values, wanted, is_logits))
        return pairs


def device_of(model: nn.Module) -> torch.device:
    """Where the model's inputs go. One that Accelerate has offloaded moves them on by itself."""
    return next((param.device for param in model.parameters() if not param.is_meta), torch.device("cpu"))


def _outputs(name: str, call: Callable[[], object]) -> list[Output]:
    try:
        outputs = main_outputs(call())
    except Exception as error:
        error.add_note(f"The {name} was called on a batch. {WHAT_A_BATCH_IS}")
        raise
    if not outputs:
        raise ValueError(
            f"The {name}'s output holds no floating-point tensor, so it gives no gradient. It must return scores such "
            "as logits, as a tensor or in a tuple, list or dict."
        )
    return outputs


def _real_entries(part: Batch, values: Tensor, is_logits: bool) -> Tensor:
    """An output without its padding. It may have a row for each position, or a single number."""
    values = part.real_rows(values)
    return values if is_logits else part.real_rows(values[..., None])[..., 0]
