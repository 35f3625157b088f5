"""`load`: every rank reads and checks its share, and only then does any of them change the model."""

import dataclasses
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d.checkpoint import carried_state, optimizers, origin, rng_state, values
from torch_5d.checkpoint.coordinator import as_path, begin
from torch_5d.checkpoint.local_state import LocalState, as_module, local_state_of
from torch_5d.checkpoint.reader import Order, Reader
from torch_5d.config import adapter_base
from torch_5d.core import compat
from torch_5d.expert.routing import BIAS
from torch_5d.models.hf import peft_files
from torch_5d.weights import carried
from torch_5d.weights.errors import CheckpointError, some


@torch.inference_mode(False)
@torch.no_grad()
def load(path: str | os.PathLike[str], model: nn.Module, optimizer: Any = None) -> Any:
    """Restores what `save` wrote, on any layout or into a plain model, and returns `extra`.

    All ranks call it. If it raises `CheckpointError`, it does so on all of them, and has changed nothing.
    """
    model = as_module(model)
    ranks, save_id = begin(model, "Loading", path), 0
    with ranks:
        reader, own = Reader(as_path(path)), local_state_of(model)
        saved, order = reader.manifest, Order(reader)
        if (base := saved.origin.get("base")) and ranks.rank == 0:
            files = carried.of(own.module).weight_files
            if problem := adapter_base.mismatch(base, reader.folder, files):
                raise CheckpointError(problem)
        steps, dropped = _weights(own, order)
        steps += [] if optimizer is None else optimizers.restore(optimizer, own, order)
        steps.append(partial(carried_state.ordered(order, ranks.rank, ranks.size), own.module))
        extra, save_id = values.decode(saved.extra, order.whole), int(saved.id, 16)
    highest, lowest = ranks.agree(save_id, -save_id)
    if highest != -lowest:
        raise CheckpointError(
            f"The ranks see different checkpoints at {path}. Pass all of them the same one."
        )
    with ranks:
        for rank in range(ranks.rank, len(saved.files), ranks.size):
            reader.check(rank)
        order.fill()
        if lost := [name for name, bias in dropped.items() if bias.any()]:
            raise CheckpointError(
                f"{path} has balancing biases that this model lacks ({some(lost)}), so it would route tokens "
                "differently. Set Routing's bias_rate (torch_5d.bias_rate in a recipe) as when it was saved. "
                "To drop them on purpose, start from what torch-5d export --force writes."
            )
        states = rng_state.read(reader, ranks.rank, ranks.size, own.data_rank)
    ranks.decide()

    rng_state.restore(states, own.device)
    while steps:  # Each one's host memory is freed as it is done.
        steps.pop()()
    if own.parallel is not None and (dropout := saved.random["dropout"]):
        own.parallel.seed, own.parallel.calls = dropout["seed"], dropout["calls"]
        vars(model)["plan"] = dataclasses.replace(vars(model)["plan"], seed=dropout["seed"])
    return extra


def _weights(own: LocalState, order: Order) -> tuple[list[Callable[[], None]], dict[str, Tensor]]:
    """Orders this rank's shards, and the stored balancing biases that the model has no place for."""
    reader = order.reader
    first = reader.manifest.first_names()
    wanted = own.held
    if "base" in reader.manifest.origin:  # The model has the rest already.
        adapter = origin.adapter_names(own) if peft_files.is_peft(own.module) else ()
        wanted = [held for held in own.held if held.name in first or held.name in adapter]
    names = dict.fromkeys(name for held in wanted for name in held.names)
    # A Routing adds a bias to a router that has none, which is the same model as one with a bias of zero.
    missing = [name for name in names if name not in first and not name.endswith(BIAS)]
    unused = [name for name in first if name not in names]
    if foreign := [name for name in unused if not name.endswith(BIAS)]:
        lacks = f", and lacks {some(missing)}" if missing else ""
        raise _another(reader, f"it has {some(foreign)}, which this model has not{lacks}")
    if missing:
        raise _another(reader, f"it lacks {some(missing)}")
    steps: list[Callable[[], None]] = []
    for held in wanted:
        shard = torch.zeros((), device="cpu")
        if held.name in first:
            if apart := [name for name in held.names if first.get(name) != first[held.name]]:
                raise _another(reader, f"this model ties {apart[0]} to {held.name}, and that one did not")
            if (shape := reader.form(key := f"model.{held.name}")[1]) != held.layout.shape:
                here = list(held.layout.shape)
                raise _another(reader, f"{held.name} has shape {list(shape)} there, and {here} in this one")
            shard = shard if held.tensor is None else held.order(order, key, held.dtype)
        if held.tensor is not None:
            steps.append(partial(_put, held.tensor, shard))
    if difference := origin.difference(reader.manifest.origin, own.config):
        raise _another(reader, difference)
    return steps, {name: order.whole(f"model.{name}") for name in unused}


def _put(tensor: Tensor, shard: Tensor) -> None:
    compat.local(tensor).copy_(shard)


def _another(reader: Reader, difference: str) -> CheckpointError:
    return CheckpointError(
        f"{reader.folder} is a checkpoint of another model: {difference}. Build the model as it was saved."
    )
