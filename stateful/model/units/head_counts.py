"""The numbers of heads that an attention module stores, worked out from the new shapes of its layers."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from torch import nn

from ..transformers.conventions import HEAD_COUNTS, HEAD_WIDTHS, KEY_VALUE_COUNTS, KEY_VALUE_WIDTHS, QUERIES_PER_KEY


class Resized(NamedTuple):
    """The sizes of a layer before and after it shrinks."""

    inputs: int
    outputs: int
    new_inputs: int
    new_outputs: int

    def share(self) -> Fraction:
        """The share of its outputs that it keeps."""
        return Fraction(self.new_outputs, self.outputs)


class LayerConfig:
    """The model's config, as one attention module sees it: with its own number of heads."""

    def __init__(self, config: Any, num_attention_heads: int) -> None:
        self.config: Any = config.config if isinstance(config, LayerConfig) else config
        self.num_attention_heads = num_attention_heads

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copy and pickle look for their methods before there is a config
            raise AttributeError(name)
        return getattr(self.config, name)


def stored(module: nn.Module, keys: Iterable[str]) -> dict[str, int]:
    """Those of ``keys`` under which ``module`` stores a positive number."""
    return {key: size for key in keys if type(size := vars(module).get(key)) is int and size > 0}


def head_attributes(module: nn.Module, layers: Sequence[Resized]) -> dict[str, Any]:
    """The attributes that change in ``module``, if it is an attention whose own ``layers`` lose heads."""
    if not layers or not stored(module, HEAD_COUNTS + KEY_VALUE_COUNTS + QUERIES_PER_KEY):
        return {}
    each = _queries_per_key(module)
    fused = _fused_shares(layers, each)
    queries, keys = fused or (layers[0].share(), layers[1 if each > 1 and len(layers) > 1 else 0].share())
    if queries == 1 or keys <= 0:
        return {}
    shares = {
        **dict.fromkeys(HEAD_COUNTS + HEAD_WIDTHS, queries),
        **dict.fromkeys(KEY_VALUE_COUNTS + KEY_VALUE_WIDTHS, keys),
        **dict.fromkeys(QUERIES_PER_KEY, queries / keys),
    }
    sizes = {key: size * shares[key] for key, size in stored(module, shares).items()}
    if any(size.denominator > 1 for key, size in sizes.items() if key not in HEAD_WIDTHS):
        return {}
    attributes: dict[str, Any] = {key: int(size) for key, size in sizes.items()}
    # To cut a fused projection, the code needs both counts. If it stores only one, it reads the other from the config.
    config: Any = vars(module).get("config")
    lacks_count = stored(module, KEY_VALUE_COUNTS) and not stored(module, HEAD_COUNTS)
    if fused and lacks_count and hasattr(config, "num_attention_heads"):
        attributes["config"] = LayerConfig(config, int(config.num_attention_heads * queries))
    return attributes


def _queries_per_key(module: nn.Module) -> int:
    queries, keys = (max(stored(module, names).values(), default=0) for names in (HEAD_COUNTS, KEY_VALUE_COUNTS))
    return max(stored(module, QUERIES_PER_KEY).values(), default=queries // keys if queries and keys else 1)


def _fused_shares(layers: Sequence[Resized], each: int) -> tuple[Fraction, Fraction] | None:
    """The shares of query heads and of key-value heads that remain, if one layer puts out all, and one reads them."""
    if len(layers) != 2:
        return None
    reader, fused = sorted(layers, key=lambda layer: layer.outputs)
    if fused.outputs * each != reader.inputs * (each + 2):
        return None
    keys = Fraction(fused.new_outputs - reader.new_inputs, fused.outputs - reader.inputs)
    return Fraction(reader.new_inputs, reader.inputs), keys
