"""What a score may look at, and the scores that several algorithms share."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor

from ..lookup import Lookup
from ..masks.random.noise import noise
from ..scalars import Step


class ScoreInput:
    """The argument of a score function: one weight tensor, and what is known about it at this step.

    regrow makes these and passes them to your score. Make one yourself to try a score out.

    Args:
        weight: The weight tensor, which a score reads as ``layer.weight``.
        grad: Its dense gradient, if there is one.
        seed: The run's seed, for :meth:`noise`.
        step: The number of steps taken, read as ``layer.step``.
        name: The parameter's name, read as ``layer.name``.
        start: Where ``weight`` is only some rows of the parameter, the flat index of its first entry.
        mask: The present mask. By default every weight is kept.
        state: The tensors that the algorithm keeps for this weight, by name.
        moments: The optimizer's moments of this weight, by name.

    Example:
        >>> from regrow.pure import ScoreInput
        >>> def snip(layer):
        ...     return (layer.weight * layer.grad).abs()
        >>> snip(ScoreInput(torch.tensor([4.0, 1.0]), grad=torch.tensor([0.25, -2.0])))
        tensor([1., 2.])
    """

    def __init__(
        self,
        weight: Tensor,
        grad: Tensor | None = None,
        seed: Step = 0,
        step: Step = 0,
        name: str = "",
        start: int = 0,
        *,
        mask: Tensor | None = None,
        state: Mapping[str, Tensor] | None = None,
        moments: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.weight, self.name, self.step = weight, name, step
        self._grad, self._seed, self._start = grad, seed, start
        self._mask, self._state, self._moments = mask, state, moments

    @property
    def grad(self) -> Tensor:
        """The gradient of every weight, pruned or not. Reading it is a ``ValueError`` if there is none."""
        if self._grad is None:
            raise ValueError(
                f"The score reads the gradient of {self.name or 'the weight'!r}, but there is none: "
                "compute one first, with backward() or torch.func.grad."
            )
        return self._grad

    @property
    def mask(self) -> Tensor:
        """The mask before this update: true where a weight is kept."""
        return torch.ones_like(self.weight, dtype=torch.bool) if self._mask is None else self._mask

    @property
    def state(self) -> Mapping[str, Tensor]:
        """The tensors that the algorithm's ``state`` functions keep for this weight, by name."""
        state = {} if self._state is None else self._state
        return Lookup(state, what=f"The algorithm's state for {self.name or 'the weight'!r} has no")

    @property
    def moments(self) -> Mapping[str, Tensor]:
        """The optimizer's moments after the step, such as ``"exp_avg"``. A score has them only in a mask update."""
        moments = {} if self._moments is None else self._moments
        return Lookup(moments, what=f"At this step, the optimizer's moments of {self.name or 'the weight'!r} have no")

    def noise(self) -> Tensor:
        """Make a random non-negative int32 for each weight, without using torch's generator.

        The numbers depend only on the seed, the step, the parameter's name and each entry's position.
        """
        return noise(self.weight, self._seed, self.step, self.name, self._start)


Score: TypeAlias = Callable[[ScoreInput], Tensor]
S = TypeVar("S", bound=Score)


@dataclass(frozen=True)
class ScoreTraits:
    """What regrow may assume of a score. Put it above the score's function, as a decorator.

    A score works without it. With it, a large layer is scored a part at a time, and a sparse layer is updated without
    making its dense weight.

    Attributes:
        reads: All that one weight's score depends on: any of that weight's own ``"weight"``, ``"grad"`` and
            ``"noise"``. The tensors may then come in parts of any shape. With ``None`` the score may read anything.
        relative: Whether its scale differs from layer to layer. Whole units of several layers are then compared by
            their scores divided by their group's mean.

    Example:
        >>> from regrow.pure import ScoreTraits
        >>> @ScoreTraits(reads=("weight", "grad"))
        ... def snip(layer):
        ...     return (layer.weight * layer.grad).abs()
    """

    reads: tuple[Literal["weight", "grad", "noise"], ...] | None = None
    relative: bool = False

    def __post_init__(self) -> None:
        if self.reads is not None and not set(self.reads) <= {"weight", "grad", "noise"}:
            raise ValueError(f"reads is {self.reads!r}, but must be a tuple of 'weight', 'grad' and 'noise'.")

    def __call__(self, score: S) -> S:
        declared: Any = functools.wraps(score)(lambda layer: score(layer))
        declared.traits = self
        return declared


_UNDECLARED = ScoreTraits()


def traits_of(score: Score) -> ScoreTraits:
    return getattr(score, "traits", _UNDECLARED)


def reads_only(score: Score, *inputs: str) -> bool:
    """Whether each weight's score is known to depend on nothing but these ``inputs`` of that weight."""
    reads = traits_of(score).reads
    return reads is not None and set(reads) <= set(inputs)


def may_read_grad(score: Score) -> bool:
    return not reads_only(score, "weight", "noise")


def evaluate(function: Score, layer: ScoreInput, what: str = "The score") -> Tensor:
    """Return ``function(layer)``, if that is a tensor of the weight's shape."""
    result, shape = function(layer), layer.weight.shape
    if not isinstance(result, Tensor) or result.shape != shape:
        found = f"has shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"is {result!r}"
        raise ValueError(f"{what} of {layer.name!r} {found}, but must have shape {tuple(shape)}.")
    return result


@ScoreTraits(reads=("weight",), relative=True)
def magnitude_score(layer: ScoreInput) -> Tensor:
    """Score each weight of ``layer`` by its absolute value. See :class:`~regrow.pure.ScoreInput`."""
    return layer.weight.abs()


@ScoreTraits(reads=("grad",))
def gradient_score(layer: ScoreInput) -> Tensor:
    """Score each weight of ``layer`` by the absolute value of its gradient. See :class:`~regrow.pure.ScoreInput`."""
    return layer.grad.abs()


@ScoreTraits(reads=("noise",))
def random_score(layer: ScoreInput) -> Tensor:
    """Score each weight of ``layer`` at random, by ``layer.noise()``. See :class:`~regrow.pure.ScoreInput`."""
    return layer.noise()
