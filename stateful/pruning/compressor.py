"""The work of ``compress``: one calibration of a model, and from it a smaller model for each goal."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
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
from .compression_report import Compression
from .distillation import Distillation, device_of
from .model_state import ModelState
from .planning import Goal, Planner
from .recovery import recover
from .shrinking import finished
from .units import Costs, UnitCalibration, multiply_adds_of
from .weight_store import WeightStore

_NOT_PORTABLE = "the model's config cannot describe fewer of them, and the result must be portable"


class Settings(NamedTuple):
    """The arguments of ``compress`` beside its model, batches and goal."""

    steps: int
    exclude: Filter | None
    multiple_of: int | None
    portable: bool
    progress: bool


@contextmanager
def compressing(model: nn.Module, batches: Any, goal: Goal, settings: Settings) -> Iterator["Compressor"]:
    """Check the arguments, and that ``goal`` can be reached, which is quick."""
    check_is_module(model)
    flags = {name: check_flag(name, getattr(settings, name)) for name in ("portable", "progress")}
    settings = Settings(check_integer("steps", settings.steps), settings.exclude, settings.multiple_of, **flags)
    model = unwrapped(model)
    with torch.inference_mode(False), torch.no_grad(), uncompiled():
        yield Compressor(model, _Batches.read(model, batches, settings.steps), goal, settings)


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


class Compressor:
    """Prunes and shrinks a copy of the model. All goals must be of one kind: times, or multiply-adds."""

    def __init__(self, model: nn.Module, data: _Batches, goal: Goal, settings: Settings) -> None:
        self._original, self._data = model, data
        self._steps, exclude, multiple_of, portable, self._progress = settings
        self._example = small_example(model, data.typical)
        _check_predicts(model, self._example)
        of_units: dict[str, Any] = {"exclude": exclude, "multiple_of": multiple_of, "example": self._example}
        catalog = catalog_for_pruning(model)
        selection = select_by_configs(catalog, [parsed_of(SparsityConfig(0.5, pattern="units", **of_units))])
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
        counts = {group.name: sharing.candidate_counts(group, multiple_of, portable) for group in self._groups}
        widths: list[list[dict[str, int]]] = [[{name: count} for count in own] for name, own in counts.items()]
        if portable:
            widths = describable_widths(model, self._groups, counts)
            described = {name for one in widths for name in one[0]}
            for group in self._groups:
                if group.name not in described:
                    self._staying |= dict.fromkeys(group.producers(), _NOT_PORTABLE)
        self._planner = Planner(self._model, self._example, data.typical, self._groups, widths, blocks, goal.is_time)
        self._planner.check_is_reachable(goal, self._staying)

    def can_reach(self, goal: Goal) -> bool:
        return self._planner.can_reach(goal)

    def compressed(self, goal: Goal) -> tuple[nn.Module, Compression, Agreement]:
        """The result of the plan that does best on the held-out batches, after its recovery."""
        result = min(map(self._follow, self._planner.plans(goal, self._costs)), key=self._loss)
        if self._steps:
            _recover(result.model, self._original, self._data.all, self._steps, self._progress)
        agreement = _agreement(result.model, self._original, self._data.held_out)
        return result.model, self._report(result, agreement), agreement

    @cached_property
    def _costs(self) -> Costs:
        return self._units.rank(self._progress)

    def _report(self, result: _Result, agreement: Agreement) -> Compression:
        batch, plan = self._data.typical, result.plan
        units = {}
        for group in self._groups:
            is_gone = all(sharing.is_within(name, plan.blocks) for name in group.producers())
            units[group.name] = group.kind, group.size, 0 if is_gone else plan.counts.get(group.name, group.size)
        return Compression(
            parameters=(_size(self._model), _size(result.model)),
            multiply_adds=(_total(self._planner.work), _total(multiply_adds_of(result.model, batch))),
            seconds=timing.seconds_of(self._model, result.model, batch),
            agreement=agreement.value,
            chance=agreement.chance,
            agrees_on="top class" if agreement.is_of_classes else "variance",
            units=units,
            blocks=plan.blocks,
            staying={name: why for name, why in self._staying.items() if not sharing.is_within(name, plan.blocks)},
            is_portable=result.is_portable,
        )

    def _follow(self, plan: Plan) -> _Result:
        """Prune the copy by ``plan``, shrink it, and give it its weights back."""
        kept, blocks = sharing.kept_by(plan.counts, self._groups, self._costs.of_units), list(plan.blocks)
        store = WeightStore(self._model)
        try:
            self._units.refit(kept, store.write, self._progress, blocks)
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
