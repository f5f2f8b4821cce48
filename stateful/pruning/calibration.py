"""Gather the input statistics of a model's weights, block by block."""

import contextlib
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from ...pure import input_statistics
from ...pure.checks import a_type, listed
from ...pure.one_shot.precision import without_autocast
from ...pure.plan import all_finite
from ...pure.torch_private import tree_leaves
from ..host import random_state
from ..host.modes import evaluating, uncompiled
from ..host.warning import warn
from ..layers.lazy_weight import READS_NO_VALUES
from ..model.info import ParameterInfo
from .blocks import find_blocks
from .padding import Padding
from .products import Product, ProductFinder
from .replay import Batch, Block, Replay, copy_of

Trace: TypeAlias = list[tuple[Block, ParameterInfo, "Inputs"]]
"""The products of one batch in order, each with its block, its weight, and the checksum of its inputs."""

_FEWEST_SAMPLES = 64  # with fewer, the solvers can do worse than magnitude, in narrow and in wide layers alike
_WHAT_A_BATCH_IS = (
    "A batch holds the model's inputs without targets: a tensor, a tuple of arguments, or a dict of keyword arguments."
)


@dataclass
class Inputs:
    """The statistics of what a weight was multiplied by, and over how many samples."""

    statistics: Tensor
    samples: int


def as_batches(calibration: Any) -> list[Batch]:
    """Read an iterable of batches, or one batch. Each is copied as it comes, since a loader may reuse its memory."""
    if isinstance(calibration, Tensor | Mapping | PackedSequence):
        calibration = [calibration]
    if isinstance(calibration, str) or not (isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")):
        raise TypeError(f"calibration is {a_type(calibration)}, but must be a list or a loader of batches.")
    batches = []
    with random_state.preserved(torch.device("cpu")):  # a loader draws its seed
        for number, batch in enumerate(calibration):
            if isinstance(batch, Tensor | PackedSequence):
                batch = (batch,)
            if not isinstance(batch, Mapping | tuple | list):
                raise TypeError(f"Calibration batch {number} is {a_type(batch)}. {_WHAT_A_BATCH_IS}")
            arguments = ((), dict(batch)) if isinstance(batch, Mapping) else (tuple(batch), {})
            if any(not isinstance(leaf, Tensor) or leaf.numel() for leaf in tree_leaves(arguments)):
                batches.append(Batch(*copy_of(arguments)))
    return batches


class Calibration:
    """A model with its batches. Making it runs as few of them as show how the weights are used, and changes nothing.

    Attributes:
        samples: for each of the ``calibrated`` weights that a product multiplies by, the samples seen so far.
        unreached: those of the ``calibrated`` and the ``watched`` weights that no batch uses.
    """

    def __init__(
        self, model: nn.Module, calibration: Any, calibrated: list[ParameterInfo], watched: list[ParameterInfo]
    ) -> None:
        self._model, self._blocks = model, find_blocks(model, [info.param for info in calibrated])
        self._replay = Replay(model, ProductFinder(calibrated), next(model.parameters()).device)
        self.samples: dict[ParameterInfo, int] = {}
        self.unreached = [*calibrated, *watched]
        given = as_batches(calibration)
        with self._attached():
            self._batches = [part for batch in given for part in self._without_padding(batch)]
            if not self._batches:
                raise ValueError("calibration has no batches, or only padding. Give some inputs of the model.")
            self._trace = self._survey()
            self._check_replay()

    def run(
        self, diagonal_only: Mapping[ParameterInfo, bool], solve: Callable[[ParameterInfo, Inputs | None], None]
    ) -> None:
        """Call ``solve`` once for each weight in ``diagonal_only``, as soon as its statistics are complete.

        Later blocks are fed by the weights as ``solve`` leaves them. A weight that several blocks use waits for the
        last of them. One that no batch multiplies by comes at the end, with ``None``.
        """
        schedule = _Schedule(self._replay, self._blocks, self._trace, diagonal_only)
        torch.clear_autocast_cache()  # which holds casts of the weights as they were
        with self._attached():
            for info, inputs in schedule.statistics(self._batches):
                solve(info, inputs)
                del inputs
                torch.clear_autocast_cache()

    @contextlib.contextmanager
    def _attached(self) -> Iterator[None]:
        with evaluating(self._model), uncompiled(), self._replay.attached(self._blocks):
            yield

    def _without_padding(self, batch: Batch) -> list[Batch]:
        """The parts of ``batch`` without padding. If the model does not run on those, the batch with its padding."""
        if not (padding := Padding(self._model, batch.args, batch.kwargs)):
            return [batch]
        try:
            parts = [Batch(*arguments) for arguments in padding.parts()]
            if parts:
                self._replay.observe_all(min(parts, key=_size), lambda *_: None)
        except Exception:  # such as that of a model which takes only one length
            return [Batch(batch.args, batch.kwargs, padding)]
        return parts

    def _survey(self) -> Trace:
        """Run batches until each weight is reached and has enough samples. Return the trace of the first."""
        traces, needed, reads = [], {}, _ParameterReads(self._model)
        for batch in self._batches:
            with reads:
                traces.append(_trace(self._replay, batch))
            for _, info, inputs in traces[-1]:
                self.samples[info] = self.samples.get(info, 0) + inputs.samples
                needed[info] = min(inputs.statistics.shape[-1], _FEWEST_SAMPLES)
            del traces[1:]
            # A product with no samples, as of an expert that got no token, reads its weight but does not reach it.
            self.unreached = [info for info in self.unreached if not self.samples.get(info, info.param in reads.seen)]
            short = [info for info, count in self.samples.items() if 0 < count < needed[info]]
            if not short and not self.unreached:
                break
        if short:
            raise ValueError(
                f"There is too little calibration data for {listed([info.name for info in short])}: {short[0].name!r} "
                f"gets {self.samples[short[0]]} samples, and needs at least {needed[short[0]]}. Give more batches, "
                "exclude the layer, or give it method='magnitude'."
            )
        return traces[0]

    def _check_replay(self) -> None:
        """Stop reusing the blocks' outputs if that gives other inputs than a whole call of the model does."""
        first = self._batches[0]
        traces = [(first, self._trace)]
        if other := next((batch for batch in self._batches[1:] if _differ(first, batch)), None):
            traces.append((other, _trace(self._replay, other)))
        if _is_repeatable(self._replay, traces):
            return
        if not _agree(_trace(self._replay, first), self._trace):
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


class _ParameterReads(TorchFunctionMode):
    """Notes each parameter that some call of torch computes with. TorchScript shows no calls, so all of its count."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        scripted = [module for module in model.modules() if isinstance(module, torch.jit.ScriptModule)]
        self.seen: set[Tensor] = {param for module in scripted for param in module.parameters()}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in READS_NO_VALUES:
            self.seen.update(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, nn.Parameter))
        return func(*args, **(kwargs or {}))


class _Schedule:
    """Chooses the next block. ``trace`` shows the order of the blocks, and how often one batch uses each weight."""

    def __init__(
        self,
        replay: Replay,
        blocks: Mapping[nn.Module, set[Tensor]],
        trace: Trace,
        diagonal_only: Mapping[ParameterInfo, bool],
    ) -> None:
        self._replay, self._diagonal_only = replay, diagonal_only
        self._order = {block: index for index, block in enumerate(dict.fromkeys(block for block, _, _ in trace))}
        self._weights: dict[Block, set[Tensor]] = {block: set(held) for block, held in blocks.items()}
        for block, info, _ in trace:
            self._weights.setdefault(block, set()).add(info.param)
        self._uses_left = Counter(info for _, info, _ in trace)
        self._pending = {info.param: info for info in diagonal_only}
        self._gathered: dict[ParameterInfo, Inputs] = {}

    def statistics(self, batches: list[Batch]) -> Iterator[tuple[ParameterInfo, Inputs | None]]:
        """Each weight with its statistics. The batches go on only when the next weight is asked for."""
        waiting, passed_dense, has_started_again = batches, False, False
        while self._pending:
            for batch in waiting:
                self._replay.advance(batch, self._has_pending)
            if not (ahead := [batch.next for batch in batches if batch.next is not None]):
                break
            block = min(ahead, key=lambda one: self._order.get(one, -1))  # first a branch that the trace has missed
            waiting = [batch for batch in batches if batch.next == block]
            self._uses_left -= reduce(operator.or_, map(self._gather, waiting))
            for info in self._gathered:
                _check_finite(info, self._gathered[info].statistics)
            yield from map(self._finish, [info for info in self._gathered if not self._uses_left[info]])
            # Batches pass a shared weight while it is dense. They start again once, so that time stays linear in depth.
            passed_dense |= bool(self._gathered)
            if passed_dense and not self._gathered and not has_started_again:
                batches[:] = [batch.from_start() for batch in batches]
                waiting, has_started_again = batches, True
        yield from map(self._finish, list(self._pending.values()))

    def _has_pending(self, block: Block) -> bool:
        weights = [info.param for info in block] if isinstance(block, tuple) else self._weights[block]
        return any(weight in self._pending for weight in weights)

    def _gather(self, batch: Batch) -> Counter[ParameterInfo]:
        """Add the statistics of the block that ``batch`` waits before, and return how often it used each weight."""
        uses: Counter[ParameterInfo] = Counter()

        def add(_: Block, product: Product) -> None:
            if (info := product.info).param in self._pending:
                uses[info] += 1
                inputs = _measure(product, batch, partial(input_statistics, diagonal=self._diagonal_only[info]))
                if inputs.samples and (total := self._gathered.setdefault(info, inputs)) is not inputs:
                    total.statistics += inputs.statistics
                    total.samples += inputs.samples

        self._replay.observe_next(batch, add)
        return uses

    def _finish(self, info: ParameterInfo) -> tuple[ParameterInfo, Inputs | None]:
        return self._pending.pop(info.param), self._gathered.pop(info, None)


def _measure(product: Product, batch: Batch, statistics: Callable[[Tensor, int], Tensor]) -> Inputs:
    def summary(rows: Tensor, groups: int) -> tuple[Tensor, int]:
        if batch.padding is not None:
            rows = batch.padding.real_rows(rows)
        return statistics(rows, groups), rows.shape[:-1].numel()

    with without_autocast(product.info.param.device):
        return Inputs(*product.measure(summary))


def _checksum(rows: Tensor, groups: int) -> Tensor:
    """A sum for each feature that tells batches apart however large they are, since the samples' signs vary."""
    rows = rows.reshape(-1, rows.shape[-1]).to(torch.promote_types(rows.dtype, torch.float32))
    return (torch.arange(len(rows), device=rows.device).to(rows.dtype).cos() @ rows).reshape(groups, -1)


def _check_finite(info: ParameterInfo, statistics: Tensor) -> None:
    if not all_finite([statistics]):
        raise ValueError(
            f"The inputs of {info.name!r} are NaN or infinite, or too large to square. Check the calibration batches "
            "and the layers before it; in float16, try bfloat16 or float32."
        )


def _tensors(batch: Batch) -> list[Tensor]:
    return [leaf for leaf in tree_leaves((batch.args, batch.kwargs)) if isinstance(leaf, Tensor)]


def _size(batch: Batch) -> int:
    return sum(tensor.numel() for tensor in _tensors(batch))


def _differ(first: Batch, second: Batch) -> bool:
    """Whether the tensors of two batches differ, or cannot be compared."""
    pairs = list(zip(_tensors(first), _tensors(second), strict=False))
    return not pairs or any(a.is_nested or a.layout != torch.strided or not a.equal(b.to(a.device)) for a, b in pairs)


def _tracer(trace: Trace, batch: Batch) -> Callable[[Block, Product], None]:
    return lambda block, product: trace.append((block, product.info, _measure(product, batch, _checksum)))


def _trace(replay: Replay, batch: Batch) -> Trace:
    trace: Trace = []
    try:
        replay.observe_all(batch, _tracer(trace, batch))
    except Exception as error:
        error.add_note(f"prune has called the model on a calibration batch. {_WHAT_A_BATCH_IS}")
        raise
    for _, info, inputs in trace:
        _check_finite(info, inputs.statistics)
    return trace


def _agree(found: Trace, expected: Trace) -> bool:
    return len(found) == len(expected) and all(
        info is other
        and torch.allclose(new.statistics, old.statistics, rtol=1e-2, atol=1e-2 * float(old.statistics.abs().mean()))
        for (_, info, new), (_, other, old) in zip(found, expected, strict=True)
    )


def _is_repeatable(replay: Replay, traces: list[tuple[Batch, Trace]]) -> bool:
    """Whether each weight gets the same inputs block by block as it does in one call of the model.

    The batches take turns, as they will in calibration. That shows a value which one of them has left behind.
    """
    runs: list[tuple[Batch, Trace, Trace]] = [(batch.from_start(), [], expected) for batch, expected in traces]
    try:
        while unfinished := [(batch, found, expected) for batch, found, expected in runs if len(found) < len(expected)]:
            for batch, _, expected in unfinished:
                replay.advance(batch, {block for block, _, _ in expected}.__contains__)
            for batch, found, _ in unfinished:
                if batch.next is None:
                    return False
                replay.observe_next(batch, _tracer(found, batch))
    except Exception:
        return False
    return all(_agree(found, expected) for _, found, expected in runs)
