"""Which options of ``regrow prune`` go together, and the values that they may have."""

import argparse
import math

from ...pure.checks import check_integer
from ..training.distributed import world_size

_ONLY_FOR_SPARSITY = ("sparsity", "pattern", "method", "distribution", "max_sparsity")


def check_options(arguments: argparse.Namespace) -> None:
    if arguments.speedup is None:
        _check_for_sparsity(arguments)
    else:
        _check_for_speedup(arguments)
    for key, least in {"rows": 1, "test_rows": 1, "recover": 1, "context": 2}.items():
        if getattr(arguments, key) is not None:
            check_integer(_option(key), getattr(arguments, key), least)


def _option(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def _check_for_sparsity(arguments: argparse.Namespace) -> None:
    if arguments.no_portable:
        raise ValueError("--no-portable needs --speedup. A model with pruned weights always loads without regrow.")
    if (arguments.pattern or "").lower() == "units":
        raise ValueError("--pattern is 'units'. To remove whole units, give only a goal, such as --speedup 2.")
    if arguments.sparsity is None and ":" not in (arguments.pattern or ""):
        raise ValueError(
            "--sparsity is missing. Give one, such as 0.5, or an N:M pattern, such as --pattern 2:4. For a smaller "
            "and faster model, give a goal such as --speedup 2."
        )


def _check_for_speedup(arguments: argparse.Namespace) -> None:
    given = [_option(key) for key in _ONLY_FOR_SPARSITY if getattr(arguments, key) is not None]
    if given:
        raise ValueError(
            f"{', '.join(given)} cannot be used with --speedup, which removes whole units and chooses them itself."
        )
    if not 1 < arguments.speedup < math.inf:
        raise ValueError(f"--speedup is {arguments.speedup:g}, but must be a number above 1, such as 2.")
    if arguments.rows is not None:
        check_integer("--rows", arguments.rows, 2)
    if world_size() > 1:
        raise ValueError(f"--speedup works in one process, but there are {world_size()}. Run it without torchrun.")
