"""``sparsify``: both optimizers from one config."""

from collections.abc import Sequence

import torch
from torch import nn

from ...pure.checks import check_is_module, listed
from ...pure.config import ConfigLike, ParsedConfig, SparsityConfig, as_configs, parsed_of, shared_setting
from ...pure.config.spellings import refuse_method
from ...pure.parameters.selection import filtered, is_named
from ..host import registry
from ..inplace.tensors import is_sharded
from ..layers.replacing import was_replaced
from ..model.adapters.structure import base_weights_under
from ..model.catalog import Catalog, ParameterInfo
from ..optimizers.base import params_of
from .adapters import leave_head_dense, warning_of_unsaved_zeros
from .algorithms import GMP, SET, RigL, Static
from .attachment import check_can_attach
from .group import given_mask
from .optimizer import SparsityOptimizer
from .selection import SETTINGS, Selection, select_by_configs
from .wrapper import SparsityWrapperOptimizer, attachment_of, inner_of

_CLASSES: dict[str, type[SparsityOptimizer]] = {"static": Static, "gmp": GMP, "set": SET, "rigl": RigL}


def sparsify(model: nn.Module, optimizer: torch.optim.Optimizer, config: ConfigLike) -> SparsityWrapperOptimizer:
    """Prune ``model``, and return the optimizer that keeps it sparse while it trains.

    Each layer keeps its largest weights, and one that is pruned already never gets denser. With a few batches of
    data, :func:`~regrow.stateful.prune` loses less of a trained model: pass on the config that it returns.

    Use the result, a :class:`~regrow.stateful.SparsityWrapperOptimizer`, wherever you used ``optimizer``; the training
    loop does not change. Pruned weights are real zeros in ``model``, and the masks are saved in the result's
    ``state_dict``. Only parameters that ``optimizer`` holds become sparse: by default the weights of linear,
    convolutional, recurrent and attention layers. In a PEFT model the config applies to the frozen base weights, and
    LoRA keeps their zeros; see :doc:`/guides/adapters`.

    Args:
        model: The module to prune, in place.
        optimizer: Any ``torch.optim.Optimizer`` over the model's parameters, or the result of an earlier call, whose
            masks are then replaced.
        config: A :class:`~regrow.pure.SparsityConfig`, a dict of its settings, or a number, which is the share of the
            weights to prune once and for all. Or a list of configs, in which a parameter belongs to the first one that
            selects it.

    Raises:
        ValueError: If the config is wrong or does not fit the model, or if its updates cannot follow the schedule of
            its sparsity. The model is then unchanged.

    Example:
        >>> from regrow.stateful import sparsify
        >>> model = torch.nn.Linear(10, 4)
        >>> config = {"algorithm": "rigl", "sparsity": 0.9, "update": {"freq": 100}}
        >>> optimizer = sparsify(model, torch.optim.Adam(model.parameters()), config)
        >>> model(torch.randn(8, 10)).square().mean().backward()
        >>> optimizer.step()
        >>> int(model.weight.count_nonzero())
        4
    """
    check_is_module(model)
    inner = inner_of(optimizer)
    configs = as_configs(config)
    refuse_method(configs, "sparsify")
    parsed = list(map(parsed_of, configs))
    check_can_attach(inner, parsed)

    catalog = Catalog.of(model)
    held = set(params_of(inner))
    _check_holds_the_model(held, catalog)
    base_weights = base_weights_under(model, held)  # which train through their adapters
    leave_head_dense(catalog, base_weights, parsed)
    held |= base_weights
    inside = [info for param, info in catalog.infos.items() if param in held]
    outside = [info for param, info in catalog.infos.items() if param not in held]
    for one in parsed:
        _check_selects_inside(one, inside, outside)
    selection = select_by_configs(catalog, parsed, inside)
    _check_stays_sparse(inner, selection)

    # An adapter's checkpoint has no base weights, so a resumed run must break ties among them in the same way.
    seed = shared_setting(configs, "seed", 0 if base_weights else None)
    with warning_of_unsaved_zeros(model, selection):
        wrapper = SparsityWrapperOptimizer(inner, _prune(selection, configs, seed))
        attachment_of(wrapper).configs += parsed
    return wrapper


def _prune(selection: Selection, configs: Sequence[SparsityConfig], seed: int | None) -> SparsityOptimizer:
    """Make the sparsity optimizer, of the algorithm's own class if all configs name one that has a class."""
    classes = {_CLASSES.get(str(config.algorithm or "static").lower(), SparsityOptimizer) for config in configs}
    cls = classes.pop() if len(classes) == 1 else SparsityOptimizer
    sparsity = cls(selection, None, seed=seed, process_group=shared_setting(configs, "process_group"))
    if len(configs) == 1:
        sparsity.defaults.update({key: value for key, value in configs[0].to_dict().items() if key in SETTINGS})
    return sparsity


def _check_holds_the_model(held: set[torch.Tensor], catalog: Catalog) -> None:
    not_in_model = held - catalog.infos.keys()
    if any(map(was_replaced, not_in_model)):
        raise ValueError(
            "The optimizer holds weights that to_sparse_layers or to_dense_layers has replaced: make it after "
            "converting."
        )
    sharded_later = any(map(is_sharded, catalog.infos)) and not any(map(is_sharded, held))
    if not_in_model == held or (not_in_model and sharded_later):
        raise ValueError(
            "The optimizer does not hold this model's parameters. Make it from model.parameters(), after whatever "
            "replaces them: fully_shard first, then the optimizer, then sparsify."
        )


def _check_selects_inside(config: ParsedConfig, inside: list[ParameterInfo], outside: list[ParameterInfo]) -> None:
    """Refuse a config that selects only parameters outside the optimizer, or names one that would stay dense there."""
    selected = filtered(outside, config)
    if selected and not filtered(inside, config):
        what = "The sparsity config"
        if config.param_filter is not None:
            what = f"param_filter is {config.param_filter!r}, which"
        raise ValueError(
            f"{what} selects only {listed([info.name for info in selected])}, outside the optimizer. Only parameters "
            "that the optimizer holds become sparse: give them to it."
        )
    names = [info.name for info in selected if is_named(info, config) and not _is_pruned_already(info, config)]
    if names:
        raise ValueError(
            f"The sparsity config names {listed(names)}, outside the optimizer. Only parameters that the optimizer "
            "holds become sparse: give them to it, or name them in exclude."
        )


def _is_pruned_already(info: ParameterInfo, config: ParsedConfig) -> bool:
    """Whether the weight is zero wherever its given mask says so, as after ``prune``, or no mask is asked for."""
    return config.init_method == "from_zeros" or info.stays_within(given_mask(config, info))


def _check_stays_sparse(inner: torch.optim.Optimizer, selection: Selection) -> None:
    earlier = registry.owner_of("attachment", inner)
    if earlier is None:
        return
    covered = {info.param for _, infos in selection.groups for info in infos}
    for weight in earlier.run.weights:
        if weight.param not in covered:
            raise ValueError(
                f"This optimizer already keeps {weight.name!r} sparse, and the new config would let it train dense. "
                "Give one list of configs for all weights, or call remove() first."
            )
