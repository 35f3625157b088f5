"""One job at a time writes to a folder.

The lock is the kernel's, so it ends with its process. Some file systems have no locks, or only for one
machine. For them the holder also keeps rewriting the file, and a newcomer watches it for a few seconds.
"""

import contextlib
import fcntl
import itertools
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from torch_5d.train.errors import InputError

NAME = ".torch-5d.lock"
HEARTBEAT = 2.0  # seconds
_MISSED_BEATS = 5  # after which a holder counts as dead


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Raises `InputError` if a living job holds the folder."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            handle = os.open(folder / NAME, os.O_RDWR | os.O_CREAT, 0o666)
            stack.callback(os.close, handle)
            _acquire(handle, folder / NAME, stack)
            _sign(handle, 0)
        except OSError as error:
            raise InputError(f"{folder} cannot be written: {error}. Change job.dump_folder.") from None
        released = threading.Event()
        heart = threading.Thread(target=_beat, args=(handle, released), name="torch-5d lock", daemon=True)
        heart.start()
        try:
            yield
        finally:
            released.set()
            heart.join()
            with contextlib.suppress(OSError):
                os.ftruncate(handle, 0)


def _acquire(handle: int, path: Path, stack: contextlib.ExitStack) -> None:
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _taken(path) from None
    except OSError:
        has_locks = False
    else:
        has_locks = True
        stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # Closing would not do: a child may share it.
    signature = path.read_bytes()
    if not signature or (has_locks and signature.startswith(f"{socket.gethostname()}\n".encode())):
        return
    for _ in range(2 * _MISSED_BEATS):
        time.sleep(HEARTBEAT / 2)
        if (now := path.read_bytes()) != signature:
            if now:
                raise _taken(path)
            return


def _taken(path: Path) -> InputError:
    lines = path.read_text(errors="replace").splitlines()
    holder = f" (process {lines[1]} on {lines[0]})" if len(lines) > 1 else ""
    return InputError(
        f"Another job is running in {path.parent}{holder}. Wait for it, or use another job.dump_folder."
    )


def _sign(handle: int, beat: int) -> None:
    signature = f"{socket.gethostname()}\n{os.getpid()}\n{beat}\n".encode()
    os.pwrite(handle, signature, 0)
    os.ftruncate(handle, len(signature))
    os.fsync(handle)


def _beat(handle: int, released: threading.Event) -> None:
    for beat in itertools.count(1):
        if released.wait(HEARTBEAT):
            return
        with contextlib.suppress(OSError):  # The next save reports a failing disk.
            _sign(handle, beat)
