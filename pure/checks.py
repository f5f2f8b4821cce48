"""Checks of user input. Each message names the key, the value and what is allowed."""

import difflib
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

from torch import Tensor, nn

T = TypeVar("T")


class SparsityWarning(UserWarning):
    """The category of regrow's warnings: something is allowed, but almost surely not what was meant.

    Example:
        To turn these warnings into errors:

        >>> import warnings
        >>> from regrow.pure import SparsityWarning
        >>> from regrow.stateful import sparsify
        >>> model = torch.nn.Linear(2, 2)
        >>> config = {"algorithm": "set", "sparsity": 0.5, "update": {"freq": 10}, "pattern": "channels"}
        >>> with warnings.catch_warnings(action="error", category=SparsityWarning):
        ...     sparsify(model, torch.optim.SGD(model.parameters()), config)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        regrow.pure.SparsityWarning: The pattern 'channels' is regrown. ...
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)


def listed(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def a_type(value: object) -> str:
    """The name of the value's type with its article, such as "a list" or "an int", for a message."""
    name = type(value).__name__
    return f"{'an' if name[0].lower() in 'aeio' else 'a'} {name}"


def suggestion(word: object, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" for the nearest spelling, or nothing if none is near."""
    spellings = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(word).lower(), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""


def choose(key: str, value: object, choices: Mapping[str, T]) -> T:
    """Look ``value`` up in ``choices``, in any letter case."""
    for name, choice in choices.items():
        if isinstance(value, str) and value.lower() == name.lower():
            return choice
    raise ValueError(f"{key} is {value!r}, but must be one of: {', '.join(choices)}.{suggestion(value, choices)}")


def check_keys(where: str, given: Mapping[Any, Any], allowed: Collection[str]) -> None:
    for key, value in given.items():
        if key not in allowed:
            raise ValueError(
                f"{where} has the unknown key {key!r} (set to {value!r:.60}). "
                f"The keys are: {', '.join(allowed)}.{suggestion(key, allowed)}"
            )


def construct(where: str, factory: Callable[..., T], arguments: Mapping[str, Any], *leading: Any) -> T:
    """Call ``factory(*leading, **arguments)``, with a ``ValueError`` for an unknown or a missing key."""
    parameters = list(inspect.signature(factory).parameters.values())[len(leading) :]
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if all(p.kind is not p.VAR_KEYWORD for p in parameters):
        check_keys(where, arguments, [p.name for p in named])
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in arguments:
            raise ValueError(f"{where} needs the key {parameter.name!r}.")
    return factory(*leading, **arguments)


def _bounds(low: float, high: float, below: bool = False) -> str:
    if high == math.inf:
        return "" if low == -math.inf else f" of at least {low}"
    return f" in [{low}, {high}{')' if below else ']'}"


def check_number(key: str, value: Any, low: float = -math.inf, high: float = math.inf, *, below: bool = False) -> Any:
    """Return ``value`` if it is a finite number, or a tensor of one, in range; ``below`` leaves ``high`` out."""
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if isinstance(number, Real) and not isinstance(number, bool):
        real = float(number)
        if math.isfinite(real) and low <= real <= high and not (below and real == high):
            return value
    raise ValueError(f"{key} is {value!r}, but must be a number{_bounds(low, high, below)}.")


def check_integer(key: str, value: Any, low: float = 0, high: float = math.inf) -> int:
    """Return ``value`` as an ``int`` if it is a whole number in range, such as ``1000`` or ``1e3``."""
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    whole = isinstance(number, Integral) or (isinstance(number, float) and number.is_integer())
    if whole and not isinstance(number, bool) and low <= int(number) <= high:
        return int(number)
    raise ValueError(f"{key} is {value!r}, but must be a whole number{_bounds(low, high)}.")


def check_seed(seed: Any) -> int:
    """Return ``seed`` as the int64 that a checkpoint holds. torch's own run up to 2 ** 64, so the upper half wraps."""
    half = 1 << 63
    return (check_integer("seed", seed, -half, 2 * half - 1) + half) % (2 * half) - half


def as_list(key: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise ValueError(f"{key} is {values!r}, but must be a list.")
    return list(values)


def check_flag(key: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    raise ValueError(f"{key} is {value!r}, but must be true or false.")


def check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {a_type(model)}, but must be a torch.nn.Module.")
