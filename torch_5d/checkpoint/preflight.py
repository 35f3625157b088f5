"""Tries everything that a save needs, with a few bytes, so that no training depends on an untried disk."""

import os
import secrets
import shutil
from pathlib import Path
from typing import Any

from torch import nn

from torch_5d.checkpoint import manifest
from torch_5d.checkpoint.atomic_folder import Staging
from torch_5d.checkpoint.coordinator import as_path, begin
from torch_5d.weights import safetensors_io
from torch_5d.weights.errors import CheckpointError


def check_storage(folder: str | os.PathLike[str], model: nn.Module, needed: int = 0, hint: str = "") -> None:
    """Raises `CheckpointError` on all ranks unless they can commit `needed` bytes there. All ranks call it.

    It connects the saver's own backend, has every rank write a file, and renames a folder and a file.
    `hint` ends the message about too little room.
    """
    ranks = begin(model, "A trial save to", folder)
    target = as_path(folder) / ".trial"
    staging, (token,) = Staging.agreed(ranks, target, secrets.randbits(48))
    names = [manifest.shard_name(rank, staging.id) for rank in range(ranks.size)]
    content = str(token).encode()

    def commit(reports: list[Any]) -> None:
        for rank, name in enumerate(names):
            if not (path := staging.folder / name).is_file() or path.read_bytes() != content:
                raise CheckpointError(
                    f"Rank 0 does not see what rank {rank} wrote in {folder}. Use a file system that all "
                    "ranks share."
                )
        staging.commit(names[0], lambda name: False)
        (target / names[0]).replace(target / manifest.NAME)
        _check_room(target, needed, hint)
        clear()

    def clear() -> None:
        staging.close()
        if ranks.rank == 0 and target.exists():
            shutil.rmtree(target, ignore_errors=True)

    try:
        with ranks:
            if ranks.rank == 0:
                staging.sweep()
            staging.check_seen()
            safetensors_io.write_file(staging.folder / names[ranks.rank], [content])
        ranks.decide(act=commit)
    finally:
        clear()


def _check_room(path: Path, needed: int, hint: str) -> None:
    usage = shutil.disk_usage(path)
    if usage.total and usage.free < needed:  # A mounted bucket reports no size.
        raise CheckpointError(
            f"{path.parent} has {usage.free / 2**30:,.2f} GiB free, and the run needs at least "
            f"{needed / 2**30:,.2f}. Make room, or use another folder.{hint}"
        )
