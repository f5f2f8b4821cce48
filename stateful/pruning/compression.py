"""``compress``: from a trained model and some unlabelled batches to a smaller model that meets a goal."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ...pure.checks import check_flag, check_integer, check_is_module
from ...pure.compression import sharing
from ...pure.compression.agreement import Agreement
from ...pure.compression.sharing import Plan
from ...pure.config import SparsityConfig, parsed_of
from ...pure.config.sparsity_config import Filter
from ...pure.parameters.selection import filtered
from ...pure.recovery import schedule
from ...pure.recovery.loss import relative_error
from ..host.modes import evaluating, uncompiled
from ..host.replicas import Replicas
from ..host.warning import warn
from ..inplace.tensors import mask_
from ..model.inputs import Inputs
from ..model.names import unwrapped
from ..model.outputs import main_outputs
from ..model.stacks import removable_blocks
from ..model.transformers.language_models import catalog_for_pruning
from ..model.transformers.portable import describable_widths
from ..model.units.resizing import copy_with, tensors_of
from ..sparsity.selection import select_by_configs, with_whole_units
from . import timing
from .batches import first_of_a_loader, read_batches, small_example
from .compression_report import Compression, CompressionError
from .distillation import Distillation, device_of
from .model_state import ModelState
from .planning import Goal, Planner
from .recovery import recover
from .shrinking import finished
from .units import Costs, UnitCalibration, multiply_adds_of
from .weight_store import WeightStore

_NOT_PORTABLE = "the model's config cannot describe fewer of them, and the result must be portable"


def compress(
    model: nn.Module,
    batches: Any,
    *,
    speedup: float | None = None,
    multiply_adds: float | None = None,
    steps: int = 100,
    exclude: Filter | None = None,
    multiple_of: int | None = None,
    portable: bool = False,
    progress: bool = True,
) -> tuple[nn.Module, Compression]:
    """Make a smaller, faster copy of a trained model, from some batches of its inputs. It needs no labels.

    The channels, neurons, attention heads and whole blocks that the rest can best make up for are removed, and the
    layers that read them are refitted. Then :func:`~regrow.stateful.recover` trains the result briefly. That is an
    ordinary module of the model's class. See :doc:`/guides/compress`.

    Args:
        model: The model, whole and on one device. It is not changed.
        batches: At least two batches of inputs, as :func:`~regrow.stateful.prune` takes them, of the size that the
            model will run on. A fifth of them, and at most 8, are held out.
        speedup: The goal as a ratio of times, measured on the model's device with the present number of threads.
        multiply_adds: Or the goal as the share of the multiply-adds that is left.
        steps: The steps of recovery. 0 skips it.
        exclude: The weights that keep their outputs, and their blocks: a glob, a list of globs, or a function of a
            name and a tensor.
        multiple_of: Each layer keeps a multiple of this many channels, or all. By default it is 16, and less in layers
            of fewer than 128.
        portable: For a model of Transformers: remove only what its config can describe, so that ``from_pretrained``
            loads the result without regrow. Otherwise :func:`~regrow.stateful.load_shrunk` loads it.
        progress: Whether to show progress bars, if tqdm is installed.

    Returns:
        The smaller model, and a report to print.

    Raises:
        ValueError: Before the long work, if the goal cannot be reached or the batches are too few.
        CompressionError: If the result agrees with the model little better than chance. The error holds the result.

    Example:
        >>> from torch import nn
        >>> from regrow.stateful import compress
        >>> model = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2))
        >>> small, report = compress(model, torch.randn(512, 4).split(128), multiply_adds=0.5, steps=10, progress=False)
        >>> small[0].out_features, report.agreement > 0.9
        (32, True)

    References:
        Kurtic, Frantar and Alistarh, `ZipLM <https://arxiv.org/abs/2302.04089>`__, NeurIPS 2023, and van der Ouderaa et
        al., `The LLM Surgeon <https://arxiv.org/abs/2312.17244>`__, ICLR 2024.
    """
    check_is_module(model)
    goal, steps = Goal.of(speedup, multiply_adds), check_integer("steps", steps)
    portable, progress = check_flag("portable", portable), check_flag("progress", progress)
    model = unwrapped(model)
    with torch.inference_mode(False), torch.no_grad(), uncompiled():
        data = _Batches.read(model, batches, steps)
        work = _Compressor(model, data, goal, exclude, multiple_of, portable)
        result = work.pruned(progress)
        if steps:
            _recover(result.model, model, data.all, steps, progress)
        agreement = _agreement(result.model, model, data.held_out)
        report = work.report(result, agreement)
    if agreement.is_near_chance:
        raise CompressionError(result.model, report)
    if portable and not report.is_portable:
        warn("The model's config cannot describe the result, so from_pretrained will refuse it. Use load_shrunk.")
    return result.model, report


class _Batches(NamedTuple):
    all: list[Inputs]
    calibration: list[Inputs]
    held_out: list[Inputs]  # those that recover holds out too
    typical: Inputs  # on which time and multiply-adds are taken

    @classmethod
    def read(cls, model: nn.Module, given: Any, steps: int) -> "_Batches":
        first = first_of_a_loader(given, schedule.batches_needed(steps))
        batches = read_batches(model, first, "batches")
        if len(batches) < 2:
            raise ValueError(
                f"compress needs at least 2 batches, to calibrate on one and hold one out, but has {len(batches)}. A "
                "single tensor or dict is one batch: divide it, as with inputs.split(32)."
            )
        for number, batch in enumerate(batches):
            if any(tensor.isnan().any() or tensor.isposinf().any() for tensor in batch.tensors()):
                raise ValueError(f"In batches, batch {number} has values that are NaN or infinite.")
        held_out = schedule.held_out_among(len(batches), steps)
        calibration = [batch for index, batch in enumerate(batches) if index not in held_out]
        if first is not given:
            calibration = calibration[: schedule.CALIBRATED_OF_A_LOADER]
        by_size = sorted(batches, key=Inputs.entries)
        typical = by_size[len(batches) // 2].to(device_of(model))
        return cls(batches, calibration, [batches[index] for index in held_out], typical)


class _Result(NamedTuple):
    model: nn.Module
    is_portable: bool
    plan: Plan


class _Compressor:
    """Prunes and shrinks a copy of the model. Making it checks that the goal can be reached, and is quick."""

    def __init__(
        self,
        model: nn.Module,
        data: _Batches,
        goal: Goal,
        exclude: Filter | None,
        multiple_of: int | None,
        portable: bool,
    ) -> None:
        self._data = data
        self._example = small_example(model, data.typical)
        _check_predicts(model, self._example)
        settings: dict[str, Any] = {"exclude": exclude, "multiple_of": multiple_of, "example": self._example}
        catalog = catalog_for_pruning(model)
        selection = select_by_configs(catalog, [parsed_of(SparsityConfig(0.5, pattern="units", **settings))])
        config, _ = with_whole_units(catalog, *selection.groups[0], may_be_empty=True)
        assert config.units is not None
        included = filtered(list(catalog.infos.values()), replace(config, param_filter="*"))
        excluded = [info.name for info in catalog.infos.values() if info not in included]
        blocks = removable_blocks(model, self._example)
        blocks = [block for block in blocks if not any(sharing.is_within(name, [block]) for name in excluded)]

        self._model = copy_with(model, {one: one.detach().clone() for one in tensors_of(model).values()})
        store = WeightStore(self._model)
        self._units = UnitCalibration(self._model, config.units, data.calibration, store, Replicas(False))
        self._groups = self._units.units.groups
        self._staying = dict(config.units.staying) | self._units.left_out
        counts = {group.name: sharing.candidate_counts(group, multiple_of) for group in self._groups}
        widths: list[list[dict[str, int]]] = [[{name: count} for count in own] for name, own in counts.items()]
        if portable:
            widths = describable_widths(model, self._groups, counts)
            described = {name for one in widths for name in one[0]}
            for group in self._groups:
                if group.name not in described:
                    self._staying |= dict.fromkeys(group.producers(), _NOT_PORTABLE)
        self._planner = Planner(self._model, self._example, data.typical, self._groups, widths, blocks, goal)
        self._planner.check_is_reachable(self._staying)

    def pruned(self, progress: bool) -> _Result:
        """The result of the plan that does best on the held-out batches."""
        costs = self._units.rank(progress)
        results = [self._follow(plan, costs, progress) for plan in self._planner.plans(costs)]
        return results[0] if len(results) == 1 else min(results, key=self._loss)

    def report(self, result: _Result, agreement: Agreement) -> Compression:
        models, batch, plan = (self._model, result.model), self._data.typical, result.plan
        before, after = timing.seconds_of(models, [batch])
        units = {}
        for group in self._groups:
            is_gone = all(sharing.is_within(name, plan.blocks) for name in group.producers())
            units[group.name] = group.kind, group.size, 0 if is_gone else plan.counts.get(group.name, group.size)
        return Compression(
            parameters=(_size(self._model), _size(result.model)),
            multiply_adds=(_total(self._planner.work), _total(multiply_adds_of(result.model, batch))),
            seconds=(before, after),
            agreement=agreement.value,
            chance=agreement.chance,
            agrees_on="top class" if agreement.is_of_classes else "variance",
            units=units,
            blocks=plan.blocks,
            staying={name: why for name, why in self._staying.items() if not sharing.is_within(name, plan.blocks)},
            is_portable=result.is_portable,
        )

    def _follow(self, plan: Plan, costs: Costs, progress: bool) -> _Result:
        """Prune the copy by ``plan``, shrink it, and give it its weights back."""
        kept, blocks = sharing.kept_by(plan.counts, self._groups, costs.of_units), list(plan.blocks)
        store = WeightStore(self._model)
        try:
            self._units.refit(kept, store.write, progress, blocks)
            for info, mask in self._units.masks(kept).items():
                with store.changing([info.param]):
                    mask_([info.param], mask)
            return _Result(*finished(self._model, self._example, self._groups, kept, blocks), plan)
        finally:
            store.undo()

    def _loss(self, result: _Result) -> float:
        with evaluating(result.model):
            pair = Distillation(result.model, self._model)
            loss = relative_error(*pair.measure([pair.parts_of(batch) for batch in self._data.held_out]))
        return float(loss.nan_to_num(torch.inf))


def _check_predicts(model: nn.Module, example: Inputs) -> None:
    outputs = main_outputs(ModelState(model).undone_after(partial(example.evaluate, model)))
    if not outputs:
        raise ValueError("The model's output holds no floating-point tensor, such as logits, to compare a result by.")
    if any(output.values.isnan().any() for output in outputs):
        raise ValueError("The model gives NaN before any pruning. If it is in float16, try float32.")


def _recover(small: nn.Module, model: nn.Module, batches: list[Inputs], steps: int, progress: bool) -> None:
    """A model that is frozen for inference is trained all the same. One that cannot be trained stays as it is."""
    params = [param for param in small.parameters() if param.is_floating_point()]
    frozen = [] if any(param.requires_grad for param in params) else params
    for param in frozen:
        param.requires_grad_(True)
    try:
        recover(small, model, batches, steps, progress=progress, process_group=False)
    except ValueError as error:
        warn(f"The compressed model has had no recovery. {error}")
    for param in frozen:
        param.requires_grad_(False)


def _agreement(small: nn.Module, model: nn.Module, batches: list[Inputs]) -> Agreement:
    with evaluating(small):
        pair = Distillation(small, model)
        return pair.agreement([pair.parts_of(batch) for batch in batches])


def _size(model: nn.Module) -> int:
    return sum(param.numel() for param in model.parameters())


def _total(work: sharing.Work) -> int:
    return round(sum(work.values()))
