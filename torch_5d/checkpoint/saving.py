"""`save`: every rank writes one file, and rank 0 then commits the manifest."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, overload

import torch
from torch import nn

from torch_5d.checkpoint import manifest, origin, snapshot
from torch_5d.checkpoint.atomic_folder import Staging
from torch_5d.checkpoint.contents import Contents
from torch_5d.checkpoint.coordinator import Background, Coordinator, begin
from torch_5d.checkpoint.local_state import as_module, local_state_of
from torch_5d.weights import carried, safetensors_io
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
    ranks = begin(model, "Saving", path)
    try:
        work = _prepare(ranks, path, model, optimizer, extra, wait)
    except CheckpointError as error:
        if wait:
            raise
        work = partial(_raise, error)  # All trouble with the disk arrives by the future.
    if wait:
        work()
        return None
    thread = Background(partial(_logged, work, ranks.rank))
    thread.start()
    return thread.future


def _prepare(
    ranks: Coordinator, path: Where, model: nn.Module, optimizer: Any, extra: Any, wait: bool
) -> Callable[[], None]:
    """The part that training must wait for. Returns the rest."""
    mark = 0
    with ranks, torch.inference_mode(False), torch.no_grad():
        own = local_state_of(model)
        only = origin.adapter_names(own) if carried.of(own.module).base else None
        contents = Contents(own, optimizer, extra, ranks.rank, only)
        mark = contents.extra_mark
        if not wait:
            snapshot.take(contents.tensors, model, own.device)
    staging, (highest, lowest) = Staging.agreed(ranks, path, mark, -mark)
    if highest != -lowest:
        staging.close()
        raise ValueError("extra differs between ranks. Pass the same on all, or gather their values first.")
    return partial(write, ranks, staging, contents, commit=True)


def _raise(error: Exception) -> None:
    raise error


def write(ranks: Coordinator, staging: Staging, contents: Contents, commit: bool) -> None:
    """Makes the staging folder a whole checkpoint."""
    report = None
    with ranks:
        if ranks.rank == 0:
            staging.sweep()
        staging.check_seen()
        report = contents.write(staging.folder / manifest.shard_name(ranks.rank, staging.id))

    def finish(reports: list[Any]) -> None:
        record = contents.manifest(staging.id, reports)
        for rank in range(ranks.size):
            record.checked_file(staging.folder, rank)
        safetensors_io.write_file(staging.folder / manifest.NAME, [record.encode()])
        if commit:
            staging.commit(manifest.NAME, lambda name: bool(manifest.SHARD.fullmatch(name)))
            staging.close()

    try:
        ranks.decide(report, finish)
    finally:
        if commit:
            staging.close()


def _logged(work: Callable[[], None], rank: int) -> None:
    """The caller may never look at the future."""
    try:
        work()
    except Exception as error:
        if rank == 0:
            logging.getLogger("torch_5d").error("A checkpoint was not saved. %s", error)
        raise
