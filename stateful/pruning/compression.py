"""``compress``: from a trained model and some unlabelled batches to a smaller model that meets a goal."""

from typing import Any

from torch import nn

from ...pure.config.sparsity_config import Filter
from ..host.warning import warn
from .compression_report import Compression, CompressionError
from .compressor import Settings, compressing
from .planning import Goal


def compress(
    model: nn.Module,
    batches: Any,
    *,
    speedup: float | None = None,
    multiply_adds: float | None = None,
    steps: int = 100,
    exclude: Filter | None = None,
    multiple_of: int | None = None,
    portable: bool = False,
    progress: bool = True,
) -> tuple[nn.Module, Compression]:
    """Make a smaller, faster copy of a trained model, from some batches of its inputs. It needs no labels.

    The channels, neurons, attention heads and whole blocks that the rest can best make up for are removed, and the
    layers that read them are refitted. Then :func:`~regrow.stateful.recover` trains the result briefly. That is an
    ordinary module of the model's class. See :doc:`/guides/compress`.

    Args:
        model: The model, whole and on one device. It is not changed.
        batches: At least two batches of inputs, as :func:`~regrow.stateful.prune` takes them, of the size that the
            model will run on. A fifth of them, and at most 8, are held out.
        speedup: The goal as a ratio of times, measured on the model's device with the present number of threads.
        multiply_adds: Or the goal as the share of the multiply-adds that is left.
        steps: The steps of recovery. 0 skips it.
        exclude: The weights that keep their outputs, and their blocks: a glob, a list of globs, or a function of a
            name and a tensor.
        multiple_of: Each layer keeps a multiple of this many channels, or all. By default it is 16, and less in layers
            of fewer than 128.
        portable: For a model of Transformers: remove only what its config can describe, so that ``from_pretrained``
            loads the result without regrow. Otherwise :func:`~regrow.stateful.load_shrunk` loads it.
        progress: Whether to show progress bars, if tqdm is installed.

    Returns:
        The smaller model, and a report to print.

    Raises:
        ValueError: Before the long work, if the goal cannot be reached or the batches are too few.
        CompressionError: If the result agrees with the model little better than chance. The error holds the result.

    Example:
        >>> from torch import nn
        >>> from regrow.stateful import compress
        >>> model = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2))
        >>> small, report = compress(model, torch.randn(512, 4).split(128), multiply_adds=0.5, steps=10, progress=False)
        >>> small[0].out_features, report.agreement > 0.9
        (32, True)

    References:
        Kurtic, Frantar and Alistarh, `ZipLM <https://arxiv.org/abs/2302.04089>`__, NeurIPS 2023, and van der Ouderaa et
        al., `The LLM Surgeon <https://arxiv.org/abs/2312.17244>`__, ICLR 2024.
    """
    goal = Goal.of(speedup, multiply_adds)
    settings = Settings(steps, exclude, multiple_of, portable, progress)
    with compressing(model, batches, goal, settings) as compressor:
        small, report, agreement = compressor.compressed(goal)
    if agreement.is_near_chance:
        raise CompressionError(small, report)
    if portable and not report.is_portable:
        warn("The model's config cannot describe the result, so from_pretrained will refuse it. Use load_shrunk.")
    return small, report
