"""Change several things at once: all of them, or none."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

Write: TypeAlias = Callable[[], object]
"""Stores something that has been worked out already. Making it twice has the same effect as making it once."""


def commit(writes: Sequence[Write]) -> None:
    """Make every write. One that is interrupted, as by Ctrl-C, is made again, and the interrupt is raised last."""
    done, failed_at = 0, None
    interrupt: BaseException | None = None
    while True:
        try:
            while done < len(writes):
                writes[done]()
                done += 1
            break
        except BaseException as error:
            if failed_at == done and isinstance(error, Exception):  # no interrupt: the write itself fails
                raise
            failed_at, interrupt = done, error
    if interrupt is not None:
        raise interrupt
