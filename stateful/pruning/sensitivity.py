"""Measure how much pruning each layer tolerates."""

from collections.abc import Callable, Iterable
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.checks import a_type, check_is_module, check_number
from ..host.modes import evaluating
from ..host.random_state import preserved
from ..inplace.tensors import is_sharded, mask_
from ..inplace.writes import commit
from ..model.filters import assign, check_names
from ..model.info import ParameterInfo
from ..model.maskable import check_maskable
from ..model.transformers.language_models import catalog_for_pruning
from ..sparsity.algorithms import Filter
from ..sparsity.group import Group
from ..sparsity.spec import GroupSpec, check_settings, make_pattern
from ..sparsity.weights import SparseWeight, make_weight
from .sensitivity_table import Sensitivity

_SPARSITIES = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95)


def sensitivity(
    model: nn.Module,
    evaluate: Callable[[nn.Module], Any],
    sparsities: Iterable[float] | float | None = None,
    *,
    pattern: Any = None,
    param_filter: Filter = None,
    exclude: Filter = None,
) -> Sensitivity:
    """Measure how much pruning each layer of a trained model tolerates.

    For each layer and each sparsity, this prunes that layer alone by magnitude, calls ``evaluate``, and restores the
    layer. Use the result to give fragile layers a lower sparsity than robust ones; see :doc:`/guides/sensitivity`.
    The weights are unchanged afterwards, also after an error or Ctrl-C.

    Args:
        model: The trained model.
        evaluate: A function from the model to one number, such as a loss or an accuracy on held-out data. It runs in
            evaluation mode, without gradients, and from the same random state each time.
        sparsities: The sparsities to try. The default is 0.3, 0.5, 0.7, 0.8, 0.9 and 0.95, or with an N:M ``pattern``
            the one sparsity of that pattern.
        pattern: Which weights are pruned together, such as ``"2:4"`` or ``"4x4"``; see :doc:`/reference/patterns`.
            The default is single weights. The pattern ``"units"`` is not supported.
        param_filter: The weights to measure, as globs or as a function of name and parameter. The default is those
            that :func:`~regrow.stateful.prune` would prune, so not a language model's head.
        exclude: The weights to leave out, in the same form.

    Returns:
        A :class:`~regrow.stateful.Sensitivity`: a table to print or plot, which also suggests a sparsity for each
        layer.

    Raises:
        TypeError: If ``evaluate`` is not a function, or does not return one number.
        ValueError: If a sparsity is outside [0, 1], the pattern does not fit a layer, a filter matches nothing, or a
            selected layer is a sparse layer.

    Example:
        >>> from regrow.stateful import sensitivity
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> model.weight.data = torch.tensor([[1.0, 2.0, 3.0, 4.0]])
        >>> table = sensitivity(model, lambda model: model(torch.ones(4)), [0.25, 0.5])
        >>> table.baseline, table.values
        (10.0, {'weight': (9.0, 7.0)})

    References:
        Han et al., `Learning both Weights and Connections for Efficient Neural Networks
        <https://arxiv.org/abs/1506.02626>`__, NeurIPS 2015.
    """
    check_is_module(model)
    if not callable(evaluate):
        raise TypeError(f"evaluate is {a_type(evaluate)}, but must be a function from the model to a number.")
    implied = make_pattern(pattern).sparsity
    levels = _checked_sparsities((implied or _SPARSITIES) if sparsities is None else sparsities)
    settings = {"pattern": pattern, "param_filter": param_filter, "exclude": exclude, "init_method": "topk"}
    specs = [check_settings({**settings, "sparsity": level}) for level in levels]
    weights = _selected_weights(model, settings, specs[0])
    measure = partial(_measure, model, evaluate, weights[0].param)
    baseline = check_number("What evaluate returns for the unpruned model", measure())
    values = {weight.name: _measure_pruned(weight, specs, measure) for weight in weights}
    sizes = {weight.name: weight.shape.numel() for weight in weights}
    return Sensitivity(baseline, levels, values, sizes, interpolates=implied is None)


def _checked_sparsities(given: Any) -> tuple[float, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str) and getattr(given, "ndim", 1) > 0
    levels = {float(check_number("Each of sparsities", one, 0, 1)) for one in (given if several else [given])}
    if not levels:
        raise ValueError("sparsities is empty, but must hold numbers in [0, 1].")
    return tuple(sorted(levels))


def _selected_weights(model: nn.Module, settings: dict[str, Any], spec: GroupSpec) -> list[SparseWeight]:
    """Refuse, before the first evaluation, whatever would fail at some layer."""
    known = list(catalog_for_pruning(model).infos.values())
    check_names(settings, known)
    (infos,) = assign([settings], known, strict=True)
    for info in infos:
        if info.layer is not None:
            raise ValueError(
                f"{info.name!r} is a sparse layer, which cannot be pruned further in place. Call "
                "to_dense_layers(model) first, or exclude it."
            )
    weights = list(map(make_weight, infos))
    for weight in weights:
        weight.check(False, None)
    pattern = Group(dict(vars(spec)), weights).spec.pattern  # which checks that it fits each of them
    check_maskable([(info, pattern, None) for info in infos])
    return weights


def _measure(model: nn.Module, evaluate: Callable[[nn.Module], Any], param: Tensor) -> float:
    try:
        with evaluating(model), preserved(param.device):
            value = evaluate(model)
    finally:
        for module in model.modules() if is_sharded(param) else ():
            if hasattr(module, "reshard"):  # or FSDP would use the weights that it has gathered once more
                module.reshard()  # type: ignore[operator]
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not isinstance(number, Real):
        raise TypeError(f"evaluate returned {value!r:.80}, but must return one number, such as a loss or an accuracy.")
    return float(number)


def _measure_pruned(weight: SparseWeight, specs: list[GroupSpec], measure: Callable[[], float]) -> tuple[float, ...]:
    original = weight.param.detach().clone()
    restore, values = partial(_write, weight.info, original), []
    try:
        for spec in specs:
            group = Group(dict(vars(spec)), [weight])
            with torch.no_grad():
                mask = group.first_masks(group.layers({}, 0, 0), 0)[weight.name]
            _write(weight.info, original, mask)
            values.append(measure())
            restore()
    except BaseException:
        commit([restore])
        raise
    return tuple(values)


def _write(info: ParameterInfo, values: Tensor, mask: Tensor | None = None) -> None:
    param = info.param.detach()
    with torch.inference_mode(param.is_inference()):
        param.copy_(values)
        if mask is not None:
            mask_([param], mask)
    info.make_safe_to_prune()
    torch.clear_autocast_cache()
