"""Run a frozen layer with the kernel that suits its inputs."""

import importlib
from collections.abc import Callable
from functools import partial

from torch import Tensor

from ..choice import uses_compiled
from ..window import Window
from .definition import frozen_product
from .forms import most_few_rows
from .packing import Packed


def few_rows_limit(packed: Packed) -> float:
    """:func:`~.forms.most_few_rows`, with the instructions that the kernels are compiled for."""
    if not uses_compiled():
        return 0
    processor = importlib.import_module("..compiled.frozen.processor", __package__)
    return most_few_rows(packed, processor.HAS_AVX512, processor.HAS_AMX)


def prepared(packed: Packed, window: Window, for_few_rows: bool) -> Callable[[Tensor], Tensor]:
    """:func:`~.definition.frozen_product` as a function of ``x``, which must not be empty. Making it takes time."""
    if not uses_compiled():
        return partial(frozen_product, packed=packed, window=window)
    layers = importlib.import_module("..compiled.frozen.layers", __package__)
    return layers.for_few_rows(packed) if for_few_rows else layers.for_many_rows(packed, window)
