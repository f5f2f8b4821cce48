"""Recognize the calls of torch that multiply inputs by a weight, whichever module makes them."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ...pure import Axes, convolution_inputs
from ...pure.one_shot.statistics import transposed_convolution_image
from ..layers.read_only import READS_NO_VALUES
from .info import ParameterInfo

Summary: TypeAlias = Callable[[Tensor, int], tuple[Tensor, int]]
"""From inputs of shape ``(..., features)`` and the number of groups, to a sum over the samples and their number."""
Measure: TypeAlias = Callable[[Summary], tuple[Tensor, int]]
"""Applies a summary to the inputs of a product."""
Uses: TypeAlias = Callable[[Any], float]
"""From the result of a product, to how often it has multiplied by each entry of its weight."""

_PATCH_ENTRIES = 1 << 24  # about so many of a convolution's are in memory at once, or those of one image
_CASTS = {Tensor.to, Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.double, Tensor.type_as, Tensor.contiguous}
_TRANSPOSES = {Tensor.t, torch.t, Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]


class Product(NamedTuple):
    """One multiplication by a weight."""

    info: ParameterInfo
    measure: Measure
    uses: Uses


class _Factor(NamedTuple):
    """A tensor that a call takes for a weight, and the axes along which it does."""

    tensor: Any
    axes: Axes
    measure: Measure
    uses: Uses


class ProductFinder(TorchFunctionMode):
    """Within this mode, :meth:`on_call` gets the products with some weights, or with their casts and transposes."""

    def __init__(self, infos: Iterable[ParameterInfo]) -> None:
        super().__init__()
        self._known = WeakTensorKeyDictionary({info.param: (info, False) for info in infos})  # True: it is transposed

    def on_call(self, func: Callable[..., Any], args: Any, kwargs: Any, products: list[Product]) -> Any:
        """Make a call of torch that reads the values of its arguments. Most calls have no ``products``."""
        raise NotImplementedError

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in READS_NO_VALUES:
            return func(*args, **kwargs)
        result = self.on_call(func, args, kwargs, self._products(func, args, kwargs))
        if (func in _CASTS or func in _TRANSPOSES) and args and args[0] in self._known:
            info, transposed = self._known[args[0]]
            self._known[result] = info, transposed != (func in _TRANSPOSES)
        return result

    def _products(self, func: Callable[..., Any], args: Any, kwargs: Any) -> list[Product]:
        if func not in _FACTORS:
            return []
        products = []
        for tensor, axes, measure, uses in _FACTORS[func](*args, **kwargs):
            if isinstance(tensor, Tensor) and tensor in self._known:
                info, transposed = self._known[tensor]
                stored_axes = Axes(axes.inputs, axes.outputs) if transposed else axes
                if info.axes == stored_axes:
                    products.append(Product(info, measure, uses))
        return products


def _of_rows(rows: Tensor, summary: Summary) -> tuple[Tensor, int]:
    if rows.is_nested:
        rows = torch.cat([part.reshape(-1, part.shape[-1]) for part in rows.unbind()])
    return summary(rows, 1)


def _positions(tensor: Tensor, features: int) -> float:
    return tensor.numel() / max(features, 1)


def _linear(input: Tensor, weight: Any, *_: Any, **__: Any) -> Iterator[_Factor]:
    yield _Factor(weight, Axes(), partial(_of_rows, input), lambda _: _positions(input, weight.shape[-1]))


def _matmul(input: Tensor, other: Any = None, *_: Any, mat2: Any = None, **__: Any) -> Iterator[_Factor]:
    weight = mat2 if other is None else other
    if isinstance(weight, Tensor) and weight.dim() == 2:
        yield _Factor(weight, Axes(1, 0), partial(_of_rows, input), lambda _: _positions(input, len(weight)))


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *_: Any, **__: Any) -> Iterator[_Factor]:
    return _matmul(mat1, mat2)


def _of_patches(images: Tensor, kernel: torch.Size, window: Any, groups: int, summary: Summary) -> tuple[Tensor, int]:
    """The summary of the patches that a convolution sees. ``window`` is its stride, padding and dilation."""
    if images.dim() == len(kernel) + 1:
        images = images[None]
    images_at_once = max(_PATCH_ENTRIES // (images.shape[1:].numel() * kernel.numel()), 1)
    total: Any = 0
    samples = 0
    for part in images.split(images_at_once):
        statistics, count = summary(convolution_inputs(part, kernel, *window), groups)
        total = total + statistics
        samples += count
    return total, samples


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Iterator[_Factor]:
    measure = partial(_of_patches, input, weight.shape[2:], (stride, padding, dilation), groups)
    yield _Factor(weight, Axes(groups=groups), measure, partial(_positions, features=len(weight)))


def _transposed_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Iterator[_Factor]:
    def measure(summary: Summary) -> tuple[Tensor, int]:
        spread = transposed_convolution_image(input, weight.shape[2:], stride, padding, output_padding, dilation)
        return _of_patches(spread, weight.shape[2:], (1, 0, dilation), groups, summary)

    yield _Factor(weight, Axes(1, 0, groups=groups), measure, lambda _: _positions(input, len(weight)))


def _attention(*args: Any, **kwargs: Any) -> Iterator[_Factor]:
    """``nn.MultiheadAttention`` makes all four of its products in one call."""
    given = inspect.signature(functional.multi_head_attention_forward).bind(*args, **kwargs).arguments
    inputs = [given[key] for key in ("query", "key", "value")]
    positions = [rows.shape[:-1].numel() for rows in inputs]
    output_weight = given["out_proj_weight"]

    def of_all_three(summary: Summary) -> tuple[Tensor, int]:
        statistics, samples = zip(*(_of_rows(rows, summary) for rows in inputs), strict=True)
        return torch.stack(statistics), min(samples)

    def of_heads(summary: Summary) -> tuple[Tensor, int]:
        identity = torch.diag(output_weight.new_ones(output_weight.shape[1]))
        unprojected: dict[str, Any] = {**given, "out_proj_weight": identity, "out_proj_bias": None}
        if inputs[0].dtype != output_weight.dtype:  # under autocast, which is off while statistics are taken
            unprojected |= {key: given[key].to(output_weight.dtype) for key in ("query", "key", "value")}
        return _of_rows(functional.multi_head_attention_forward(**unprojected)[0], summary)

    yield _Factor(given["in_proj_weight"], Axes(), of_all_three, lambda _: sum(positions) / 3)
    for letter, rows in zip("qkv", inputs, strict=True):
        yield from _linear(rows, given.get(f"{letter}_proj_weight"))
    yield _Factor(output_weight, Axes(), of_heads, lambda _: positions[0])


_FACTORS: dict[Any, Any] = {
    functional.linear: _linear,
    functional.multi_head_attention_forward: _attention,
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm], _matmul),
    **dict.fromkeys([torch.addmm, Tensor.addmm], _addmm),
    **dict.fromkeys([functional.conv1d, functional.conv2d, functional.conv3d], _convolution),
    **dict.fromkeys([torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d], _transposed_convolution),
}
