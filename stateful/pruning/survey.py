"""Run as few batches as show how a model uses its weights, and whether it can be run block by block."""

from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import zip_longest
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from ...pure.one_shot.precision import without_autocast
from ..host.warning import warn
from ..model.info import ParameterInfo
from ..model.inputs import Inputs
from .batches import WHAT_A_BATCH_IS, Batch
from .replay import Observer, Pass, Replay
from .sums import check_finite
from .uses import Block, Use


class _Traced(NamedTuple):
    """One product, with a checksum of its inputs."""

    block: Block
    info: ParameterInfo
    part: int
    shares_input: bool  # with the product before it
    checksum: Tensor
    samples: int
    bias: Tensor | None  # the parameter that is added to its outputs
    reads_result: bool  # whether its input is the result of the product before it, unchanged


_Trace: TypeAlias = list[_Traced]  # the products of one batch, in order


class Survey:
    """How the ``weights`` are used. Batches run until each of those is reached, and has enough samples."""

    def __init__(
        self,
        model: nn.Module,
        replay: Replay,
        batches: list[Batch],
        weights: list[ParameterInfo],
        samples_needed: Callable[[int], int],
    ) -> None:
        self._samples_needed = samples_needed
        self.biases: dict[ParameterInfo, set[Tensor | None]] = defaultdict(set)  # those of all uses of each weight
        self.followers: dict[ParameterInfo, set[ParameterInfo | None]] = defaultdict(set)  # which read its results
        self.stages: dict[Block, list[list[ParameterInfo]]] = {}  # each block's weights, by the input that they read
        self.samples: Counter[ParameterInfo] = Counter()  # so far, of each weight that is multiplied by
        self.needed: dict[ParameterInfo, int] = {}
        self._uses_of_parts: Counter[tuple[Block, ParameterInfo, int]] = Counter()  # the most in any batch
        self._parts: dict[ParameterInfo, set[int]] = {}
        # TorchScript shows no calls, so all of its parameters count as read.
        scripted = [module for module in model.modules() if isinstance(module, torch.jit.ScriptModule)]
        self._read: set[Tensor] = {param for module in scripted for param in module.parameters()}
        for batch in batches:
            trace, parameters = _trace(replay, batch)
            self._read |= parameters
            self._add(trace)
            if batch is batches[0]:
                first_trace = trace
            if all(self.reaches(info) and self.samples[info] >= self.needed.get(info, 0) for info in weights):
                break
        self._places = {block: place for place, block in enumerate(dict.fromkeys(one.block for one in first_trace))}
        # Batches use different numbers of experts, so a stack within a module counts as used by that block alone.
        counted = [one for one in first_trace if one.info.axes.stack == () or isinstance(one.block, tuple)]
        self.uses_in_a_batch = Counter(one.info for one in counted)
        _check_replay(replay, batches, first_trace)

    def reaches(self, info: ParameterInfo) -> bool:
        if info in self.samples:  # a product may have no samples, as that of an expert which got no token
            return self.samples[info] > 0
        return info.param in self._read

    def place_of(self, block: Block) -> int:
        """Its place in the order of the blocks. A branch that the first batch has missed comes first."""
        return self._places.get(block, -1)

    def fixed_uses(self, block: Block, info: ParameterInfo) -> int:
        """How many products one call of ``block`` makes with the weight, or 0 if that may depend on the batch."""
        counts = [self._uses_of_parts[block, info, part] for part in self._parts[info]]
        return len(counts) if set(counts) == {1} and info.axes.stack == () else 0

    def _add(self, trace: _Trace) -> None:
        self._uses_of_parts |= Counter((one.block, one.info, one.part) for one in trace)
        for one, following in zip_longest(trace, trace[1:]):
            self.biases[one.info].add(one.bias)
            self.followers[one.info].add(following.info if following and following.reads_result else None)
            stages = self.stages.setdefault(one.block, [])
            if not any(one.info in stage for stage in stages):
                if not (stages and one.shares_input):
                    stages.append([])
                stages[-1].append(one.info)
            self._parts.setdefault(one.info, set()).add(one.part)
            self.needed[one.info] = self._samples_needed(one.checksum.shape[-1])
            if one.info.axes.stack != () or one.part == 0:  # the three projections of an attention count once
                self.samples[one.info] += one.samples


def _check_replay(replay: Replay, batches: list[Batch], first_trace: _Trace) -> None:
    """Stop reusing the blocks' outputs if that gives other inputs than a whole call of the model does."""
    first = batches[0]
    traces = [(first, first_trace)]
    for other in batches[1:]:
        if _differ(first.inputs, other.inputs):
            traces.append((other, _trace(replay, other)[0]))
            break
    if _is_repeatable(replay, traces):
        return
    again = _trace(replay, first)[0]
    if not _agree(again, first_trace):  # a first call may round otherwise, which a deep model in 16 bits amplifies
        if _is_repeatable(replay, [(first, again), *traces[1:]]):
            return
        raise ValueError(
            "The model computes other values when it gets the same batch again, so it cannot be calibrated: it "
            "keeps a state outside its modules' attributes, or has a random generator of its own. Reset that at "
            "the start of its forward pass, or use method='magnitude'."
        )
    replay.reuses_outputs = False
    warn(
        "The model's blocks draw random numbers, or pass values on in other ways than by their arguments and "
        "results. Each is therefore calibrated by running all earlier ones again, which is slow if it is deep."
    )


def _checksum(rows: Tensor, groups: int) -> Tensor:
    """A sum for each feature that tells batches apart however large they are, since the samples' signs vary."""
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    factors = torch.arange(len(rows), device=rows.device).to(rows.dtype).cos()
    with without_autocast(rows.device):
        return (factors @ rows).reshape(groups, -1)


def _differ(first: Inputs, second: Inputs) -> bool:
    """Whether the tensors of two batches differ, or cannot be compared."""
    pairs = list(zip(first.tensors(), second.tensors(), strict=False))
    return not pairs or any(a.is_nested or a.layout != torch.strided or not a.equal(b.to(a.device)) for a, b in pairs)


def _tracer(trace: _Trace) -> Observer:
    last_source = last_result = None

    def note(use: Use) -> None:
        nonlocal last_source, last_result
        product = use.product
        checksums, samples = [], 0
        for rows in use.inputs():
            checksums.append(_checksum(rows, product.groups))
            samples += len(rows)
        checksum = torch.stack(checksums).sum(0)
        shares_input = product.source is not None and product.source is last_source
        is_bias = (
            isinstance(product.bias, nn.Parameter) and product.bias.shape == product.outputs(use.result).shape[-1:]
        )
        links = product.bias if is_bias else None, product.source is last_result
        trace.append(_Traced(use.block, product.info, product.part, shares_input, checksum, samples, *links))
        last_source, last_result = product.source, use.result

    return note


def _trace(replay: Replay, batch: Batch) -> tuple[_Trace, set[Tensor]]:
    """The products of a whole call of the model, and the parameters that it has read."""
    trace: _Trace = []
    try:
        read = replay.observe_all(batch, _tracer(trace))
    except Exception as error:
        error.add_note(f"prune has called the model on a calibration batch. {WHAT_A_BATCH_IS}")
        raise
    for product in trace:
        check_finite(product.info, product.checksum)
    return trace, read


def _agree(found: _Trace, expected: _Trace) -> bool:
    if [product.info for product in found] != [product.info for product in expected]:
        return False
    return all(
        torch.allclose(new.checksum, old.checksum, rtol=1e-2, atol=1e-2 * float(old.checksum.abs().mean()))
        for new, old in zip(found, expected, strict=True)
    )


def _is_repeatable(replay: Replay, traces: list[tuple[Batch, _Trace]]) -> bool:
    """Whether each weight gets the same inputs block by block as it does in one call of the model.

    The batches take turns, as they will in calibration. That shows a value which one of them has left behind.
    """
    runs: list[tuple[Pass, _Trace, _Trace]] = [(Pass(batch), [], expected) for batch, expected in traces]
    try:
        while unfinished := [(one, found, expected) for one, found, expected in runs if len(found) < len(expected)]:
            for one, _, expected in unfinished:
                with_products = {product.block for product in expected}
                replay.advance(one, waits_before=with_products.__contains__)
            for one, found, _ in unfinished:
                if one.next is None:
                    return False
                replay.observe_next(one, _tracer(found))
    except Exception:
        return False
    return all(_agree(found, expected) for _, found, expected in runs)
