"""All that calibration knows of padding: which arguments mark it, and how it is left out."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ...pure.torch_private import tree_leaves, tree_map
from ..model.example import unwrapped

Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]

_OF_TRANSFORMERS = ("attention_mask", "decoder_attention_mask", "encoder_attention_mask")  # 0 is padding
_OF_TORCH = ("key_padding_mask", "src_key_padding_mask", "tgt_key_padding_mask", "memory_key_padding_mask")  # 0 is real
_SQUARE_MASKS = ("mask", "attn_mask", "src_mask", "tgt_mask")  # from each position to each position
_IGNORED_LABEL = -100


class Padding:
    """The padding of one batch.

    A batch has up to three sequences, each with its own mask: the source, a decoder's target, and the memory that a
    decoder attends to. An argument's name says which of them it belongs to.
    """

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        model = unwrapped(model)
        self._positional = _names_of_positions(model, len(args))
        self._keywords = list(kwargs)
        self._named = dict(zip(self._positional, args, strict=True)) | dict(kwargs)
        self._has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        is_batch_first = all(getattr(module, "batch_first", True) for module in model.modules())
        self._batch_dims = (0,) if is_batch_first or self._named.keys().isdisjoint(_OF_TORCH) else (1, 0)
        self._real: dict[str, Tensor] = {}
        for name, value in self._named.items():
            if (real := self._real_positions(name, value)) is not None:
                self._real[self._sequence_of(name)] = real.cpu()

    def __bool__(self) -> bool:
        return not all(real.all() for real in self._real.values())

    def parts(self) -> Iterator[Arguments]:
        """The batch as smaller ones without padding, each of the rows that are padded alike."""
        if any(hasattr(leaf, "get_seq_length") for leaf in tree_leaves(self._named)):
            raise ValueError("A cache of earlier tokens cannot be divided into rows.")
        alike = defaultdict(list)
        for row, masks in enumerate(zip(*self._real.values(), strict=True)):
            if all(mask.any() for mask in masks):
                alike[tuple(torch.cat(masks).tolist())].append(row)
        for rows in alike.values():
            cut = {name: tree_map(partial(self._cut, name, rows), value) for name, value in self._named.items()}
            yield tuple(cut[name] for name in self._positional), {name: cut[name] for name in self._keywords}

    def real_rows(self, inputs: Tensor) -> Tensor:
        """A layer's inputs on the whole batch, without the rows that their shape shows to be padding."""
        shape = inputs.shape[:-1]
        for dim in self._batch_dims:
            masks = [real.movedim(0, dim) for real in self._real.values()]
            # Of two sequences with one shape, only what is padding in both is sure to be padding.
            if fitting := [mask.reshape(shape) for mask in masks if shape in (mask.shape, (mask.numel(),))]:
                return inputs[torch.stack(fitting).any(0).to(inputs.device)]
        return inputs

    def _real_positions(self, name: str, value: Any) -> Tensor | None:
        if not isinstance(value, Tensor) or value.dim() != 2:
            return None
        if name in _OF_TORCH:
            return value == 0
        if name in _OF_TRANSFORMERS:
            return value == 0 if (value < 0).any() else value != 0  # a mask with negative entries is added to scores
        if name == "labels" and self._has_decoder and self._named.get("decoder_attention_mask") is None:
            return (value != _IGNORED_LABEL).flip(1).cumsum(1).flip(1) > 0  # up to the last label
        return None

    def _sequence_of(self, name: str) -> str:
        if name.startswith(("decoder_", "tgt")) or (name == "labels" and self._has_decoder):
            return "target"
        return "memory" if name.startswith(("encoder_hidden", "encoder_attention", "memory")) else "source"

    def _cut(self, name: str, rows: Sequence[int], value: Any) -> Any:
        """Those rows of an argument, without their padding."""
        if not isinstance(value, Tensor):
            return value
        size = len(next(iter(self._real.values())))
        dims = (0,) if name in _OF_TORCH + _OF_TRANSFORMERS else self._batch_dims
        if (real := self._real.get(self._sequence_of(name))) is not None:
            kept, length = real[rows[0]].to(value.device), real.shape[1]
            if name in _SQUARE_MASKS and value.shape == (length, length):
                return value[kept][:, kept]
            for dim in dims:
                if value.dim() > 1 and (first := value.movedim(dim, 0)).shape[:2] in ((size, length), (1, length)):
                    return first.expand(size, *first.shape[1:])[list(rows)][:, kept].movedim(0, dim)
        for dim in dims:
            if value.shape[dim : dim + 1] == (size,):
                return value.movedim(dim, 0)[list(rows)].movedim(0, dim)
        return value


def _names_of_positions(model: nn.Module, count: int) -> list[str]:
    """What ``forward`` calls its first ``count`` arguments. Those that it takes as ``*args`` are numbered."""
    names = []
    with contextlib.suppress(ValueError):  # TorchScript has no signature
        parameters = inspect.signature(model.forward).parameters.values()
        names = [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    return [*names, *map(str, range(count))][:count]
