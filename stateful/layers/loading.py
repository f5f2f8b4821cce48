"""Let a layer load what it saved in its other form: a masked layer a sparse layer's entries, and the reverse."""

from typing import Any

from torch import Tensor, nn

from ...pure.masks.positions import is_kept, padded
from ..host import registry
from ..host.hooks import add_load_hook
from .sparse_entries import PARTS, with_dense_weights


def covering_positions(nonzero: Tensor, values: Tensor, positions: Tensor) -> Tensor:
    """Where the sparse layer with ``values`` at ``positions`` keeps a dense weight that is not zero at ``nonzero``.

    A weight that was just grown is kept, but zero, so only the optimizer's state knows its place. If that is loaded
    later, it moves the zeros that stand in until then.
    """
    loaded = registry.owner_of("loaded positions", values)
    if loaded is not None and is_kept(nonzero, loaded).all():
        return loaded
    return padded(nonzero, positions)


def accept_sparse_entries(module: nn.Module | None, param: Tensor) -> None:
    """If ``param`` is the weight of ``module``, let it load a ``state_dict`` in which it is a sparse layer."""
    if module is not None and param.dim() > 1 and _own_weight(module) is param:
        add_load_hook(module, _make_dense)


def _own_weight(module: nn.Module) -> Tensor | None:
    return dict(module.named_parameters(recurse=False)).get("weight")


def _make_dense(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Replace a sparse layer's entries by a weight. ``save_pretrained`` may have written one, and no ``values``."""
    if f"{prefix}row_starts" not in state_dict or f"{prefix}columns" not in state_dict:
        return
    weight = _own_weight(module)
    if weight is not None and not hasattr(module, "row_starts"):
        names = [prefix + part for part in (*PARTS, "weight") if prefix + part in state_dict]
        entries = {name: state_dict.pop(name) for name in names}
        state_dict.update(with_dense_weights(entries, {prefix: weight.shape}))
