"""The wrapper's ``state``: a live view of two optimizers' state, merged for each parameter."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


class ParameterState(MutableMapping[str, Any]):
    """One parameter's state. A write reaches the owner of the key, and a read creates nothing."""

    def __init__(self, inner: torch.optim.Optimizer, sparsity: torch.optim.Optimizer, param: Tensor) -> None:
        self._inner, self._sparsity, self._param = inner, sparsity, param

    def _merged(self) -> dict[str, Any]:
        return {**self._inner.state.get(self._param, {}), **self._sparsity.state.get(self._param, {})}

    def __getitem__(self, key: str) -> Any:
        return self._merged()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self._sparsity.state.get(self._param, {}):
            self._inner.state[self._param][key] = value
        elif isinstance(value, Tensor) and value.dtype == torch.bool and value.shape == self._param.shape:
            self._sparsity.state[self._param][key] = value
        else:
            raise ValueError(f"A mask must be a bool tensor of its weight's shape, {tuple(self._param.shape)}.")

    def __delitem__(self, key: str) -> None:
        if key in self._sparsity.state.get(self._param, {}):
            raise ValueError("A mask cannot be deleted: call remove() to train dense.")
        del self._inner.state.get(self._param, {})[key]

    def clear(self) -> None:
        """Forget the inner optimizer's state; the mask stays."""
        self._inner.state.get(self._param, {}).clear()

    def __iter__(self) -> Iterator[str]:
        return iter(self._merged())

    def __len__(self) -> int:
        return len(self._merged())

    def __repr__(self) -> str:
        return repr(self._merged())


class StateView(MutableMapping[Tensor, Any]):
    """Lists only what the inner optimizer has state for: distributed checkpoints read an empty one as "not started"."""

    def __init__(self, inner: torch.optim.Optimizer, sparsity: torch.optim.Optimizer) -> None:
        self._inner, self._sparsity = inner, sparsity

    def __getitem__(self, param: Tensor) -> ParameterState:
        return ParameterState(self._inner, self._sparsity, param)

    def __setitem__(self, param: Tensor, state: Mapping[str, Any]) -> None:
        new = dict(state)  # it may be a view of this very state
        self[param].update(new)
        for key in self._inner.state.get(param, {}).keys() - new.keys():
            del self[param][key]

    def __delitem__(self, param: Tensor) -> None:
        del self._inner.state[param]

    def __contains__(self, param: object) -> bool:
        return param in self._inner.state

    def get(self, param: Tensor, default: Any = None) -> Any:
        return self[param] if param in self._inner.state else default

    def __iter__(self) -> Iterator[Tensor]:
        return iter(list(self._inner.state))

    def __len__(self) -> int:
        return len(self._inner.state)

    def __repr__(self) -> str:
        return repr(dict(self))
