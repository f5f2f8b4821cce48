"""What an algorithm is, as a value."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field

from torch import Tensor

from ..scalars import Step
from .scores import Score, magnitude_score

LATENT = "latent"
"""The key of the latent weights in a weight's state."""


@dataclass(frozen=True)
class Algorithm:
    """A sparsity algorithm: the scores by which a mask update drops and grows weights.

    The built-in algorithms, such as :data:`~regrow.pure.RIGL`, are instances of this class. Your own works in
    :class:`~regrow.pure.Recipe` and :func:`~regrow.stateful.sparsify` alike; see :doc:`/reference/algorithms`. A
    score is a function from a :class:`~regrow.pure.ScoreInput` to a tensor of the weight's shape.

    Attributes:
        drop: The score of the weights that may stay. The lowest are dropped.
        grow: The score of the pruned weights. The highest are grown. With ``None``, an update ranks all weights,
            kept or pruned, by ``drop``, and keeps the highest.
        reads_grad: Whether a score or a ``state`` function reads the gradient of pruned weights. If false, the
            gradient stays masked on every step.
        state: Functions by name, each of which keeps one tensor in the weight's shape. The tensor starts at zero, and
            at every step becomes what its function returns for a ``ScoreInput``, which holds it in ``state[name]``.
        latent: Whether the optimizer steps a dense copy of each weight by the dense gradient. The model holds that
            copy times the mask, and scores see the copy.
        prunes_first: Whether an update first prunes to the scheduled sparsity, and then drops and grows within each
            layer, as :data:`~regrow.pure.GRANET` does.
        is_dense_step: A function of the step and ``total_steps`` that says when every weight is kept. The masks are
            then updated where its answer changes, and at no other step.
        fails_from_freq: The number of steps between updates from which the algorithm is known to train badly.
            :func:`~regrow.stateful.sparsify` warns of such an ``update``.

    Example:
        SNIP prunes once, before training, by ``abs(weight * grad)``:

        >>> from regrow.pure import SGD, Algorithm, Recipe, sparse_init
        >>> snip = Algorithm(drop=lambda layer: (layer.weight * layer.grad).abs())
        >>> params, grads = {"w": torch.tensor([[4.0, 1.0]])}, {"w": torch.tensor([[0.1, 2.0]])}
        >>> sparse_init(params, Recipe(SGD, snip), sparsity=0.5, grads=grads)[0]["w"].tolist()
        [[0.0, 1.0]]
    """

    drop: Score = magnitude_score
    grow: Score | None = None
    reads_grad: bool = True
    _: KW_ONLY
    state: Mapping[str, Score] | None = field(default=None, hash=False)
    latent: bool = False
    prunes_first: bool = False
    is_dense_step: Callable[[Step, Step], Tensor] | None = None
    fails_from_freq: int | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        state = self.state or {}
        if not isinstance(state, Mapping) or not all(isinstance(key, str) and callable(state[key]) for key in state):
            raise ValueError(f"state is {state!r}, but must be a dict of functions of a ScoreInput, by name.")
        if LATENT in state:
            raise ValueError(f"state has the name {LATENT!r}, which is that of the latent weights: choose another.")
        if self.latent and self.grow is not None:
            raise ValueError("grow is set, but latent weights come back by their drop score: leave grow out.")

    @property
    def prunes(self) -> bool:
        """Whether an update begins by keeping the highest-scoring weights, as gradual pruning does."""
        return self.grow is None or self.prunes_first

    @property
    def state_keys(self) -> tuple[str, ...]:
        """The names of the tensors that the algorithm keeps for each weight, ``"latent"`` included."""
        own = tuple(self.state or ())
        return (LATENT, *own) if self.latent else own
