"""Compile a recorded rule into one loop, which reads each weight, gradient and moment once."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor, nn

from ...inplace.tensors import can_run_compiled, local
from .batch import Batch, Jobs, StepBackend

if TYPE_CHECKING:
    from ...inplace.compiled.formula import Loop
    from ...inplace.compiled.step import Step


class CompiledBackend(StepBackend):
    """Takes float32 and float64 on the CPU, where Numba is installed. What the kernels leave goes to ``fallback``."""

    def __init__(self, fallback: StepBackend) -> None:
        self._fallback = fallback

    def supports(self, batch: Batch) -> bool:
        return self._fallback.supports(batch) and can_run_compiled()

    def prepare(self, batch: Batch) -> list[Callable[[], None]]:
        """What the kernels take needs no other check."""
        if (loop := _compile(batch)) is None:
            return self._fallback.prepare(batch)
        kinds: list[list[int]] = [[], [], []]
        dense, masked, packed = kinds
        for index, (mask, packed_at) in enumerate(zip(batch.jobs.masks, batch.jobs.packed_at, strict=True)):
            (dense if mask is None else masked if packed_at is None else packed).append(index)
        steps = [(some, _prepare(loop, batch.jobs.only(some), batch.moments)) for some in kinds if some]
        left = sorted(some[index] for some, step in steps for index in step.left)
        portable = self._fallback.prepare(batch.only(left)) if left else []
        return [*(step.run for _, step in steps), *portable, batch.store_rankless]


def _compile(batch: Batch) -> "Loop | None":
    from ...inplace.compiled.formula import compile_loop

    program = batch.program
    if program is None or program.operations is None:
        return None
    return compile_loop(batch.jobs.params[0].dtype, 2 + len(batch.moments), program.operations, program.results)


def _prepare(loop: "Loop", jobs: Jobs, moments: Sequence[str]) -> "Step":
    """The jobs are all dense, all masked or all packed."""
    from ...inplace.compiled.step import prepare_packed_step, prepare_step

    operands = [jobs.params, jobs.grads, *([state[name] for state in jobs.states] for name in moments)]
    masks: list[Any] = jobs.masks
    if set(map(type, jobs.params)) != {nn.Parameter}:
        *operands, masks = (list(map(local, tensors)) for tensors in (*operands, masks))
    if jobs.packed_at[0] is not None:
        return prepare_packed_step(loop, operands, cast(list[Tensor], jobs.packed_at))
    return prepare_step(loop, operands, None if masks[0] is None else masks)
