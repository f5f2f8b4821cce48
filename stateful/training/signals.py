"""Defer Ctrl-C and SIGTERM until the current step is complete."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def deferred_signals() -> Iterator[set[int]]:
    """Collect stop signals in the yielded set, and deliver them after the block. A repeated one acts at once."""
    received: set[int] = set()
    previous: dict[int, Any] = {}

    def remember(number: int, _frame: object) -> None:
        received.add(number)
        signal.signal(number, previous[number])

    if threading.current_thread() is threading.main_thread():
        for stop in STOP_SIGNALS:
            if signal.getsignal(stop) not in (None, signal.SIG_IGN):
                previous[stop] = signal.getsignal(stop)
                signal.signal(stop, remember)
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    for pending in sorted(received):
        signal.raise_signal(pending)
