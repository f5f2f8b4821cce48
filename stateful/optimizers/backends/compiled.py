"""Compile a recorded rule into one loop, which reads each weight, gradient and moment once."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor, nn

from ...tensors import can_run_compiled, local
from .batch import Batch, Jobs, StepBackend

if TYPE_CHECKING:
    from ....pure.kernels.compiled.formula import Loop


class CompiledBackend(StepBackend):
    """Takes float32 and float64 on the CPU, where Numba is installed. What the kernels leave goes to ``fallback``."""

    def __init__(self, fallback: StepBackend) -> None:
        self._fallback = fallback

    def supports(self, batch: Batch) -> bool:
        return self._fallback.supports(batch) and can_run_compiled()

    def run(self, batch: Batch) -> None:
        if (loop := _compile(batch)) is None:
            self._fallback.run(batch)
            return
        jobs = batch.jobs
        kinds: list[list[int]] = [[], [], []]
        dense, masked, packed = kinds
        for index, (mask, packed_at) in enumerate(zip(jobs.masks, jobs.packed_at, strict=True)):
            (dense if mask is None else masked if packed_at is None else packed).append(index)
        left = [some[index] for some in kinds if some for index in _step(loop, jobs.only(some), batch.moments)]
        if left:
            self._fallback.run(batch.only(sorted(left)))
        batch.store_rankless()


def _compile(batch: Batch) -> "Loop | None":
    from ....pure.kernels.compiled.formula import compile_loop

    program = batch.program
    if program is None or program.operations is None:
        return None
    return compile_loop(batch.jobs.params[0].dtype, 2 + len(batch.moments), program.operations, program.results)


def _step(loop: "Loop", jobs: Jobs, moments: Sequence[str]) -> Sequence[int]:
    """Step jobs that are all dense, all masked or all packed. Return the indices of those that are left."""
    from ....pure.kernels.compiled.step import step_, step_packed_

    operands = [jobs.params, jobs.grads, *([state[name] for state in jobs.states] for name in moments)]
    masks: list[Any] = jobs.masks
    if set(map(type, jobs.params)) != {nn.Parameter}:
        *operands, masks = (list(map(local, tensors)) for tensors in (*operands, masks))
    if jobs.packed_at[0] is not None:
        return step_packed_(loop, operands, cast(list[Tensor], jobs.packed_at))
    return step_(loop, operands, None if masks[0] is None else masks)
