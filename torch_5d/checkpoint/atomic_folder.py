"""A hidden folder that files are written to, and that takes effect in one step or not at all."""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch_5d.checkpoint.coordinator import Coordinator, as_path
from torch_5d.weights.errors import CheckpointError

PARTIAL = re.compile(r"\.(.*)\.partial-[0-9a-f]{12}", re.DOTALL)


class Staging:
    """One rank makes it, and the others find it by its `token`.

    It lies inside a target that exists, which may be a mount point, and else beside it.
    """

    def __init__(self, target: Path, token: int) -> None:
        self.target, self.token, self.id = target, token, f"{token >> 1:012x}"
        self._inside = bool(token & 1)
        hidden = f".{'' if self._inside else target.name}.partial-{self.id}"
        self.folder = (target if self._inside else target.parent) / hidden
        self._owned = contextlib.ExitStack()

    @staticmethod
    def make(target: Path) -> "Staging":
        if os.path.lexists(target) and not target.is_dir():
            raise CheckpointError(f"{target} is a file. Pass a folder, or a name that is free.")
        staging = Staging(target, secrets.randbits(48) << 1 | target.is_dir())
        staging.folder.mkdir(parents=True)
        staging._owned.enter_context(_locked(staging.folder))
        staging._owned.callback(shutil.rmtree, staging.folder, ignore_errors=True)
        return staging

    def close(self) -> None:
        """On the rank that made it, removes whatever has not been committed."""
        self._owned.close()

    @staticmethod
    def agreed(ranks: Coordinator, path: Any, *numbers: int) -> tuple["Staging", list[int]]:
        """`ranks.agree`, which also gives every rank the folder that rank 0 makes for `path`."""
        made = None
        with ranks:
            target = as_path(path)
            made = Staging.make(target) if ranks.rank == 0 and not ranks.fault else None
        try:
            token, *largest = ranks.agree(made.token if made else 0, *numbers)
        except BaseException:
            if made:
                made.close()
            raise
        return made or Staging(target, token), largest

    def check_seen(self) -> None:
        if not self.folder.is_dir():
            raise CheckpointError(
                f"This rank does not see the folder that rank 0 made for {self.target}. "
                "Pass one path on all ranks, on a file system that they share."
            )

    def sweep(self) -> None:
        """Removes what killed writers left for this target."""
        for folder, name in ((self.target, ""), (self.target.parent, self.target.name)):
            with contextlib.suppress(OSError):
                for path in folder.iterdir():
                    if (match := PARTIAL.fullmatch(path.name)) and match[1] == name and path != self.folder:
                        remove_if_abandoned(path, likely=True)

    def commit(self, last: str, replaces: Callable[[str], bool], *, withdraw: bool = False) -> None:
        """Readers start from the file `last`. Once it is in place, files that it `replaces` are removed.

        `withdraw` first removes the old `last`, for a reader that would not notice old and new files mixed.
        """
        _sync(self.folder)
        if not self._inside:
            try:
                self.folder.rename(self.target)
            except OSError:
                if not self.target.is_dir():  # or else another writer has made it meanwhile
                    raise
            else:
                return _sync(self.target.parent)
        with _locked(self.target):
            new = {str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file()}
            if withdraw:
                (self.target / last).unlink(missing_ok=True)
            for names in (new - {last}, [last]):
                for name in names:
                    (self.target / name).parent.mkdir(exist_ok=True)
                    (self.folder / name).replace(self.target / name)
                _sync(self.target)
            for path in list(self.target.iterdir()):
                if path.name not in new and replaces(path.name):
                    with contextlib.suppress(OSError):
                        path.unlink()
        return None


def remove_if_abandoned(partial: Path, *, likely: bool) -> None:
    """Its writer holds a lock on it. Where the file system has no locks, `likely` decides."""
    with contextlib.suppress(OSError), _locked(partial, wait=False) as certain:
        # A writer takes its lock just after it has made the folder.
        just_made = not any(partial.iterdir()) and time.time() - partial.stat().st_mtime < 1
        if (certain or likely) and not just_made:
            shutil.rmtree(partial, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Against other writers of the same target. Yields whether the file system has locks."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        yield _flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    finally:
        _flock(handle, fcntl.LOCK_UN)  # Closing would not do: a forked child may share it.
        os.close(handle)


def _flock(handle: int, operation: int) -> bool:
    try:
        fcntl.flock(handle, operation)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def _sync(folder: Path) -> None:
    """Some file systems cannot sync a folder."""
    with contextlib.suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
