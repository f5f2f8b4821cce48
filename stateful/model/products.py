"""Recognize the calls of torch that multiply inputs by a weight, whichever module makes them."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ...pure import Axes, convolution_inputs
from ...pure.one_shot.statistics import transposed_convolution_image
from ...pure.torch_private import grouped_mm
from ..layers.read_only import READS_NO_VALUES
from .info import ParameterInfo

_PATCH_ENTRIES = 1 << 24  # about so many of a convolution's are in memory at once, or those of one image
_CASTS = {Tensor.to, Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.double, Tensor.type_as, Tensor.contiguous}
_TRANSPOSES = {Tensor.t, torch.t, Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]
_STACK_IN_OUT = Axes(stack=0, inputs=1, outputs=2)


@dataclass
class Product:
    """One multiplication by a weight, or by one *part* of it: an expert of a stack, or one projection of three.

    Its inputs and outputs have the shape ``(..., features)``, and the same samples in the same order.
    """

    weight: Any  # the tensor that the call takes for a weight
    axes: Axes  # along which it does
    source: Tensor | None  # the argument that it multiplies, if there is one
    inputs: Callable[[], Iterable[Tensor]]  # gives them in pieces
    outputs: Callable[[Tensor], Tensor]  # reads them from the call's first result, or from that result's gradient
    groups: int = 1
    part: int = 0
    parts: int = 1
    is_inside: bool = False  # whether the call does not return the outputs, so that they are computed anew
    positions: Tensor | None = None  # has a row for each use of the weight, where the outputs do not show those
    bias: Any = None  # what the call adds to the outputs
    info: ParameterInfo = field(init=False)

    def uses(self, result: Tensor) -> float:
        """How often the call has multiplied by each entry of the whole weight, on average."""
        rows = self.outputs(result) if self.positions is None else self.positions
        return rows.shape[:-1].numel() / self.parts


class _Known(NamedTuple):
    """What a tensor is of a weight."""

    info: ParameterInfo
    axes: Axes
    expert: int | None = None


class ProductFinder(TorchFunctionMode):
    """Within this mode, :meth:`on_call` gets the products with some weights, or their casts, transposes and experts."""

    def __init__(self, infos: Iterable[ParameterInfo]) -> None:
        super().__init__()
        self._known = WeakTensorKeyDictionary({info.param: _Known(info, info.axes) for info in infos})

    def on_call(self, func: Callable[..., Any], args: Any, kwargs: Any, products: list[Product]) -> Any:
        """Make a call of torch that reads the values of its arguments. Most calls have no ``products``."""
        raise NotImplementedError

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in READS_NO_VALUES:
            return func(*args, **kwargs)
        result = self.on_call(func, args, kwargs, self._products(func, args, kwargs))
        if args and isinstance(args[0], Tensor) and args[0] in self._known:
            known = _derived(self._known[args[0]], func, args)
            if known is not None:
                self._known[result] = known
        return result

    def _products(self, func: Callable[..., Any], args: Any, kwargs: Any) -> list[Product]:
        if func not in _PRODUCTS:
            return []
        products = []
        for product in _PRODUCTS[func](*args, **kwargs):
            known = self._known.get(product.weight) if isinstance(product.weight, Tensor) else None
            if known is not None and known.axes == product.axes:
                product.info = known.info
                if known.expert is not None:
                    product.part, product.parts = known.expert, known.info.shape[0]
                products.append(product)
        return products


def first_result(result: Any) -> Tensor:
    """What a product's ``outputs`` takes. Attention also returns its weights."""
    return result[0] if isinstance(result, tuple) else result


def _derived(known: _Known, func: Callable[..., Any], args: Any) -> _Known | None:
    """What the result of a call is of the weight that its first argument stands for."""
    weight, axes = args[0], known.axes
    if func in _CASTS:
        return known
    swaps_the_last_two = func in (Tensor.transpose, torch.transpose) and len(args) == 3
    swaps_the_last_two = swaps_the_last_two and {dim % weight.dim() - weight.dim() for dim in args[1:]} == {-2, -1}
    if func in _TRANSPOSES or swaps_the_last_two:
        return known._replace(axes=replace(axes, outputs=axes.inputs, inputs=axes.outputs))
    if func is Tensor.__getitem__ and axes.stack == 0 and weight.dim() == 3:
        index = args[1]
        if type(index) is int or (isinstance(index, Tensor) and not index.dim() and index.dtype != torch.bool):
            return _Known(known.info, Axes() if axes.outputs == 1 else Axes(1, 0), int(index) % len(weight))
    return None


def _rows(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.cat([part.reshape(-1, part.shape[-1]) for part in tensor.unbind()])
    return tensor


def _linear(input: Tensor, weight: Any, bias: Any = None, **_: Any) -> Iterator[Product]:
    yield Product(weight, Axes(), input, lambda: [_rows(input)], _rows, bias=bias)


def _matmul(input: Tensor, other: Any = None, *_: Any, mat2: Any = None, **__: Any) -> Iterator[Product]:
    weight = mat2 if other is None else other
    if not isinstance(weight, Tensor):
        return
    if weight.dim() == 2:
        yield Product(weight, Axes(1, 0), input, lambda: [_rows(input)], _rows)
    elif weight.dim() == input.dim() == 3 and len(weight) == len(input):
        yield from _experts(input, weight, range(len(weight)))


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *_: Any, **scales: Any) -> Iterator[Product]:
    for product in _matmul(mat1, mat2):
        product.bias = None if scales else input
        yield product


def _grouped_mm(input: Tensor, weight: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> Iterator[Product]:
    """The rows of ``input`` are sorted by expert, and ``offs`` says where those of each end."""
    if offs is not None and (input.dim(), weight.dim()) == (2, 3):
        yield from _experts(input, weight, [slice(*ends) for ends in pairwise([0, *offs.tolist()])])


def _experts(input: Tensor, weight: Tensor, places: Iterable[int | slice]) -> Iterator[Product]:
    """One product for each expert of a stack. ``places`` index its samples in the input and in the result."""

    def of_expert(expert: int, place: int | slice) -> Product:
        inputs, outputs = (lambda: [input[place]]), (lambda result: result[place])
        return Product(weight, _STACK_IN_OUT, input, inputs, outputs, part=expert, parts=len(weight))

    return (of_expert(expert, place) for expert, place in enumerate(places))


def _patches(images: Tensor, kernel: torch.Size, window: Any) -> Iterator[Tensor]:
    """The patches that a convolution sees. ``window`` is its stride, padding and dilation."""
    if images.dim() == len(kernel) + 1:
        images = images[None]
    images_at_once = max(_PATCH_ENTRIES // (images.shape[1:].numel() * kernel.numel()), 1)
    for part in images.split(images_at_once):
        yield convolution_inputs(part, kernel, *window)


def _channels_last(kernel: torch.Size, images: Tensor) -> Tensor:
    return images.movedim(-len(kernel) - 1, -1)


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Iterator[Product]:
    kernel = weight.shape[2:]
    inputs = partial(_patches, input, kernel, (stride, padding, dilation))
    yield Product(weight, Axes(groups=groups), input, inputs, partial(_channels_last, kernel), groups, bias=bias)


def _transposed_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Iterator[Product]:
    kernel = weight.shape[2:]

    def inputs() -> Iterator[Tensor]:
        mirrored = transposed_convolution_image(input, kernel, stride, padding, output_padding, dilation)
        return _patches(mirrored, kernel, (1, 0, dilation))

    def outputs(images: Tensor) -> Tensor:
        return _channels_last(kernel, images.flip(list(range(-len(kernel), 0))))

    positions = _channels_last(kernel, input)
    yield Product(weight, Axes(1, 0, groups=groups), input, inputs, outputs, groups, positions=positions, bias=bias)


def _attention(*args: Any, **kwargs: Any) -> Iterator[Product]:
    """``nn.MultiheadAttention`` makes all four of its products in one call, whose tensors have the positions first."""
    given = inspect.signature(functional.multi_head_attention_forward).bind(*args, **kwargs).arguments
    joined, output_weight = given["in_proj_weight"], given["out_proj_weight"]

    def batch_first(tensor: Tensor) -> Tensor:
        return tensor.movedim(0, -2)

    def projection(source: Tensor, weight: Any, part: int, parts: int) -> Product:
        def outputs(_: Tensor) -> Tensor:
            return functional.linear(batch_first(source), weight.chunk(parts)[part])

        def inputs() -> list[Tensor]:
            return [batch_first(source)]

        return Product(weight, Axes(), source, inputs, outputs, 1, part, parts, is_inside=True, positions=source)

    def heads() -> Iterator[Tensor]:
        identity = torch.diag(output_weight.new_ones(output_weight.shape[1]))
        unprojected: dict[str, Any] = {**given, "out_proj_weight": identity, "out_proj_bias": None}
        yield batch_first(functional.multi_head_attention_forward(**unprojected)[0])

    for part, name in enumerate(("query", "key", "value")):
        yield projection(given[name], joined, part, 3)
        yield projection(given[name], given.get(f"{name[0]}_proj_weight"), 0, 1)
    yield Product(output_weight, Axes(), None, heads, batch_first)


def _batch_norm(input: Tensor, running_mean: Any, *_: Any, **__: Any) -> Iterator[Product]:
    """A batch norm counts as a product with its running mean, for whoever asks about that buffer."""
    yield Product(running_mean, Axes(), input, lambda: [input.movedim(1, -1)], lambda result: result.movedim(1, -1))


_PRODUCTS: dict[Any, Any] = {
    functional.linear: _linear,
    functional.multi_head_attention_forward: _attention,
    functional.batch_norm: _batch_norm,
    grouped_mm: _grouped_mm,
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], _matmul),
    **dict.fromkeys([torch.mm, Tensor.mm, torch.bmm, Tensor.bmm], _matmul),
    **dict.fromkeys([torch.addmm, Tensor.addmm], _addmm),
    **dict.fromkeys([functional.conv1d, functional.conv2d, functional.conv3d], _convolution),
    **dict.fromkeys([torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d], _transposed_convolution),
}
