"""The parameters that ``recover`` trains: their optimizer, and the copies by which it goes back to an earlier state."""

from functools import partial

import torch
from torch import Tensor, nn

from ...pure.checks import listed
from ...pure.plan import all_finite
from ...pure.recovery.loss import at_least_float32
from ...pure.recovery.schedule import peak_rate
from ..host.replicas import Replicas
from ..inplace.tensors import is_sharded, local, mask_
from ..inplace.writes import commit
from ..model.catalog import describe
from ..model.info import ParameterInfo, is_quantized
from ..optimizers.classes import Adam


class TrainedWeights:
    """Adam steps *masters*: a parameter's own memory, or a float32 copy if it is narrower. No ``grad`` is touched."""

    def __init__(self, infos: list[ParameterInfo], replicas: Replicas) -> None:
        self.params = [info.param for info in infos]
        self._replicas = replicas
        self._masks = [param != 0 for param in self.params]
        self._masters = [at_least_float32(param.detach()) for param in self.params]
        self._peak_rates = [float(peak_rate(info.param, info.shape.numel())) for info in infos]
        self._optimizer = Adam([{"params": [master]} for master in self._masters])

    def step(self, grads: list[Tensor], scale: float, rate_factor: float) -> bool:
        """Step by the ranks' sum of ``grads / scale``. If that is not finite, change nothing and return false."""
        for grad, mask in zip(grads, self._masks, strict=True):
            mask_([grad], mask)  # Adam never moves an entry whose gradient has always been zero
            self._replicas.sum_(grad).div_(scale)
        if not all_finite(grads):
            return False
        for group, grad, rate in zip(self._optimizer.param_groups, grads, self._peak_rates, strict=True):
            group["params"][0].grad = grad
            group["lr"] = rate * rate_factor
        self._optimizer.step()
        self._optimizer.zero_grad()
        for param, master in zip(self.params, self._masters, strict=True):
            if param.dtype != master.dtype:
                param.copy_(master)
        return True

    def copy(self) -> list[Tensor]:
        return [param.detach().to("cpu", copy=True) for param in self.params]

    def load(self, copies: list[Tensor]) -> None:
        """Put all of ``copies`` back, even if Ctrl-C is pressed meanwhile."""
        writes = [partial(param.detach().copy_, copy) for param, copy in zip(self.params, copies, strict=True)]
        commit([*writes, torch.clear_autocast_cache])


def parameters_to_train(model: nn.Module, teacher: nn.Module) -> list[ParameterInfo]:
    """The real parameters that are not frozen or all zero, and whose memory is not also the teacher's."""
    infos = describe(model)
    for info in infos:
        _check_can_run(info)
    infos = [info for info in infos if info.param.requires_grad and info.param.is_floating_point()]
    infos = [info for info in infos if not is_quantized(info.param) and info.param.any()]
    if not infos:
        raise ValueError(
            "The model has no parameter to train: each is frozen, quantized or all zero. To unfreeze them, call "
            "model.requires_grad_(True)."
        )
    of_teacher = {_memory_of(param) for param in teacher.parameters()}
    infos = [info for info in infos if _memory_of(info.param) not in of_teacher]
    if not infos:
        raise ValueError(
            "The teacher is the model itself, or shares its weights. prune works in place, so make the teacher with "
            "copy.deepcopy(model) before pruning, or load the dense model again."
        )
    if names := [info.name for info in infos if not all_finite([info.param.detach()])]:
        raise ValueError(f"The model has weights that are NaN or infinite, in {listed(names)}.")
    return infos


def _check_can_run(info: ParameterInfo) -> None:
    if is_sharded(info.param):
        raise ValueError(f"{info.name!r} is sharded: recover before fully_shard.")
    if info.param.is_meta:
        raise ValueError(
            f"{info.name!r} is offloaded, or on the meta device. recover needs the whole model in memory; only the "
            "teacher may be offloaded."
        )
    if info.param.is_inference():
        raise ValueError(
            f"{info.name!r} was made under inference_mode, so no gradient can pass it. Load or copy the model outside "
            "inference_mode."
        )


def _memory_of(param: Tensor) -> tuple[torch.device, int]:
    return param.device, local(param).data_ptr()
