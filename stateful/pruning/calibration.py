"""Gather the input statistics of a model's weights, block by block."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ...pure import Solver, input_statistics
from ...pure.checks import a_type, listed
from ...pure.one_shot.precision import without_autocast
from ...pure.plan import all_finite
from ..host import random_state
from ..host.replicas import Replicas
from ..host.warning import warn
from ..model.info import ParameterInfo
from ..model.inputs import Inputs
from ..model.products import Product
from .replay import Block, Observer, Pass, Replay
from .weight_store import WeightStore

_FEWEST_SAMPLES = 64  # with fewer, the solvers can do worse than magnitude, in narrow and in wide layers alike
_WHAT_A_BATCH_IS = (
    "A batch holds the model's inputs without targets: a tensor, a tuple of arguments, or a dict of keyword arguments. "
    "A dict whose keys do not fit forward is passed as one argument."
)


class _Traced(NamedTuple):
    """One product, with a checksum of its inputs."""

    block: Block
    info: ParameterInfo
    checksum: Tensor
    samples: int


_Trace: TypeAlias = list[_Traced]  # the products of one batch, in order
_Solve: TypeAlias = Callable[[ParameterInfo, Tensor | None], None]  # takes a weight, and its inputs' statistics


class Calibration:
    """A model with its batches. Making it runs as few of them as show how the weights are used, and changes nothing."""

    def __init__(
        self,
        model: nn.Module,
        calibration: Any,
        calibrated: list[ParameterInfo],
        watched: list[ParameterInfo],
        store: WeightStore,
        replicas: Replicas,
    ) -> None:
        self._model = model
        self._replay = Replay(model, calibrated)
        self.samples: Counter[ParameterInfo] = Counter()  # so far, of each calibrated weight that is multiplied by
        self.unreached = [*calibrated, *watched]  # the weights that no batch uses
        given = _read_batches(model, calibration)
        with self._replay.attached():
            self._batches = [part for inputs in given for part in self._without_padding(inputs)]
            if not self._batches:
                raise ValueError("calibration has no batches, or only padding. Give some inputs of the model.")
            self._trace = self._survey()
            self._check_replay()

    def run(
        self, solvers: Mapping[ParameterInfo, Solver], solve: _Solve, write: Callable[[Tensor, Tensor], None]
    ) -> None:
        """Call ``solve`` once for each weight in ``solvers``, as soon as its statistics are complete.

        Later blocks are fed by the weights as ``solve`` leaves them. A weight that several blocks use waits for the
        last of them. One that no batch multiplies by comes at the end, with ``None``.
        """
        torch.clear_autocast_cache()  # it holds casts of the weights as they were
        diagonal_only = {info: solver.diagonal for info, solver in solvers.items()}
        with self._replay.attached():
            _Gatherer(self._replay, self._trace, diagonal_only, solve).run(self._batches)

    def _without_padding(self, inputs: Inputs) -> list[Pass]:
        """The parts of a batch without padding. If the model does not run on those, the batch with its padding."""
        padding = inputs.padding(self._model)
        if padding is None:
            return [Pass(inputs)]
        try:
            parts = [Pass(Inputs(args, kwargs)) for args, kwargs in padding.parts()]
            if parts:
                smallest = min(parts, key=lambda part: sum(map(Tensor.numel, part.inputs.tensors())))
                self._replay.observe_all(smallest, lambda *_: None)
        except Exception:  # such as that of a model which takes only one length
            return [Pass(inputs, padding)]
        return parts

    def _survey(self) -> _Trace:
        """Run batches until each weight is reached and has enough samples. Return the trace of the first."""
        # TorchScript shows no calls, so all of its parameters count as read.
        scripted = [module for module in self._model.modules() if isinstance(module, torch.jit.ScriptModule)]
        read: set[Tensor] = {param for module in scripted for param in module.parameters()}
        needed = {}
        for batch in self._batches:
            trace, parameters = _trace(self._replay, batch)
            read |= parameters
            if batch is self._batches[0]:
                first_trace = trace
            for product in trace:
                self.samples[product.info] += product.samples
                needed[product.info] = min(product.checksum.shape[-1], _FEWEST_SAMPLES)
            self.unreached = [info for info in self.unreached if not self._is_reached(info, read)]
            short = [info for info, count in self.samples.items() if 0 < count < needed[info]]
            if not short and not self.unreached:
                break
        if short:
            raise ValueError(
                f"There is too little calibration data for {listed([info.name for info in short])}: {short[0].name!r} "
                f"gets {self.samples[short[0]]} samples, and needs at least {needed[short[0]]}. Give more batches, "
                "exclude the layer, or give it method='magnitude'."
            )
        return first_trace

    def _is_reached(self, info: ParameterInfo, read: set[Tensor]) -> bool:
        if info in self.samples:  # a product may have no samples, as that of an expert which got no token
            return self.samples[info] > 0
        return info.param in read

    def _check_replay(self) -> None:
        """Stop reusing the blocks' outputs if that gives other inputs than a whole call of the model does."""
        first = self._batches[0]
        traces = [(first, self._trace)]
        for other in self._batches[1:]:
            if _differ(first.inputs, other.inputs):
                traces.append((other, _trace(self._replay, other)[0]))
                break
        if _is_repeatable(self._replay, traces):
            return
        if not _agree(_trace(self._replay, first)[0], self._trace):
            raise ValueError(
                "The model computes other values when it gets the same batch again, so it cannot be calibrated: it "
                "keeps a state outside its modules' attributes, or has a random generator of its own. Reset that at "
                "the start of its forward pass, or use method='magnitude'."
            )
        self._replay.reuses_outputs = False
        warn(
            "The model's blocks draw random numbers, or pass values on in other ways than by their arguments and "
            "results. Each is therefore calibrated by running all earlier ones again, which is slow if it is deep."
        )


def _read_batches(model: nn.Module, calibration: Any) -> list[Inputs]:
    """Read an iterable of batches, or one batch. Empty batches are left out."""
    if isinstance(calibration, Tensor | Mapping | PackedSequence):
        calibration = [calibration]
    if isinstance(calibration, str) or not (isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")):
        raise TypeError(f"calibration is {a_type(calibration)}, but must be a list or a loader of batches.")
    batches = []
    with random_state.preserved(torch.device("cpu")):  # a loader draws its seed
        for number, batch in enumerate(calibration):
            if isinstance(batch, list):  # what a loader makes of a tuple
                batch = tuple(batch)
            if not isinstance(batch, Tensor | Mapping | tuple):
                raise TypeError(f"Calibration batch {number} is {a_type(batch)}. {_WHAT_A_BATCH_IS}")
            inputs = Inputs.of(batch, model).copy()
            if any(not isinstance(leaf, Tensor) or leaf.numel() for leaf in inputs.leaves()):
                batches.append(inputs)
    return batches


class _Gatherer:
    """Takes all batches from block to block. ``trace`` shows their order, and how often one batch uses each weight."""

    def __init__(
        self, replay: Replay, trace: _Trace, diagonal_only: Mapping[ParameterInfo, bool], solve: _Solve
    ) -> None:
        self._replay = replay
        self._diagonal_only = diagonal_only
        self._solve = solve
        self._order: dict[Block, int] = {}
        self._weights: dict[Block, set[Tensor]] = {block: set(held) for block, held in replay.blocks.items()}
        for product in trace:
            self._order.setdefault(product.block, len(self._order))
            self._weights.setdefault(product.block, set()).add(product.info.param)
        self._uses_left = Counter(product.info for product in trace)
        self._pending = {info.param: info for info in diagonal_only}
        self._gathered: dict[ParameterInfo, Tensor] = {}

    def run(self, batches: list[Pass]) -> None:
        waiting = batches
        has_passed_shared = has_restarted = False
        while self._pending:
            for batch in waiting:
                self._replay.advance(batch, self._has_pending)
            ahead = [batch.next for batch in batches if batch.next is not None]
            if not ahead:
                break
            block = min(ahead, key=lambda one: self._order.get(one, -1))  # first a branch that the trace has missed
            waiting = [batch for batch in batches if batch.next == block]
            self._gather(waiting)
            for info in list(self._gathered):
                if not self._uses_left[info]:
                    self._finish(info)
            # The batches pass a shared weight while it is still dense. Once it is solved they start again, but only
            # once, so that the time stays linear in the depth.
            if self._gathered:
                has_passed_shared = True
            elif has_passed_shared and not has_restarted:
                batches[:] = [batch.from_start() for batch in batches]
                waiting = batches
                has_restarted = True
        for info in list(self._pending.values()):
            self._finish(info)

    def _has_pending(self, block: Block) -> bool:
        if isinstance(block, tuple):
            return any(info.param in self._pending for info in block)
        return any(weight in self._pending for weight in self._weights[block])

    def _gather(self, batches: list[Pass]) -> None:
        """Add the statistics of the block that ``batches`` wait before, and count its uses of each weight."""
        most_uses: Counter[ParameterInfo] = Counter()
        for batch in batches:
            uses: Counter[ParameterInfo] = Counter()
            self._replay.observe_next(batch, partial(self._add, batch, uses))
            most_uses |= uses
        self._uses_left -= most_uses
        for info, statistics in self._gathered.items():
            _check_finite(info, statistics)

    def _add(self, batch: Pass, uses: Counter[ParameterInfo], block: Block, product: Product) -> None:
        info = product.info
        if info.param not in self._pending:
            return
        uses[info] += 1
        statistics, samples = _measure(product, batch, partial(input_statistics, diagonal=self._diagonal_only[info]))
        if info in self._gathered:
            self._gathered[info] += statistics
        elif samples:
            self._gathered[info] = statistics

    def _finish(self, info: ParameterInfo) -> None:
        del self._pending[info.param]
        self._solve(info, self._gathered.pop(info, None))
        torch.clear_autocast_cache()


def _measure(product: Product, batch: Pass, statistics: Callable[[Tensor, int], Tensor]) -> tuple[Tensor, int]:
    """The ``statistics`` of a product's inputs without padding, and the number of samples."""

    def summary(rows: Tensor, groups: int) -> tuple[Tensor, int]:
        if batch.padding is not None:
            rows = batch.padding.real_rows(rows)
        return statistics(rows, groups), rows.shape[:-1].numel()

    with without_autocast(product.info.param.device):
        return product.measure(summary)


def _checksum(rows: Tensor, groups: int) -> Tensor:
    """A sum for each feature that tells batches apart however large they are, since the samples' signs vary."""
    rows = rows.reshape(-1, rows.shape[-1]).to(torch.promote_types(rows.dtype, torch.float32))
    factors = torch.arange(len(rows), device=rows.device).to(rows.dtype).cos()
    return (factors @ rows).reshape(groups, -1)


def _check_finite(info: ParameterInfo, statistics: Tensor) -> None:
    if not all_finite([statistics]):
        raise ValueError(
            f"The inputs of {info.name!r} are NaN or infinite, or too large to square. Check the calibration batches "
            "and the layers before it; in float16, try bfloat16 or float32."
        )


def _differ(first: Inputs, second: Inputs) -> bool:
    """Whether the tensors of two batches differ, or cannot be compared."""
    pairs = list(zip(first.tensors(), second.tensors(), strict=False))
    return not pairs or any(a.is_nested or a.layout != torch.strided or not a.equal(b.to(a.device)) for a, b in pairs)


def _tracer(trace: _Trace, batch: Pass) -> Observer:
    return lambda block, product: trace.append(_Traced(block, product.info, *_measure(product, batch, _checksum)))


def _trace(replay: Replay, batch: Pass) -> tuple[_Trace, set[Tensor]]:
    """The products of a whole call of the model, and the parameters that it has read."""
    trace: _Trace = []
    try:
        read = replay.observe_all(batch, _tracer(trace, batch))
    except Exception as error:
        error.add_note(f"prune has called the model on a calibration batch. {_WHAT_A_BATCH_IS}")
        raise
    for product in trace:
        _check_finite(product.info, product.checksum)
    return trace, read


def _agree(found: _Trace, expected: _Trace) -> bool:
    if [product.info for product in found] != [product.info for product in expected]:
        return False
    return all(
        torch.allclose(new.checksum, old.checksum, rtol=1e-2, atol=1e-2 * float(old.checksum.abs().mean()))
        for new, old in zip(found, expected, strict=True)
    )


def _is_repeatable(replay: Replay, traces: list[tuple[Pass, _Trace]]) -> bool:
    """Whether each weight gets the same inputs block by block as it does in one call of the model.

    The batches take turns, as they will in calibration. That shows a value which one of them has left behind.
    """
    runs: list[tuple[Pass, _Trace, _Trace]] = [(batch.from_start(), [], expected) for batch, expected in traces]
    try:
        while unfinished := [(batch, found, expected) for batch, found, expected in runs if len(found) < len(expected)]:
            for batch, _, expected in unfinished:
                with_products = {product.block for product in expected}
                replay.advance(batch, waits_before=with_products.__contains__)
            for batch, found, _ in unfinished:
                if batch.next is None:
                    return False
                replay.observe_next(batch, _tracer(found, batch))
    except Exception:
        return False
    return all(_agree(found, expected) for _, found, expected in runs)
