"""The optimizers: each is its rule, and the arguments of its namesake in ``torch.optim``."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from ... import pure
from ...pure.optimizers.muon import check_muon_options
from .hyperparameters import CheckedOptimizer, each, hyperparameters_in, or_else, within


class SGD(CheckedOptimizer):
    """SGD, as in ``torch.optim``. See :func:`~regrow.pure.sgd_update` for the formula and the arguments."""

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
        super().__init__(params, pure.SGD, **hyperparameters_in(locals()))


class Adagrad(CheckedOptimizer):
    """Adagrad, as in ``torch.optim``. See :func:`~regrow.pure.adagrad_update` for the formula and the arguments.

    One default differs from torch's: ``eps`` is 1e-6, where torch has 1e-10. See :func:`~regrow.pure.adagrad_init` for
    ``initial_accumulator_value``.
    """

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
        super().__init__(params, pure.ADAGRAD, **hyperparameters_in(locals()))


class Adam(CheckedOptimizer):
    """Adam, as in ``torch.optim``. See :func:`~regrow.pure.adam_update` for the formula and the arguments."""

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
        super().__init__(params, pure.ADAM, **hyperparameters_in(locals()))


class AdamW(CheckedOptimizer):
    """AdamW, as in ``torch.optim``. See :func:`~regrow.pure.adamw_update` for the formula and the arguments."""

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
        super().__init__(params, pure.ADAMW, **hyperparameters_in(locals()))


class RMSprop(CheckedOptimizer):
    """RMSprop, as in ``torch.optim``. See :func:`~regrow.pure.rmsprop_update` for the formula and the arguments."""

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
        super().__init__(params, pure.RMSPROP, **hyperparameters_in(locals()))


class Lamb(CheckedOptimizer):
    """The Lamb optimizer. See :func:`~regrow.pure.lamb_update` for the formula and the arguments."""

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
        super().__init__(params, pure.LAMB, **hyperparameters_in(locals()))


class Lion(CheckedOptimizer):
    """The Lion optimizer. See :func:`~regrow.pure.lion_update` for the formula and the arguments."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, pure.LION, **hyperparameters_in(locals()))


class NAdam(CheckedOptimizer):
    """NAdam, as in ``torch.optim``. See :func:`~regrow.pure.nadam_update` for the formula and the arguments."""

    def __init__(
        self,
        params: Any,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, pure.NADAM, **hyperparameters_in(locals()))


class RAdam(CheckedOptimizer):
    """RAdam, as in ``torch.optim``. See :func:`~regrow.pure.radam_update` for the formula and the arguments."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, pure.RADAM, **hyperparameters_in(locals()))


class Adamax(CheckedOptimizer):
    """Adamax, as in ``torch.optim``. See :func:`~regrow.pure.adamax_update` for the formula and the arguments."""

    def __init__(
        self,
        params: Any,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, pure.ADAMAX, **hyperparameters_in(locals()))


class Adadelta(CheckedOptimizer):
    """Adadelta, as in ``torch.optim``. See :func:`~regrow.pure.adadelta_update` for the formula and the arguments."""

    _checks: ClassVar = {"rho": within(0, 1)}

    def __init__(
        self,
        params: Any,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, pure.ADADELTA, **hyperparameters_in(locals()))


class ASGD(CheckedOptimizer):
    """ASGD, as in ``torch.optim``. See :func:`~regrow.pure.asgd_update` for the formula and the arguments."""

    _checks: ClassVar = {"lambd": within(), "alpha": within(), "t0": or_else(math.inf, within())}

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, pure.ASGD, **hyperparameters_in(locals()))


class Rprop(CheckedOptimizer):
    """Rprop, as in ``torch.optim``. See :func:`~regrow.pure.rprop_update` for the formula and the arguments."""

    _checks: ClassVar = {"etas": each(within(), within()), "step_sizes": each(within(), or_else(math.inf, within()))}

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, pure.RPROP, **hyperparameters_in(locals()))

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        if not 0 < group["etas"][0] < 1 < group["etas"][1]:
            raise ValueError(f"etas is {group['etas']!r}, but must be a number in (0, 1) and then one above 1.")


class Adafactor(CheckedOptimizer):
    """Adafactor, as in ``torch.optim``. See :func:`~regrow.pure.adafactor_update` for the formula and the arguments."""

    _checks: ClassVar = {
        "beta2_decay": within(high=0),
        "eps": each(or_else(None, within(0)), within(0)),
        "d": or_else(math.inf, within(1)),
    }

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, pure.ADAFACTOR, **hyperparameters_in(locals()))


class Muon(CheckedOptimizer):
    """Muon, as in ``torch.optim``. See :func:`~regrow.pure.muon_update` for the formula and the arguments."""

    _checks: ClassVar = {"ns_coefficients": each(within(), within(), within()), "ns_steps": None, "adjust_lr_fn": None}

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        super().__init__(params, pure.MUON, **hyperparameters_in(locals()))

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        check_muon_options(group["ns_steps"], group["adjust_lr_fn"])
