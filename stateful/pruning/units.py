"""Rank whole units by calibration, and refit the layers that read them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

from torch import Tensor, nn

from ...pure.compression import ranking
from ...pure.compression.readers import as_matrices, samples_to_remove_units, units_of_columns
from ...pure.compression.refit import kept_columns, refit
from ...pure.compression.sharing import is_within, per_multiply_add
from ...pure.masks.budgets.shares import Budget
from ...pure.masks.structure.units import Flags, Slices, UnitGroup, kept_indices, unit_mask, units_in_use
from ...pure.unit_plan import Units, chosen_units
from ..host.progress import progress_bar
from ..host.replicas import Replicas
from ..model.catalog import describe
from ..model.info import ParameterInfo
from ..model.inputs import Inputs
from ..model.names import unwrapped
from ..model.stacks import bypassing
from ..model.usage import find_usages
from .calibration import Calibration
from .importance import Importance
from .model_state import ModelState
from .sums import Sums
from .tensor_file import TensorFile
from .unit_sums import RankingSums, RefitSums
from .weight_store import WeightStore

_Write: TypeAlias = Callable[[Tensor, Tensor], None]


class Costs(NamedTuple):
    """By how much the model's loss is estimated to rise."""

    of_units: dict[str, Tensor]  # for each unit of each group, once all cheaper ones of the group have gone
    of_readers: dict[str, float]  # for each weight that reads units, if it loses all its inputs


class UnitCalibration:
    """A model's groups of units, with its batches. Making it changes nothing.

    ``units`` has the groups whose readers all get enough samples. The others are in ``left_out``, with the reason.
    """

    def __init__(
        self, model: nn.Module, units: Units, batches: list[Inputs], store: WeightStore, replicas: Replicas
    ) -> None:
        self._model = unwrapped(model)
        self._replicas = replicas
        self._infos = {info.name: info for info in describe(model)}
        readers = list(dict.fromkeys(self._infos[one.name] for group in units.groups for one in _reading(group)))
        self._calibration = Calibration(model, batches, readers, [], store, replicas, samples_to_remove_units)
        self._first_batch = batches[0].to(store.device)
        self.left_out: dict[str, str] = {}
        groups = []
        for group in units.groups:
            if why := self._why_not(group):
                self.left_out |= dict.fromkeys(group.producers(), why)
            else:
                groups.append(group)
        self.units = replace(units, groups=tuple(groups))
        self._reads: dict[ParameterInfo, list[tuple[UnitGroup, Slices]]] = defaultdict(list)
        for group in groups:
            for slices in _reading(group):
                self._reads[self._infos[slices.name]].append((group, slices))
        self._importance = Importance(self._reads, with_covariances=True)

    def rank(self, progress: bool) -> Costs:
        """Measure the model as it is. A group is ranked as soon as its last reader has all its samples."""
        costs = Costs({}, {})
        readers: dict[str, list[ranking.Reader]] = defaultdict(list)
        missing = Counter(group.name for reads in self._reads.values() for group, _ in reads)

        def finish(info: ParameterInfo, sums: Mapping[str, Tensor]) -> None:
            matrices, _ = as_matrices(info.param.detach(), info.axes)
            layer = ranking.prepare(matrices, sums["inputs"], sums.get("gradients"), self._calibration.has_offset(info))
            costs.of_readers[info.name] = layer.whole_cost
            for group, slices in self._reads[info]:
                readers[group.name] += layer.readers(units_of_columns(slices, info.shape, info.axes))
                missing[group.name] -= 1
                if not missing[group.name]:
                    costs.of_units[group.name] = ranking.unit_costs(group.size, readers.pop(group.name))
            count_one(info.name)

        with progress_bar("Ranking", len(self._reads), "layer", progress) as count_one:
            self._calibration.measure(self._importance)
            pending = {info: RankingSums(info, partial(finish, info), self._importance) for info in self._reads}
            self._calibration.stream(pending, TensorFile())
        return self._replicas.gather(costs)[0]

    def prune(self, budget: Budget, write: _Write, progress: bool) -> dict[str, Tensor]:
        """Rank and refit for a budget of units, and return the masks. Groups compete by cost for each multiply-add."""
        costs, groups = self.rank(progress).of_units, self.units.groups
        work = self._replicas.gather(multiply_adds_of(self._model, self._first_batch))[0]
        scores = {group.name: per_multiply_add(costs[group.name], group, work) for group in groups}
        weights = {name: info.param for name, info in self._infos.items()}
        kept = chosen_units(self.units, scores, {group.name: units_in_use(group, weights) for group in groups}, budget)
        self.refit(kept, write, progress)
        return {info.name: mask for info, mask in self.masks(kept).items()}

    def refit(self, kept: Flags, write: _Write, progress: bool, blocks: Sequence[str] = ()) -> None:
        """Have the readers do without ``blocks`` and the units that are not ``kept``, and restore the batch norms."""
        indices = kept_indices(self.units.groups, kept)

        def finish(info: ParameterInfo, columns: Tensor, sums: tuple[Tensor, Tensor] | None) -> None:
            if sums is not None:
                matrices, restore = as_matrices(info.param.detach(), info.axes)
                matrices, offset = refit(matrices, columns, *sums, self._calibration.has_offset(info))
                write(info.param, self._of_first_rank(restore(matrices)))
                if (bias := self._calibration.bias_of(info)) is not None:
                    write(bias, self._of_first_rank(bias + offset.to(bias.dtype).to(bias.device)))
            count_one(info.name)

        file = TensorFile()
        pending: dict[ParameterInfo, Sums] = {}
        for info, reads in self._reads.items():
            if not is_within(info.name, blocks):
                mask = unit_mask(info.param, {slices.dim: indices[info.name][slices.dim] for _, slices in reads})
                columns = kept_columns(as_matrices(mask, info.axes)[0][:, 0])
                pending[info] = RefitSums(info, partial(finish, info, columns), self._importance, file, columns)
        with progress_bar("Refitting", len(pending), "layer", progress) as count_one:
            norms = self._calibration.norm_sums(write)
            pending |= {info: sums for info, sums in norms.items() if not is_within(info.name, blocks)}
            self._calibration.stream(pending, file, partial(bypassing, self._model, list(blocks)))

    def masks(self, kept: Flags) -> dict[ParameterInfo, Tensor]:
        """The mask of each parameter that has entries of the units."""
        indices = kept_indices(self.units.groups, kept)
        return {info: unit_mask(info.param, indices[name]) for name, info in self._infos.items() if name in indices}

    def _why_not(self, group: UnitGroup) -> str | None:
        for slices in group.slices:
            info = self._infos.get(slices.name)
            if info is not None and info.multiplies and slices.role == "outputs" and slices.dim == info.axes.inputs:
                return f"{info.name!r} both puts them out and reads them, so it cannot be refitted"
        for info in [self._infos[slices.name] for slices in _reading(group)]:
            samples, needed = self._calibration.samples[info], self._calibration.needed.get(info, 0)
            if info in self._calibration.unreached:
                return f"no calibration batch reaches {info.name!r}, which reads them"
            if not samples:
                return f"{info.name!r} reads them in a way that cannot be calibrated"
            if samples < needed:
                return f"{info.name!r}, which reads them, gets {samples} samples and needs {needed}"
        return None

    def _of_first_rank(self, values: Tensor) -> Tensor:
        return self._replicas.from_rank0(values) if self._replicas.several else values


def multiply_adds_of(model: nn.Module, batch: Inputs) -> dict[str, float]:
    """Those with each weight, in one call of the model."""
    weights = [info for info in describe(model) if info.multiplies]
    usages = ModelState(model).undone_after(partial(find_usages, model, weights, batch))
    return {info.name: usage.uses * info.param.numel() for info, usage in usages.items()}


def _reading(group: UnitGroup) -> list[Slices]:
    return [slices for slices in group.slices if slices.role == "inputs"]
