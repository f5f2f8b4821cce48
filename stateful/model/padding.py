"""Which arguments of a model mark padding, and how it is left out of a batch."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.torch_private import tree_leaves, tree_map
from .transformers.conventions import ATTENTION_MASKS, IGNORED_LABEL, is_cache, is_encoder_decoder

_KEY_PADDING_MASKS = ("key_padding_mask", "src_key_padding_mask", "tgt_key_padding_mask", "memory_key_padding_mask")
_SQUARE_MASKS = ("mask", "attn_mask", "src_mask", "tgt_mask")  # from each position to each position


class Padding:
    """The padding of one batch. A position that is no padding is *real*.

    A batch has up to three sequences, each with its own mask: the source, a decoder's target, and the memory that a
    decoder attends to. An argument's name says which of them it belongs to.
    """

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._positional = _names_of_positions(model, len(args))
        self._keywords = list(kwargs)
        self._named = dict(zip(self._positional, args, strict=True)) | dict(kwargs)
        self._has_decoder = is_encoder_decoder(model)
        is_batch_first = all(getattr(module, "batch_first", True) for module in model.modules())
        has_torch_masks = any(name in _KEY_PADDING_MASKS for name in self._named)
        self._batch_dims = (1, 0) if has_torch_masks and not is_batch_first else (0,)  # the likelier one first
        self._real: dict[str, Tensor] = {}  # for each sequence, flags of the shape (batch, positions)
        for name, value in self._named.items():
            if (real := self._real_positions(name, value)) is not None:
                self._real[self._sequence_of(name)] = real.cpu()

    def exists(self) -> bool:
        return not all(real.all() for real in self._real.values())

    def has_only_rows(self) -> bool:
        """Whether each argument is a plain setting, or a tensor whose first dimension counts the rows."""
        rows = (len(next(iter(self._real.values()))),)
        if self._batch_dims != (0,) or any(self._named.get(name) is not None for name in _SQUARE_MASKS):
            return False
        return all(
            value.shape[:1] == rows if isinstance(value, Tensor) else isinstance(value, int | float | str | None)
            for value in self._named.values()
        )

    def parts(self) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """The ``args`` and ``kwargs`` of smaller batches without padding, each of the rows that are padded alike."""
        if any(map(is_cache, tree_leaves(self._named))):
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
            fitting = [mask.reshape(shape) for mask in masks if shape in (mask.shape, (mask.numel(),))]
            if fitting:  # of two sequences with one shape, only what is padding in both is sure to be padding
                return inputs[torch.stack(fitting).any(0).to(inputs.device)]
        return inputs

    def _real_positions(self, name: str, value: Any) -> Tensor | None:
        if not isinstance(value, Tensor) or value.dim() > 2:
            return None
        if name in _KEY_PADDING_MASKS + ATTENTION_MASKS:
            _check_is_mask(name, value)
        if value.dim() < 2:
            return None
        if name in _KEY_PADDING_MASKS:
            return value == 0
        if name in ATTENTION_MASKS:
            is_added_to_scores = (value < 0).any()
            return value == 0 if is_added_to_scores else value != 0
        if name == "labels" and self._has_decoder and self._named.get("decoder_attention_mask") is None:
            return (value != IGNORED_LABEL).flip(1).cumsum(1).flip(1) > 0  # up to the last label
        return None

    def _sequence_of(self, name: str) -> str:
        if name.startswith(("decoder_", "tgt")) or (name == "labels" and self._has_decoder):
            return "target"
        if name.startswith(("encoder_hidden", "encoder_attention", "memory")):
            return "memory"
        return "source"

    def _cut(self, name: str, rows: list[int], value: Any) -> Any:
        """Those rows of an argument, without their padding."""
        if not isinstance(value, Tensor):
            return value
        batch_size = len(next(iter(self._real.values())))
        dims = (0,) if name in _KEY_PADDING_MASKS + ATTENTION_MASKS else self._batch_dims
        real = self._real.get(self._sequence_of(name))
        if real is not None and value.dim() > 1:
            kept = real[rows[0]].to(value.device)
            if name in _SQUARE_MASKS and value.shape == (len(kept), len(kept)):
                return value[kept][:, kept]
            for dim in dims:
                batch_first = value.movedim(dim, 0)
                if batch_first.shape[:2] in ((batch_size, len(kept)), (1, len(kept))):
                    return batch_first.expand(batch_size, *batch_first.shape[1:])[rows][:, kept].movedim(0, dim)
        for dim in dims:  # the argument has no positions, but may still have rows
            if value.dim() > dim and value.shape[dim] == batch_size:
                return value.movedim(dim, 0)[rows].movedim(0, dim)
        return value


def _check_is_mask(name: str, value: Tensor) -> None:
    if not value.is_floating_point() and ((value != 0) & (value != 1)).any():
        raise ValueError(
            f"A batch gives the model's argument {name!r} integers other than 0 and 1, so they are no mask. They are "
            "probably labels: a tuple such as (ids, labels) is passed as the model's first two arguments. Leave the "
            "labels out, or give each batch as a dict of keywords."
        )


def _names_of_positions(model: nn.Module, count: int) -> list[str]:
    """What ``forward`` calls its first ``count`` arguments. Those that it takes as ``*args`` are numbered."""
    names = []
    with contextlib.suppress(ValueError):  # TorchScript has no signature
        parameters = inspect.signature(model.forward).parameters.values()
        names = [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    return [*names, *map(str, range(count))][:count]
