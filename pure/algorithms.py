"""What GMP, SET and RigL score. An algorithm is only its scores; ``plan`` does the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from .masks.noise import noise
from .scalars import Step


class ScoreInput:
    """What a score may look at: one layer's ``weight``, its dense ``grad``, and ``noise()``."""

    def __init__(
        self,
        weight: Tensor,
        grad: Tensor | None = None,
        seed: Step = 0,
        step: Step = 0,
        name: str = "",
        start: int = 0,
    ) -> None:
        """``start`` is the flat index of the first entry, where ``weight`` is only some rows of the layer."""
        self.weight, self.name, self.step = weight, name, step
        self._grad, self._seed, self._start = grad, seed, start

    @property
    def grad(self) -> Tensor:
        """The gradient of every weight, pruned or not."""
        if self._grad is None:
            raise ValueError(
                f"The score reads the gradient of {self.name or 'the weight'!r}, but there is none: "
                "compute one first, with backward() or torch.func.grad."
            )
        return self._grad

    def noise(self) -> Tensor:
        """Random int32 scores from 0 up, which depend on the seed, the step, the name and the position alone."""
        return noise(self.weight, self._seed, self.step, self.name, self._start)


Score: TypeAlias = Callable[[ScoreInput], Tensor]


def magnitude_score(layer: ScoreInput) -> Tensor:
    """The size of each weight."""
    return layer.weight.abs()


def gradient_score(layer: ScoreInput) -> Tensor:
    """The size of each weight's gradient."""
    return layer.grad.abs()


def random_score(layer: ScoreInput) -> Tensor:
    """A random number for each weight."""
    return layer.noise()


@dataclass(frozen=True)
class Algorithm:
    """A way to change masks.

    Attributes:
        drop: the score by which weights stay; the lowest go.
        grow: the score by which pruned weights come back. With ``None``, an update keeps the best by ``drop``.
        reads_grad: whether a score reads the gradient, which then has to stay dense on update steps.
    """

    drop: Score = magnitude_score
    grow: Score | None = None
    reads_grad: bool = True


GMP = Algorithm(magnitude_score, reads_grad=False)
SET = Algorithm(magnitude_score, random_score, reads_grad=False)
RIGL = Algorithm(magnitude_score, gradient_score)
