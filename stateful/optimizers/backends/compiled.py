"""Compile a recorded rule into one loop, which reads each weight, gradient and moment once."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor, nn

from ...inplace.tensors import can_run_compiled, local
from .jobs import Bucket, Jobs, StepBackend

if TYPE_CHECKING:
    from ...inplace.compiled.formula import Loop
    from ...inplace.compiled.step import Step


class CompiledBackend(StepBackend):
    """Takes float32 and float64 on the CPU, where Numba is installed. What the kernels leave goes to ``fallback``."""

    def __init__(self, fallback: StepBackend) -> None:
        self._fallback = fallback

    def supports(self, bucket: Bucket) -> bool:
        return self._fallback.supports(bucket) and can_run_compiled()

    def prepare(self, bucket: Bucket) -> list[Callable[[], None]]:
        loop = _compile(bucket)
        if loop is None:
            return self._fallback.prepare(bucket)
        calls, left = [], []
        for indices in _by_storage(bucket.jobs):
            call, left_out = _prepare(loop, bucket.jobs.only(indices), bucket.moments)
            calls.append(call)
            left += [indices[index] for index in left_out]
        if left:
            calls += self._fallback.prepare(bucket.only(sorted(left)))
        return [*calls, bucket.store_scalars]


def _by_storage(jobs: Jobs) -> list[list[int]]:
    """The indices of the dense jobs, of the masked ones and of the packed ones, as far as there are any."""
    dense, masked, packed = [], [], []
    for index, (mask, packed_at) in enumerate(zip(jobs.masks, jobs.packed_at, strict=True)):
        if mask is None:
            dense.append(index)
        elif packed_at is None:
            masked.append(index)
        else:
            packed.append(index)
    return [indices for indices in (dense, masked, packed) if indices]


def _compile(bucket: Bucket) -> "Loop | None":
    from ...inplace.compiled.formula import compile_loop

    program = bucket.program
    if program is None or program.operations is None:
        return None
    return compile_loop(bucket.jobs.params[0].dtype, 2 + len(bucket.moments), program.operations, program.results)


def _prepare(loop: "Loop", jobs: Jobs, moments: Sequence[str]) -> "Step":
    """Prepare the step of jobs that are all dense, all masked or all packed."""
    from ...inplace.compiled.step import prepare_packed_step, prepare_step

    operands = [jobs.params, jobs.grads, *([state[name] for state in jobs.states] for name in moments)]
    masks: list[Any] = jobs.masks
    if set(map(type, jobs.params)) != {nn.Parameter}:
        *operands, masks = (list(map(local, tensors)) for tensors in (*operands, masks))
    if jobs.packed_at[0] is not None:
        return prepare_packed_step(loop, operands, cast(list[Tensor], jobs.packed_at))
    return prepare_step(loop, operands, None if masks[0] is None else masks)
