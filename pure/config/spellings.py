"""Turn the numbers, dicts and lists that stand for configs into ``SparsityConfig``, with Model Zoo's spellings."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ..checks import check_integer, check_keys
from ..masks.structure.patterns import InputGroups, OutputGroups
from .sparsity_config import KEYS, SparsityConfig

ConfigLike: TypeAlias = float | SparsityConfig | Mapping[str, Any] | Sequence[SparsityConfig | Mapping[str, Any]]

_SYNONYMS = {"type": "algorithm", "schedule": "sparsity"}
_BALANCES = {"balance_in_groups": InputGroups, "balance_out_groups": OutputGroups}


def as_configs(config: Any) -> tuple[SparsityConfig, ...]:
    """Read a number, a config, a dict, or a list of configs and dicts. The result has one config for each group."""
    if isinstance(config, Mapping) and "groups" in config:
        check_keys("A sparsity config with groups", config, ["groups"])
        config = config["groups"]
    if isinstance(config, int | float) and not isinstance(config, bool):
        return (SparsityConfig(config),)
    entries = config if isinstance(config, list | tuple) and config else [config]
    configs = tuple(map(_as_config, entries))
    for key in ("seed", "process_group"):
        shared_setting(configs, key)
    return configs


def shared_setting(configs: Sequence[SparsityConfig], key: str, default: Any = None) -> Any:
    """The value of a setting that holds for all ``configs``, whichever of them sets it."""
    values = [getattr(config, key) for config in configs if getattr(config, key) is not None]
    for value in values:
        if value != values[0]:
            raise ValueError(
                f"The sparsity config sets {key} to {values[0]!r} and to {value!r}, but all its entries share one "
                f"{key}: keep one value."
            )
    return values[0] if values else default


def refuse_method(configs: Sequence[SparsityConfig], caller: str) -> None:
    """Only ``prune`` has the data that a method needs."""
    for config in configs:
        if config.method is not None:
            raise ValueError(
                f"method is {config.method!r}, but only prune takes it. Call prune first, and give {caller} the config "
                "that it returns."
            )


def _as_config(entry: Any) -> SparsityConfig:
    if isinstance(entry, SparsityConfig):
        return entry
    if not isinstance(entry, Mapping):
        raise ValueError(
            f"The sparsity config has {entry!r}, but must be a number, a dict, a SparsityConfig, or a list of those."
        )
    _check_not_model_zoo_2_0(entry)
    check_keys("The sparsity config", entry, [*KEYS, *_SYNONYMS, *_BALANCES])
    settings: dict[str, Any] = {}
    written_as: dict[str, str] = {}
    for written, value in entry.items():
        if value is None:
            continue
        key = _SYNONYMS.get(written) or written
        if written in _BALANCES:
            key, value = "pattern", _BALANCES[written](check_integer(written, value, 1))
        if key in settings:
            raise ValueError(
                f"The sparsity config has both {written_as[key]!r} and {written!r}, which set the same: keep one."
            )
        settings[key], written_as[key] = value, written
    return SparsityConfig(**settings)


def _check_not_model_zoo_2_0(settings: Mapping[str, Any]) -> None:
    """Later releases use ``schedule`` for the sparsity, and that is the spelling that is accepted."""
    schedule = settings.get("schedule")
    advice = (
        "This looks like a config of Cerebras Model Zoo 2.0 or 2.1, where 'schedule' says when the masks are updated. "
        "Write that as 'update', such as {'freq': 100}, and 'param_name_patterns' as the globs of 'param_filter'."
    )
    if schedule is not None and settings.get("sparsity") is not None:
        raise ValueError(f"The sparsity config has both 'sparsity' and 'schedule'. {advice}")
    if (isinstance(schedule, Mapping) and "type" not in schedule) or "param_name_patterns" in settings:
        raise ValueError(advice)
