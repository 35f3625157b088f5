"""A run's checkpoints: one folder for each step. These use no collective, and one rank should call them."""

import contextlib
import os
import re
import secrets
import shutil
from pathlib import Path

from torch_5d.checkpoint import manifest
from torch_5d.checkpoint.errors import CheckpointError, DamageError
from torch_5d.checkpoint.manifest import Manifest
from torch_5d.checkpoint.reader import Reader
from torch_5d.checkpoint.staging import PARTIAL, remove_if_abandoned

_STEP = re.compile(r"step-(0|[1-9][0-9]*)")
_READ_BACK = 2**30  # bytes, beyond which one rank would take too long


def path_of(folder: str | os.PathLike[str], step: int) -> Path:
    return Path(folder) / f"step-{step}"


def steps(folder: str | os.PathLike[str]) -> list[tuple[int, Path]]:
    """Every step's folder, whatever is in it, newest first."""
    paths = Path(folder).iterdir() if Path(folder).is_dir() else ()
    found = [(int(match[1]), path) for path in paths if (match := _STEP.fullmatch(path.name))]
    return sorted(((step, path) for step, path in found if path.is_dir()), reverse=True)


def whole(folder: str | os.PathLike[str]) -> list[tuple[int, Path]]:
    """The checkpoints with a sound manifest and all their files at full size, newest first.

    One of a newer format is among them, so that `load` refuses it and no run goes back behind it unawares.
    `load` may yet find a flipped bit, and then raises `DamageError`.
    """
    found = []
    for step, path in steps(folder):
        try:
            _complete(path)
        except (DamageError, FileNotFoundError):
            continue
        except CheckpointError:
            if not (path / manifest.NAME).is_file():
                continue
        found.append((step, path))
    return found


def prune(folder: str | os.PathLike[str], keep: int) -> None:
    """Removes the checkpoints that are older than the newest `keep` good ones. 0 keeps all.

    The one written last stays too: it has not the highest step if the run went back behind a damaged one.
    """
    if type(keep) is not int or keep < 0:
        raise ValueError(f"keep={keep!r} is no number of checkpoints. Use a whole number, or 0 to keep all.")
    newest = max((step for step, _ in steps(folder)), default=0)
    for path in Path(folder).glob(".step-*"):
        if (hidden := PARTIAL.fullmatch(path.name)) and (match := _STEP.fullmatch(hidden[1])):
            remove_if_abandoned(path, likely=int(match[1]) < newest)
    ours: dict[Path, Manifest | None] = {}  # newest first
    for _, path in steps(folder):
        try:
            ours[path] = _complete(path)
        except DamageError:
            ours[path] = None
        except (CheckpointError, OSError):  # not ours to judge
            continue
    if not keep or len(ours) <= keep:
        return
    written = {path: record.time for path, record in ours.items() if record}
    latest, kept = max(written, key=written.__getitem__, default=None), 0
    for path, record in ours.items():
        if kept < keep:
            kept += record is not None and _reads_back(path, record)
        elif path != latest:
            _remove(path)


def _complete(path: Path) -> Manifest:
    record = Manifest.read(path)
    for rank in range(len(record.files)):
        record.checked_file(path, rank)
    return record


def _reads_back(path: Path, record: Manifest) -> bool:
    if sum(size for size, _ in record.files) > _READ_BACK:
        return True
    try:
        reader = Reader(path)
        for rank in range(len(record.files)):
            reader.check(rank, whole=True)
    except (CheckpointError, OSError):
        return False
    return True


def _remove(path: Path) -> None:
    """Hidden first, so that a kill leaves no half of a checkpoint in sight."""
    with contextlib.suppress(FileNotFoundError):
        if path.is_symlink():
            path.unlink()
        else:
            hidden = path.rename(path.with_name(f".{path.name}.partial-{secrets.token_hex(6)}"))
            shutil.rmtree(hidden, ignore_errors=True)
