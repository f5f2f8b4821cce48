"""How far a model's output is from its teacher's (distillation; Hinton, Vinyals and Dean, 2015).

The loss of one output is its error divided by its target's size, each summed over the batches. For logits that is the
mean KL divergence, and for anything else the relative squared error. A target of minus infinity marks an entry that is
masked out, which counts for nothing.
"""

import torch
from torch import Tensor


def output_error(output: Tensor, target: Tensor, is_logits: bool) -> Tensor:
    """The sum of ``KL(softmax(target) ‖ softmax(output))`` over the last dimension, or of the squared differences."""
    output, target = at_least_float32(output), at_least_float32(target)
    is_masked = target.isneginf()
    if not is_logits:
        return (output - target).masked_fill(is_masked, 0).square().sum()
    log_target = target.log_softmax(-1)
    log_ratio = (log_target - output.log_softmax(-1)).masked_fill(is_masked, 0)
    return (log_target.exp() * log_ratio).sum()


def target_size(target: Tensor, is_logits: bool) -> Tensor:
    """The number of distributions in ``target``, or its sum of squares."""
    target = at_least_float32(target)
    if is_logits:
        return target.new_ones(target.shape[:-1]).sum()
    return target.masked_fill(target.isneginf(), 0).square().sum()


def relative_error(errors: Tensor, sizes: Tensor) -> Tensor:
    """The loss, from the error and the target's size of each output. A target of zeros leaves its error absolute."""
    return (errors / sizes.masked_fill(sizes == 0, 1)).mean()


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
