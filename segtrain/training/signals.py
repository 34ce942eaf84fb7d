"""Turning SIGTERM and Ctrl-C into a request that the loop answers between steps."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Gives a function that returns the number of the signal received, or 0."""
    received = [0]
    # Under nohup SIGHUP is ignored, and stays so.
    numbers = [n for n in _STOPPING if n in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(n) != signal.SIG_IGN]
    numbers = numbers if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, lambda number, _frame: received.append(number)) for number in numbers}
    try:
        yield lambda: received[-1]
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
