"""SIGTERM as a request to stop after the step."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def deferring_sigterm(wanted: bool) -> Iterator[Callable[[], bool]]:
    """Gives whether the signal has come. If it has, later ones are ignored too, since the rank is leaving."""
    come: list[int] = []
    if not wanted or threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: come.append(number))
    try:
        yield lambda: bool(come)
    finally:
        if not come:
            signal.signal(signal.SIGTERM, before)
