"""`save`: every rank writes one file, and rank 0 then commits the manifest."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, overload

import torch
from torch import nn

from torch_5d.checkpoint import manifest, snapshot, writer
from torch_5d.checkpoint.atomic_folder import Staging
from torch_5d.checkpoint.contents import Contents
from torch_5d.checkpoint.coordinator import Background, Coordinator, begin
from torch_5d.checkpoint.local_state import as_module, local_state_of
from torch_5d.weights import safetensors_io
from torch_5d.weights.errors import CheckpointError

Where = str | os.PathLike[str]


@overload
def save(
    path: Where, model: nn.Module, optimizer: Any = None, extra: Any = None, *, wait: Literal[True] = True
) -> None: ...
@overload
def save(
    path: Where, model: nn.Module, optimizer: Any = None, extra: Any = None, *, wait: Literal[False]
) -> Future[None]: ...
@overload
def save(
    path: Where, model: nn.Module, optimizer: Any = None, extra: Any = None, *, wait: bool
) -> Future[None] | None: ...
def save(
    path: Where, model: nn.Module, optimizer: Any = None, extra: Any = None, *, wait: bool = True
) -> Future[None] | None:
    """Writes a checkpoint to the folder `path`: whole, or not at all. All ranks call it.

    It holds the weights, buffers, optimizer state and settings, random state and `extra`, and loads on any
    layout. `optimizer` may be a list. `extra` holds JSON values and tensors, the same on all ranks.
    `wait=False` copies the state to host memory, and returns a future of the write.
    """
    model = as_module(model)
    team = begin(model, "Saving", path)
    try:
        work = _prepare(team, path, model, optimizer, extra, wait)
    except CheckpointError as error:
        if wait:
            raise
        work = partial(_raise, error)  # All trouble with the disk arrives by the future.
    if wait:
        work()
        return None
    thread = Background(partial(_logged, work, team.rank))
    thread.start()
    return thread.future


def _prepare(
    team: Coordinator, path: Where, model: nn.Module, optimizer: Any, extra: Any, wait: bool
) -> Callable[[], None]:
    """The part that training must wait for. Returns the rest."""
    mark = 0
    with team, torch.inference_mode(False), torch.no_grad():
        contents = Contents(own := local_state_of(model), optimizer, extra, team.rank)
        mark = contents.extra_mark
        if not wait:
            snapshot.take(contents.tensors, model, own.device)
    staging, (highest, lowest) = Staging.agreed(team, path, mark, -mark)
    if highest != -lowest:
        staging.close()
        raise ValueError("extra differs between ranks. Pass the same on all, or gather their values first.")
    return partial(_write_and_commit, team, staging, contents)


def _raise(error: Exception) -> None:
    raise error


def write(team: Coordinator, staging: Staging, contents: Contents, commit: bool) -> None:
    """Makes the staging folder a whole checkpoint."""
    report = None
    with team:
        if team.rank == 0:
            staging.sweep()
        staging.check_seen()
        path = staging.folder / manifest.shard_name(team.rank, staging.id)
        report = contents.report(writer.write(path, contents.tensors))

    def finish(reports: list[Any]) -> None:
        record = contents.manifest(staging.id, reports)
        for rank in range(team.size):
            record.checked_file(staging.folder, rank)
        safetensors_io.write_file(staging.folder / manifest.NAME, [record.encode()])
        if commit:
            staging.commit(manifest.NAME, lambda name: bool(manifest.SHARD.fullmatch(name)))
            staging.close()

    team.decide(report, finish)


def _write_and_commit(team: Coordinator, staging: Staging, contents: Contents) -> None:
    try:
        write(team, staging, contents, commit=True)
    finally:
        staging.close()


def _logged(work: Callable[[], None], rank: int) -> None:
    """The caller may never look at the future."""
    try:
        work()
    except Exception as error:
        if rank == 0:
            logging.getLogger("torch_5d").error("A checkpoint was not saved. %s", error)
        raise
