"""Measure how much pruning each layer tolerates."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...pure import Units
from ...pure.checks import check_is_module, check_number
from ...pure.config import ParsedConfig, SparsityConfig, parsed_of
from ...pure.config.names import as_pattern
from ...pure.config.sparsity_config import Filter
from ..host.replicas import Replicas
from ..inplace.tensors import is_sharded, mask_
from ..inplace.writes import commit
from ..model.info import ParameterInfo
from ..model.maskable import refuse_sparse_layers
from ..model.transformers.language_models import catalog_for_pruning
from ..sparsity.group import NEEDS_A_MODEL, Group
from ..sparsity.selection import make_groups, select_by_configs
from ..sparsity.weights import SparseWeight
from .evaluation import check_evaluate, evaluated
from .sensitivity_table import Sensitivity

_SPARSITIES = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95)


def sensitivity(
    model: nn.Module,
    evaluate: Callable[[nn.Module], Any],
    sparsities: Iterable[float] | float | None = None,
    *,
    pattern: Any = None,
    param_filter: Filter | None = None,
    exclude: Filter | None = None,
) -> Sensitivity:
    """Measure how much pruning each layer of a trained model tolerates.

    For each layer and each sparsity, this prunes that layer alone by magnitude, calls ``evaluate``, and restores the
    layer, also after an error or Ctrl-C. It returns a :class:`~regrow.stateful.Sensitivity`, a table by which to give
    fragile layers a lower sparsity than robust ones; see :doc:`/guides/pruning`, which cites the paper. Sparse
    layers are refused.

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

    Example:
        >>> from regrow.stateful import sensitivity
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> model.weight.data = torch.tensor([[1.0, 2.0, 3.0, 4.0]])
        >>> table = sensitivity(model, lambda model: model(torch.ones(4)), [0.25, 0.5])
        >>> table.baseline, table.values
        (10.0, {'weight': (9.0, 7.0)})
    """
    check_is_module(model)
    check_evaluate(evaluate)
    pattern = as_pattern(pattern)
    if isinstance(pattern, Units):
        raise ValueError(NEEDS_A_MODEL)
    if sparsities is None:
        sparsities = pattern.sparsity or _SPARSITIES
    levels = _checked_sparsities(sparsities)
    config_at = partial(SparsityConfig, pattern=pattern, param_filter=param_filter, exclude=exclude, init_method="topk")
    configs = [parsed_of(config_at(level)) for level in levels]
    selection = select_by_configs(catalog_for_pruning(model), configs[:1])
    for _, infos in selection.groups:
        refuse_sparse_layers(infos)
    weights = make_groups(selection, Replicas())[0].weights  # refuses, before any evaluation, what would fail later
    measure = partial(_measure, model, evaluate, weights[0].param)
    baseline = check_number("What evaluate returns for the unpruned model", measure())
    values = {weight.name: _measure_pruned(weight, configs, measure) for weight in weights}
    sizes = {weight.name: weight.shape.numel() for weight in weights}
    return Sensitivity(baseline, levels, values, sizes, interpolates=pattern.sparsity is None)


def _checked_sparsities(given: Any) -> tuple[float, ...]:
    if not isinstance(given, Iterable) or isinstance(given, str) or getattr(given, "ndim", 1) == 0:
        given = [given]
    levels = {float(check_number("Each of sparsities", one, 0, 1)) for one in given}
    if not levels:
        raise ValueError("sparsities is empty, but must hold numbers in [0, 1].")
    return tuple(sorted(levels))


def _measure(model: nn.Module, evaluate: Callable[[nn.Module], Any], param: Tensor) -> float:
    try:
        return evaluated(model, evaluate)
    finally:
        if is_sharded(param):  # FSDP would otherwise use the weights that it has gathered once more
            for module in model.modules():
                if hasattr(module, "reshard"):
                    module.reshard()  # type: ignore[operator]


def _measure_pruned(
    weight: SparseWeight, configs: list[ParsedConfig], measure: Callable[[], float]
) -> tuple[float, ...]:
    original = weight.param.detach().clone()
    restore = partial(_write, weight.info, original)
    values = []
    try:
        for config in configs:
            group = Group(config, [weight])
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
