"""A run's checkpoints: one folder for each step. These use no collective, and one rank should call them.

The history of a folder is the checkpoint that was written last, and its ancestors. The other checkpoints
were abandoned when the run went back. They are never resumed and never removed, but moved to `abandoned/`.
"""

import contextlib
import functools
import math
import os
import re
import secrets
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from torch_5d.checkpoint import manifest
from torch_5d.checkpoint.atomic_folder import PARTIAL, remove_if_abandoned
from torch_5d.checkpoint.lineage import Lineage
from torch_5d.checkpoint.manifest import Manifest
from torch_5d.checkpoint.reader import Reader
from torch_5d.weights.errors import CheckpointError, DamageError

ABANDONED = "abandoned"
_NEW = ".new"  # Ends the name of a checkpoint whose own name an abandoned one still has.
_STEP = re.compile(rf"step-(0|[1-9][0-9]*)({re.escape(_NEW)})?")
_READ_BACK = 2**30  # bytes, beyond which one rank would take too long

Where = str | os.PathLike[str]


@dataclass(frozen=True)
class ManifestSummary:
    """What places a checkpoint in a series, out of a manifest that may be large."""

    id: str
    time: float
    sizes: tuple[int, ...]
    lineage: Lineage


@dataclass(frozen=True)
class StepFolder:
    """A step's folder, whatever is in it."""

    step: int
    path: Path
    header: ManifestSummary | None  # None where the manifest cannot be read.
    damaged: bool = False  # The manifest is ours, and lost or corrupt.

    def is_whole(self) -> bool:
        """One of a newer format counts, so that `load` refuses it and no run goes back behind it unawares."""
        if self.header is None:
            return not self.damaged and (self.path / manifest.NAME).is_file()
        try:
            return tuple(path.stat().st_size for path in self.shards()) == self.header.sizes
        except FileNotFoundError:
            return False

    def shards(self) -> list[Path]:
        assert self.header is not None
        return [self.path / manifest.shard_name(n, self.header.id) for n in range(len(self.header.sizes))]


def path_of(folder: Where, step: int) -> Path:
    return Path(folder) / f"step-{step}"


def free_path(folder: Where, step: int) -> Path:
    """Where to save a step without replacing a checkpoint. `set_aside` then gives it its own name."""
    path = path_of(folder, step)
    return path.with_name(path.name + _NEW) if (path / manifest.NAME).exists() else path


def entries(folder: Where) -> list[StepFolder]:
    """Every step's folder, the highest step first."""
    paths = Path(folder).iterdir() if Path(folder).is_dir() else ()
    found = [(int(match[1]), path) for path in paths if (match := _STEP.fullmatch(path.name))]
    return [_entry(step, path) for step, path in sorted(found, reverse=True) if path.is_dir()]


def history(folder: Where) -> list[StepFolder]:
    """The steps' folders that are not abandoned, newest first."""
    found = entries(folder)
    abandoned = _abandoned(found)
    return [entry for entry in found if entry not in abandoned]


def whole(folder: Where) -> list[tuple[int, Path]]:
    """The checkpoints of the history with a sound manifest and all their files at full size, newest first.

    `load` may yet find a flipped bit, and then raises `DamageError`.
    """
    return [(entry.step, entry.path) for entry in history(folder) if entry.is_whole()]


def next_serial(folder: Where) -> int:
    return 1 + max((entry.header.lineage.serial for entry in entries(folder) if entry.header), default=0)


def set_aside(folder: Where) -> list[Path]:
    """Moves abandoned checkpoints out of the way, and returns where they are. A kill may interrupt it."""
    moved = []
    aside = Path(folder, ABANDONED, f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")
    # From the top, so that what a kill leaves is abandoned by the same rule.
    for entry in _abandoned(entries(folder)):
        moved.append(_move(entry.path, aside))
    for entry in entries(folder):
        if entry.path != (own := path_of(folder, entry.step)) and entry.header:
            if os.path.lexists(own):  # Its manifest cannot be read.
                moved.append(_move(own, aside))
            entry.path.rename(own)
    return moved


def remove_old(folder: Where, keep: int, sound_step: int | None = None) -> None:
    """Removes what is older than the newest `keep` good checkpoints of the history. 0 keeps all.

    The latest one from which training has gone on soundly stays too: the one that the newest names, or
    `sound_step`. It may run beside a save.
    """
    found = history(folder)
    newest = max((entry.step for entry in found), default=0)
    for path in Path(folder).glob(".step-*"):
        if (hidden := PARTIAL.fullmatch(path.name)) and (match := _STEP.fullmatch(hidden[1])):
            remove_if_abandoned(path, likely=int(match[1]) < newest)
    ours = [entry for entry in found if entry.header or entry.damaged]
    if not keep or len(ours) <= keep:
        return
    named = next((entry.header.lineage.sound_step for entry in ours if entry.header), None)
    spared = max((step for step in (named, sound_step) if step is not None), default=None)
    kept = 0
    for entry in ours:
        if kept < keep:
            # One that reads back is enough to resume from.
            kept += entry.is_whole() and (kept > 0 or _reads_back(entry))
        elif entry.step != spared:
            _remove(entry.path)


def _abandoned(found: list[StepFolder]) -> list[StepFolder]:
    """Back from the last one written, an ancestor has at most the step that its child began from."""
    known = [(entry.header, entry) for entry in found if entry.header]
    known.sort(key=lambda pair: (pair[0].lineage.serial, pair[0].time, pair[1].step), reverse=True)
    ancestors: set[Path] = set()
    highest = math.inf
    for header, entry in known:
        if entry.step <= highest:
            ancestors.add(entry.path)
            highest = entry.step - 1 if header.lineage.parent_step is None else header.lineage.parent_step
    return [entry for entry in found if entry.header and entry.path not in ancestors]


def _entry(step: int, path: Path) -> StepFolder:
    try:
        return StepFolder(step, path, _header(path, _version(path / manifest.NAME)))
    except DamageError:
        return StepFolder(step, path, None, damaged=True)
    except (CheckpointError, OSError):  # not ours to judge
        return StepFolder(step, path, None)


def _version(path: Path) -> tuple[int, ...]:
    """Changes when the file does, so that what was read of it can be kept."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.lru_cache(4096)
def _header(path: Path, version: tuple[int, ...]) -> ManifestSummary:
    record = Manifest.read(path)
    return ManifestSummary(
        record.id, record.time, tuple(size for size, _ in record.files), Lineage.of(record)
    )


def _reads_back(entry: StepFolder) -> bool:
    if entry.header is None or sum(entry.header.sizes) > _READ_BACK:
        return entry.header is not None
    return _has_its_checksums(entry.path, tuple(map(_version, entry.shards())))


@functools.lru_cache(16)
def _has_its_checksums(path: Path, versions: tuple[tuple[int, ...], ...]) -> bool:
    try:
        reader = Reader(path)
        for rank in range(len(versions)):
            reader.check(rank, whole=True)
    except (CheckpointError, OSError):
        return False
    return True


def _move(path: Path, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    if not path.is_symlink():
        return path.rename(folder / path.name)
    (folder / path.name).symlink_to(path.resolve())  # A relative link would point elsewhere from there.
    path.unlink()
    return folder / path.name


def _remove(path: Path) -> None:
    """Removes only what `save` wrote. It is hidden first, so that a kill leaves no half of it in sight."""
    if path.is_symlink():
        return
    hidden = path.with_name(f".{path.name}.partial-{secrets.token_hex(6)}")
    with contextlib.suppress(FileNotFoundError):
        names = os.listdir(path)
        ours = [name for name in names if name == manifest.NAME]
        ours += [name for name in names if manifest.SHARD.fullmatch(name) or PARTIAL.fullmatch(name)]
        if len(ours) == len(names):
            path.rename(hidden)
        else:
            hidden.mkdir()
            for name in ours:
                (path / name).rename(hidden / name)
    shutil.rmtree(hidden, ignore_errors=True)
