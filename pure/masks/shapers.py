"""Score shapers: ``shaper(score) -> (shaped, unshape)``, where the last dimension of ``shaped`` is one competition."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

Shaped: TypeAlias = tuple[Tensor, Callable[[Tensor], Tensor]]
Shaper: TypeAlias = Callable[[Tensor], Shaped]


def check_size(name: str, value: object) -> None:
    """Refuse a size that is not a positive ``int``."""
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
    """Says which scores compete with each other. Any callable of this form is a shaper."""

    @abstractmethod
    def __call__(self, score: Tensor) -> Shaped:
        """Return the score with one competition along its last dimension, and the function that undoes that."""


@dataclass(frozen=True)
class ScoreFlattener(ScoreShaper):
    """One competition of all scores."""

    def __call__(self, score: Tensor) -> Shaped:
        return score.reshape(score.numel()), lambda shaped: shaped.reshape(score.shape)


@dataclass(frozen=True)
class _GroupShaper(ScoreShaper):
    num_groups: int

    def __post_init__(self) -> None:
        check_size("num_groups", self.num_groups)


class OutputGroupScoreShaper(_GroupShaper):
    """``num_groups`` competitions, each a run of consecutive output rows."""

    def __call__(self, score: Tensor) -> Shaped:
        return in_groups(score, 0, self.num_groups)


class InputGroupScoreShaper(_GroupShaper):
    """``num_groups`` competitions, each a run of consecutive input columns."""

    def __call__(self, score: Tensor) -> Shaped:
        return in_groups(score, 1, self.num_groups)
