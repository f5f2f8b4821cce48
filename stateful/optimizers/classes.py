"""The optimizers: each is its rule, and the arguments of its namesake in ``torch.optim``."""

from collections.abc import Mapping
from typing import Any

from ... import pure
from ..checks import check_flag, check_number
from .adapter import RuleOptimizer, hyperparameter_names

_FLAGS = ("maximize", "nesterov", "amsgrad", "centered", "decoupled_weight_decay")


class _Checked(RuleOptimizer):
    """Flags are bools, betas lie in [0, 1), and every other hyperparameter is a number from 0 up."""

    def check_group(self, group: Mapping[str, Any]) -> None:
        for key in hyperparameter_names(self):
            value = group[key]
            if key in _FLAGS:
                check_flag(key, value)
            elif key != "betas":
                check_number(key, value, 0)
            elif not isinstance(value, tuple | list) or len(value) != 2:
                raise ValueError(f"betas is {value!r}, but must be two numbers in [0, 1).")
            else:
                for index, beta in enumerate(value):
                    check_number(f"betas[{index}]", beta, 0, 1, below=True)


class SGD(_Checked):
    """See :func:`regrow.pure.sgd_update`."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError(f"nesterov needs a momentum and no dampening, but they are {momentum} and {dampening}.")
        super().__init__(params, pure.SGD, **_hyperparameters(locals()))


class Adagrad(_Checked):
    """See :func:`regrow.pure.adagrad_update`. ``torch.optim.Adagrad`` has a smaller ``eps``, 1e-10."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-6,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, pure.ADAGRAD, **_hyperparameters(locals()))


class Adam(_Checked):
    """See :func:`regrow.pure.adam_update`."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(params, pure.ADAM, **_hyperparameters(locals()))


class AdamW(_Checked):
    """See :func:`regrow.pure.adamw_update`."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, pure.ADAMW, **_hyperparameters(locals()))


class RMSprop(_Checked):
    """See :func:`regrow.pure.rmsprop_update`."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, pure.RMSPROP, **_hyperparameters(locals()))


class Lamb(_Checked):
    """See :func:`regrow.pure.lamb_update`."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, pure.LAMB, **_hyperparameters(locals()))


class Lion(_Checked):
    """See :func:`regrow.pure.lion_update`."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, pure.LION, **_hyperparameters(locals()))


def _hyperparameters(arguments: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments by name, so that its signature is the one list of them."""
    return {key: value for key, value in arguments.items() if key not in ("self", "params", "__class__")}
