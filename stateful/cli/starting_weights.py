"""The weights that a run starts from: the file that ``weights`` names, or on a resume the run's checkpoint."""

import copy
import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.checks import listed
from ..files.stored import StoredTensor, tie_key
from ..files.weight_file import open_weights, read_all
from ..files.weight_forms import looks_like_buffer, ordinary_form
from ..host.extras import require
from ..host.warning import warn
from ..layers.replacing import to_dense_layers
from ..layers.saving import sparse_layers
from ..layers.sparse_entries import sparse_prefixes
from ..model.catalog import describe
from ..training.saved_weights import check_fit, fit_checkpoint, not_finite
from .config import read_run_checkpoint
from .weight_names import match_names

Entries = dict[str, Any]


def load_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load all of the model or none of it: as the file is stored, in its ordinary form, or as Transformers reads it."""
    state = model.state_dict()
    stored = open_weights(path).entries
    try:
        entries = _in_the_models_form(model, state, stored)
    except ValueError as error:
        raise ValueError(f"{path} does not fit the model: {error}") from None
    renamed = _by_model_name(state, entries)
    found = {name: value for name, value in renamed.items() if name in state}
    check_fit(state, found, path)
    for name, value in _tensors(state).items():
        if value.is_floating_point() and found[name].dtype != value.dtype and _is_quantized(name, found[name]):
            raise ValueError(f"{path} does not fit the model: its {name!r} is quantized to {found[name].dtype}.")
    unused = [name for name, value in renamed.items() if name not in state and not _is_old_buffer(name, value)]
    prefix = _prefix_in_file(state, entries)
    if left_over := [name for name in unused if name.startswith(prefix)]:
        raise ValueError(
            f"{path} does not fit the model, which has no place for {listed(left_over)}. To start from a part of a "
            "file, load that part in a model.target."
        )
    never_finite = not_finite(state)
    state.update(read_all(found))  # in place, since torch notes the version of each module in this dict
    if diverged := [name for name in not_finite(state) if name not in never_finite]:
        raise ValueError(f"{path} has NaN or infinity in {listed(diverged)}. Use an earlier checkpoint.")
    if unused:
        warn(f"The model is the part {prefix[:-1]!r} of {path}, which also holds {listed(unused)}.")
    model.load_state_dict(state)


def _in_the_models_form(model: nn.Module, state: Entries, entries: Entries) -> Entries:
    if _by_model_name(state, entries).keys() == state.keys():
        return entries
    # Only the model knows a sparse layer's width, and only the ordinary names tell which weight that is.
    names = _by_model_name(state, {name: name for name in ordinary_form(entries, {}).entries})
    shapes = {names[name]: tuple(value.shape) for name, value in _tensors(state).items() if name in names}
    entries = ordinary_form(entries, shapes).entries
    transformers = sys.modules.get("transformers.modeling_utils")  # not imported: the model has no part from it
    if transformers is not None and state.keys() - _by_model_name(state, entries).keys():
        for module in model.modules():
            if isinstance(module, transformers.PreTrainedModel):
                return _renamed_by_transformers(module, entries)
    return entries


def _renamed_by_transformers(model: Any, entries: Entries) -> Entries:
    """``save_pretrained`` writes some models in an older layout, which ``from_pretrained`` converts."""
    require("Loading weights into a Transformers model", "transformers", extra="transformers")
    tensors = {name: value for name, value in entries.items() if isinstance(value, StoredTensor)}
    for name, value in tensors.items():
        if _is_quantized(name, value):
            raise ValueError(f"its {name!r} is quantized to {value.dtype}.")
    options = {"config": copy.deepcopy(model.config), "dtype": model.dtype, "output_loading_info": True}
    try:
        twin, info = type(model).from_pretrained(None, state_dict=read_all(tensors), **options)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{type(model).__name__}.from_pretrained cannot load it: {error}") from None
    renamed = {name: value for name, value in twin.state_dict().items() if name not in info["missing_keys"]}
    return renamed | {name: tensors.get(name) for name in sorted(info["unexpected_keys"])}


def _by_model_name(state: Entries, entries: Entries) -> Entries:
    """Give ``entries`` the model's names. A tied weight needs only one of its names, as safetensors saves it."""
    pairs = match_names(state, entries)
    paired = set(pairs.values())
    found = {name: entries[saved] for name, saved in pairs.items()}
    keys = {name: tie_key(value) for name, value in _tensors(state).items()}
    tied = {key: found[name] for name, key in keys.items() if name in found}
    found = {name: tied[key] for name, key in keys.items() if key in tied} | found
    return {name: value for name, value in entries.items() if name not in paired} | found


def _prefix_in_file(state: Entries, entries: Entries) -> str:
    """What the file has before each of the model's names. The entries outside it are those of other modules."""
    pairs = match_names(state, entries)
    prefixes = {saved.removesuffix(name) for name, saved in pairs.items() if saved.endswith(name)}
    return prefixes.pop() if len(prefixes) == 1 else ""


def _is_quantized(name: str, stored: StoredTensor | Tensor) -> bool:
    """Integer and float8 weights need scales, which only the code that quantized them can apply."""
    is_narrow = not stored.dtype.is_floating_point or stored.dtype.itemsize < 2
    return is_narrow and len(stored.shape) > 1 and not looks_like_buffer(name)


def _is_old_buffer(name: str, value: object) -> bool:
    """Published files hold causal masks and position ids that today's models no longer save."""
    return isinstance(value, StoredTensor) and len(value.shape) != 1 and looks_like_buffer(name)


def _tensors(state: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


@torch.no_grad()
def start_from_checkpoint(model: nn.Module, path: Path) -> Collection[str] | None:
    """Load a sparse run's weights. If it converted layers, return the prefixes of those that are sparse layers.

    The starting file may be gone or have changed, but it can have decided how many weights each layer keeps, and so
    which layers are sparse. The checkpoint's weights and masks lead to the same. The trainer then loads over them.
    """
    checkpoint, config = read_run_checkpoint(path)
    model.load_state_dict(fit_checkpoint(model, checkpoint, path))
    state = checkpoint["optimizer"]["sparsity"]
    if isinstance(state, dict) and isinstance(masks := state.get("masks"), dict):  # or the trainer will refuse it
        for info in describe(model):
            mask = masks.get(info.name)
            if isinstance(mask, Tensor) and mask.shape == info.param.shape:
                # A weight that was just grown is zero, and must not be taken for a pruned one.
                info.param.masked_fill_(mask.to(info.param.device, torch.bool) & (info.param == 0), 1)
    if not config["sparse_layers"]:
        return None
    return {*sparse_prefixes(checkpoint["model"]), *checkpoint["kept_zeros"]}


def keep_saved_layers(model: nn.Module, prefixes: Collection[str]) -> None:
    """Convert back each sparse layer that the run left masked, as it does one that became sparse enough only later."""
    for layer in {layer for prefix, layer in sparse_layers(model).items() if prefix not in prefixes}:
        to_dense_layers(layer)
