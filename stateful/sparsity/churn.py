"""Reading how much the masks change, in any training loop."""

from torch import Tensor

from ...pure.checks import a_type
from ...pure.masks.churn import kept_churn
from ..inplace.tensors import whole
from .optimizer import SparsityOptimizer, run_of
from .wrapper import SparsityWrapperOptimizer


class ChurnMeter:
    """Measure mask churn: the share of each layer's kept weights that were grown since the last reading.

    ``optimizer`` is what :func:`~regrow.stateful.sparsify` returned, or a :class:`~regrow.stateful.SparsityOptimizer`.
    The meter holds one copy of the masks, or of a sparse layer's positions, and adds nothing to a step. It has no state
    to save: when you resume a run, make it after ``load_state_dict``.

    Example:
        >>> from regrow.stateful import ChurnMeter, sparsify
        >>> model = torch.nn.Linear(20, 10)
        >>> config = {"algorithm": "rigl", "sparsity": 0.9, "update": {"freq": 2}}
        >>> optimizer = sparsify(model, torch.optim.SGD(model.parameters()), config)
        >>> meter = ChurnMeter(optimizer)
        >>> for step in range(1, 5):
        ...     optimizer.zero_grad()
        ...     model(torch.randn(8, 20)).square().mean().backward()
        ...     optimizer.step()
        ...     if churn := meter.read():
        ...         print(step, 0 < churn["weight"] <= 0.3)
        2 True
        4 True
    """

    def __init__(self, optimizer: SparsityWrapperOptimizer | SparsityOptimizer) -> None:
        sparsity = optimizer.sparsity_optimizer if isinstance(optimizer, SparsityWrapperOptimizer) else optimizer
        if not isinstance(sparsity, SparsityOptimizer):
            raise TypeError(f"optimizer is {a_type(optimizer)}, which holds no masks: pass what sparsify returned.")
        self._sparsity = sparsity
        self._updates = sparsity.updates
        self._kept = self._copy_kept()

    def read(self) -> dict[str, float]:
        """Return the :func:`~regrow.pure.mask_churn` of each sparse weight since the last reading, by name.

        Call it after every step to see each update, or less often to see the net change of several. With no update in
        between, the dict is empty and costs nothing. Under FSDP2 every rank must call it.
        """
        if self._sparsity.updates == self._updates:
            return {}
        before, self._kept = self._kept, self._copy_kept()
        self._updates = self._sparsity.updates
        return {name: _churn(before[name], kept) for name, kept in self._kept.items() if name in before}

    def _copy_kept(self) -> dict[str, Tensor]:
        return {weight.name: weight.kept().clone() for weight in run_of(self._sparsity).weights}


def _churn(before: Tensor, after: Tensor) -> float:
    after = whole(after)
    return kept_churn(whole(before).to(after.device), after).item()
