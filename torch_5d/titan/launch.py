"""`torch-5d train RECIPE --trainer torchtitan`."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch_5d.recipe import command
from torch_5d.recipe.errors import InputError
from torch_5d.titan import release


def run(
    recipe: Path, overrides: dict[str, str], *, nproc: int | None, device: str | None, as_json: bool
) -> int:
    """Returns the exit status."""
    return command.reported(partial(_train, recipe, overrides, nproc, device), as_json)


def _train(recipe: Path, overrides: dict[str, str], nproc: int | None, device: str | None) -> dict[str, Any]:
    try:
        release.binding("JobConfig")
    except release.UnsupportedRelease as error:
        raise InputError(str(error)) from None
    from torch_5d.titan.v0_2 import config
    from torch_5d.titan.v0_2.run import train
    from torch_5d.train import launch

    world_size, local_ranks = command.world(nproc)
    device = launch.choose_device(device, local_ranks)
    if device == "cpu":
        release.use_cpu()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    job, warnings = config.read(recipe, overrides)
    config.check(job, world_size)
    for warning in warnings if command.is_first_rank() else ():
        print(f"warning: {warning}", file=sys.stderr)
    work = partial(train, recipe, overrides, device)
    # That mode saves in another process, which needs the launcher's store or opens one to the network.
    needs_store = job.checkpoint.enable and job.checkpoint.async_mode == "async_with_pinned_mem"
    if command.is_joined() or (world_size == 1 and not needs_store):
        return launch.run_here(work, device)
    return launch.on_local_ranks(partial(_on_one_thread, work), world_size, device)


def _on_one_thread(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """As under torchrun, since ranks would fight over the cores."""
    import torch

    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
    return work()
