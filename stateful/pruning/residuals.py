"""See whether a layer writes into a residual sum."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_ADDS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__}
_TRANSPOSES = {Tensor.transpose, torch.transpose}
_KEEP_THE_ORDER = {
    *(Tensor.view, Tensor.view_as, Tensor.reshape, Tensor.reshape_as, Tensor.flatten, Tensor.unflatten),
    *(Tensor.squeeze, Tensor.unsqueeze, Tensor.contiguous, Tensor.to, Tensor.type_as, functional.dropout),
}


class ResidualWatcher:
    """Holds a layer's result until the next computation. If that adds a tensor of the same shape, the sum counts."""

    def __init__(self) -> None:
        self._held: tuple[Tensor, Callable[[Tensor], None]] | None = None
        self._latest: Any = None  # the result, as it has been reshaped since
        self._undo: list[Callable[[Tensor], Tensor]] = []  # each of those steps

    @property
    def is_waiting(self) -> bool:
        return self._held is not None

    def hold(self, result: Tensor, report: Callable[[Tensor], None]) -> None:
        """``report`` will get ``result``, or the residual sum in the same shape, before anything has changed."""
        self._held, self._latest, self._undo = (result, report), result, []
        if result.is_nested:
            self.release()

    def before_call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if self._held is None or func in _KEEP_THE_ORDER or func in _TRANSPOSES:
            return
        others = [value for value in args if value is not self._latest]
        if func in _ADDS and not kwargs and (len(args), len(others)) == (2, 1):
            residual = others[0]
            if isinstance(residual, Tensor) and residual.shape == self._latest.shape:
                self.release(residual)
        self.release()

    def after_call(self, func: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        if self._held is None or not args or args[0] is not self._latest:
            return
        if func in _TRANSPOSES:
            self._undo.append(lambda tensor: func(tensor, *args[1:], **kwargs))
        else:
            self._undo.append(partial(torch.reshape, shape=self._latest.shape))
        self._latest = result

    def release(self, residual: Tensor | None = None) -> None:
        """Report what is held, if anything is."""
        if self._held is None:
            return
        (result, report), steps = self._held, self._undo
        self._held, self._latest, self._undo = None, None, []
        if residual is not None:
            for undo in reversed(steps):
                residual = undo(residual)
            result = result + residual.to(result.device).nan_to_num(0, 0, 0)  # it may be a mask of minus infinity
        report(result)
