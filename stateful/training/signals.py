"""Defer Ctrl-C and SIGTERM until the current step is complete."""

import contextlib
import signal
import threading
from collections.abc import Iterator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def deferred_signals() -> Iterator[set[int]]:
    """Collect stop signals in the yielded set, and deliver them after the block. A repeated one acts at once."""
    received: set[int] = set()
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous = {n: h for n, h in handlers.items() if is_main_thread and h not in (None, signal.SIG_IGN)}

    def remember(number: int, _frame: object) -> None:
        received.add(number)
        signal.signal(number, previous[signal.Signals(number)])

    for number in previous:
        signal.signal(number, remember)
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    for pending in sorted(received):
        signal.raise_signal(pending)
