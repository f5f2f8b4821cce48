"""What the solvers need to know of a layer's inputs."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from .precision import without_autocast
from .problem import diagonal_of, identity_like

Sizes: TypeAlias = int | Sequence[int]

_FEWEST_SAMPLES = 64


def input_statistics(inputs: Tensor, groups: int = 1, diagonal: bool = False) -> Tensor:
    """Compute ``H = XᵀX`` over a layer's inputs ``X``, which is all that the one-shot solvers need to know of them.

    For several batches, add up their statistics.

    Args:
        inputs: The layer's inputs, ``(..., features)``. For a convolution, pass the result of
            :func:`~regrow.pure.convolution_inputs`.
        groups: The number of equal parts of the features that are each read by their own outputs, as in a grouped
            convolution.
        diagonal: Return only the diagonal, as one row. That is enough for :func:`~regrow.pure.prune_wanda`.

    Returns:
        ``(n, n)`` for ``n`` features in a group, or ``(1, n)`` for the diagonal, in float32 or wider, also under
        autocast. With several groups, a first dimension indexes them.

    Example:
        >>> from regrow.pure import input_statistics
        >>> input_statistics(torch.tensor([[1.0, 2.0], [0.0, 1.0]])).tolist()
        [[1.0, 2.0], [2.0, 5.0]]
    """
    rows = grouped_rows(inputs, groups)
    with without_autocast(rows.device):
        return rows.square().sum(-2, keepdim=True) if diagonal else rows.mT @ rows


def grouped_rows(inputs: Tensor, groups: int) -> Tensor:
    """``inputs`` in float32 or wider, as ``(groups, samples, features of a group)``. One group has no dimension."""
    if groups < 1 or not inputs.dim() or inputs.shape[-1] % groups:
        raise ValueError(f"The features of inputs of shape {tuple(inputs.shape)} do not divide into {groups} groups.")
    rows = inputs.detach().to(torch.promote_types(inputs.dtype, torch.float32))
    return rows.reshape(inputs.shape[:-1].numel(), groups, inputs.shape[-1] // groups).transpose(0, 1).squeeze(0)


def samples_needed(features: int) -> int:
    """With fewer samples, the solvers can do worse than magnitude, in narrow and in wide layers alike."""
    return min(features, _FEWEST_SAMPLES)


def topped_up(statistics: Tensor, samples: Tensor) -> Tensor:
    """The statistics of a stack of experts, with uncorrelated inputs for the samples that each one lacks.

    An expert that no token has reached is thus pruned by magnitude.
    """
    is_diagonal = statistics.shape[-2] == 1
    lacking = (samples_needed(statistics.shape[-1]) - samples).clamp(min=0)[:, None, None]
    if not lacking.any():
        return statistics
    mean_square = diagonal_of(statistics).mean(-1, keepdim=True) / samples[:, None, None].clamp(min=1)
    added = lacking * torch.where(mean_square > 0, mean_square, 1)
    return statistics + (added if is_diagonal else added * identity_like(statistics))


def convolution_inputs(
    inputs: Tensor, kernel_size: Sequence[int], stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1
) -> Tensor:
    """Cut a convolution's input into the patches that it multiplies by its flattened weight.

    This works in any number of dimensions, with ``stride``, ``padding`` and ``dilation`` as in ``conv2d``. Pass the
    result to :func:`~regrow.pure.input_statistics`.

    Args:
        inputs: The convolution's input, ``(batch, channels, *size)``. The batch dimension may be left out.
        kernel_size: The kernel's size in each dimension.

    Returns:
        The patches, ``(batch, *output size, channels * prod(kernel_size))``.

    Example:
        >>> from regrow.pure import convolution_inputs
        >>> convolution_inputs(torch.tensor([[1.0, 2.0, 3.0]]), [2]).tolist()
        [[1.0, 2.0], [2.0, 3.0]]
    """
    dims = len(kernel_size)
    spans = [gap * (size - 1) + 1 for size, gap in zip(kernel_size, _each(dilation, dims), strict=True)]
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f"padding is {padding!r}, but must be 'same', 'valid', or numbers.")
        sides = [((span - 1) // 2, span // 2) if padding == "same" else (0, 0) for span in spans]
    else:
        sides = [(width, width) for width in _each(padding, dims)]
    patches = functional.pad(inputs, [width for pair in reversed(sides) for width in pair])
    channels = inputs.dim() - dims - 1
    for dim, (span, step, gap) in enumerate(zip(spans, _each(stride, dims), _each(dilation, dims), strict=True)):
        patches = patches.unfold(channels + 1 + dim, span, step)[..., ::gap]
    return patches.movedim(channels, channels + dims).flatten(channels + dims)


def transposed_convolution_image(
    inputs: Tensor, kernel_size: Sequence[int], stride: Sizes, padding: Sizes, output_padding: Sizes, dilation: Sizes
) -> Tensor:
    """The image whose patches a transposed convolution multiplies by: spread by the stride, padded, and mirrored."""
    dims = len(kernel_size)
    settings = zip(kernel_size, *[_each(one, dims) for one in (stride, padding, output_padding, dilation)], strict=True)
    for dim, (size, step, cut, extra, gap) in enumerate(settings, inputs.dim() - dims):
        spread = functional.pad(inputs.movedim(dim, -1)[..., None], [0, step - 1]).flatten(-2)
        margin = gap * (size - 1) - cut
        inputs = functional.pad(spread, [margin, margin + extra - (step - 1)]).flip(-1).movedim(-1, dim)
    return inputs


def _each(value: Sizes, dims: int) -> list[int]:
    return [value] * dims if isinstance(value, int) else list(value) * (dims // len(value))
