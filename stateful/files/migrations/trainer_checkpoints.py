"""Read the trainer checkpoints of versions 1 and 2, and the configs that earlier releases saved with a run."""

from collections.abc import Callable
from typing import Any

LATER_CONFIG_KEYS = ("precision", "accumulate", "callbacks")
"""The keys of ``regrow train`` that the saved config of an earlier release may lack."""


def upgrade_checkpoint(contents: dict[str, Any], read_sparse: Callable[..., Any]) -> dict[str, Any]:
    """Up to version 2, ``sparse_layers`` held the converted layers a second time, as entries for ``read_sparse``."""
    upgraded = {"kept_zeros": {}, **contents}
    entries = upgraded.pop("sparse_layers", {})
    if not isinstance(entries, dict) or not all(isinstance(name, str) for name in entries):
        raise ValueError("its 'sparse_layers' is damaged.")
    for prefix in [name.removesuffix("values") for name in entries if name.endswith("values")]:
        if not {f"{prefix}row_starts", f"{prefix}columns"} <= entries.keys():
            raise ValueError(f"its 'sparse_layers' lacks the positions of {prefix + 'weight'!r}.")
        shape = getattr(contents["model"].get(f"{prefix}weight"), "shape", None)
        kept = read_sparse(entries, prefix, shape)
        upgraded["kept_zeros"][prefix] = kept.positions[kept.values == 0]
    return upgraded
