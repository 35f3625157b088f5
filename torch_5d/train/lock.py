"""One job at a time writes to a folder.

The lock is the kernel's, so it ends with its process. Some file systems have no locks, or only for one
machine, and a file server may keep the lock of a machine that is gone. So the holder also keeps rewriting the
file, and a newcomer on another machine watches it.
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

from torch_5d.recipe.errors import InputError

NAME = ".torch-5d.lock"
HEARTBEAT = 2.0  # seconds
_MISSED_BEATS = 5  # after which a holder counts as dead
_MISSED_BEATS_IF_LOCKED = 60  # Longer than NFS 4 keeps a dead machine's lock. NFS 3 keeps it for ever.


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Raises `InputError` if a living job holds the folder."""
    path, holder = folder / NAME, _this_process()
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            handle = _acquire(path, stack)
            _sign(handle, holder, 0)
        except OSError as error:
            raise InputError(f"{folder} cannot be written: {error}. Change job.dump_folder.") from None
        released = threading.Event()
        heart = threading.Thread(target=_beat, args=(path, handle, holder, released), daemon=True)
        heart.start()
        try:
            yield
        finally:
            released.set()
            heart.join()
            with contextlib.suppress(OSError):
                os.ftruncate(handle, 0)


def check_held(folder: Path) -> None:
    """Raises `InputError` if this job was suspended for so long that another has taken its folder."""
    if _is_anothers(path := folder / NAME, _this_process()):
        raise _taken(path)


def _acquire(path: Path, stack: contextlib.ExitStack) -> int:
    handle = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    stack.callback(os.close, handle)
    has_locks, blocked = True, False
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        blocked = True
    except OSError:
        has_locks = False
    else:
        stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # Closing would not do: a child may share it.
    signature = _signature(path)
    if not signature or (has_locks and signature[0] == socket.gethostname()):
        if blocked:
            raise _taken(path)
        return handle
    for _ in range(2 * (_MISSED_BEATS_IF_LOCKED if blocked else _MISSED_BEATS)):
        time.sleep(HEARTBEAT / 2)
        if not (now := _signature(path)):
            break
        if now != signature:
            raise _taken(path)
    if blocked:
        path.unlink()
        return _acquire(path, stack)
    return handle


def _this_process() -> list[str]:
    return [socket.gethostname(), str(os.getpid())]


def _signature(path: Path) -> list[str]:
    """The holder's machine, process and beat, or nothing. It is opened anew, or NFS would give old bytes."""
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:  # SMB lets no second descriptor read a locked file.
        return []


def _is_anothers(path: Path, holder: list[str]) -> bool:
    return _signature(path)[:2] not in ([], holder)


def _taken(path: Path) -> InputError:
    lines = _signature(path)
    holder = f" (process {lines[1]} on {lines[0]})" if len(lines) > 1 else ""
    return InputError(
        f"Another job is running in {path.parent}{holder}. Wait for it, or use another job.dump_folder."
    )


def _sign(handle: int, holder: list[str], beat: int) -> None:
    signature = "".join(f"{line}\n" for line in (*holder, beat)).encode()
    os.pwrite(handle, signature, 0)
    os.ftruncate(handle, len(signature))
    os.fsync(handle)


def _beat(path: Path, handle: int, holder: list[str], released: threading.Event) -> None:
    for beat in itertools.count(1):
        if released.wait(HEARTBEAT) or _is_anothers(path, holder):
            return
        with contextlib.suppress(OSError):  # The next save reports a failing disk.
            _sign(handle, holder, beat)
