"""What every layer that stores only its kept weights has in common."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.masks.compressed import GradientRows, scatter_flat
from .. import registry
from ..files.old_pickles import without_caches
from ..writes import Write, commit
from .gradient_record import GradientRecord


class SparseLayer(nn.Module, ABC):
    """The parameter ``values`` holds the kept weights in row order, and buffers say where they lie.

    While ``gradient_record`` is set, ``forward`` must go through :meth:`GradientRecord.watch`.
    """

    values: nn.Parameter
    gradient_record: GradientRecord | None = None

    @property
    @abstractmethod
    def weight_shape(self) -> torch.Size:
        """The shape of the dense weight."""

    @abstractmethod
    def positions(self) -> Tensor:
        """The rising flat positions of the kept weights."""

    @abstractmethod
    def buffers_for(self, positions: Tensor) -> dict[str, Tensor]:
        """The buffers, by name, that stand for ``positions``."""

    @abstractmethod
    def _saved_positions(self, state_dict: Mapping[str, Any], prefix: str) -> Tensor:
        """The positions in a ``state_dict``. A ``ValueError`` says that they do not fit this layer."""

    @property
    def weight(self) -> Tensor:
        """A dense copy of the weight, made anew each time. Writing to it changes nothing."""
        to_dense = partial(scatter_flat, positions=self.positions(), shape=self.weight_shape)
        if self.gradient_record is None:
            return to_dense(self.values)
        return self.gradient_record.watch(self.values, to_dense, _rows_of_dense)

    @property
    def mask(self) -> Tensor:
        """A dense copy of the mask."""
        return scatter_flat(torch.ones_like(self.values, dtype=torch.bool), self.positions(), self.weight_shape)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name == "values":
            registry.claim("layer", param, self)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "gradient_record"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(without_caches(state))
        registry.claim("layer", self.values, self)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """``values`` and the positions. For ``save_pretrained``, whose files a dense model loads, ``weight``."""
        state_dict, prefix = super().state_dict(*args, **kwargs), kwargs.get("prefix", "")
        if _is_saving_pretrained():
            del state_dict[f"{prefix}values"]
            state_dict[f"{prefix}weight"] = self.weight.detach()
            if self.values.all():  # otherwise the zeros do not show the positions, which a resumed run needs
                for name, _ in self.named_buffers(recurse=False):
                    state_dict.pop(prefix + name, None)
        return state_dict

    def _from_dense(self, state_dict: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        """Turn the ``weight`` in a ``state_dict`` into what this layer stores."""
        converted, own = dict(state_dict), super().state_dict(prefix=prefix)
        weight = converted.pop(f"{prefix}weight")
        if weight.shape != self.weight_shape:
            raise ValueError(f"{prefix}weight has shape {tuple(weight.shape)}, not {tuple(self.weight_shape)}.")
        flat = weight.detach().reshape(-1).to(self.values.device)
        nonzero = flat.nonzero().squeeze(1)
        positions = nonzero if len(nonzero) == len(self.values) else self._saved_positions(converted, prefix)
        if flat[positions].count_nonzero() != len(nonzero):
            raise ValueError(
                f"{prefix}weight has {len(nonzero)} weights that are not zero, which do not fit a sparse layer of "
                f"{len(self.values)}: load the weights before to_sparse_layers."
            )
        stored = {"values": flat[positions], **self.buffers_for(positions)}
        return converted | {prefix + name: tensor for name, tensor in stored.items() if prefix + name in own}

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        try:
            if f"{prefix}weight" in state_dict and f"{prefix}values" not in state_dict:
                state_dict = self._from_dense(state_dict, prefix)
            positions = self._saved_positions(state_dict, prefix)
        except ValueError as error:
            args[-1].append(str(error))  # the list of errors, which torch raises together
            return
        load: Callable[..., None] = super()._load_from_state_dict
        commit([partial(load, state_dict, prefix, *args), *prepare_move(self, positions)])


def _is_saving_pretrained() -> bool:
    """Whether a ``save_pretrained`` is among the callers. It has no hook, and may belong to any outer model."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "save_pretrained":
        frame = frame.f_back
    return frame is not None


def _rows_of_dense(grad: Tensor) -> GradientRows:
    rows = grad.flatten(1)
    return lambda start, stop: rows[start:stop].clone(memory_format=torch.contiguous_format)


def prepare_move(layer: SparseLayer, positions: Tensor) -> list[Write]:
    """Give ``layer`` as many other positions, in place, since DDP and compiled graphs hold on to its buffers."""

    def store(name: str, indices: Tensor) -> None:
        layer.get_buffer(name).copy_(indices)

    return [partial(store, name, indices) for name, indices in layer.buffers_for(positions).items()]


def layer_of(param: Tensor) -> SparseLayer | None:
    """The layer whose ``values`` are ``param``, if there is one."""
    layer = registry.owner_of("layer", param)
    return layer if getattr(layer, "values", None) is param else None


def stop_recording(layer: nn.Module | None) -> None:
    """Let go of the layer's gradient record, and of the batches in it."""
    if isinstance(layer, SparseLayer) and layer.gradient_record is not None:  # it may have been made dense since
        layer.gradient_record.close()
        del layer.gradient_record
