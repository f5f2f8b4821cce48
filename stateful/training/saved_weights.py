"""Load saved weights into a model: into all of it, or into none."""

import copy
import os
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.checks import listed
from ...pure.plan import all_finite
from ..files.stored import StoredTensor, tie_key
from ..files.weight_file import open_weights, read_all
from ..files.weight_forms import looks_like_buffer, ordinary_form
from ..host.extras import require
from ..host.warning import warn
from ..layers.base import SparseLayer
from ..layers.saving import sparse_layers
from ..layers.sparse_entries import PARTS, SHAPE, read_sparse, sparse_prefixes, with_dense_weights
from ..model.catalog import describe


def check_fit(expected: Mapping[str, Any], found: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Refuse weights whose names or shapes are not the model's, since ``load_state_dict`` would load a part."""
    for name in {**expected, **found}:
        if name not in found or name not in expected:
            problem = f"it lacks {name!r}" if name in expected else f"the model has no {name!r}"
            raise ValueError(f"{path} does not fit the model: {problem}.")
        ours, theirs = expected[name], found[name]
        if not isinstance(ours, Tensor):
            continue
        if not isinstance(theirs, Tensor | StoredTensor):
            raise ValueError(f"{path} does not fit the model: its {name!r} is not a tensor.")
        if not nn.parameter.is_lazy(ours) and theirs.shape != ours.shape:
            shapes = f"{tuple(theirs.shape)}, not {tuple(ours.shape)}"
            raise ValueError(f"{path} does not fit the model: its {name!r} is {shapes}.")


def fit_checkpoint(model: nn.Module, checkpoint: Mapping[str, Any], path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return a checkpoint's weights in a form that ``model`` is sure to load, whichever layers are sparse in either."""
    expected, layers = model.state_dict(), sparse_layers(model)
    found = {**checkpoint["model"], **checkpoint.get("sparse_layers", {})}
    saved_sparse = sparse_prefixes(found)
    dense_now = [
        prefix for prefix in saved_sparse if f"{prefix}weight" in expected and f"{prefix}values" not in expected
    ]
    try:
        found = with_dense_weights(found, {prefix: expected[f"{prefix}weight"].shape for prefix in dense_now})
        for prefix, layer in layers.items():
            if prefix in saved_sparse:
                read_sparse(found, prefix, layer.weight_shape)
                for entries, part in ((found, "weight"), (found, SHAPE), (expected, SHAPE)):
                    entries.pop(prefix + part, None)
            else:
                _check_has_room(layer, found.get(f"{prefix}weight"), prefix)
                for part in PARTS:
                    expected.pop(prefix + part, None)
                expected[f"{prefix}weight"] = torch.empty(layer.weight_shape, device="meta")
    except ValueError as error:
        raise ValueError(f"{path} does not fit the model: {error}") from None
    check_fit(expected, found, path)
    return found


def _check_has_room(layer: SparseLayer, weight: object, prefix: str) -> None:
    if isinstance(weight, Tensor) and (count := int(weight.count_nonzero())) > len(layer.values):
        raise ValueError(
            f"its {prefix + 'weight'!r} has {count} nonzero weights, but the sparse layer keeps {len(layer.values)}."
        )


def load_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load any weight file: as it is stored, else in its ordinary form, else as Transformers reads it."""
    state, entries = model.state_dict(), open_weights(path).entries
    found = _by_model_name(state, entries)
    try:
        if found.keys() != state.keys():
            # Only the model knows a sparse layer's width, and only the ordinary names tell which weight that is.
            names = _by_model_name(state, {name: name for name in ordinary_form(entries, {}).entries})
            shapes = {names[name]: tuple(value.shape) for name, value in _tensors(state).items() if name in names}
            entries = ordinary_form(entries, shapes).entries
            found = _by_model_name(state, entries)
        if state.keys() - found.keys() and (pretrained := _transformers_model_in(model)) is not None:
            entries = _renamed_by_transformers(pretrained, entries)
            found = _by_model_name(state, entries)
    except ValueError as error:
        raise ValueError(f"{path} does not fit the model: {error}") from None
    unused = [name for name, value in found.items() if name not in state and not _is_old_buffer(name, value)]
    found = {name: value for name, value in found.items() if name in state}
    check_fit(state, found, path)
    for name, value in _tensors(state).items():
        if value.is_floating_point() and found[name].dtype != value.dtype and _is_quantized(name, found[name]):
            raise ValueError(f"{path} does not fit the model: its {name!r} is quantized to {found[name].dtype}.")
    prefix = _prefix_in_file(state, entries)
    if left_over := [name for name in unused if name.startswith(prefix)]:
        raise ValueError(
            f"{path} does not fit the model, which has no place for {listed(left_over)}. To start from a part of a "
            "file, load that part in a model.target."
        )
    never_finite = not_finite(state)
    state.update(read_all(found))  # which keeps the versions that the model's modules have noted in it
    if diverged := [name for name in not_finite(state) if name not in never_finite]:
        raise ValueError(f"{path} has NaN or infinity in {listed(diverged)}. Use an earlier checkpoint.")
    if unused:
        warn(f"The model is the part {prefix[:-1]!r} of {path}, which also holds {listed(unused)}.")
    model.load_state_dict(state)


def _transformers_model_in(model: nn.Module) -> Any:
    library = sys.modules.get("transformers.modeling_utils")  # without which there is no such model
    if library is None:
        return None
    return next((module for module in model.modules() if isinstance(module, library.PreTrainedModel)), None)


def _renamed_by_transformers(model: Any, entries: dict[str, Any]) -> dict[str, Any]:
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


def _prefix_in_file(state: Mapping[str, Any], entries: Mapping[str, Any]) -> str:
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


def not_finite(state: Mapping[str, Any]) -> list[str]:
    """The names of the tensors that hold NaN or infinity."""
    names = []
    for name, value in _tensors(state).items():
        if nn.parameter.is_lazy(value) or value.is_meta or value.layout != torch.strided or value.itemsize < 2:
            continue
        if (value.is_floating_point() or value.is_complex()) and not all_finite([value]):
            names.append(name)
    return names


def has_nan(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and bool(value.isnan().any())


def warn_of_nan(path: str | os.PathLike[str], names: Iterable[str]) -> None:
    """Warn if there are ``names``, which are those of tensors with NaN."""
    if found := list(names):
        warn(f"{path} has NaN in {listed(found)}, as after a run that diverged. Use an earlier checkpoint.")


def match_names(wanted: Collection[str], offered: Collection[str]) -> dict[str, str]:
    """Pair as many ``wanted`` names with ``offered`` ones as one change of prefix allows.

    Wrappers such as DDP and ``torch.compile`` add to names, and so does a module that holds the model, as in Lightning.
    """
    best = {name: name for name in wanted if name in offered}
    if len(best) == len(wanted):
        return best
    ours, theirs = _without_wrappers(wanted), _without_wrappers(offered)
    changes = [("", prefix) for prefix in _prefixes(theirs)] + [(prefix, "") for prefix in _prefixes(ours)]
    for old, new in changes:
        renamed = {name: new + clean.removeprefix(old) for clean, name in ours.items() if clean.startswith(old)}
        pairs = {name: theirs[clean] for name, clean in renamed.items() if clean in theirs}
        best = max(best, pairs, key=len)
    return best


def _without_wrappers(names: Collection[str]) -> dict[str, str]:
    """Each name as ``sparsify`` gives it, and as it was."""
    infos = describe([(name, torch.empty(0, device="meta")) for name in names])
    return {info.name: name for info, name in zip(infos, names, strict=True)}


def _prefixes(names: Collection[str]) -> list[str]:
    """The first one to three parts of each name, with the empty prefix first."""
    paths = [name.split(".")[:-1] for name in names]
    return list(dict.fromkeys("".join(f"{part}." for part in path[:depth]) for depth in range(4) for path in paths))


def _by_model_name(state: Mapping[str, Any], entries: Mapping[str, Any]) -> dict[str, Any]:
    """Give ``entries`` the model's names. A tied weight needs only one of its names, as safetensors saves it."""
    pairs = match_names(state, entries)
    paired = set(pairs.values())
    found = {name: entries[saved] for name, saved in pairs.items()}
    keys = {name: tie_key(value) for name, value in _tensors(state).items()}
    tied = {key: found[name] for name, key in keys.items() if name in found}
    found = {name: tied[key] for name, key in keys.items() if key in tied} | found
    return {name: value for name, value in entries.items() if name not in paired} | found


def _tensors(state: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}
