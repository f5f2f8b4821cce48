"""Muon (Jordan et al., 2024), as ``torch.optim.Muon`` defines it."""

import torch
from torch import Tensor

from ..scalars import Scalar
from .rule import Rule, State
from .terms import add_product, add_scaled, average, check_real, check_state, decayed, descent, in_dtype_of, toward

_MOST_ITERATIONS = 99


def _check_is_real_matrix(param: Tensor) -> None:
    if param.dim() != 2:
        raise ValueError(
            f"Muon steps matrices only, but a parameter has shape {tuple(param.shape)}. Give biases, convolution "
            "weights and the values of sparse layers to another optimizer, such as AdamW."
        )
    check_real("Muon", param)


def check_muon_options(ns_steps: int, adjust_lr_fn: str | None) -> None:
    """Refuse the values that ``torch.optim.Muon`` refuses."""
    if isinstance(ns_steps, bool) or not isinstance(ns_steps, int) or not 0 <= ns_steps <= _MOST_ITERATIONS:
        raise ValueError(f"ns_steps is {ns_steps!r}, but must be an int in [0, {_MOST_ITERATIONS}].")
    if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
        raise ValueError(f"adjust_lr_fn is {adjust_lr_fn!r}, but must be None, 'original' or 'match_rms_adamw'.")


def muon_init(param: Tensor) -> State:
    """Make Muon's state: zeros under ``"momentum_buffer"``, and no ``"step"``. See :func:`~regrow.pure.muon_update`."""
    _check_is_real_matrix(param)
    return {"momentum_buffer": torch.zeros_like(param)}


def _orthogonalized(matrix: Tensor, coefficients: tuple[Scalar, Scalar, Scalar], steps: int, eps: Scalar) -> Tensor:
    """Bring the singular values near 1 by Newton-Schulz iterations, in bfloat16 and on the smaller Gram matrix."""
    a, b, c = coefficients
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.bfloat16().T if tall else matrix.bfloat16()
    x = x / torch.maximum(torch.linalg.vector_norm(x), in_dtype_of(x, eps))
    for _ in range(steps):
        gram = x @ x.T
        x = add_product(x, a, add_product(gram, b, gram, gram, c), x, 1)
    return x.T if tall else x


def muon_update(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Scalar = 1e-3,
    weight_decay: Scalar = 0.1,
    momentum: Scalar = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[Scalar, Scalar, Scalar] = (3.4445, -4.775, 2.0315),
    eps: Scalar = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
) -> tuple[Tensor, State]:
    """Take one step of Muon. See :func:`~regrow.pure.sgd_update` for the shared arguments and the result.

    Muon is for the weight matrices of hidden layers. It steps along the momentum, orthogonalized by Newton-Schulz
    iterations so that all singular values are near 1::

        b = momentum * b + (1 - momentum) * g
        u = orthogonalize((1 - momentum) * g + momentum * b if nesterov else b)
        p = (1 - lr * weight_decay) * p - lr * factor * u

    The iterations run in bfloat16, as torch's do. A parameter that is not a real matrix is refused.

    Args:
        weight_decay: Each step multiplies the parameter by ``1 - lr * weight_decay``.
        momentum: The decay rate of the momentum buffer.
        nesterov: Whether to use Nesterov momentum.
        ns_coefficients: ``a``, ``b`` and ``c`` of the iteration ``X = aX + (bG + cG²)X``, where ``G = XXᵀ``.
        eps: The least norm by which the matrix is divided before the iterations.
        ns_steps: How many iterations to make: a Python ``int`` below 100.
        adjust_lr_fn: Chooses the factor on the rate. It is ``√max(1, rows / columns)`` for ``None`` or ``"original"``,
            and ``0.2 * √max(rows, columns)`` for ``"match_rms_adamw"``.

    Example:
        >>> from regrow.pure import muon_init, muon_update
        >>> param, grad = torch.zeros(2, 2), torch.tensor([[3.0, 0.0], [0.0, -40.0]])
        >>> param, state = muon_update(param, grad, muon_init(param), lr=1.0)
        >>> param.diag().round()
        tensor([-1.,  1.])

    References:
        Jordan et al., `Muon: An optimizer for hidden layers in neural networks
        <https://kellerjordan.github.io/posts/muon/>`__, 2024.
    """
    _check_is_real_matrix(param)
    check_muon_options(ns_steps, adjust_lr_fn)
    check_state(state, param, "momentum_buffer")
    buffer = average(state["momentum_buffer"], descent(param, grad, 0, False), momentum)
    direction = _orthogonalized(toward(grad, buffer, momentum) if nesterov else buffer, ns_coefficients, ns_steps, eps)
    rows, columns = param.shape
    if adjust_lr_fn == "match_rms_adamw":
        factor = 0.2 * max(rows, columns) ** 0.5
    else:
        factor = max(1, rows / max(columns, 1)) ** 0.5
    direction = direction.to(torch.promote_types(direction.dtype, param.dtype))
    stepped = add_scaled(decayed(param, lr, weight_decay), direction, -lr * factor)
    return stepped.to(param.dtype), {**state, "momentum_buffer": buffer}


MUON = Rule(
    muon_init, muon_update, sparsified=("momentum_buffer",), elementwise=False, packable=False, complex_as_pairs=False
)
"""Muon as a :class:`~regrow.pure.Rule`. See :func:`~regrow.pure.muon_update`."""
