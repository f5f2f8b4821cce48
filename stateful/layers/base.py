"""What every layer that stores only its kept weights has in common."""

import copy
import inspect
import traceback
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...pure.kernels.layout import SparseLayout, check_layout, layout_positions, sparse_layout
from ...pure.kernels.operators import dtype_under_autocast, is_supported
from ...pure.masks.compressed import GradientRows, scatter_flat
from ...pure.masks.positions import as_dense_mask, is_kept, padded
from ...pure.torch_private import buffers_by_name
from ..files.migrations import without_caches
from ..host import registry
from ..inplace.tensors import check_kernels
from ..inplace.writes import Write, commit
from .averaging import CopyWatch
from .gradient_record import GradientRecord, rows_of_dense
from .kept_entries import kept_entries
from .read_only import ReadOnly, dense_weight
from .sparse_entries import PARTS, SHAPE, read_sparse

SAVED_BUFFERS = ("row_starts", "columns")
NOT_COPIED = ("gradient_record", "copy_watch", "watched_copies", "is_unchecked")


class _LoadError(ValueError, RuntimeError):
    """A ``state_dict`` that does not fit a sparse layer. Callers of ``load_state_dict`` expect a ``RuntimeError``."""


class SparseLayer(nn.Module, ABC):
    """The parameter ``values`` holds the kept weights in row order, and buffers say where they lie.

    The buffers are the ``SparseLayout`` of ``weight.flatten(1)``, and ``dense_shape``, which tells a file's reader the
    shape of the weight.
    """

    values: nn.Parameter
    bias: nn.Parameter | None
    row_starts: Tensor
    columns: Tensor
    dense_shape: Tensor
    dense_class: type[nn.Module]  # the ordinary layer that it stands for
    transposed: bool = False  # whether the weight is (inputs, outputs)
    was_dense: bool = True  # whether it was made from a dense weight, so that files may hold it in that form
    gradient_record: GradientRecord | None = None
    copy_watch: CopyWatch | None = None  # in a deep copy, what notices that it is averaged across a mask update
    watched_copies: Iterable[CopyWatch] = ()  # the copy_watch of each deep copy of this layer
    is_unchecked: bool = False  # whether it has been unpickled, and its indices have not been checked since

    def __init__(self, weight: Tensor, mask: Tensor | None, bias: Tensor | None, dimensions: int) -> None:
        super().__init__()
        if weight.dim() != dimensions or not is_supported(weight):
            raise ValueError(
                f"{type(self).__name__} takes a float32 or float64 weight of {dimensions} dimensions on the CPU, but "
                f"the weight is {weight.dtype} of shape {tuple(weight.shape)} on {weight.device}."
            )
        outputs = len(weight)
        if bias is not None and (bias.shape, bias.dtype, bias.device) != ((outputs,), weight.dtype, weight.device):
            raise ValueError(
                f"bias is {bias.dtype} of shape {tuple(bias.shape)} on {bias.device}, but the weight is {weight.dtype} "
                f"with {outputs} outputs on {weight.device}."
            )
        check_kernels()
        positions, values = kept_entries(weight, mask)
        self.was_dense = weight.layout == torch.strided
        self.values = nn.Parameter(values)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach().clone()))
        for name, indices in buffers_of(positions, weight.shape).items():
            self.register_buffer(name, indices, persistent=name in SAVED_BUFFERS)

    @property
    @abstractmethod
    def weight_shape(self) -> torch.Size:
        """The shape of the dense weight."""

    @abstractmethod
    def _product(self, x: Tensor, values: Tensor, layout: SparseLayout) -> Tensor:
        """The layer's output."""

    @abstractmethod
    def _gradient_rows(self, x: Tensor, grad: Tensor) -> GradientRows:
        """The dense weight's gradient in one use, from the input and the output's gradient.

        It copies what it keeps of them, since the caller may fill the same tensors with the next batch.
        """

    def dense_attributes(self) -> dict[str, Any]:
        """Return the attributes that the ordinary layer needs besides this layer's, when it is converted back."""
        return {}

    def positions(self) -> Tensor:
        """Return the index of each entry of ``values`` in the flattened weight, in rising order."""
        self._check_indices()
        return layout_positions(self.row_starts, self.columns, self.weight_shape[1:].numel())

    def buffers_for(self, positions: Tensor) -> dict[str, Tensor]:
        """Return the buffers, by name, that this layer would have if it kept the rising flat ``positions``."""
        return buffers_of(positions, self.weight_shape)

    def _layout(self) -> SparseLayout:
        buffers = buffers_by_name(self)
        return SparseLayout(*[buffers[name] for name in SparseLayout._fields])

    def forward(self, x: Tensor) -> Tensor:
        """Return what the ordinary layer would for ``x``, with zeros for the pruned weights, up to rounding."""
        values = self.values
        if not is_supported(values):
            raise ValueError(
                f"{type(self).__name__} runs in float32 or float64 on the CPU, not {values.dtype} on {values.device}: "
                "call to_dense_layers(model) before moving the model."
            )
        if torch.is_autocast_enabled("cpu"):
            x = x.to(dtype_under_autocast(values.dtype, torch.get_autocast_dtype("cpu")))
        if self.copy_watch is not None:
            self._check_before_use()
        layout = self._layout()
        if self.gradient_record is None:
            return self._product(x, values, layout)
        rows_of = partial(self._gradient_rows_in, values.dtype, x.detach())
        return self.gradient_record.watch(values, lambda used: self._product(x, used, layout).clone(), rows_of)

    def _gradient_rows_in(self, dtype: torch.dtype, x: Tensor, grad: Tensor) -> GradientRows:
        return self._gradient_rows(x.to(dtype), grad.to(dtype))

    def _check_indices(self) -> None:
        """Check unpickled indices at their first use. ``__setstate__`` is too soon for torch's old file format."""
        if not torch.compiler.is_compiling() and self.is_unchecked and self.values.is_cpu:
            check_layout(self._layout())
            self._saved_positions({}, "")  # which must fit the weight's shape and the values
            vars(self).pop("is_unchecked", None)

    def _check_before_use(self) -> None:
        """Refuse damaged indices, and an average that was taken across a mask update."""
        self._check_indices()
        if self.copy_watch is not None and not torch.compiler.is_compiling():
            self.copy_watch.check_before_use()

    @property
    def weight(self) -> Tensor:
        """A read-only dense copy of the weight, which is built when its values are first used."""
        self._check_before_use()
        to_dense = partial(dense_weight, row_starts=self.row_starts, columns=self.columns, shape=self.weight_shape)
        if self.gradient_record is None:
            return to_dense(self.values)
        return self.gradient_record.watch(self.values, to_dense, rows_of_dense)

    @property
    def mask(self) -> Tensor:
        """A read-only dense copy of the mask."""
        if torch.compiler.is_compiling():
            return as_dense_mask(self.positions(), self.weight_shape)
        with torch.inference_mode(False):
            return as_dense_mask(self.positions(), self.weight_shape).as_subclass(ReadOnly)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name == "values":
            registry.claim("layer", param, self)

    def __getstate__(self) -> dict[str, Any]:
        self._check_before_use()
        return {key: value for key, value in super().__getstate__().items() if key not in NOT_COPIED}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(SparseLayer.__getstate__(self), memo))  # a parametrized class has its own
        del twin.is_unchecked
        if "values" in dict(twin.named_parameters(recurse=False)):
            twin.copy_watch = CopyWatch(twin.values, twin.columns, self.columns)
            vars(self).setdefault("watched_copies", weakref.WeakSet()).add(twin.copy_watch)
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(without_caches(state))
        registry.claim("layer", self.values, self)
        shape = torch.tensor(self.weight_shape, device=self.values.device)
        self.register_buffer("dense_shape", shape, persistent=False)
        self.is_unchecked = True

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return ``values``, ``bias``, ``row_starts`` and ``columns``, and for most layers ``dense_shape``.

        Inside a method called ``save_pretrained`` it has the dense ``weight`` instead, so that an ordinary model loads
        the file.
        """
        self._check_before_use()
        state_dict = super().state_dict(*args, **kwargs)
        prefix = kwargs.get("prefix", "")
        if is_inside_save_pretrained():
            del state_dict[f"{prefix}values"]
            state_dict[f"{prefix}weight"] = plain_weight(self)
            if self.values.all():  # otherwise the zeros do not show the positions, which a resumed run needs
                del state_dict[f"{prefix}row_starts"], state_dict[f"{prefix}columns"]
        elif self._saves_shape():
            state_dict[prefix + SHAPE] = self.dense_shape
        return state_dict

    def _saves_shape(self) -> bool:
        return True

    def _saved_positions(self, state_dict: Mapping[str, Any], prefix: str) -> Tensor:
        """The positions in a ``state_dict``. A ``ValueError`` says that they do not fit this layer."""
        entries = {prefix + name: state_dict.get(prefix + name, getattr(self, name)) for name in PARTS}
        names = f"{prefix}values, {prefix}row_starts and {prefix}columns"
        problem = f"{names} do not fit a layer of {len(self.values)} weights"
        try:
            positions = read_sparse(entries, prefix, self.weight_shape).positions
        except ValueError as error:
            raise ValueError(f"{problem}: {error}") from None
        if len(positions) != len(self.values):
            raise ValueError(f"{problem}: they hold {len(positions)}. Convert with the config that the run used.")
        return positions

    def _from_dense(self, state_dict: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        """Turn the ``weight`` in a ``state_dict`` into what this layer stores."""
        converted = dict(state_dict)
        weight = converted.pop(f"{prefix}weight")
        if weight.shape != self.weight_shape:
            raise ValueError(f"{prefix}weight has shape {tuple(weight.shape)}, not {tuple(self.weight_shape)}.")
        flat = weight.detach().reshape(-1).to(self.values.device)
        nonzero = flat.nonzero().squeeze(1)
        if len(nonzero) >= len(self.values):
            positions = nonzero
        elif f"{prefix}columns" in converted:
            positions = self._saved_positions(converted, prefix)
        else:
            # A weight that was just grown is kept, but zero, so only the optimizer's state knows its place. If that is
            # loaded later, it moves the zeros that stand in until then.
            loaded = registry.owner_of("loaded positions", self.values)
            covers = loaded is not None and is_kept(nonzero, loaded).all()
            positions = loaded if covers else padded(nonzero, self.positions())
        if len(positions) != len(self.values) or flat[positions].count_nonzero() != len(nonzero):
            raise ValueError(
                f"{prefix}weight has {len(nonzero)} weights that are not zero, which do not fit a sparse layer of "
                f"{len(self.values)}: load the weights before to_sparse_layers."
            )
        stored = {"values": flat[positions], **self.buffers_for(positions)}
        return converted | {prefix + name: stored[name] for name in PARTS}

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        try:
            if f"{prefix}weight" in state_dict and f"{prefix}values" not in state_dict:
                state_dict = self._from_dense(state_dict, prefix)
            positions = self._saved_positions(state_dict, prefix)
        except ValueError as error:
            raise _LoadError(str(error)) from None
        state_dict = {key: value for key, value in state_dict.items() if key != prefix + SHAPE}
        for key in (prefix + name for name in SAVED_BUFFERS):
            if key in state_dict:  # with assign=True the saved tensor becomes the buffer, which must be int32
                state_dict[key] = state_dict[key].int()
        load: Callable[..., None] = super()._load_from_state_dict
        commit([partial(load, state_dict, prefix, *args), *_new_positions(self, positions)])

    def extra_repr(self) -> str:
        return f"kept={len(self.values)}, bias={self.bias is not None}"


def buffers_of(positions: Tensor, shape: torch.Size) -> dict[str, Tensor]:
    """The buffers, by name, of a layer that keeps ``positions`` of a weight of ``shape``."""
    layout = sparse_layout(positions, shape[0], shape[1:].numel())
    return {**layout._asdict(), "dense_shape": torch.tensor(shape, device=positions.device)}


def plain_weight(layer: SparseLayer) -> Tensor:
    """A dense copy of the weight that is the caller's own."""
    layer._check_before_use()
    return scatter_flat(layer.values.detach(), layer.positions(), layer.weight_shape).detach()


def is_inside_save_pretrained() -> bool:
    """Whether Transformers, or a library like it, is asking for the ``state_dict``.

    Only the call stack tells. ``save_pretrained`` has no hook, and cannot be wrapped at the conversion, since it may
    belong to an outer model that regrow never sees. Given ``values``, it would write a file from which
    ``from_pretrained`` takes no weight for the layer, and goes on with a random one.
    """
    return any(frame.f_code.co_name == "save_pretrained" for frame, _ in traceback.walk_stack(inspect.currentframe()))


def prepare_move(layer: SparseLayer, positions: Tensor) -> list[Write]:
    """The writes of a mask update, which gives ``layer`` as many other positions."""
    if layer.watched_copies and not torch.equal(positions, layer.positions()):
        for watch in layer.watched_copies:
            watch.check_before_update()
    return _new_positions(layer, positions)


def _new_positions(layer: SparseLayer, positions: Tensor) -> list[Write]:
    """The buffers change in place, since DDP and compiled graphs hold on to them."""

    def store(name: str, indices: Tensor) -> None:
        layer.get_buffer(name).copy_(indices)

    writes: list[Write] = [partial(store, name, indices) for name, indices in layer.buffers_for(positions).items()]
    return writes + [watch.note_new_positions for watch in (*layer.watched_copies, layer.copy_watch) if watch]


def layer_of(param: Tensor) -> SparseLayer | None:
    """The layer whose ``values`` are ``param``, if there is one."""
    layer = registry.owner_of("layer", param)
    return layer if getattr(layer, "values", None) is param else None


def stop_recording(layer: nn.Module | None) -> None:
    """Let go of the layer's gradient record, and of the batches in it."""
    if isinstance(layer, SparseLayer) and layer.gradient_record is not None:  # it may have been made dense since
        layer.gradient_record.close()
        del layer.gradient_record
