"""Whether a sparse layer trains faster than a dense one. A model decides, not a timing, so that runs choose alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .choice import uses_compiled


class Use(NamedTuple):
    """One call of a layer: the shapes ``(rows, features)``, or ``(images, channels, height, width)``."""

    input: tuple[int, ...]
    output: tuple[int, ...]


class Terms(NamedTuple):
    """What the time of a forward and backward pass is made of."""

    calls: float
    weights: float
    products: float  # one for each weight and each row, or each pixel of the output
    tiled_products: float  # as many if the rows or pixels are rounded up to a multiple of 64
    activations: float  # the entries of the input and the output
    unfolded: float  # for a convolution, the entries of all its windows


# Nanoseconds for one of each term, as tests/benchmarks/choices.py fits them. Dense is the fastest dense form.
_DENSE = Terms(3.1e5, 1.4, 0.1, 0, 3.1, 0.7)
_COMPILED = Terms(7.7e5, 16, 0.12, 0.037, 2.1, 0.29)
_PORTABLE = Terms(1.5e6, 0, 0.035, 0.27, 8.1, 26)
# By instructions for bfloat16, the time of a dense product in it beside float32.
_IN_BFLOAT16 = {"amx_bf16": 0.35, "avx512_bf16": 0.5, "bf16": 0.5}
_IN_EMULATED_BFLOAT16 = 4.0


def terms_of(size: int, weights: int, use: Use) -> Terms:
    """The terms of one call of a layer that has ``size`` weights, and computes ``weights`` of them."""
    outputs = max(use.output[1], 1)
    places = math.prod(use.output) // outputs
    unfolded = places * size / outputs if len(use.output) > 2 else 0
    activations = math.prod(use.input) + math.prod(use.output)
    return Terms(1, weights, weights * places, weights * 64 * math.ceil(places / 64), activations, unfolded)


def is_faster_than_dense(size: int, kept: int, uses: Sequence[Use], in_bfloat16: bool = False) -> bool:
    """Whether a layer that keeps ``kept`` of ``size`` weights gains over ``uses``, with the kernels that are in use."""

    def time(prices: Terms, weights: int) -> float:
        terms = (terms_of(size, weights, use) for use in uses)
        return sum(price * count for counts in terms for price, count in zip(prices, counts, strict=True))

    return time(_COMPILED if uses_compiled() else _PORTABLE, kept) < time(_dense_prices(in_bfloat16), size)


def _dense_prices(in_bfloat16: bool) -> Terms:
    """A sparse layer multiplies in float32 either way, so only the dense one's products depend on the dtype."""
    if not in_bfloat16:
        return _DENSE
    present = torch.cpu.get_capabilities()
    factor = next((time for name, time in _IN_BFLOAT16.items() if present.get(name)), _IN_EMULATED_BFLOAT16)
    return _DENSE._replace(products=factor * _DENSE.products)
