"""Calibrate a model's weights on batches, alike on all ranks."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ...pure import Solver
from ...pure.checks import listed
from ...pure.one_shot.statistics import samples_needed
from ..host.replicas import Replicas
from ..model.info import ParameterInfo
from ..model.inputs import Inputs
from ..model.names import clean_modules, unwrapped
from .batches import NO_BATCHES, regrouped_without_padding
from .importance import Importance
from .replay import Changes, Replay
from .stream import BlockStream
from .sums import GuidedSums, InputSums, NormSums, Sums
from .survey import Survey
from .tensor_file import TensorFile
from .weight_store import WeightStore

_Solve: TypeAlias = Callable[[ParameterInfo, Any], None]  # takes a weight, and the statistics for its solver
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Calibration:
    """A model with its batches. Making it runs as few of them as show how the weights are used, and changes nothing."""

    def __init__(
        self,
        model: nn.Module,
        batches: list[Inputs],
        calibrated: list[ParameterInfo],
        watched: list[ParameterInfo],
        store: WeightStore,
        replicas: Replicas,
        samples_needed: Callable[[int], int] = samples_needed,
    ) -> None:
        self._model = unwrapped(model)  # DistributedDataParallel would wait for the gradients of its parameters
        self._store = store
        self._replicas = replicas
        self._norms = _batch_norms(model)
        self._replay = Replay(self._model, [*calibrated, *self._norms], store)
        self.samples: Counter[ParameterInfo] = Counter()  # so far, of each calibrated weight that is multiplied by
        self.unreached = [*calibrated, *watched]  # the weights that no batch uses
        self._infos = {info.name: info for info in [*self.unreached, *self._norms]}
        self._order: dict[ParameterInfo, int] = {}  # in which the model uses them
        self.needed: dict[ParameterInfo, int] = {}  # the fewest samples that will do for each
        for samples, reached in replicas.gather(self._try_batches(batches, samples_needed)):
            self.unreached = [info for info in self.unreached if info.name not in reached]
            for name, (count, fewest) in samples.items():
                info = self._infos[name]
                self._order.setdefault(info, len(self._order))
                if info not in self._norms:
                    self.samples[info] += count
                    self.needed[info] = fewest
        self._biases, self._normalized = self._find_offsets()

    def check_has_enough(self) -> None:
        needed = self.needed
        if short := [info for info, count in self.samples.items() if 0 < count < needed[info]]:
            raise ValueError(
                f"There is too little calibration data for {listed([info.name for info in short])}: {short[0].name!r} "
                f"gets {self.samples[short[0]]} samples, and needs at least {needed[short[0]]}. Give more batches, "
                "exclude the layer, or give it method='magnitude'."
            )

    def run(
        self, solvers: Mapping[ParameterInfo, Solver | None], solve: _Solve, write: Callable[[Tensor, Tensor], None]
    ) -> None:
        """Call ``solve`` once for each weight in ``solvers``, as soon as its statistics are complete.

        Later layers are fed by the weights as ``solve`` leaves them. A weight that several blocks use waits for the
        last of them. One that has no solver, or that no batch multiplies by, gets ``None`` for its statistics.
        ``write`` changes the buffers of batch norms.
        """
        guided = {info for info, solver in solvers.items() if solver is not None and solver.guided}
        importance, file = Importance(guided), TensorFile()
        pending: dict[ParameterInfo, Sums] = {}
        for info, solver in solvers.items():
            if solver is None:
                pending[info] = Sums(info, partial(solve, info))
            elif solver.guided:
                pending[info] = GuidedSums(info, partial(solve, info), importance, file)
            else:
                pending[info] = InputSums(info, partial(solve, info), solver.diagonal)
        if guided:
            pending |= self.norm_sums(write)
            self.measure(importance)
        self.stream(pending, file)

    def measure(self, importance: Importance) -> None:
        """Run the backward passes of ``importance``."""
        torch.clear_autocast_cache()  # it holds casts of the weights as they were
        with self._replay.attached():
            importance.measure(self._model, self._replay, self._batches, self._store)

    def norm_sums(self, write: Callable[[Tensor, Tensor], None]) -> dict[ParameterInfo, Sums]:
        """The sums that give the batch norms' outputs their dense mean and deviation again."""
        return {info: NormSums(info, norm, write) for info, norm in self._norms.items() if info in self._order}

    def bias_of(self, info: ParameterInfo) -> Tensor | None:
        """The parameter that every product with the weight adds to its outputs, and no other product does."""
        return self._biases.get(info)

    def has_offset(self, info: ParameterInfo) -> bool:
        """Whether a bias, or a batch norm that is restored, can make up for a change in the mean of its outputs."""
        return info in self._biases or info in self._normalized

    def stream(
        self, sums: Mapping[ParameterInfo, Sums], file: TensorFile, changes: Changes = contextlib.nullcontext
    ) -> None:
        """Take the batches through the model, and finish each weight's ``sums`` as soon as they are complete."""
        pending = dict(sums)
        stream = BlockStream(self._replay, self._survey, self._batches, pending, file, changes)
        torch.clear_autocast_cache()
        with self._replay.attached(), contextlib.closing(stream.complete_weights()) as complete:
            proposal = None
            while pending:
                while proposal not in pending:
                    proposal = next(complete)
                # A rank whose batches have missed a weight proposes a later one, and adds nothing to the first.
                proposals = [self._infos[name] for name in self._replicas.gather(proposal.name)]
                first = min(proposals, key=lambda info: self._order.get(info, len(self._order)))
                pending.pop(first).finish(self._replicas, self._store.device)
                torch.clear_autocast_cache()

    def _find_offsets(self) -> tuple[dict[ParameterInfo, Tensor], set[ParameterInfo]]:
        """Each weight's own bias, and the weights whose results go straight into a batch norm, as all ranks see it."""
        names: dict[Tensor | None, str] = {param: name for name, param in self._model.named_parameters()}
        biases: dict[str, set[str | None]] = defaultdict(set)
        other_readers = set()
        own_biases = {info.name: set(map(names.get, found)) for info, found in self._survey.biases.items()}
        own_others = {info.name for info, found in self._survey.followers.items() if not found <= self._norms.keys()}
        for of_rank, others in self._replicas.gather((own_biases, own_others)):
            other_readers |= others
            for name, found in of_rank.items():
                biases[name] |= found
        users = Counter(bias for found in biases.values() for bias in found)
        own: dict[ParameterInfo, Tensor] = {}
        for name, (bias, *further) in biases.items():
            if bias is not None and not further and users[bias] == 1:
                own[self._infos[name]] = self._model.get_parameter(bias)
        if not self._replay.reuses_outputs:  # then there are no dense outputs to restore the norms by
            return own, set()
        return own, {self._infos[name] for name in biases.keys() - other_readers}

    def _try_batches(
        self, given: list[Inputs], samples_needed: Callable[[int], int]
    ) -> tuple[dict[str, tuple[int, int]], set[str]]:
        """Return by name how many samples each weight has and needs, and which weights this rank's batches reach."""
        with self._replay.attached():
            run = partial(self._replay.observe_all, observer=lambda use: None)
            self._batches = regrouped_without_padding(self._model, given, run)
            if not self._batches:
                raise ValueError(NO_BATCHES)
            self._survey = Survey(self._model, self._replay, self._batches, self.unreached, samples_needed)
        samples = {info.name: (count, self._survey.needed[info]) for info, count in self._survey.samples.items()}
        return samples, {info.name for info in self.unreached if self._survey.reaches(info)}


def _batch_norms(model: nn.Module) -> dict[ParameterInfo, nn.Module]:
    """The batch norms that keep statistics, each under an info for its running mean."""
    names = {module: name for name, module in clean_modules(model) if isinstance(module, _BATCH_NORMS)}
    return {
        ParameterInfo(norm.running_mean, [f"{name}.running_mean"]): norm
        for norm, name in names.items()
        if norm.running_mean is not None
    }
