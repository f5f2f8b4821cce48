"""The block stream: take all batches from block to block, in the dense model and in the one being pruned."""

from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from functools import partial

from ..model.info import ParameterInfo
from .batches import Batch
from .replay import Changes, Pass, Replay, Stop
from .sums import Sums
from .survey import Survey
from .tensor_file import TensorFile
from .uses import Block, Use


class BlockStream:
    """Fills the sums of the ``pending`` weights. Whoever finishes a weight takes it out of that mapping.

    The batches in the dense model need no copy of its weights: they pass each block just before it is pruned, and
    leave its layers' outputs in ``file``. Only the other batches run within ``changes``.
    """

    def __init__(
        self,
        replay: Replay,
        survey: Survey,
        batches: list[Batch],
        pending: Mapping[ParameterInfo, Sums],
        file: TensorFile,
        changes: Changes,
    ) -> None:
        self._replay = replay
        self._survey = survey
        self._pending = pending
        self._file = file
        self._pruned = [Pass(batch, changes) for batch in batches]
        self._dense: list[Pass] = []
        if replay.reuses_outputs and any(sums.is_guided for sums in pending.values()):
            self._dense = [Pass(batch) for batch in batches]
        self._uses_left = survey.uses_in_a_batch.copy()
        self._begun: set[ParameterInfo] = set()

    def complete_weights(self) -> Generator[ParameterInfo, None, None]:
        """Yield each weight once its sums are complete. Later layers are fed by the weight as it is on return."""
        has_passed_shared = has_restarted = False
        self._advance([*self._dense, *self._pruned])
        while ahead := [one.next for one in (*self._pruned, *self._dense) if one.next is not None]:
            block = min(ahead, key=self._survey.place_of)
            waiting = [one for one in self._pruned if one.next == block]
            with self._replay.loaded(block):
                self._pass_in_dense_model(block)
                for stage in self._stages(block):
                    yield from self._gather(block, stage, waiting)
                # The batches pass a shared weight while it is still dense. Once it is solved they start again, but
                # only once, so that the time stays linear in the depth.
                if self._begun & self._pending.keys():
                    has_passed_shared = True
                elif has_passed_shared and not has_restarted:
                    waiting = self._pruned = [Pass(one.batch, one.changes) for one in self._pruned]
                    has_restarted = True
                self._advance(waiting)
        yield from list(self._pending)

    def _advance(self, passes: list[Pass]) -> None:
        for one in passes:
            self._replay.advance(one, self._has_pending)

    def _has_pending(self, block: Block) -> bool:
        return any(info in self._pending for stage in self._survey.stages.get(block, []) for info in stage)

    def _pass_in_dense_model(self, block: Block) -> None:
        def see(use: Use) -> None:
            if use.product.info in self._pending:
                self._pending[use.product.info].see_dense(use)

        self._file.clear()
        for one in self._dense:
            if one.next == block:
                self._replay.advance(one, self._has_pending, see)

    def _stages(self, block: Block) -> Iterator[list[ParameterInfo]]:
        """The weights that are gathered together: all that are not guided, and then those that read one input."""
        stages = self._survey.stages[block]
        unguided = [info for stage in stages for info in stage if info in self._pending]
        unguided = [info for info in unguided if not self._pending[info].is_guided]
        for stage in [unguided, *([info for info in stage if info not in unguided] for stage in stages)]:
            if pending := [info for info in stage if info in self._pending]:
                yield pending

    def _gather(self, block: Block, stage: list[ParameterInfo], waiting: list[Pass]) -> Iterator[ParameterInfo]:
        """Add the uses of the weights of ``stage`` in this block, and yield those that no later block uses."""
        counts = [self._survey.fixed_uses(block, info) for info in stage]
        expected = sum(counts) if all(counts) else None
        most_uses: Counter[ParameterInfo] = Counter()
        for one in waiting:
            uses: Counter[ParameterInfo] = Counter()
            self._replay.observe_next(one, partial(self._see, stage, uses, expected))
            most_uses |= uses
        self._uses_left -= most_uses
        self._begun.update(most_uses)
        for info in stage:
            self._pending[info].end_block()
        yield from [info for info in stage if info in self._begun and not self._uses_left[info]]

    def _see(self, stage: list[ParameterInfo], uses: Counter[ParameterInfo], expected: int | None, use: Use) -> None:
        info = use.product.info
        if info in stage:
            self._pending[info].see(use)
            uses[info] += 1
            if uses.total() == expected:  # the rest of the block need not run
                raise Stop
