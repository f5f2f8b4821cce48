"""Score shapers: ``shaper(score) -> (shaped, unshape)``, where the last dimension of ``shaped`` is one competition."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

Shaped: TypeAlias = tuple[Tensor, Callable[[Tensor], Tensor]]
Shaper: TypeAlias = Callable[[Tensor], Shaped]


def check_size(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} is {value!r}, but must be a whole number of at least 1.")


def check_divides(score: Tensor, dim: int, size: int, parts: str) -> None:
    """Refuse a score whose outputs (``dim`` 0) or inputs (``dim`` 1) are not a multiple of ``size``."""
    if score.dim() <= dim or score.shape[dim] % size:
        side = "inputs" if dim else "outputs"
        raise ValueError(f"The {side} of shape {tuple(score.shape)} do not divide into {parts}.")


def in_groups(score: Tensor, dim: int, count: int) -> Shaped:
    """``count`` competitions, each a run of consecutive outputs (``dim`` 0) or inputs (``dim`` 1)."""
    check_divides(score, dim, count, f"{count} groups")
    moved = score.transpose(0, dim)
    groups = moved.reshape(count, score.numel() // count)
    return groups, lambda shaped: shaped.reshape(moved.shape).transpose(0, dim).contiguous()


class ScoreShaper(ABC):
    """The base class of score shapers, which tell the ``make_mask_*`` functions which scores to rank together.

    Calling ``shaper(score)`` returns ``(shaped, unshape)``. Each slice of ``shaped`` along its last dimension is a
    group that is ranked and counted separately, and ``unshape`` brings such a tensor back to the shape of ``score``.
    Any function of this form will do as a shaper.

    Example:
        Prune half of each row:

        >>> from regrow.pure import ScoreShaper, make_mask_topk_sparsity
        >>> class Rows(ScoreShaper):
        ...     def __call__(self, score):
        ...         return score, lambda shaped: shaped
        >>> make_mask_topk_sparsity(torch.tensor([[4.0, 3.0], [1.0, 2.0]]), 0.5, Rows()).int().tolist()
        [[1, 0], [0, 1]]
    """

    @abstractmethod
    def __call__(self, score: Tensor) -> Shaped:
        """Return ``score``, or a mask, with each group along its last dimension, and the function that undoes that."""


@dataclass(frozen=True)
class ScoreFlattener(ScoreShaper):
    """The default shaper: all scores of the tensor are ranked together. See :class:`~regrow.pure.ScoreShaper`."""

    def __call__(self, score: Tensor) -> Shaped:
        return score.reshape(score.numel()), lambda shaped: shaped.reshape(score.shape)


@dataclass(frozen=True)
class _GroupShaper(ScoreShaper):
    num_groups: int

    def __post_init__(self) -> None:
        check_size("num_groups", self.num_groups)


class OutputGroupScoreShaper(_GroupShaper):
    """Rank each of ``num_groups`` equal groups of consecutive rows (outputs) separately.

    See :class:`~regrow.pure.ScoreShaper`.
    """

    def __call__(self, score: Tensor) -> Shaped:
        return in_groups(score, 0, self.num_groups)


class InputGroupScoreShaper(_GroupShaper):
    """Rank each of ``num_groups`` equal groups of consecutive columns (inputs) separately.

    See :class:`~regrow.pure.ScoreShaper`.
    """

    def __call__(self, score: Tensor) -> Shaped:
        return in_groups(score, 1, self.num_groups)
