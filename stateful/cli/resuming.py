"""Rebuild a run that began with ``weights`` from its checkpoint, since that file may be gone or have changed.

The starting weights can decide how many weights each layer keeps, and so which layers become sparse layers. The
checkpoint's weights and masks lead to the same layers. The trainer then loads the checkpoint over them.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..files.checkpoint import read_checkpoint
from ..layers.base import SparseLayer
from ..layers.replacing import to_dense_layers
from ..layers.sparse_entries import sparse_prefixes
from ..model.catalog import describe, join
from ..training.saved_weights import fit_checkpoint
from .yaml_file import parse_yaml


@torch.no_grad()
def start_from_checkpoint(model: nn.Module, sparsity: Any, path: Path) -> tuple[Any, Collection[str] | None]:
    """Load the weights. Return the sparsity config for them, and the saved names if the run converted layers."""
    checkpoint = read_checkpoint(path)
    if sparsity is None:
        return None, ()
    model.load_state_dict(fit_checkpoint(model, checkpoint, path))
    state = checkpoint["optimizer"]["sparsity"]
    masks: Any = state.get("masks") if isinstance(state, dict) else None
    for info in describe(model) if isinstance(masks, dict) else ():
        if isinstance(mask := masks.get(info.name), Tensor) and mask.shape == info.param.shape:
            # A weight that was just grown is zero, and must not be taken for a pruned one.
            info.param.masked_fill_(mask.to(info.param.device, torch.bool) & (info.param == 0), 1)
    converted = parse_yaml(checkpoint["config"], str(path)).get("sparse_layers")
    return sparsity, {*sparse_prefixes(checkpoint["model"]), *checkpoint["kept_zeros"]} if converted else None


def keep_saved_layers(model: nn.Module, saved_names: Collection[str]) -> None:
    """Convert back each sparse layer that the run left masked, as it does one that became sparse enough only later."""
    for path, module in model.named_modules():
        if isinstance(module, SparseLayer) and join(path, "") not in saved_names:
            to_dense_layers(module)
