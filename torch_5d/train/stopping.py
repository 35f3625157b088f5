"""SIGTERM as a request to stop after the step."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def deferring_sigterm(wanted: bool) -> Iterator[Callable[[], bool]]:
    """Gives whether the signal has come. A process that then leaves by an error ignores later ones too."""
    come: list[int] = []
    if not wanted or threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: come.append(number))
    try:
        yield lambda: bool(come)
    except BaseException:
        if not come:
            signal.signal(signal.SIGTERM, before)
        raise
    signal.signal(signal.SIGTERM, before)
