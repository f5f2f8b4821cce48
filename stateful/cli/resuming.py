"""Rebuild a run that began with ``weights`` from its checkpoint, since that file may be gone or have changed.

The starting weights can decide how many weights each layer keeps, and so which layers become sparse layers. The
checkpoint's weights and masks lead to the same layers. The trainer then loads the checkpoint over them.
"""

from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor, nn

from ..layers.replacing import to_dense_layers
from ..layers.saving import sparse_layers
from ..layers.sparse_entries import sparse_prefixes
from ..model.catalog import describe
from ..training.saved_weights import fit_checkpoint
from .config import read_run_checkpoint


@torch.no_grad()
def start_from_checkpoint(model: nn.Module, path: Path) -> Collection[str] | None:
    """Load a sparse run's weights. If it converted layers, return the prefixes of those that are sparse layers."""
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
