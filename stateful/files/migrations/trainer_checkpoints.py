"""Read the trainer checkpoints of versions 1 and 2, and the configs that earlier releases saved with a run."""

from typing import Any

from ...layers.sparse_entries import read_sparse, sparse_prefixes

LATER_CONFIG_KEYS = ("precision", "accumulate", "callbacks")
"""The keys of ``regrow train`` that the saved config of an earlier release may lack."""


def upgrade_checkpoint(contents: dict[str, Any]) -> dict[str, Any]:
    """Up to version 2, ``sparse_layers`` held the converted layers a second time, as their own entries."""
    upgraded = {"kept_zeros": {}, **contents}
    entries = upgraded.pop("sparse_layers", {})
    if not isinstance(entries, dict) or not all(isinstance(name, str) for name in entries):
        raise ValueError("its 'sparse_layers' is damaged.")
    for prefix in sparse_prefixes(entries):
        shape = getattr(contents["model"].get(f"{prefix}weight"), "shape", None)
        kept = read_sparse(entries, prefix, shape)
        upgraded["kept_zeros"][prefix] = kept.positions[kept.values == 0]
    return upgraded
