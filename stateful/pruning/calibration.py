"""Calibrate a model's weights on batches, alike on all ranks."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ...pure import Solver
from ...pure.checks import listed
from ..host.replicas import Replicas
from ..model.info import ParameterInfo
from ..model.names import clean_modules, unwrapped
from .batches import Batch, read_batches, without_padding
from .importance import Importance
from .replay import Replay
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
        calibration: Any,
        calibrated: list[ParameterInfo],
        watched: list[ParameterInfo],
        store: WeightStore,
        replicas: Replicas,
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
        needed = {}
        for samples, reached in replicas.gather(self._try_batches(calibration)):
            self.unreached = [info for info in self.unreached if info.name not in reached]
            for name, (count, fewest) in samples.items():
                info = self._infos[name]
                self._order.setdefault(info, len(self._order))
                if info not in self._norms:
                    self.samples[info] += count
                    needed[info] = fewest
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
            pending |= {info: NormSums(info, norm, write) for info, norm in self._norms.items() if info in self._order}
        stream = BlockStream(self._replay, self._survey, self._batches, pending, file)
        torch.clear_autocast_cache()  # it holds casts of the weights as they were
        with self._replay.attached(), contextlib.closing(stream.complete_weights()) as complete:
            if guided:
                importance.measure(self._model, self._replay, self._batches, self._store)
            proposal = None
            while pending:
                while proposal not in pending:
                    proposal = next(complete)
                # A rank whose batches have missed a weight proposes a later one, and adds nothing to the first.
                proposals = [self._infos[name] for name in self._replicas.gather(proposal.name)]
                first = min(proposals, key=lambda info: self._order.get(info, len(self._order)))
                pending.pop(first).finish(self._replicas, self._store.device)
                torch.clear_autocast_cache()

    def _try_batches(self, calibration: Any) -> tuple[dict[str, tuple[int, int]], set[str]]:
        """Return by name how many samples each weight has and needs, and which weights this rank's batches reach."""
        given = read_batches(self._model, calibration)
        with self._replay.attached():
            run = partial(self._replay.observe_all, observer=lambda use: None)
            self._batches: list[Batch] = [part for one in given for part in without_padding(self._model, one, run)]
            if not self._batches:
                raise ValueError("calibration has no batches, or only padding. Give some inputs of the model.")
            self._survey = Survey(self._model, self._replay, self._batches, self.unreached)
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
