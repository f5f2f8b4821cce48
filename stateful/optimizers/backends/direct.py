"""Call a rule as it is written, on one whole parameter at a time: for a rule that mixes entries, and when compiled."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ....pure import apply_mask
from ....pure.optimizers.rule import Rule, State, apply_rule
from ...inplace.tensors import placed_like
from ..kept import pack, unpack
from .jobs import Bucket, Job, TorchBackend


class DirectBackend(TorchBackend):
    """Supports every rule, and allocates every intermediate."""

    def supports(self, bucket: Bucket) -> bool:
        return True

    def run(self, bucket: Bucket) -> None:
        for job in bucket.jobs.each():
            # A rule that calls itself elementwise, but is not, may be as wrong about being packable.
            step_directly(bucket.rule, bucket.hyperparameters, job, trust_packable=not bucket.rule.elementwise)


def step_directly(rule: Rule, hyperparameters: Mapping[str, Any], job: Job, trust_packable: bool = True) -> None:
    """Step one parameter. With packed state and ``trust_packable``, the rule sees only the kept entries.

    The exception is a rule with other state than moments for each entry, since that state is never packed.
    """
    param, grad, state, mask, packed_at = job
    weight = param.detach()
    moments = rule.sparsified
    others = (value for key, value in state.items() if key not in moments)
    if packed_at is not None and trust_packable and all(value.shape != param.shape for value in others):
        weight, after = _call(rule, pack(weight, packed_at), pack(grad, packed_at), state, hyperparameters)
        weight = unpack(weight, packed_at, param.shape)
    elif mask is not None:
        whole = dict(state)
        for key in moments:
            if key in state:
                whole[key] = apply_mask(unpack(state[key], packed_at, param.shape), mask)
        weight, after = _call(rule, apply_mask(weight, mask), apply_mask(grad, mask), whole, hyperparameters)
        weight = apply_mask(weight, mask)
        after.update({key: pack(apply_mask(after[key], mask), packed_at) for key in moments if key in after})
    else:
        weight, after = _call(rule, weight, grad, state, hyperparameters)
    for key, value in after.items():
        _overwrite(state[key], value)
    _overwrite(param, weight)


def _overwrite(target: Tensor, result: Tensor) -> None:
    """Copy ``result``, which may be sharded in another way if it is a product or a mean of sharded tensors."""
    target.copy_(result if type(result) is Tensor else placed_like(result, target))


def _call(
    rule: Rule, weight: Tensor, grad: Tensor, state: State, hyperparameters: Mapping[str, Any]
) -> tuple[Tensor, State]:
    """Call the rule. A result that is one of its arguments is cloned, since those are overwritten next."""

    def own(result: Tensor) -> Tensor:
        return result.clone() if any(result is given for given in (weight, *state.values())) else result

    stepped, after = apply_rule(rule, weight, grad, state, hyperparameters)
    return own(stepped), {key: own(value) for key, value in after.items()}
