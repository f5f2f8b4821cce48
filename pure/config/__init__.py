"""The settings of a sparse run: how they are spelled, and which of them go together."""

from .parsed import ParsedConfig
from .sparsity_config import SparsityConfig, parsed_of
from .spellings import ConfigLike, as_configs, shared_setting

__all__ = ["ConfigLike", "ParsedConfig", "SparsityConfig", "as_configs", "parsed_of", "shared_setting"]
