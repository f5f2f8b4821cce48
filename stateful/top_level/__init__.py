"""Sparsity for PyTorch: the everyday names of ``regrow.stateful`` and ``regrow.pure``."""

# This folder is installed as the package ``regrow``, with the checkout's pure/ and stateful/ inside it.

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.4.0"

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "CompressionError",
    "Lion",
    "Muon",
    "SparseConv2d",
    "SparseLinear",
    "SparsityConfig",
    "SparsityWarning",
    "SparsityWrapperOptimizer",
    "adopt_pruned",
    "compress",
    "compression_curve",
    "dense_state_dict",
    "freeze",
    "load_adapter",
    "load_compact",
    "load_frozen",
    "load_shrunk",
    "prune",
    "recover",
    "save_compact",
    "sensitivity",
    "shrink",
    "sparsify",
    "to_dense_layers",
    "to_sparse_layers",
]

if TYPE_CHECKING:
    from regrow import pure as pure
    from regrow import stateful as stateful
    from regrow.pure import SparsityConfig, SparsityWarning
    from regrow.stateful import (
        SGD,
        Adam,
        AdamW,
        CompressionError,
        Lion,
        Muon,
        SparseConv2d,
        SparseLinear,
        SparsityWrapperOptimizer,
        adopt_pruned,
        compress,
        compression_curve,
        dense_state_dict,
        freeze,
        load_adapter,
        load_compact,
        load_frozen,
        load_shrunk,
        prune,
        recover,
        save_compact,
        sensitivity,
        shrink,
        sparsify,
        to_dense_layers,
        to_sparse_layers,
    )
else:  # A type checker that saw __getattr__ would accept any misspelled name.
    _PACKAGES = ("pure", "stateful")
    _FROM_PURE = ("SparsityConfig", "SparsityWarning")

    def __getattr__(name: str) -> object:
        """Import a name when it is first used, so that ``import regrow.pure`` does not load ``regrow.stateful``."""
        if name in _PACKAGES:
            return import_module(f"regrow.{name}")
        if name in _FROM_PURE:
            return getattr(import_module("regrow.pure"), name)
        if name in __all__:
            return getattr(import_module("regrow.stateful"), name)
        raise AttributeError(f"module 'regrow' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, *_PACKAGES, "__version__"]
