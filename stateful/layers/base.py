"""What every layer that stores only its kept weights has in common."""

import copy
import inspect
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...pure.kernels.layout import SparseLayout, check_layout, layout_positions, sparse_layout
from ...pure.kernels.operators import is_supported
from ...pure.masks.compressed import GradientRows, scatter_flat
from ...pure.masks.positions import as_dense_mask
from ...pure.torch_private import buffers_by_name
from ..files.migrations import without_caches
from ..host import registry
from ..inplace.tensors import check_kernels
from ..inplace.writes import Write, commit
from .averaging import CopyWatch
from .gradient_record import GradientRecord, rows_of_dense
from .kept_entries import kept_entries
from .lazy_weight import dense_weight
from .loading import covering_positions
from .read_only import ReadOnly
from .sparse_entries import PARTS, read_sparse

SAVED_BUFFERS = ("row_starts", "columns")
NOT_COPIED = ("gradient_record", "copy_watch", "watched_copies")


class _LoadError(ValueError, RuntimeError):
    """A ``state_dict`` that does not fit a sparse layer. Callers of ``load_state_dict`` expect a ``RuntimeError``."""


class SparseLayer(nn.Module, ABC):
    """The parameter ``values`` holds the kept weights in row order, and buffers say where they lie.

    The buffers are the ``SparseLayout`` of ``weight.flatten(1)``, and ``dense_shape``, which tells a file's reader the
    shape of the weight.

    Attributes:
        dense_class: the ordinary layer that it stands for.
        transposed: whether the weight is ``(inputs, outputs)``, as in Transformers' ``Conv1D``.
        was_dense: whether it was made from a dense weight, so that files may hold it in that form.
        copy_watch: in a deep copy, what notices that it is averaged across a mask update.
        watched_copies: the ``copy_watch`` of each deep copy of this layer.
    """

    values: nn.Parameter
    bias: nn.Parameter | None
    row_starts: Tensor
    columns: Tensor
    column_starts: Tensor
    rows: Tensor
    by_column: Tensor
    dense_shape: Tensor
    dense_class: type[nn.Module]
    transposed: bool = False
    was_dense: bool = True
    gradient_record: GradientRecord | None = None
    copy_watch: CopyWatch | None = None
    watched_copies: Iterable[CopyWatch] = ()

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
        """Work out what the ordinary layer needs besides this layer's attributes, when it is converted back.

        Returns:
            Those attributes, by name.
        """
        return {}

    def positions(self) -> Tensor:
        """Return where the kept weights lie, without building a dense mask.

        Returns:
            The index of each entry of ``values`` in the flattened weight, in rising order.
        """
        return layout_positions(self.row_starts, self.columns, self.weight_shape[1:].numel())

    def buffers_for(self, positions: Tensor) -> dict[str, Tensor]:
        """Work out the index buffers that this layer would have with other kept weights.

        Args:
            positions: Rising indices into the flattened weight.

        Returns:
            The buffers, by name.
        """
        return buffers_of(positions, self.weight_shape)

    def _layout(self) -> SparseLayout:
        buffers = buffers_by_name(self)
        return SparseLayout(*[buffers[name] for name in SparseLayout._fields])

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer.

        Args:
            x: An input, as the ordinary layer takes it.

        Returns:
            What the ordinary layer would return with zeros for the pruned weights, up to rounding.
        """
        values = self.values
        if not is_supported(values):
            raise ValueError(
                f"{type(self).__name__} runs in float32 or float64 on the CPU, not {values.dtype} on {values.device}: "
                "call to_dense_layers(model) before moving the model."
            )
        if x.dtype != values.dtype and torch.is_autocast_enabled("cpu"):
            x = x.to(values.dtype)
        if self.copy_watch is not None:
            self._refuse_average()
        layout = self._layout()
        if self.gradient_record is None:
            return self._product(x, values, layout)
        rows_of = partial(self._gradient_rows, x.detach())
        return self.gradient_record.watch(values, lambda used: self._product(x, used, layout).clone(), rows_of)

    def _refuse_average(self) -> None:
        if self.copy_watch is not None and not torch.compiler.is_compiling():
            self.copy_watch.check_before_use()

    @property
    def weight(self) -> Tensor:
        """A read-only dense copy of the weight, which is built when its values are first used."""
        self._refuse_average()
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
        """Add a parameter, as ``nn.Module`` does, and note which layer ``values`` belongs to.

        Args:
            name: The parameter's name.
            param: The parameter, or ``None``.
        """
        super().register_parameter(name, param)
        if name == "values":
            registry.claim("layer", param, self)

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_average()
        return {key: value for key, value in super().__getstate__().items() if key not in NOT_COPIED}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(SparseLayer.__getstate__(self), memo))  # a parametrized class has its own
        if "values" in dict(twin.named_parameters(recurse=False)):
            twin.copy_watch = CopyWatch(twin.values, twin.columns, self.columns)
            vars(self).setdefault("watched_copies", weakref.WeakSet()).add(twin.copy_watch)
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(without_caches(state))
        registry.claim("layer", self.values, self)
        if not hasattr(self, "dense_shape"):  # regrow 0.1 had none
            self.register_buffer("dense_shape", torch.tensor(self.weight_shape, device=self.values.device), False)
        if self.values.is_cpu and not _is_called_from("_legacy_load"):  # torch's old format fills its tensors last
            check_layout(self._layout())
            self._saved_positions({}, "")  # which must fit the weight's shape and the values

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the kept weights, their positions and the bias.

        Args:
            *args: As for ``nn.Module.state_dict``.
            **kwargs: As for ``nn.Module.state_dict``.

        Returns:
            ``values``, ``bias``, ``row_starts`` and ``columns``, and for most layers ``dense_shape``. Inside a method
            called ``save_pretrained`` it has the dense ``weight`` instead, so that an ordinary model loads the file.
        """
        self._refuse_average()
        state_dict, prefix = super().state_dict(*args, **kwargs), kwargs.get("prefix", "")
        if _is_called_from("save_pretrained"):  # which has no hook, and may belong to any outer model
            del state_dict[f"{prefix}values"]
            state_dict[f"{prefix}weight"] = plain_weight(self)
            if self.values.all():  # otherwise the zeros do not show the positions, which a resumed run needs
                for name, _ in self.named_buffers(recurse=False):
                    state_dict.pop(prefix + name, None)
        elif self._saves_shape():
            state_dict[f"{prefix}dense_shape"] = self.dense_shape
        return state_dict

    def _saves_shape(self) -> bool:
        return True

    def _saved_positions(self, state_dict: Mapping[str, Any], prefix: str) -> Tensor:
        """The positions in a ``state_dict``. A ``ValueError`` says that they do not fit this layer."""
        entries = {prefix + name: state_dict.get(prefix + name, getattr(self, name)) for name in PARTS}
        problem = (
            f"{prefix}values, {prefix}row_starts and {prefix}columns do not fit a layer of {len(self.values)} weights"
        )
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
        positions = nonzero = flat.nonzero().squeeze(1)
        if len(nonzero) < len(self.values) and f"{prefix}columns" in converted:
            positions = self._saved_positions(converted, prefix)
        elif len(nonzero) < len(self.values):
            positions = covering_positions(nonzero, self.values, self.positions())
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
        # With assign=True the saved tensors become the buffers, which must be int32.
        keys = f"{prefix}row_starts", f"{prefix}columns"
        indices = {key: state_dict[key].int() for key in keys if key in state_dict}
        state_dict = {key: value for key, value in state_dict.items() if key != f"{prefix}dense_shape"} | indices
        load: Callable[..., None] = super()._load_from_state_dict
        commit([partial(load, state_dict, prefix, *args), *_new_positions(self, positions)])

    def extra_repr(self) -> str:
        """Describe the layer, for ``print(model)``.

        Returns:
            Its sizes, and how many weights it keeps.
        """
        return f"kept={len(self.values)}, bias={self.bias is not None}"


def buffers_of(positions: Tensor, shape: torch.Size) -> dict[str, Tensor]:
    """The buffers, by name, of a layer that keeps ``positions`` of a weight of ``shape``."""
    layout = sparse_layout(positions, shape[0], shape[1:].numel())
    return {**layout._asdict(), "dense_shape": torch.tensor(shape, device=positions.device)}


def plain_weight(layer: SparseLayer) -> Tensor:
    """A dense copy of the weight that is the caller's own."""
    layer._refuse_average()
    return scatter_flat(layer.values.detach(), layer.positions(), layer.weight_shape).detach()


def _is_called_from(function: str) -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame is not None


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
