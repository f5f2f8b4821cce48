"""Call a rule as it is written, on one whole parameter at a time: for a rule that mixes entries, and when compiled."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ....pure import apply_mask
from ....pure.optimizers.rule import Rule, State, apply_rule
from ...inplace.tensors import placed_like
from ..kept import pack, unpack
from .batch import Batch, Job, TorchBackend


class DirectBackend(TorchBackend):
    """Supports every rule, and allocates every intermediate."""

    def supports(self, batch: Batch) -> bool:
        return True

    def run(self, batch: Batch) -> None:
        for job in batch.jobs.rows():
            # A rule that calls itself elementwise, but is not, may be as wrong about being packable.
            step_directly(batch.rule, batch.hyperparameters, job, trust_packable=not batch.rule.elementwise)


def step_directly(rule: Rule, hyperparameters: Mapping[str, Any], job: Job, trust_packable: bool = True) -> None:
    """Step one parameter. With packed state the rule sees only the kept entries, unless that is not trusted.

    It also sees all entries if it keeps other state than moments for each of them, which is never packed.
    """
    param, grad, state, mask, packed_at = job
    weight, moments = param.detach(), rule.sparsified
    others = (value for key, value in state.items() if key not in moments)
    if packed_at is not None and trust_packable and all(value.shape != param.shape for value in others):
        weight, after = _call(rule, pack(weight, packed_at), pack(grad, packed_at), state, hyperparameters)
        weight = unpack(weight, packed_at, param.shape)
    elif mask is not None:
        whole = {
            k: apply_mask(unpack(v, packed_at, param.shape), mask) if k in moments else v for k, v in state.items()
        }
        weight, after = _call(rule, apply_mask(weight, mask), apply_mask(grad, mask), whole, hyperparameters)
        weight = apply_mask(weight, mask)
        after = {k: pack(apply_mask(v, mask), packed_at) if k in moments else v for k, v in after.items()}
    else:
        weight, after = _call(rule, weight, grad, state, hyperparameters)
    for key, value in after.items():
        _overwrite(state[key], value)
    _overwrite(param, weight)


def _overwrite(target: Tensor, result: Tensor) -> None:
    """A product or a mean of sharded tensors may come back sharded otherwise than ``target``."""
    target.copy_(result if type(result) is Tensor else placed_like(result, target))


def _call(
    rule: Rule, weight: Tensor, grad: Tensor, state: State, hyperparameters: Mapping[str, Any]
) -> tuple[Tensor, State]:
    """A result that is one of the arguments is cloned, since the arguments are overwritten next."""

    def own(result: Tensor) -> Tensor:
        return result.clone() if any(result is given for given in (weight, *state.values())) else result

    stepped, after = apply_rule(rule, weight, grad, state, hyperparameters)
    return own(stepped), {key: own(value) for key, value in after.items()}
