"""Find the weights and the masks among all that a training script has saved."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .stored import StoredTensor

Keys = tuple[Any, ...]
"""The keys that lead from the top of a file to one value."""

_MODEL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "module", "net")
_OTHER_ENTRIES = ("_extra_state", "_packed_params", "_packed_params.dtype")  # of a state_dict, that are no tensors
_MAX_DEPTH = 8


def value_at(tree: Any, keys: Keys) -> Any:
    for key in keys:
        tree = tree[key]
    return tree


def find_weights(node: Any, keys: Keys, seen: set[int]) -> dict[str, Keys]:
    """Where each entry of the model's ``state_dict`` is, by name, under the ``node`` at ``keys``.

    A usual key, such as ``"state_dict"``, wins. Otherwise each dict that holds a matrix is taken for a model, and
    several models get their keys as prefixes.
    """
    if not isinstance(node, dict) or "param_groups" in node or id(node) in seen or len(keys) > _MAX_DEPTH:
        return {}
    seen.add(id(node))
    for key in _MODEL_KEYS:
        if found := find_weights(node.get(key), (*keys, key), seen):
            return found
    own: dict[str, Keys] = {}
    models: dict[str, dict[str, Keys]] = {}
    for key, value in node.items():
        if not isinstance(key, str):
            continue
        if isinstance(value, Tensor | StoredTensor) or key.endswith(_OTHER_ENTRIES):
            own[key] = (*keys, key)
        elif not key.lower().startswith("optim"):
            found = find_weights(value, (*keys, key), seen)
            if any(_is_matrix(value_at(node, place[len(keys) :])) for place in found.values()):
                models[key] = found
    if models and not any(_is_matrix(node[key]) for key in own):
        own = {}  # such as a loss, or the state of a random generator
    if len(models) == 1 and not own:
        return models.popitem()[1]
    return own | {f"{key}.{name}": place for key, found in models.items() for name, place in found.items()}


def find_sparsity(node: Any, keys: Keys, seen: set[int]) -> Iterator[Keys]:
    """Where the sparsity state of each of our optimizers is, under the ``node`` at ``keys``."""
    if not isinstance(node, dict | list) or id(node) in seen or len(keys) > _MAX_DEPTH:
        return
    seen.add(id(node))
    if isinstance(node, list):
        node = dict(enumerate(node))
    if keys[-1:] == ("sparsity",) and "version" in node and ("masks" in node or "positions" in node):
        yield keys
        return
    for key, value in node.items():
        yield from find_sparsity(value, (*keys, key), seen)


def _is_matrix(value: Any) -> bool:
    return isinstance(value, Tensor | StoredTensor) and len(value.shape) > 1
