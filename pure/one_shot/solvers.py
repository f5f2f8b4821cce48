"""The solvers that a config can name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..checks import choose
from ..masks.structure.patterns import Pattern
from .admm import prune_admm
from .guided import prune_guided
from .sparsegpt import prune_sparsegpt
from .wanda import prune_wanda


@dataclass(frozen=True)
class Solver:
    """A way to prune one layer by the statistics of its inputs. Give it to ``prune`` as the config's ``method``.

    Attributes:
        prune_layer: A function with the arguments and the result of :func:`~regrow.pure.prune_wanda`.
        diagonal: Whether it needs only the diagonal of the statistics, which takes far less time and memory.
        guided: Whether it takes :class:`~regrow.pure.GuidedStatistics`. The layers of a block are then pruned one after
            another, and batch norms get their dense outputs' mean and deviation back.

    Example:
        >>> from regrow.pure import Solver, make_mask_topk_sparsity
        >>> from regrow.stateful import prune
        >>> def by_input_energy(weight, statistics, sparsity, pattern):
        ...     mask = make_mask_topk_sparsity(weight.square() * statistics[0], sparsity)
        ...     return weight * mask, mask
        >>> model = torch.nn.Linear(8, 4)
        >>> config = {"sparsity": 0.5, "method": Solver(by_input_energy, diagonal=True)}
        >>> _ = prune(model, config, torch.randn(64, 8), progress=False)
        >>> int(model.weight.count_nonzero())
        16
    """

    prune_layer: Callable[[Tensor, Any, float, Pattern], tuple[Tensor, Tensor]]
    diagonal: bool = False
    guided: bool = False

    def __post_init__(self) -> None:
        if self.diagonal and self.guided:
            raise ValueError("A solver cannot be both diagonal and guided.")


SOLVERS = {
    "magnitude": None,
    "wanda": Solver(prune_wanda, diagonal=True),
    "sparsegpt": Solver(prune_sparsegpt),
    "admm": Solver(prune_admm),
    "guided": Solver(prune_guided, guided=True),
}
CALIBRATED_DEFAULT = "guided"


def as_solver(method: Any) -> Solver | None:
    """Read a solver or its name. Pruning by magnitude needs none."""
    if isinstance(method, Solver):
        return method
    return choose("method, unless it is a regrow.pure.Solver,", method, SOLVERS)
