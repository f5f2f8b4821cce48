"""The configs that ``prune`` takes, and those that it returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from ...pure import prune_admm, prune_sparsegpt, prune_wanda
from ...pure.checks import choose, suggestion
from ..sparsity.config import parse_config

Solver: TypeAlias = Callable[..., tuple[Tensor, Tensor]]

METHODS: dict[str, Solver | None] = {
    "magnitude": None,
    "wanda": prune_wanda,
    "sparsegpt": prune_sparsegpt,
    "admm": prune_admm,
}
_OF_FIRST_MASKS = ("init_method", "param_filter", "exclude", "rescale")
_OF_UPDATES = ("sparsity", "distribution", "max_sparsity", "score")  # a mask that never changes needs none of these
_HOW_TO_RANK_UNITS = (
    "The config must say how to rank units, since their magnitude can ruin a trained model, and calibration does not "
    "rank them. To rank them by data, run a backward pass and set 'score' to lambda layer: (layer.weight * "
    "layer.grad).abs(). To rank them by magnitude all the same, set 'method' to 'magnitude'. Or set 'init_method'."
)


def parse_methods(config: Any, is_calibrated: bool) -> tuple[list[dict[str, Any]], list[Solver | None], dict[str, Any]]:
    """Return each group's config, each group's solver or ``None`` for magnitude, and the settings of all groups."""
    if isinstance(config, Mapping) and config.keys() == {"groups"}:
        config = config["groups"]
    is_list = isinstance(config, list | tuple)
    entries = [dict(entry) if isinstance(entry, Mapping) else entry for entry in (config if is_list else [config])]
    methods = [_pop_method(entry) for entry in entries]
    configs, shared = parse_config(entries if is_list else entries[0])
    solvers = [_solver(method, one, is_calibrated) for method, one in zip(methods, configs, strict=True)]
    for one in configs:
        if one.get("init_method") is None:
            one["init_method"] = "topk"
    return configs, solvers, shared


def _pop_method(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return None
    for key, value in entry.items():
        if key not in ("method", "init_method") and (hint := suggestion(key, ["method"])):
            raise ValueError(f"The config of prune has the unknown key {key!r} (set to {value!r:.60}).{hint}")
    return entry.pop("method", None)


def _solver(method: Any, config: Mapping[str, Any], is_calibrated: bool) -> Solver | None:
    is_units = config.get("example") is not None  # which the pattern "units" needs, and no other takes
    if method is None and is_units:
        if config.get("init_method") is None and config.get("score") is None:
            raise ValueError(_HOW_TO_RANK_UNITS)
        if is_calibrated:
            raise ValueError("Calibration does not rank units: leave it out, and the config's own ranking is used.")
        method = "magnitude"
    if method is None:
        method = "admm" if is_calibrated else "magnitude"
    if (solver := choose("method", method, METHODS)) is None:
        return None
    if is_units:
        raise ValueError(f"The method {method!r} does not prune the pattern 'units'. {_HOW_TO_RANK_UNITS}")
    if not is_calibrated:
        raise ValueError(f"method is {method!r}, which needs calibration: give prune some batches of inputs.")
    for key, allowed in {"init_method": (None, "topk"), "score": (None,), "rescale": (None, False)}.items():
        if config.get(key) not in allowed:
            raise ValueError(
                f"{key} is set, but the method {method!r} chooses the masks and the kept weights itself. Leave {key} "
                "out, or use method='magnitude'."
            )
    return solver


def config_that_keeps(
    configs: Sequence[Mapping[str, Any]], shared: Mapping[str, Any], masks: Sequence[dict[str, Tensor]]
) -> list[dict[str, Any]]:
    """The configs with which ``sparsify`` keeps each group's ``masks``, pattern, and algorithm if it has one."""
    groups = []
    for config, own in zip(configs, masks, strict=True):
        is_static = config.get("algorithm") in (None, "static")
        left_out = (*_OF_FIRST_MASKS, *(_OF_UPDATES if is_static else ()))
        settings = {key: value for key, value in config.items() if key not in left_out}
        groups.append({**settings, **shared, "init_method": own, "param_filter": list(own)})
    return groups
